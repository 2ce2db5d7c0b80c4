"""The same two signals, as each instrument and library writes them."""

import struct
import sys

import numpy as np
import pyarrow as pa
import pytest
from nptdms import ChannelObject, TdmsWriter
from pyarrow import parquet
from scipy.io import savemat

from trimtab.codegen import InputError
from trimtab.runtime.logs.alignment import align
from trimtab.runtime.logs.log import read_log

K = np.arange(40)
U, Y = K // 8 * 2.5, K * 0.25
END = "***End_of_Header***\t\n"
START = np.datetime64("2024-01-01T00:00:00", "us")


def check(path, u="u", y="y", stride=1):
    table = align(read_log(path), [u], [y])
    assert table.sample_time == 0.01 * stride and len(table.records) == 1
    np.testing.assert_allclose(table.values, np.c_[U, Y][::stride], atol=1e-9)


def lines(pattern):
    return "".join(pattern.format(k=k, t=k / 100, u=u, y=y) + "\n" for k, u, y in zip(K, U, Y, strict=True))


def labview(x_columns, header, pattern, decimal="."):
    top = f"LabVIEW Measurement\t\nSeparator\tTab\nDecimal_Separator\t.\nX_Columns\t{x_columns}\n{END}\t\n"
    return (top + header + lines(pattern)).replace(".", decimal)


ONE_X = f"Channels\t2\t\t\nY_Unit_Label\tV\tK\t\nDelta_X\t0.01\t0.01\t\n{END}X_Value\tu\ty\tComment\n"
TWO_X = f"Channels\t2\t\t\t\nY_Unit_Label\tV\t\tK\t\n{END}X_Value\tu\tX_Value\ty\tComment\n"


@pytest.mark.parametrize(
    "text",
    [
        labview("No", ONE_X, "\t{u}\t{y}"),
        labview("No", ONE_X, "\t{u}\t{y}", decimal=","),
        labview("One", ONE_X, "{t}\t{u}\t{y}"),
        labview("Multi", TWO_X, "{t}\t{u}\t{t}\t{y}"),
    ],
)
def test_labview_text(tmp_path, text):
    (tmp_path / "log.lvm").write_text(text, newline="\r\n")
    check(tmp_path / "log.lvm")
    assert read_log(tmp_path / "log.lvm").units == ("s", "V", "K")
    assert [path.name for path in tmp_path.iterdir()] == ["log.lvm"]


@pytest.mark.parametrize(
    "text",
    [
        "X,CH1,CH2,Start,Increment,\nSequence,Volt,Volt,-3.0e+00,1.0e-02\n" + lines("{k},{u},{y},"),
        "x-axis,1,2\nsecond,Volt,Volt\n" + lines("{t:+E},{u:+E},{y:+E}"),
        "Record Length,40,\nSource,CH1,CH2\nSecond,Volt,Volt\n" + lines("{t},{u},{y}"),
        "Model,MSO54\nSample Interval,0.01\nVertical Units,V,V\n\nTIME,CH1,CH2\n" + lines("{t},{u},{y}"),
        "Clock,Probes,Probes\ntime [s],CH1 [%],CH2 [°C]\n" + lines("{t},{u},{y}"),
        "Time,CH1,CH2\n(ms),(V),(V)\n\n" + lines("{k}0,{u},{y}"),
    ],
)
def test_oscilloscope_text(tmp_path, text):
    (tmp_path / "log.csv").write_text(text, encoding="utf-8")
    check(tmp_path / "log.csv", "CH1", "CH2")


def test_simulink_structures_with_time(tmp_path):
    def structure(time, *signals):
        return {
            "time": time[:, None],
            "signals": np.array(list(signals), dtype=[("values", object), ("label", object)]),
        }

    scope = structure(K / 100, (U[:, None], "<u>"), (np.c_[U, Y], ""))
    savemat(tmp_path / "log.mat", {"scope": scope, "slow": structure(K[::2] / 100, (Y[::2, None], "y"))})
    check(tmp_path / "log.mat", stride=2)
    check(tmp_path / "log.mat", y="scope.signals2.values_2")


def test_tdms_waveforms(tmp_path):
    def waveform(group, name, values, step, late):
        timing = {"wf_increment": step, "wf_start_time": START + np.timedelta64(late, "ms"), "unit_string": "V"}
        return ChannelObject(group, name, values, timing)

    with TdmsWriter(tmp_path / "log.tdms") as writer:
        slow = waveform("slow", "y", np.append(-1, Y[::2]), 0.02, -20)
        writer.write_segment([waveform("fast", "u", U, 0.01, 0), waveform("fast", "y", Y, 0.01, 0), slow])
    check(tmp_path / "log.tdms", y="fast.y")
    check(tmp_path / "log.tdms", y="slow.y", stride=2)
    assert read_log(tmp_path / "log.tdms").units[0] == "V"


def test_ulog_topics(tmp_path):
    def message(kind, payload):
        return struct.pack("<HB", len(payload), ord(kind)) + payload

    parts = [b"ULog\x01\x12\x35\x01" + struct.pack("<Q", 0)]
    parts += [
        message("F", b"motors:uint64_t timestamp;float[2] control;"),
        message("F", b"gyro:uint64_t timestamp;double x;"),
    ]
    parts += [message("A", struct.pack("<BH", 0, 0) + b"motors"), message("A", struct.pack("<BH", 1, 1) + b"gyro")]
    for k in K:
        parts.append(message("D", struct.pack("<HQff", 0, 1_500_000_000 + 10_000 * k, 0, U[k])))
        if k % 2 == 0:
            parts.append(message("D", struct.pack("<HQd", 1, 1_500_000_000 + 10_000 * k, Y[k])))
    (tmp_path / "log.ulg").write_bytes(b"".join(parts))
    check(tmp_path / "log.ulg", "motors.control[1]", "gyro_1.x", stride=2)


@pytest.mark.parametrize("when", [START + np.timedelta64(10, "ms") * K, np.timedelta64(10, "ms") * K])
def test_parquet(tmp_path, when):
    columns = {"mode": ["auto"] * 40, "when": when, "u": U, "sensor": [{"y": y} for y in Y], "lost": [None, *K[1:]]}
    parquet.write_table(pa.table(columns), tmp_path / "log.parquet")
    check(tmp_path / "log.parquet", y="sensor.y")
    assert np.isnan(read_log(tmp_path / "log.parquet").select(["lost"])).sum() == 1


def test_parquet_without_its_library_gives_the_install_command(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    (tmp_path / "log.parquet").write_bytes(b"PAR1")
    with pytest.raises(InputError, match="pip install pyarrow"):
        read_log(tmp_path / "log.parquet")


@pytest.mark.parametrize(
    ("name", "message"), [("a.mcap", "PlotJuggler"), ("a.MF4", "asammdf"), ("a.bin", "mavlogdump")]
)
def test_a_format_that_is_not_read_is_named(tmp_path, name, message):
    (tmp_path / name).write_bytes(bytes(range(256)))
    with pytest.raises(InputError, match=message):
        read_log(tmp_path / name)


def test_text_under_a_binary_extension_is_read(tmp_path):
    (tmp_path / "log.xls").write_text("t\tu\ty\n" + lines("{t}\t{u}\t{y}"))
    check(tmp_path / "log.xls")
