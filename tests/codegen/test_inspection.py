"""What the builder offers to blocks."""

import re
from pathlib import Path

import numpy as np
import pytest

import trimtab.codegen as tt
from trimtab import blocks
from trimtab.blocks import Ekf, learning_entry
from trimtab.pipeline import compile_model


def learning_line():
    x, layer = tt.input("x", 1, low=-1, high=1), tt.AdaptiveLayer("line", [[0.5, 0.0]], prior_std=0.5)
    step = tt.entry([x], {tt.output("y", 1, low=-4, high=4): layer(x)})
    return tt.Program({"step": step, "learn": learning_entry(step, [layer], Ekf(noise=0.05, drift=0))})


@pytest.mark.parametrize("target", ["cortex-m4f", "cortex-m0plus"])
def test_a_called_learner_finds_the_ridge_regression(target):
    line, u, y = learning_line(), tt.input("u", 1, low=-1, high=1), tt.input("wanted", 1, low=-4, high=4)
    teach = tt.entry([u, y], updates=tt.call(line, [u, y], entry="learn")[1])
    device = compile_model(tt.program([u], tt.call(line, [u])[0], teach=teach), target=target).exact()
    rng = np.random.default_rng(0)
    points = rng.uniform(-1, 1, 30)
    samples = 0.8 * points - 0.1 + rng.normal(0, 0.05, 30)
    device.call("teach", np.column_stack([points, samples]))
    regressors = np.column_stack([points, np.ones(30)])
    change = np.linalg.solve(regressors.T @ regressors + 0.01 * np.eye(2), regressors.T @ (samples - 0.5 * points))
    np.testing.assert_allclose(device.step([[1.0], [0.0]])[:, 0], [0.5 + change.sum(), change[1]], atol=2e-3)


def test_a_program_can_be_taken_apart_and_rewired():
    u, level = tt.input("u", 2, low=-1, high=1), tt.state("level", 2, initial=1, low=0, high=3)
    step = tt.program([u], {"y": level * u}, {level: level + u}).step
    (y,) = tt.outputs_of(step).values()
    assert tt.inputs_of(step)[0] is u and level in tt.updates_of(step)
    assert set(tt.variables_of([y])) == {u, level}
    np.testing.assert_array_equal(tt.bounds([y])[0], [[-3, -3], [3, 3]])
    v = tt.input("v", low=0, high=1)
    (rewired,) = tt.outputs_of(tt.rewire(step, [v], {u: v * [1, -2]})).values()
    np.testing.assert_array_equal(tt.evaluator([v], rewired)(np.array([[0.5], [1]])), [[0.5, -1], [1, -2]])


def test_bad_input_is_refused():
    x, layer = tt.input("x", 2, low=-1, high=1), tt.AdaptiveLayer("layer", np.zeros((1, 3)))
    for make, message in [
        (lambda: (2 * x).range, "computed value"),
        (lambda: tt.bounds([tt.state("free")]), "declares no range"),
        (lambda: tt.substitute([x], {x: [1, 2, 3]}), "replacement has 3"),
        (lambda: tt.split(x, [x, x]), "take 4 values"),
        (lambda: tt.AdaptiveLayer("flat", [1, 2]), "a row for each output"),
        (lambda: layer(x[:1]), "takes 2 features"),
        (lambda: learning_entry(tt.entry([x], {"y": layer(x)}), [layer], Ekf()), "Give it a range"),
        (lambda: learning_entry(tt.entry([x], {tt.output("y", 2, low=0, high=1): x}), [layer], Ekf()), "depend"),
        (lambda: tt.call(learning_line(), [0, 0], {"line": x}, "learn"), "is learned"),
        (lambda: tt.Covariance(tt.Measurement((3,), (0,))).updated(x, [1]), "3 derivatives"),
    ]:
        with pytest.raises(tt.InputError, match=message):
            make()


def test_no_block_reaches_into_the_graph():
    """Import-linter sees the imports, but not the attributes."""
    sources = {path.name: path.read_text(encoding="utf-8") for path in Path(blocks.__file__).parent.rglob("*.py")}
    attribute = re.compile(r"(?<!\.graph)\.(nodes?|data|rewritten|roots)\b")  # an ONNX file's graph is not ours
    assert [name for name, text in sources.items() if attribute.search(text)] == []
