"""Defaults for the horizon, the change penalty and the observer's gain.

The last two are found by a search on the linearised loops, at each operating point: as the model has it, and with
more gain and delay than that.
"""

from __future__ import annotations

from functools import cache
from itertools import product

import numpy as np

from ....codegen import Array
from .design import Design
from .linear import Linear
from .observer import Correction

MORE_GAIN = 1.6  # with a sample more delay; a little over the 1.5 at which the loop must still settle
STEP, LOAD = 0.4, 0.15  # of a scaled reference and a scaled command
MOVE_PRICE = 0.25  # of the scaled error
CHANGED_WEIGHT = 0.3
MAX_NOISE = 0.036  # of a scaled command's RMS change in a sample
MAX_TIME_SCALE = 1000
MIN_HORIZON, MAX_CURVED_HORIZON, MAX_LINEAR_UNKNOWNS = 8, 24, 400
CURVED_MOVES, CURVED_UNKNOWNS = 4, 32
PLAIN_OFFSET_GAIN = 0.1
GRIDS = (-2.5, -1.0, 0.5, 2.0, 4.0), (-5.0, -3.0, -1.0, 1.0, 3.0), (-3.0, 0.0)
SEARCHED = (-3.5, 7.0), (-9.0, 5.0), (-6.0, 3.0)
DIVERGED = 1e20  # the cost of a loop that does, times its rate of growth


def tuned(design: Design) -> Design:
    """A fit plans on one linearisation if that holds every operating point, at a small part of the cycles."""
    problem = design.problem
    if design.mpc.linear is None and design.curved and problem.fitted and not problem.learns:
        score, straight = _completed(design.changed(linear=True))
        if score < np.log(DIVERGED):
            return straight
    return _completed(design)[1]


