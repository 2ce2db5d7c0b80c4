import csv
import tracemalloc
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import openpyxl
import pytest
from scipy.io import savemat

from trimtab.codegen import InputError
from trimtab.runtime.logs import text as text_files
from trimtab.runtime.logs.alignment import align
from trimtab.runtime.logs.log import read_log, write_log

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


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16"])
def test_windows_encodings_keep_names_and_units(read, encoding):
    log = read(CLEAN.replace("temp", "Kühler [°C]").replace("%", "€"), encoding)
    assert (log.names[2], log.units[1:], log.values.tolist()) == ("Kühler", ("€", "°C"), VALUES)


@pytest.mark.parametrize("separator", [",", ";", " "])
@pytest.mark.parametrize("oddity", ["", "\n", "# paused\n", "2024-01-01|ok||1\n", '2024-01-01|"a\nb"|2|ERR\n'])
def test_a_long_file_reads_as_a_short_one_does(read, monkeypatch, separator, oddity):
    lines = [f"2024-01-01T00:{k // 60:02}:{k % 60:02}|ok|{k / 7!r}|{-k * 1e-9!r}\n" for k in range(900)]
    lines.insert(700, oddity)
    table = "when|mode|u|y\n" + "".join(lines)
    table = table.replace("|", separator).replace(".", "," if separator == ";" else ".")
    short = read(table)
    monkeypatch.setattr(text_files, "_FIRST_BLOCK", 2000)
    monkeypatch.setattr(text_files, "_BLOCK", 2000)
    long = read(table)
    sound = [k + 1 for k, column in enumerate(short.columns) if not column.fault]
    np.testing.assert_allclose(long.select(sound), short.select(sound), rtol=1e-14)
    np.testing.assert_array_equal(long.rows, short.rows)
    assert [column.fault for column in long.columns] == [column.fault for column in short.columns]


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
    with pytest.raises(InputError, match="not text"):
        read("\x01\0\0\0" * 9)
    for name in ("bad.mat", "bad.xlsx", "bad.ulg", "bad.tdms", "bad.parquet"):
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
    timeline = align(read("when,u\n" + "".join(f"{stamp:{style}},1\n" for stamp in stamps)), ["u"])
    assert (timeline.sample_time, timeline.notes) == (2, ())


def test_written_names_stay_text(tmp_path):
    write_log(tmp_path / "out.csv", ["=1+1", 'a,"b"'], [[1.5, np.nan]])
    assert list(csv.reader((tmp_path / "out.csv").read_text().splitlines())) == [["'=1+1", 'a,"b"'], ["1.5", ""]]


def test_memory_does_not_grow_with_a_string_for_each_cell(tmp_path):
    def peak(rows):
        (tmp_path / "long.csv").write_text("u,y\n" + "0.123456789,9.87654321\n" * rows)
        tracemalloc.start()
        assert len(read_log(tmp_path / "long.csv")) == rows
        used = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return used

    peak(50_000)  # loads the libraries
    assert (peak(300_000) - peak(200_000)) / 100_000 < 100


@pytest.mark.skipif(not SHARED_LOGS.is_dir(), reason="the public logs are not beside the checkout")
def test_public_logs_load_in_full():
    for entry in csv.DictReader((SHARED_LOGS / "index.csv").read_text().splitlines()):
        log = read_log(SHARED_LOGS / entry["file"])
        assert len(log) == int(entry["rows"])
        assert align(log, [2]).records == [slice(0, len(log))]
