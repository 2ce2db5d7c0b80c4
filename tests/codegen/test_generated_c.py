"""The C as a reviewer reads it. `pytest --update-golden` accepts a change to the files in tests/golden."""

import re
from functools import cache

import numpy as np
import pytest
from support import ROOT, STRICT, UNIT, analysed, lowered_to, mlp, on_host

import trimtab.codegen as tt
from trimtab import blocks
from trimtab.codegen.emit import emit
from trimtab.codegen.lir.constants import Constants
from trimtab.pipeline.checks.test_vectors import exercise, first_difference

# Calibration settles these, and another machine's last bits could change them.
ENTRIES = re.compile(r"(?<= = \{)\n[^{}]*(?=\};)")
CALIBRATED = re.compile(r"(?<![\w.])(\d+\.\d+(e[-+]\d+)?f?|\d+e[-+]\d+f?|0x\w+|\d{3,}(?![\w\]]))|(?<=>> |r, )\d+")


def network():
    x = tt.input("x", 2, low=-1, high=1)
    with tt.named("hidden"):
        hidden = tt.tanh(x @ np.array([[0.5, -0.75, 1.25], [0.875, 0.375, -0.25]]) + [0.125, -0.25, 0.5])
    with tt.named("output"):
        return tt.program([x], {"y": hidden @ np.array([0.75, -0.5, 0.375])})


def predictive():
    level, valve = tt.input("level", low=-2, high=2), tt.input("valve", low=-1, high=1)
    model = tt.program([level, valve], {"next": 0.875 * level + 0.25 * valve})
    mpc = blocks.Mpc(command="valve", feedback={"level": "next"}, horizon=4, moves=2, change_penalty=1.0)
    return blocks.with_mpc(model, mpc)


GOLDEN = {
    "network": (network, "int16"),
    "learner": (lambda: blocks.with_learner(network(), blocks.Ekf(noise=0.01)), "float32"),
    "mpc": (predictive, "float32"),
}


@pytest.mark.parametrize("name", GOLDEN)
def test_the_c_is_as_it_was_last_reviewed(name, request):
    program, precision = GOLDEN[name]
    files = emit(lowered_to(analysed(program()), precision, "cortex-m3"), name, release="RELEASE")
    source = files[f"{name}.c"]
    text = files[f"{name}.h"] + "\n" + source[source.index("\nstatic const ") :]  # what comes before is boilerplate
    text, path = CALIBRATED.sub("#", ENTRIES.sub(" ... ", text)), ROOT / "tests/golden" / f"{name}.txt"
    if request.config.getoption("--update-golden"):
        path.write_text(text)
    assert text == path.read_text()


@cache
def learner():
    return analysed(blocks.with_learner(tt.read_onnx(mlp([3, 16, 16, 1], "Relu"), ranges=UNIT), blocks.Ekf()))


@pytest.mark.parametrize("target", ["cortex-m4f", "cortex-m0plus"])
def test_a_learner_runs_each_stage_once_and_stores_no_bound_or_scale_for_each_weight(target):
    lowered = lowered_to(learner(), "int16", target)
    calls = re.findall(r"^ +(?:\*status \|= )?net_(?:learn_|(?=kalman))(\w+)\(", emit(lowered, "net")["net.c"], re.M)
    wanted = ["forward_pass", "evidence", "jacobian", "kalman_update", "store_weights"]
    assert [call for call in calls if call in wanted] == wanted and not any("_part_" in call for call in calls)
    long = [table.name for table in Constants(lowered).tables if table.size in (16 * 16, 16 * 17)]
    # Where the last block of rows is short, the working copy's layout takes a table too.
    assert [name for name in long if name != "working_weights_fc2 positions"] == ["weights_fc2 initial"]


def test_awkward_names_stay_apart_and_stay_text():
    x, value = tt.input("x", 2, low=-1, high=1), 0
    states = [tt.state(name, low=-1, high=1) for name in ("a b", "a-b", "*/", "int")]
    for name in "banks", "int16", "*/ #error", "\N{GREEK SMALL LETTER ALPHA}":
        with tt.named(name):
            value = tt.tanh((x + value) @ np.array([[0.5, 0.25], [-0.25, 0.75]]))
    entries = {name: tt.entry([x], updates={states[0]: x[0]}) for name in ("step_banks", "weights")}
    program = tt.program([x], {"y": value + sum(states)}, dict.fromkeys(states, x[1]), **entries)
    lowered = lowered_to(analysed(blocks.with_learner(program, blocks.Momentum())), "int16")
    assert first_difference(on_host(lowered, *STRICT), exercise(lowered, 0)) is None
