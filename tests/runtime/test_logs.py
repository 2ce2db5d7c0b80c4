import csv
import tracemalloc
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import openpyxl
import pytest
from scipy.io import savemat

from trimtab.codegen import InputError
from trimtab.runtime.logs.log import Log, read_log, write_log
from trimtab.runtime.logs.records import read_timeline, split_records

SHARED_LOGS = Path(__file__).parents[3] / "shared" / "logs"
CLEAN = "time (s),heater [%],temp\n0,10.5,-2\n0.5,20,1250\n1,30.25,0.004\n"
VALUES = [[0, 10.5, -2], [0.5, 20, 1250], [1, 30.25, 0.004]]


@pytest.fixture
def read(tmp_path):
    def read_text(text, encoding="utf-8"):
        (tmp_path / "log.csv").write_bytes(text.encode(encoding))
        return read_log(tmp_path / "log.csv")

    return read_text


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", "   "),
        "# " + CLEAN.replace(",", " "),
        CLEAN.replace(",", ", ").replace("\n", ",\n"),
        CLEAN.replace(",", ";").replace(".", ","),
        "Oven run 3,,\nRate,2\n\n" + CLEAN + ",,\n,,\n\n",
        "sep=,\n" + CLEAN.replace("\n0.5", "\n\n# paused\n0.5"),
        "clock,in,out\n" + CLEAN,
        CLEAN.replace("temp\n", "temp\ns,%,\n"),
        'time,heater,temp\ns,%,\n"0","10,5","-2"\n"0,5","20","1250"\n"1","30,25","4e-3"',
    ],
)
def test_every_spelling_gives_the_same_log(read, text):
    log = read(text)
    assert (log.names, log.units) == (("time", "heater", "temp"), ("s", "%", ""))
    assert log.select([1, 2, 3]).tolist() == VALUES


def test_columns_by_name_or_number(read):
    log = read(CLEAN)
    assert [log.index(key) for key in ("heater", "Heater (%)", "2", 2, " TEMP")] == [1, 1, 1, 1, 2]
    assert read(CLEAN.split("\n", 1)[1]).select(["column3"]).ravel().tolist() == [-2, 1250, 0.004]
    with pytest.raises(InputError, match="1 'time', 2 'heater', 3 'temp'"):
        log.index(0)
    with pytest.raises(InputError, match="columns 1 and 2"):
        read("a,a\n1,2\n").index("a")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("20", "ERR"), "'heater' .* 'ERR' in row 3"),
        (CLEAN.replace("10.5", "ERR"), "'heater' .* 'ERR' in row 2"),
        ('a,b\n1,"1,250"\n2,900\n', "'1,250' in row 2, .* thousands"),
        ("a;b\n1,5;1.250\n2,5;900\n", "'1.250' in row 2, .* thousands"),
        (CLEAN.replace("0.5,20", "0,5,20"), "Row 3 .* 4 cells"),
        ("a,b\n1,\n2,\n", "'b' .* no values"),
        ("t,1,2\n0,5,6\n1,5,6\n2,5,6\n", "header or data"),
        ("a,b\n01/02/2024,1\n01/03/2024,2\n", "day and month"),
        ("a,b\n", "no rows of numbers"),
        ("", "no rows of numbers"),
    ],
)
def test_doubtful_files_are_explained(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text).select([1, 2])


def test_unreadable_files_are_explained(read, tmp_path):
    with pytest.raises(InputError, match="UTF-8"):
        read(CLEAN, "utf-16")
    for name in ("bad.mat", "bad.xlsx"):
        (tmp_path / name).write_text(CLEAN)
        with pytest.raises(InputError, match="not a readable"):
            read_log(tmp_path / name)
    with pytest.raises(InputError, match="no file"):
        read_log(tmp_path / "absent.csv")


def test_text_in_an_unused_column_does_no_harm(read):
    assert read("mode,u\nauto,1\nby hand,2\n").select(["u"]).ravel().tolist() == [1, 2]


