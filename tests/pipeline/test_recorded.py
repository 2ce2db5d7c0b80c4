"""Which column of --data feeds which input."""

import numpy as np
import pytest
from onnx.helper import make_node
from support import mlp, model_of

from trimtab.codegen import InputError
from trimtab.codegen.ir.entries import Signal
from trimtab.pipeline import Options, compile_model, verify
from trimtab.pipeline.data import series
from trimtab.pipeline.data.recorded import Input, inputs_of_signals, read_inputs
from trimtab.pipeline.frontend import prepare
from trimtab.runtime import write_log

RNG = np.random.default_rng(0)
ANGLE, SPEED, ROW = RNG.uniform(-1, 1, 100), RNG.uniform(0, 30, 100), np.arange(100.0)
LIMITS = {"low": [-1, 0], "high": [1, 30]}
NAMED = [Input("angle", "rad", np.nan, np.nan), Input("speed", "m/s", np.nan, np.nan)]
RANGED = [Input("x[0]", "", -1, 1), Input("x[1]", "", 0, 30)]
BARE = [Input("x[0]", "", np.nan, np.nan), Input("x[1]", "", np.nan, np.nan)]
BOTH = [Input("angle", "", -1, 1), Input("speed", "", 0, 30)]


@pytest.fixture
def log(tmp_path):
    def written(headings, *columns):
        write_log(tmp_path / "log.csv", headings.split(","), np.column_stack(columns))
        return tmp_path / "log.csv"

    return written


@pytest.mark.parametrize(
    ("inputs", "headings", "columns"),
    [
        (NAMED, "speed,angle", [SPEED, ANGLE]),
        (NAMED, "time_ms,Speed (m/s),other,ANGLE", [ROW, SPEED, ROW, ANGLE]),
        (NAMED, "angle_meas,wheelSpeed", [ANGLE, SPEED]),
        (BARE, "time_ms,a,b", [10 * ROW, ANGLE, SPEED]),
        (BARE, "a,b,uptime", [ANGLE, SPEED, ROW**2]),
        (BARE, "Zeit,a,b", [ROW, ANGLE, SPEED]),
        (BARE, "T,dead_time", [ANGLE, SPEED]),
        (RANGED, "x1,x2", [ANGLE, SPEED]),
    ],
)
def test_an_ordinary_log_is_read_and_its_columns_are_told(log, inputs, headings, columns):
    told = []
    rows = read_inputs(log(headings, *columns), (), inputs, told.append)
    np.testing.assert_allclose(rows, np.column_stack([ANGLE, SPEED]))
    number = 1 + [column is SPEED for column in columns].index(True)
    assert told[0].splitlines()[2].startswith(f"  column {number} ") and f"-> {inputs[1].name}" in told[0]


@pytest.mark.parametrize(
    ("inputs", "headings", "columns", "message"),
    [
        (NAMED, "speed_mps,angle_rad", [SPEED, ANGLE], "named like the input 'speed'"),
        (NAMED, "motorSpeed,theta", [SPEED, ANGLE], "named like the input 'speed'"),
        (NAMED, "a,ang", [SPEED, ANGLE], "named like the input 'angle'"),
        (NAMED, "v [m/s],theta [rad]", [SPEED, ANGLE], "it is in m/s"),
        (BARE, "x2,x1", [SPEED, ANGLE], "numbered the other way"),
        (BARE, "time_ms,a", [10 * ROW, ANGLE], "'time_ms' is a clock"),
        (BARE, "Laufweg,a", [0.01 * ROW, ANGLE], "rises evenly"),
        ([Input("T", "", 0, 300)], "t,a,b", [ROW, ANGLE, SPEED], "'t' is a clock"),
        (RANGED, "speed,angle", [SPEED, ANGLE], r"outside the range of the input 'x\[0\]'"),
        (BOTH, "angle,speed", [np.degrees(ANGLE), SPEED], "outside the range of the input 'angle'"),
    ],
)
def test_a_contradicted_guess_is_refused_and_listing_the_columns_overrides_it(log, inputs, headings, columns, message):
    path = log(headings, *columns)
    with pytest.raises(InputError, match=message):
        read_inputs(path, (), inputs, str)
    assert read_inputs(path, ["1", "2"][: len(inputs)], inputs, str).shape == (100, len(inputs))


def test_a_sweep_and_a_few_outliers_are_inputs_like_any_other(log):
    told, spiked = [], np.where(ROW < 3, 99, SPEED)
    assert len(read_inputs(log("a,b", np.linspace(-1, 1, 100), spiked), (), RANGED, told.append)) == 100
    assert "3% of its rows are outside" in told[0]


