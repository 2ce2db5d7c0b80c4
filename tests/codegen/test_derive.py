import numpy as np
import pytest
from hypothesis import given
from random_programs import recipes

import trimtab.codegen as tt
from trimtab.blocks import Unknown, with_estimator
from trimtab.codegen.ir.entries import Entry, Signal
from trimtab.codegen.ir.interpreter import Evaluator
from trimtab.codegen.ir.operations import concat, constant
from trimtab.codegen.passes.autodiff import pull_back
from trimtab.pipeline import compile_model


@pytest.mark.parametrize("batch", range(10))
@given(recipes())
def test_derivatives_match_finite_differences(batch, recipe):
    program, rng = recipe.program(), np.random.default_rng(recipe.seed)
    step = program.step
    output, box = concat(list(step.outputs.values())), step.box
    weights, point = rng.normal(size=output.size), rng.uniform(*box)
    state = {node: rng.uniform(-0.4, 0.4, (1, node.size)) for node in program.states}
    (gradient,) = pull_back(output, constant(weights), step.inputs)
    derived = Evaluator(Entry(step.inputs, {Signal("slope", (gradient.size,), "output"): gradient}))(
        point[None], state
    )[0]
    nudges = np.diag(1e-6 * box.radius)
    above, below = (Evaluator(program.step)(point + sign * nudges, state)[0] @ weights for sign in (1, -1))
    np.testing.assert_allclose(derived[0] * box.radius, (above - below) / 2e-6, rtol=1e-5, atol=1e-6)


def nested_loops(x):
    def outer(turn, carried):
        gain = turn.rows(x)
        (inner,), (rows,) = tt.loop(2, lambda t, c: ([tt.sin(c[0] * gain) + t.rows(x, 2, -1)], [c[0]]), carried)
        (fixed,), _ = tt.loop(2, lambda _, c: ([c[0] * turn.rows([0.5, 1.0, 2.0])], []), [1.0])
        return [inner * fixed], [tt.sum(rows)]

    (last,), (sums,) = tt.loop(3, outer, [x[3]])
    return tt.concatenate([last[None], sums])


def indexed(x):
    index = tt.argmax(x)
    (case,) = tt.switch(x[0] > 0, [lambda: [x[1] * x[2]], lambda: [tt.tanh(x[3])]])
    return tt.with_row(x * x, index, tt.row(tt.sin(x), 3 - index) * case)


def finite_differences(x, y, point):
    evaluate = Evaluator(tt.entry([x], {"y": y}))
    above, below = (evaluate(point + sign * 1e-6 * np.eye(x.size), {})[0] for sign in (1, -1))
    return (above - below).T / 2e-6


X, POINT = tt.input("x", 4, low=-1, high=1), np.array([0.3, -0.6, 0.8, 0.1])


@pytest.mark.parametrize("function", [nested_loops, indexed])
def test_jacobians_pass_through_loops_and_indices_in_the_c(function):
    y = function(X)
    program = tt.program([X], {"all": tt.jacobian(y, X), "some": tt.jacobian(y, tt.stack([X[2], X[0]]))})
    expected = finite_differences(X, y, POINT)
    derived = compile_model(program, precision="float32").host().step(POINT)
    np.testing.assert_allclose(derived, np.append(expected, expected[:, [2, 0]]), atol=1e-4)


@pytest.mark.parametrize(("first", "stride"), [(0, 1), (3, -1)])
def test_a_jacobian_inside_a_loop_follows_its_window(first, stride):
    _, (values,) = tt.loop(3, lambda turn, _: ([], [turn.rows(X, first, stride) ** 3]))
    _, (rows,) = tt.loop(3, lambda turn, _: ([], [tt.jacobian(turn.rows(X, first, stride) ** 3, X)]))
    derived = compile_model(tt.program([X], {"rows": rows}), precision="int32").host().step(POINT)
    np.testing.assert_allclose(derived, finite_differences(X, values, POINT).ravel(), atol=1e-4)


def test_what_has_no_derivative_is_named():
    update = with_estimator(tt.program([X], {"y": X}), {"x": Unknown(drift=1)}, {"x": 1}).entries["update"]
    with pytest.raises(tt.InputError, match="the operation 'kalman' in 'update'"):
        pull_back(next(iter(update.outputs.values())), constant(1, 4), update.inputs)
    with pytest.raises(tt.InputError, match="constant"):
        tt.jacobian(X, 0 * X)
