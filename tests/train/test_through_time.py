import numpy as np

import trimtab.codegen as tt
from trimtab.train.optimisation.sensitivity import Simulation


def simulation(truth):
    """The error is the gap between a small recurrent system and a copy of it that has the true weights."""
    push, weights = tt.input("push", low=-1, high=1), tt.state("weights", 3)
    ours, theirs = tt.state("ours", 2), tt.state("theirs", 2)
    updates = {x: tt.stack([x[1], tt.tanh(w[:2] @ x + w[2] * push)]) for x, w in ((ours, weights), (theirs, truth))}
    script = np.random.default_rng(0).uniform(-1, 1, (30, 50, 1))
    return Simulation(
        [push], script, updates, [ours[0] - theirs[0], 0.1 * (updates[ours] - updates[theirs])[1]], weights
    )


def test_the_jacobian_matches_finite_differences():
    loop, point = simulation(np.array([-0.3, 0.8, 0.5])), np.array([0.1, 0.4, -0.6])
    slopes = [(loop.errors(point + d) - loop.errors(point - d)) / 2e-6 for d in 1e-6 * np.eye(3)]
    np.testing.assert_allclose(loop.jacobian(point), np.stack(slopes, axis=-1), atol=1e-7)


def test_tuning_recovers_the_true_weights():
    truth = np.array([-0.3, 0.8, 0.5])
    np.testing.assert_allclose(simulation(truth).tuned(np.full(3, 0.1), 0.0, 30), truth, atol=1e-5)
