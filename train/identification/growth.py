"""Growing a tanh layer a few units at a time, each the most useful of many that are tried."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from .cross_validation import Fold, Stage
from .dataset import Array
from .model import Model
from .networks import NarxWiring, network_of, seen_features, with_units
from .segments import Segments
from .simulation_error import affordable_iterations, anchored, evaluate, penalties, train

_WIDTHS = (1, 2, 3, 4, 6, 8, 12, 16)
_TRIED_WEIGHTS = 240  # in the readouts of the units that are tried at once
_GENTLE = (0.4, 2.5)  # the spread of a unit's sum
_ABRUPT = (4.0, 16.0, 64.0)  # for dry friction, which switches where an output's rate is zero
_READOUT_FREEDOM = 3.0
_DECAY = 1.0  # divided by the scored rows
_ITERATIONS = 30


def grow(
    linear: Model, fold: Fold, most: int, affine: bool, effort: float, random: np.random.Generator
) -> Iterator[Stage]:
    """Ever wider models, up to `most` units. If `affine`, the units see only the state, and the inputs act linearly.

    Long free runs have many local minima, so they only finish each model.
    """
    segments = fold.usual if fold.training.runs_free else fold.training
    decay = _DECAY / segments.scored.sum()
    model = replace(anchored(linear, segments), work=0.0)
    for width in sorted({min(width, most) for width in _WIDTHS}):
        hidden, spread = _proposals(model, segments, affine, random)
        chosen = _most_useful(model, hidden, segments, decay, width - network_of(model).units)
        model = with_units(model, hidden[:, chosen], spread[:, chosen], _READOUT_FREEDOM, segments)
        iterations = affordable_iterations(model, segments, _ITERATIONS, effort)
        model = train(model, segments, decay, iterations, tolerance=5e-4)
        finished = model if segments is fold.training else train(model, fold.training, decay, iterations // 2)
        model = replace(model, work=finished.work)
        yield Stage(finished, decay)


def _proposals(model: Model, segments: Segments, affine: bool, random: np.random.Generator) -> tuple[Array, Array]:
    """Hidden weights of units that each see one, two or all of the features, and how far decay lets them move."""
    wiring = network_of(model).wiring
    features = np.hstack([model.run(segments).states[segments.scored], segments.inputs(model.taps)[segments.scored]])
    deviation = np.maximum(features.std(axis=0), 1e-3)[:, None]
    count = int(np.clip(_TRIED_WEIGHTS // wiring.results, 12, 60))
    directions = np.zeros((len(deviation), count))
    visible = seen_features(model)
    visible[wiring.states : -1] = not affine
    seen = np.flatnonzero(visible[:-1])
    for unit, direction in enumerate(directions.T):
        used = random.permutation(seen)[: (1, 2, len(seen))[unit % 3]]
        direction[used] = random.standard_normal(len(used))
    sharpness = random.permutation(np.geomspace(*_GENTLE, count))
    weights = directions / deviation
    weights *= sharpness / np.maximum((features @ weights).std(axis=0), 0.1 * np.linalg.norm(directions, axis=0))
    biases = -np.vecdot(features[random.integers(len(features), size=count)], weights.T)

    rates = range(wiring.results, min(2 * wiring.results, wiring.states)) if isinstance(wiring, NarxWiring) else ()
    abrupt = [np.eye(len(deviation))[:, [rate]] * _ABRUPT / deviation for rate in rates]
    weights = np.hstack([weights, *abrupt])
    biases = np.pad(biases, (0, weights.shape[1] - count))
    spread = np.vstack([np.maximum(np.abs(weights), 1 / deviation), 1 + np.abs(biases)])
    return np.vstack([weights, biases]), visible[:, None] * spread


@np.errstate(all="ignore")
def _most_useful(model: Model, hidden: Array, segments: Segments, decay: float, count: int) -> list[int]:
    """The units whose readouts would lower the cost most in a Gauss-Newton step, each given those before it."""
    wide = with_units(model, hidden, 0 * hidden, _READOUT_FREEDOM, segments)
    point = evaluate(wide, segments)
    derivatives = np.nan_to_num(point.jacobian(point.importance))
    decays = penalties(wide, segments, decay)
    descent = (point.importance * point.residuals.values).ravel() @ derivatives
    descent -= decays * (wide.parameters - wide.anchor)[wide.free]
    curvature = derivatives.T @ derivatives
    curvature += np.diag(decays + 1e-10 * np.diag(curvature))
    last = int(wide.free[: len(wide.weights)].sum())
    results = network_of(model).wiring.results
    readouts = np.arange(last - hidden.shape[1] * results, last).reshape(-1, results)

    chosen: list[int] = []
    taken = np.setdiff1d(np.arange(len(descent)), readouts)
    for _ in range(count):
        # What the weights already taken can do is eliminated from the normal equations.
        solved = np.linalg.solve(curvature[np.ix_(taken, taken)], curvature[taken])
        descent, curvature = descent - descent[taken] @ solved, curvature - curvature[:, taken] @ solved
        blocks = curvature[readouts[:, :, None], readouts[:, None]]
        gains = np.vecdot(descent[readouts], (np.linalg.pinv(blocks) @ descent[readouts, None])[..., 0])
        gains[chosen] = -np.inf
        chosen.append(int(np.argmax(np.nan_to_num(gains))))
        taken = readouts[chosen[-1]]
    return chosen
