from dataclasses import replace

import numpy as np
import pytest
from scipy.signal import lfilter

from trimtab.runtime.logs.log import Log
from trimtab.train.identification import linear
from trimtab.train.identification.dataset import gather
from trimtab.train.identification.gru import gru
from trimtab.train.identification.networks import SHARP, add_units
from trimtab.train.identification.segments import NOTHING, for_scoring, for_training
from trimtab.train.identification.simulation_error import evaluate, train

NO_DELAY = np.zeros(1, dtype=np.int64)


def dataset(noise=0.0, rows=400):
    random = np.random.default_rng(0)
    u = random.standard_normal(rows)
    y = lfilter([0, 0.3, 0.2], [1, -1.5, 0.7], u) + noise * random.standard_normal(rows)
    return gather([Log.from_columns({"u": u, "y": y})], ["u"], ["y"])


@pytest.mark.parametrize("kind", ["narx", "state-space", "gru"])
def test_jacobian_matches_finite_differences(kind):
    data, random = dataset(noise=0.1), np.random.default_rng(1)
    segments = for_training(data, NOTHING, 12, 100, random)
    if kind == "gru":
        model = gru(data, 2, random)
    else:
        start = linear.arx if kind == "narx" else linear.subspace
        model = add_units(start(data, data.records, 2, NO_DELAY), 3, SHARP, segments, random)
    # Tight limits bring the clips into play.
    limits = np.clip(model.state_limits, -1.2, 1.2)
    nudged = model.parameters + 0.03 * random.standard_normal(len(model.parameters))
    model = replace(model, parameters=nudged, state_limits=limits)

    def outputs(change):
        return replace(model, parameters=model.parameters + change).run(segments).outputs[segments.scored].ravel()

    expected = [(outputs(step) - outputs(-step)) / 2e-7 for step in 1e-7 * np.eye(len(model.parameters))]
    slopes = evaluate(model, segments).jacobian(np.ones(1))
    np.testing.assert_allclose(slopes.T, expected, atol=1e-5)


def test_free_run_training_removes_the_bias_of_least_squares():
    data = dataset(noise=0.5, rows=2000)
    start = linear.arx(data, data.records, 2, NO_DELAY)
    trained = train(start, for_training(data, NOTHING, 100, 2500, np.random.default_rng(0)), 0.0, 30)
    whole = for_scoring(data, slice(0, len(data)), len(data), len(data))
    truth = dataset(rows=2000).outputs

    def error(model):
        difference = data.outputs.physical(model.run(whole).outputs) - truth.physical(truth.values)[whole.rows]
        return np.sqrt(np.mean(difference[whole.scored] ** 2))

    assert error(trained) < 0.07 < 0.4 < error(start)


def test_held_out_outputs_neither_prime_nor_score_training():
    segments = for_training(dataset(), slice(130, 200), 200, 3000, np.random.default_rng(0))
    used = set(segments.rows[segments.primed | segments.scored].tolist())
    assert used == set(range(130)) | set(range(200, 400))


@pytest.mark.parametrize("delay", [17, 70])
def test_dead_time_is_found(delay):
    random = np.random.default_rng(0)
    u = random.standard_normal((600, 2))
    y = lfilter([1], [1, -0.8], np.roll(u[:, 0], delay) + u[:, 1]) + 0.05 * random.standard_normal(600)
    data = gather([Log.from_columns({"a": u[:, 0], "b": u[:, 1], "y": y})], ["a", "b"], ["y"])
    late, prompt = linear.find_dead_times(data, np.zeros(2, int))
    assert (delay - 2 <= late <= delay, prompt) == (True, 0)
