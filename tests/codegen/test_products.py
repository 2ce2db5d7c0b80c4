import numpy as np
import pytest

import trimtab.codegen as tt
from trimtab.codegen.ir import operations as op
from trimtab.codegen.ir.graph import schedule
from trimtab.codegen.lir.statements import Assign, flattened
from trimtab.codegen.passes.simplify import simplify
from trimtab.pipeline import compile_model

SIZES = np.geomspace(1e-3, 1e3, 6)


def product_of(left, right):
    a = tt.input("a", (4, 6), low=np.broadcast_to(left[0], (4, 6)), high=np.broadcast_to(left[1], (4, 6)))
    b = tt.input("b", (6, 3), low=np.broadcast_to(right[0], (6, 3)), high=np.broadcast_to(right[1], (6, 3)))
    return compile_model(tt.program([a, b], {"c": a @ b}), target="generic", precision="int32")


@pytest.mark.parametrize(
    ("left", "right", "fast"),
    [
        ((-1, 2), (0, 5), True),
        ((-SIZES, SIZES), (-1 / SIZES[:, None], 2 / SIZES[:, None]), True),  # each column in its own units
        ((1e3, 1e3 + 1), (1e3, 1e3 + 1), False),  # where dropping the offsets would cost ten bits
    ],
)
def test_a_product_of_run_time_matrices_is_numpys_at_one_multiplication_a_term(left, right, fast):
    build = product_of(left, right)
    rows = np.random.default_rng(0).uniform(*build.program.step.box, (50, 42)).astype(np.float32)
    expected = (rows[:, :24].astype(float).reshape(-1, 4, 6) @ rows[:, 24:].reshape(-1, 6, 3)).reshape(50, -1)
    assert np.abs(build.host().step(rows) - expected).max() < 1e-6 * np.abs(expected).max()
    (total,) = (s for s in flattened(build.lowered.functions["step"].body) if isinstance(s, Assign) and s.reduce)
    assert (sum(expr.op.startswith("multiply") for expr in schedule([total.value])) == 1) == fast


def test_a_sum_skips_the_terms_that_are_multiplied_by_zero():
    x, mask = tt.input("x", (3, 5), low=-1, high=1), np.array([[0, 2, 0, 0, 3], [0, 0, 0, 0, 0], [4, 0, 0, 0, 0]])
    program = tt.program([x], {"y": tt.sum(x * mask, -1)})
    assert [node.size for node in simplify(program).step.nodes if node.operation is op.MULTIPLY] == [6]
    values = np.linspace(-1, 1, 15)
    outputs = compile_model(program, target="generic").host().step(values)
    np.testing.assert_allclose(outputs, (values.reshape(3, 5) * mask).sum(axis=1), atol=1e-3)


def test_a_temporary_takes_the_place_of_one_that_it_uses_up():
    x = tt.input("x", 200, low=-1, high=1)
    first = tt.tanh(x)
    second = tt.tanh(first / (1 + tt.max(abs(first))))
    build = compile_model(tt.program([x], {"y": second - tt.max(second)}), target="generic", precision="int32")
    assert build.report["costs"]["ram"] < 1.5 * 4 * 200


def test_a_large_product_is_made_a_row_at_a_time():
    a, b = tt.input("a", (2, 30, 24), low=-1, high=1), tt.input("b", (2, 24, 26), low=-1, high=1)
    product = a @ b
    assert max(node.size for node in schedule([product.node])) == product.size
    left, right = (np.random.default_rng(0).uniform(-1, 1, value.shape) for value in (a, b))
    np.testing.assert_allclose(tt.evaluator([a, b], product)(np.append(left, right)), left @ right, atol=1e-12)
