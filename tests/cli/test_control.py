"""`trimtab control`, its report, and flights of its folder. The slow tests share one design."""

import contextlib
import io
import json
import shutil
from dataclasses import replace
from pathlib import Path

import control
import numpy as np
import onnx
import pytest
from support import needs

import trimtab.codegen as tt
from trimtab.cli import app
from trimtab.codegen import InputError
from trimtab.pipeline import Build, fly
from trimtab.runtime import read_log

POLE, SAMPLE_TIME, DELAY = 0.9, 0.5, 2
LEVEL, VALVE, FEED = "level */ $a^$", "<b>valve, 1", "=feed"


def tank(sample_time=SAMPLE_TIME):
    u = tt.input("u", 2, low=[0, -1], high=[10, 1], units=["%", "l/s"], labels=[VALVE, FEED])
    x = tt.state("x", 1, initial=10, low=-5, high=25)
    level = tt.Signal.checked("y", 1, "output", -5, 25, ["cm"], [LEVEL])
    program = tt.program([u], {level: x}, updates={x: POLE * x + (1 - POLE) * (2 * u[0] + u[1])})
    return tt.to_onnx(replace(program, sample_time=sample_time))


class Tank:
    """The same equation, with a valve of any strength."""

    sample_time = SAMPLE_TIME

    def __init__(self, level, strength=2.0):
        self.truth, self.strength = np.array([level]), strength

    def measure(self):
        return np.append(self.truth, 0)

    def step(self, command):
        self.truth = POLE * self.truth + (1 - POLE) * self.strength * command
        return self.measure()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("gone.onnx -o out", "cannot read 'gone.onnx'"),
        ("m.onnx -o out", "has no state"),
        ("untimed.onnx -o out", "--sample-time"),
        ("tank.onnx -o tank.onnx", "is a file"),
        ("tank.onnx -o tank.onnx/out", "is a file"),
        ("tank.onnx -o . --name tank", "'tank.onnx' was not written by trimtab"),
        ("tank.onnx -o out --track depth", "no output 'depth'"),
        ("tank.onnx -o out --disturbances rain", "no input 'rain'"),
        ("tank.onnx -o out --limit =feed=0:1 --limit =feed=-1:0", "given twice"),
        ("tank.onnx -o out --limit =feed=nan:1", "must be finite"),
        ("tank.onnx -o out --limit =feed=1", "NAME=LOW:HIGH"),
        ("tank.onnx -o out --rate =feed=inf", "positive and finite"),
        ("tank.onnx -o out --law lqr", "there is no law 'lqr'"),
    ],
)
def test_bad_input_is_refused_before_any_tuning(trimtab, arguments, cause):
    onnx.save(tank(), "tank.onnx")
    onnx.save(tank(None), "untimed.onnx")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    status, printed = trimtab("control", *arguments.split())
    assert (status, cause in printed, "Tuning" in printed) == (2, True, False), printed
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


@pytest.fixture(scope="module")
def design(tmp_path_factory):
    """The folder and what was printed. The plant's file is gone, so the folder stands alone."""
    root = tmp_path_factory.mktemp("control")
    onnx.save(tank(), root / "tank.onnx")
    options = ["--disturbances", FEED, "--limit", f"{VALVE}=1:9", "--rate", f"{VALVE}=4", "--delay", DELAY]
    arguments = ["control", root / "tank.onnx", "-o", root / "out", "--law", "pid", "--name", "tank", *options]
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert not app(list(map(str, arguments)), standalone_mode=False)
    (root / "tank.onnx").unlink()
    return root / "out", printed.getvalue()


@pytest.fixture
def folder(design):
    return design[0]


@pytest.fixture
def findings(folder):
    return json.loads((folder / "report.json").read_text(), parse_constant=pytest.fail)["control"]


@pytest.mark.slow
def test_summary_header_and_page_tell_firmware_the_same_and_keep_names_as_text(design):
    folder, printed = design
    order = f"{LEVEL}, {LEVEL} set point, {FEED}"
    page, header = (folder / "report.html").read_text(), (folder / "tank.h").read_text()
    assert order in printed and "tank_manual" in printed and "not the plant" in printed
    assert order in page and page.count("data:image/png") == 2 and VALVE not in page and "&lt;b&gt;valve" in page
    comments = " ".join(header.replace("\n *", "").split())
    assert "then the set points, then the measured disturbances" in comments and f"{DELAY} samples after" in comments
    assert "in place of tank_step" in comments and LEVEL not in header


@pytest.mark.slow
def test_the_reported_gain_margin_is_where_the_c_starts_to_oscillate(folder, findings):
    def grows(factor):
        flight = fly(folder, [10.0] + [10.001] * 150, Tank(10, 2 * factor), first_command=[5 / factor])
        return np.ptp(flight.outputs[-40:]) > np.ptp(flight.outputs[20:60])

    margin = findings["margins"]["gain_up"]
    assert margin > 1.5 and not grows(0.97 * margin) and grows(1.03 * margin)


