import numpy as np
import pytest

import trimtab.codegen as tt
from trimtab.blocks.control.dither import dither
from trimtab.pipeline import compile_model
from trimtab.runtime.runners import ReferenceRunner

U = tt.input("u", 4, low=0, high=1)


def test_steps_are_held_independent_and_fade():
    host = compile_model(dither(U, 0.2, hold=3, fade=3000), target="cortex-m0plus").host()
    steps = host.step(np.full((3100, 4), 0.5)) - 0.5
    signs = np.sign(steps[:2700]).reshape(900, 3, 4)
    np.testing.assert_allclose(np.abs(steps).T, [0.2 * np.maximum(1 - np.arange(3100) / 3000, 0)] * 4, atol=2e-4)
    assert np.all(signs == signs[:, :1])
    np.testing.assert_allclose(signs[:, 0].T @ signs[:, 0] / 900, np.eye(4), atol=0.12)


def test_balanced_steps_keep_the_sum_and_the_range():
    runner = ReferenceRunner(dither(U, 0.2, hold=1, balanced=True))
    inside, at_the_edge = runner.step(np.full((50, 4), 0.5)), runner.step(np.zeros((50, 4)))
    np.testing.assert_allclose(inside.sum(axis=1), 2)
    assert inside.std() > 0.1 and at_the_edge.min() == 0


def test_bad_settings_are_refused():
    with pytest.raises(tt.InputError):
        dither(U, 0.1, hold=0)
