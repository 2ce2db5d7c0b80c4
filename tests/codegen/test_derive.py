import numpy as np
import pytest
from random_programs import random_program

from trimtab.codegen.derive import pull_back
from trimtab.codegen.operations import concat, constant
from trimtab.codegen.programs import Entry, Signal
from trimtab.codegen.reference import Evaluator
from trimtab.codegen.unroll import unrolled


@pytest.mark.parametrize("seed", range(30))
def test_derivatives_match_finite_differences(seed):
    program, rng = random_program(3000 + seed), np.random.default_rng(seed)
    step = unrolled(program.step)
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