@pytest.mark.slow
def test_the_reported_step_and_range_are_the_plants(folder, findings):
    (step,) = findings["steps"]
    flight = fly(folder, [step["from"]] + [step["to"]] * 100, Tank(step["from"]))
    moved = flight.outputs[1:, 0] - flight.outputs[0, 0]
    moved[0] = 0  # the rise is timed from here, whichever way it was rounded
    info = control.step_info(moved, flight.time[:-1], RiseTimeLimits=(0, 0.63))
    assert step["overshoot"] == pytest.approx(info["Overshoot"] / 100, abs=0.002)
    assert step["response"] == pytest.approx(info["RiseTime"])
    low, high = findings["set_points"][LEVEL]
    assert 1 <= low < 5 and 15 < high <= 19  # the valve's limits and the feed hold 1 to 19


@pytest.mark.slow
def test_simulate_flies_a_file_of_changes_on_the_model(trimtab, folder):
    Path("plan.csv").write_text(f"time (s),{LEVEL} (cm),{FEED}\n0,8,0\n5,14,\n40,,0.5\n80,14,0.5\n")
    status, printed = trimtab("simulate", folder, "plan.csv", "-o", "flight.csv")
    assert status == 0 and "warning" not in printed
    time, level, wanted, feed, valve = read_log("flight.csv").values.T
    assert np.array_equal(time, SAMPLE_TIME * np.arange(161))
    assert np.array_equal([wanted, feed], [np.where(time < 5, 8, 14), np.where(time < 40, 0, 0.5)])
    assert level[1:] == pytest.approx(POLE * level[:-1] + (1 - POLE) * (2 * valve + feed)[:-1], abs=1e-5)
    assert np.argmax(abs(valve - 4) > 1e-3) == 10 + DELAY and level[-1] == pytest.approx(14, abs=1e-3)
    assert valve.max() <= 9 + 1e-5 and abs(np.diff(valve)).max() <= 4 * SAMPLE_TIME + 1e-5

    assert trimtab("simulate", folder, "plan.csv", "-o", "noisy.csv", "--noise")[0] == 0
    assert 0 < abs(read_log("noisy.csv").values[:, 1] - level).max() < 0.5
    Path("far.csv").write_text("a,b\n24,0\n24,0\n")
    printed = trimtab("simulate", folder, "far.csv", "-o", "flight.csv", "--outputs", "a", "--inputs", "b")[1]
    assert "where the loop was checked" in printed and "cannot hold the first row" in printed


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (f"time,{LEVEL}\n0,8\n5,9\n", f"no column '{FEED}'"),
        (f"time,{LEVEL} (m),{FEED}\n0,8,0\n5,9,0\n", "where cm is expected"),
        (f"time,{LEVEL},{FEED}\n0,8,\n5,9,0\n", "no value at the start"),
        (f"time,{LEVEL},{FEED}\n0,8,0\n9,9,0\n7,9,0\n12,9,0\n", "runs backward"),
        (f"time (h),{LEVEL},{FEED}\n0,8,0\n900,9,0\n", "a flight takes"),
    ],
)
def test_a_bad_file_of_set_points_is_refused(trimtab, folder, text, cause):
    Path("plan.csv").write_text(text)
    status, printed = trimtab("simulate", folder, "plan.csv", "-o", "flight.csv")
    assert status == 2 and cause in printed and not Path("flight.csv").exists()


@pytest.mark.slow
def test_fly_takes_over_another_plant_without_a_bump(folder):
    flight = fly(folder, [9.0] * 20 + [11.0] * 150, Tank(9, strength=1.5), first_command=[6])
    assert flight.commands[: 20 + DELAY] == pytest.approx(6, abs=1e-4)
    assert abs(flight.errors[-1]) < 1e-3 and not flight.notes
    slower = Tank(9)
    slower.sample_time = 1.0
    with pytest.raises(InputError, match="steps every 1 s"):
        fly(folder, [9.0] * 5, slower)
    with pytest.raises(InputError, match="a column for each"):
        fly(folder, [9.0] * 5)


@pytest.mark.slow
@needs("qemu-system-arm")
def test_it_is_an_ordinary_build_folder(trimtab, folder):
    shutil.copytree(folder, "out")
    assert "not a plant" in trimtab("control", "out/tank.onnx", "-o", "again")[1]
    Path("plan.csv").write_text("a,b\n1,2\n")
    assert "is a controller" in trimtab("simulate", "out/tank.onnx", "plan.csv", "-o", "flight.csv")[1]
    assert trimtab("firmware", "out", "--run")[0] == 0
    assert trimtab("bench", "out")[0] == trimtab("verify", "out")[0] == 0

    plan = [[8, 0]] + [[12, 0.3]] * 60
    before = fly("out", plan)
    assert trimtab("compile", "out/tank.onnx", "-o", "out", "--target", "generic")[0] == 0
    build = Build.load("out")
    assert build.report["precision"] == "int32" and "in place of tank_step" in build.sources["tank.h"]
    assert Path("out/tank.onnx").read_bytes() == build.model and "compiled again" in Path("out/report.html").read_text()
    assert fly(build, plan).commands == pytest.approx(before.commands, abs=1e-3)