def _completed(design: Design) -> tuple[float, Design]:
    mpc, problem = design.mpc, design.problem
    count, rise = problem.command.size, _rise_time(design)
    if design.linear:
        horizon = mpc.horizon or int(np.clip(3 * rise, 2 * MIN_HORIZON, MAX_LINEAR_UNKNOWNS // count))
    else:
        horizon = mpc.horizon or int(np.clip(rise, MIN_HORIZON, MAX_CURVED_HORIZON))
    horizon = max(horizon, mpc.moves or 1, mpc.checks or 1)
    shape = {"horizon": horizon, "moves": mpc.moves, "checks": mpc.checks}
    if mpc.moves is None and design.linear:
        shape |= {"moves": horizon, "checks": mpc.checks or min(horizon, MIN_HORIZON)}
    elif mpc.moves is None:
        shape["moves"] = min(horizon, CURVED_MOVES, max(1, CURVED_UNKNOWNS // count))
    design = design.changed(**shape, weights=problem.all_weights, linear=design.linear, terminal=design.has_terminal)
    if mpc.change_penalty is not None and (problem.learns or not len(problem.sensed)):
        offset_gain = PLAIN_OFFSET_GAIN if mpc.offset_gain is None else mpc.offset_gain
        design = design.changed(offset_gain=offset_gain)
        if not len(problem.sensed) or len(problem.fed_back):
            return 0.0, design.changed(measurement_gain=mpc.measurement_gain or 1.0)
    # A design for the liveliest of the models is often safer than one for the centre.
    gains = [design.equilibria.liveliness(model) for model in design.models]
    liveliest = int(np.argmax(gains))
    others = [design.around(liveliest)] if gains[liveliest] > 1.3 * gains[0] else []
    return min((_searched(each, rise) for each in (design, *others)), key=lambda found: found[0])


def _rise_time(design: Design) -> int:
    """The samples until a step of the commands has moved the outputs for good."""
    problem = design.problem
    response = design.models[0].part(problem.command.size, np.union1d(problem.tracked, problem.limited))
    sizes = np.linalg.norm(response.step_response(MAX_TIME_SCALE), axis=-1)
    return int(np.flatnonzero((sizes <= np.minimum(0.63 * sizes[-1], 1) - 1e-9).any(axis=1)).max(initial=0)) + 2


def _searched(design: Design, rise: int) -> tuple[float, Design]:
    """The least score, and its design: from a grid, and then by ever finer steps.

    A point is the penalty's exponent, the measurement gain's logit, and the logit of the offset gain's share of that.
    """
    mpc, problem = design.mpc, design.problem
    # With a terminal cost and every move free, the law without limits is the same for any horizon.
    shortest = {"horizon": 1, "moves": 1, "checks": 1} if mpc.terminal and mpc.moves == mpc.horizon else {}
    trial = design.changed(aggressiveness=1.0, preview=False, **shortest)
    planned_on = design.models[:1] if design.linear else design.models
    programs = [trial.condensed(model) for model in planned_on]
    trial.terminal  # noqa: B018  # once, for all the copies
    usual = np.mean((problem.weights * problem.unit**2)[problem.tracked]) / problem.limits.radius**2

    def penalty(exponent: float) -> dict[str, object]:
        return {"change_penalty": tuple((10**exponent * usual).tolist())} if mpc.change_penalty is None else {}

    def gains(logit: float, share: float) -> dict[str, object]:
        fraction = mpc.measurement_gain or float(1 / (1 + 2**-logit))
        offset_gain = float(fraction / (1 + 2**-share)) if mpc.offset_gain is None else mpc.offset_gain
        return {"measurement_gain": fraction, "offset_gain": offset_gain}

    @cache
    def laws(exponent: float) -> list[Array]:
        each = trial.changed(**penalty(exponent))
        best = (p.unconstrained(p.residuals(each.cost, each.terminal, each.root))[0] for p in programs)
        return [knots[: problem.command.size] for knots in best]

    @cache
    def corrections(logit: float, share: float) -> tuple[Correction, Correction]:
        return trial.changed(**gains(logit, share)).corrections

    @cache
    def score(point: tuple[float, ...]) -> float:
        costs = []
        for k, plant in enumerate(design.models):
            own = k % len(planned_on)
            controller = planned_on[own], laws(point[0])[own], corrections(*point[1:])
            nominal, noise = _flown(design, plant, *controller, rise, changed=False)
            if nominal >= DIVERGED:
                return float(np.log(nominal) + len(design.models) - k)
            changed = _flown(design, plant, *controller, rise, changed=True)[0]
            costs.append(np.log(nominal) + CHANGED_WEIGHT * np.log(changed) + 10 * np.log(max(noise / MAX_NOISE, 1)))
        return float(np.mean(costs) + np.max(costs)) / 2

    given = mpc.change_penalty, mpc.measurement_gain, mpc.offset_gain
    grids = [grid if value is None else (0.0,) for grid, value in zip(GRIDS, given, strict=True)]
    best = min(product(*grids), key=score)
    steps = np.array(
        [step for step in product(*([-1, 0, 1] if len(g) > 1 else [0] for g in grids)) if np.abs(step).sum() < 3]
    )
    for size in 1, 0.5, 0.5, 0.25:
        nearby = np.clip(best + size * steps, *np.transpose(SEARCHED))
        best = min(map(tuple, nearby.tolist()), key=score)
    return score(best), design.changed(**penalty(best[0]), **gains(*best[1:]))


def _flown(
    design: Design,
    plant: Linear,
    model: Linear,
    law: Array,
    corrections: tuple[Correction, Correction],
    rise: int,
    changed: bool,
) -> tuple[float, float]:
    """The summed errors and priced moves after each step and load, and the worst command's RMS move from noise."""
    problem, observer, delay = design.problem, design.observer, design.mpc.delay
    count, tracked, (states, offsets) = problem.command.size, problem.tracked, observer.on_state.shape
    sizes = [states, states + offsets, (delay + 2) * count, len(tracked), count, problem.sensors]
    width, order = sum(sizes), sum(sizes[:3])
    x, estimate, line, reference, load, noise = np.vsplit(np.eye(width), np.cumsum(sizes)[:-1])
    issued = line.reshape(delay + 2, count, width)  # oldest first, with one for the changed plant

    felt = (MORE_GAIN * issued[0] if changed else issued[1]) + load
    x = plant.a @ x + plant.b[:, :count] @ felt
    y = plant.c @ x + plant.d[:, :count] @ felt
    predicted = np.hstack([model.a, observer.on_state]) @ estimate + model.b[:, :count] @ issued[1]
    estimate = np.vstack([predicted, estimate[states:] * (design.mpc.offset_gain != 0)])
    for rows, gain in corrections:
        expected = np.hstack([model.c, observer.on_outputs])[rows] @ estimate + model.d[rows, :count] @ issued[1]
        estimate = estimate + gain @ (y[rows] + noise[rows] - expected)
    still = np.zeros((model.b.shape[1] - count - 1, width))
    command = law[:, :-1] @ np.vstack([estimate, still, *issued[2:], issued[-1], reference])

    # Steps and loads last, so they are states. Noise is an impulse.
    transition = np.vstack([x, estimate, line[count:], command, reference, load, 0 * noise])
    shown = np.vstack([y[tracked] - reference, command - issued[-1]])
    kicks = np.concatenate([np.full(len(tracked), STEP), np.full(count, LOAD), problem.noise])
    history, doublings = np.eye(width)[:, order:] * kicks, int(np.ceil(np.log2(np.clip(16 * rise, 256, 2048))))
    growth = np.abs(np.linalg.eigvals(transition[:order, :order])).max()
    if growth > 1 + 1e-6:
        return DIVERGED * growth ** min(8 / np.log10(growth), 50), 0.0
    for _ in range(doublings):
        history, transition = np.hstack([history, transition @ history]), transition @ transition
    responses = (shown @ history).reshape(len(shown), -1, len(kicks))
    errors, moves = np.split(np.abs(responses[..., : -problem.sensors]), [len(tracked)])
    lasting = 16 * (errors + moves.sum(axis=0))[:, -errors.shape[1] // 8 :].sum()
    jitter = np.linalg.norm(responses[len(tracked) :, :, -problem.sensors :], axis=(1, 2))
    return float(errors.sum() + MOVE_PRICE * moves.sum() + lasting * (len(tracked) <= count)), float(jitter.max())