def test_matlab_vectors_matrices_and_structs(tmp_path):
    savemat(tmp_path / "log.mat", {"u": [1, 2, 3], "run": {"y": np.arange(6).reshape(3, 2)}, "gain": 4, "who": "me"})
    log = read_log(tmp_path / "log.mat")
    assert log.names == ("u", "run.y_1", "run.y_2")
    assert log.values.tolist() == [[1, 0, 1], [2, 2, 3], [3, 4, 5]]


def test_workbook_with_a_title_dates_and_two_sheets(tmp_path):
    book = openpyxl.Workbook()
    for sheet in (book.active, book.create_sheet("second")):
        sheet.append(["Oven"])
        sheet.append(["when", "temp (K)"])
        for k in range(12):
            sheet.append([datetime(2024, 1, 2, 23, 59, 58) + timedelta(seconds=k / 2), 300 + k])
    book.save(tmp_path / "log.xlsx")
    with pytest.raises(InputError, match="--sheet"):
        read_log(tmp_path / "log.xlsx")
    log = read_log(tmp_path / "log.xlsx", sheet="second")
    assert log.select(["when", "temp"]).tolist() == [[k / 2, 300 + k] for k in range(12)]


@pytest.mark.parametrize("style", ["%Y-%m-%dT%H:%M:%SZ", "%d.%m.%Y %H:%M:%S", "%m/%d/%Y %I:%M:%S %p", "%H:%M:%S"])
def test_dates_run_through_midnight(read, style):
    stamps = [datetime(2024, 1, 2, 23, 59, 56) + timedelta(seconds=2 * k) for k in range(5)]
    timeline = read_timeline(read("when,u\n" + "".join(f"{stamp:{style}},1\n" for stamp in stamps)), ["u"])
    assert (timeline.sample_time, timeline.notes) == (2, ())


def test_gaps_and_empty_cells_split_the_record_but_jitter_does_not():
    time = np.delete(np.arange(41.0), 10) * 100
    time[30] += 60
    y = np.where(np.arange(40) == 20, np.nan, 1.0)
    records, timeline = split_records(Log.from_columns({"time [ms]": time, "y": y}), ["y"])
    assert records == [slice(0, 10), slice(10, 20), slice(21, 40)]
    assert timeline.sample_time == pytest.approx(0.1)
    assert "jumps at row 11" in timeline.notes[0]
    assert "empty at row 21" in timeline.notes[1]


def test_a_wrapping_counter_is_one_record_and_a_falling_clock_is_refused():
    records, timeline = split_records(Log.from_columns({"millis": np.arange(60) % 10, "y": np.ones(60)}), ["y"])
    assert (records, "wraps" in timeline.notes[0]) == ([slice(0, 60)], True)
    falling = Log.from_columns({"time": -np.arange(9), "y": np.ones(9)})
    with pytest.raises(InputError, match="oldest first"):
        split_records(falling, ["y"])
    assert split_records(falling, ["y"], time="none")[0] == [slice(0, 9)]


def test_written_names_stay_text(tmp_path):
    write_log(tmp_path / "out.csv", ["=1+1", 'a,"b"'], [[1.5, np.nan]])
    assert list(csv.reader((tmp_path / "out.csv").read_text().splitlines())) == [["'=1+1", 'a,"b"'], ["1.5", ""]]


def test_memory_grows_with_the_numbers_not_the_text(tmp_path):
    def peak(rows):
        (tmp_path / "long.csv").write_text("u,y\n" + "0.123456789,9.87654321\n" * rows)
        tracemalloc.start()
        assert len(read_log(tmp_path / "long.csv")) == rows
        used = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return used

    assert (peak(100_000) - peak(50_000)) / 50_000 < 100


@pytest.mark.skipif(not SHARED_LOGS.is_dir(), reason="the public logs are not beside the checkout")
def test_public_logs_load_in_full():
    for entry in csv.DictReader((SHARED_LOGS / "index.csv").read_text().splitlines()):
        log = read_log(SHARED_LOGS / entry["file"])
        assert len(log) == int(entry["rows"])
        assert split_records(log, [2])[0] == [slice(0, len(log))]