def test_names_come_from_tensors_and_from_labels(log):
    nodes = [make_node("Sub", ["angle", "speed"], ["y"])]
    tensors, path = model_of(nodes, {"angle": [1, 1], "speed": [1, 1]}), log("speed,angle", SPEED, ANGLE)
    for model, ranges in (tensors, None), (mlp([2, 1]), {"x": {"labels": ["angle", "speed"]}}):
        np.testing.assert_allclose(prepare(model, Options(data=path, ranges=ranges)).recorded[:, 0], ANGLE)
    with pytest.raises(InputError, match="named like the input 'v'"):
        prepare(tensors, Options(data=path, ranges={"angle": {"labels": ["theta"]}, "speed": {"labels": ["v"]}}))


def test_data_that_says_nothing_of_an_input_does_not_calibrate(log):
    path = log("a,b", ANGLE, 0 * SPEED)
    with pytest.raises(InputError, match=r"'x\[1\]' is 0 in every row"):
        prepare(mlp([2, 1]), Options(data=path))
    assert prepare(mlp([2, 1]), Options(data=path, ranges={"x": LIMITS})).recorded.shape == (100, 2)
    with pytest.raises(InputError, match="wholly outside"):
        prepare(mlp([2, 1]), Options(data=np.column_stack([ANGLE + 5, SPEED]), ranges={"x": LIMITS}))


def test_compile_and_verify_tell_the_columns(log, tmp_path):
    told, path = [], log("a,b", ANGLE, SPEED)
    compile_model(mlp([2, 1]), tmp_path / "out", data=path, target="generic", progress=told.append)
    verify(tmp_path / "out", data=path, progress=told.append)
    assert sum("column 2 'b' -> x[1]" in line for line in told) == 2
    with pytest.raises(InputError, match="outside the range"):
        verify(tmp_path / "out", data=log("b,a", SPEED, ANGLE))


def tensor(name, *shape):
    return inputs_of_signals([Signal(name, shape, "input")])


@pytest.mark.parametrize(
    ("inputs", "listed", "first_row"),
    [
        (tensor("x", 1, 3, 2), (), np.c_[ANGLE, SPEED][:3].ravel()),
        (tensor("x", 1, 2, 3), (), [*ANGLE[:3], *SPEED[:3]]),
        (tensor("x", 1, 3, 1) + tensor("v", 1, 1), (), [*ANGLE[:3], SPEED[2]]),
        (tensor("x", 1, 3), ["b"], SPEED[:3]),
    ],
)
def test_a_window_slides_over_a_time_series_but_not_over_its_gaps(log, inputs, listed, first_row):
    rows = read_inputs(log("time,a,b", ROW + 9 * (ROW > 50), ANGLE, SPEED), listed, inputs, str)
    np.testing.assert_allclose(rows[0], first_row)
    assert len(rows) == 100 - 2 * 2


@pytest.mark.parametrize(
    ("inputs", "message"),
    [(tensor("x", 1, 2, 2), "which axis"), (tensor("x", 1, 200, 2), "longer log"), (tensor("x", 1, 6), "not clear")],
)
def test_a_window_is_not_guessed(log, inputs, message):
    with pytest.raises(InputError, match=message):
        read_inputs(log("a,b", ANGLE, SPEED), (), inputs, str)


def test_skipping_windows_keeps_the_extremes(log, monkeypatch):
    monkeypatch.setattr(series, "MOST_CELLS", 50)
    rows = read_inputs(log("a", np.where(ROW == 41, 9, ANGLE)), (), tensor("x", 1, 5, 1), str)
    assert len(rows) < 30 and rows.max(axis=0).tolist() == [9] * 5


def test_compile_and_verify_slide_a_window(log, tmp_path):
    model = model_of([make_node("ReduceMean", ["x"], ["y"], axes=[1], keepdims=0)], {"x": [1, 20, 2]})
    path, told = log("a,b", ANGLE, SPEED), []
    compile_model(model, tmp_path / "build", data=path, target="generic", progress=told.append)
    verify(tmp_path / "build", data=path, progress=told.append)
    assert sum("81 rows" in line for line in told) == 2


def test_interleaved_rows_are_paired_by_time(log):
    path = log("time [s],angle,speed", ROW // 2, np.where(ROW % 2, np.nan, ANGLE), np.where(ROW % 2, SPEED, np.nan))
    np.testing.assert_allclose(read_inputs(path, (), NAMED, str), np.c_[ANGLE[::2], SPEED[1::2]])
