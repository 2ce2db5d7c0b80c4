"""A program whose step is a long loop is measured through its C."""

import numpy as np
from support import analysed, lowered_to

import trimtab.codegen as tt
from trimtab.pipeline.accuracy import trial


def test_the_c_measures_what_the_exact_reference_does(monkeypatch):
    x, start = tt.input("x", 2, low=-1, high=1), tt.input("start", 2, low=-1, high=1)
    held = tt.state("held", 2, low=-2, high=2)
    (point,), _ = tt.loop(3, lambda _, carried: ([0.7 * carried[0] + 0.2 * tt.tanh(x)], []), [held])
    program = tt.program([x], {"y": point}, {held: point}, preset=tt.entry([start], updates={held: start}))
    analysis = analysed(program, horizon=10)
    test, lowered = trial.AccuracyTest(analysis, 10, None), lowered_to(analysis, "int16")
    exact = test.measure(lowered)
    monkeypatch.setattr(trial, "MAX_OPERATIONS", 0)
    monkeypatch.setattr(trial.Exact, "call", None)
    in_c = test.measure(lowered)
    assert (in_c.samples, in_c.saturated) == (exact.samples, exact.saturated)
    assert exact.relative.min() > 0
    np.testing.assert_array_equal(in_c.relative, exact.relative)
    np.testing.assert_array_equal(in_c.by_step, exact.by_step)
