"""Levenberg-Marquardt on the free-run error.

The cost is the sum over the outputs of the logarithm of their mean squared error, plus weight decay. The logarithm
weighs each output by its own noise, and makes one range of decays suit clean and noisy logs alike.
"""

from dataclasses import replace

import numpy as np

from ..optimisation.levenberg_marquardt import Solver, damped_step, nielsen
from ..optimisation.sensitivity import propagate
from .dataset import Array
from .model import Model, Run
from .segments import Segments

_GAIN_DECAY = 100.0  # divided by the rows of data
_ERROR_FLOOR = 1e-10  # keeps the logarithm finite on noise-free data
_PATIENCE = 5
_FD_STEP = 0.1
_MAX_ACCELERATION = 0.5
_ATTEMPTS = 8


def train(model: Model, segments: Segments, decay: float, iterations: int, tolerance: float = 2e-3) -> Model:
    """Stops early once several steps in a row gain less than `tolerance` each, on average."""
    gain_decay = _GAIN_DECAY / len(segments.data) + 0.1 * decay
    decays = np.concatenate([np.full(len(model.weights), decay), np.full(model.gain.size, gain_decay)])
    decays /= model.spread**2

    def evaluate(candidate: Model) -> tuple[float, Run]:
        with np.errstate(all="ignore"):
            run = candidate.run(segments)
            penalty = decays @ (candidate.parameters - candidate.anchor) ** 2
            return float(np.log(mean_squared_error(run, segments)).sum() + penalty), run

    cost, run = evaluate(model)
    trial, trial_run = model, run

    def cost_after(steps: Array, solvers: list[Solver]) -> Array:
        """Geodesic acceleration: the step is bent by the outputs' second derivative along it."""
        nonlocal trial, trial_run
        (step,), (solve,) = steps, solvers
        probe = evaluate(replace(model, parameters=model.parameters + _FD_STEP * step))[1]
        change = (importance * (probe.outputs - run.outputs)[segments.scored]).ravel()
        acceleration = -solve((change / _FD_STEP - derivatives @ step) @ derivatives) / _FD_STEP
        if not scale @ acceleration**2 < _MAX_ACCELERATION**2 * scale @ step**2:
            acceleration = np.zeros_like(acceleration)
        trial = replace(model, parameters=model.parameters + step + acceleration)
        trial_cost, trial_run = evaluate(trial)
        return np.array([trial_cost])

    costs = [cost]
    damping = np.array([1e-3])
    scale = np.zeros(len(decays))
    for _ in range(iterations):
        importance = 1 / np.sqrt(mean_squared_error(run, segments) * segments.scored.sum())
        with np.errstate(all="ignore"):
            derivatives = jacobian(model, segments, run, importance)
            curvature = derivatives.T @ derivatives + np.diag(decays)
        if not np.isfinite(curvature).all():
            break
        model = replace(model, work=model.work + work_per_iteration(model, segments))
        residuals = (importance * (segments.measured - run.outputs)[segments.scored]).ravel()
        descent = residuals @ derivatives - decays * (model.parameters - model.anchor)
        scale = np.maximum(0.5 * scale, np.diag(curvature) + 1e-9)
        problem = np.array([cost]), descent[None], curvature[None], scale[None]
        _, (trial_cost,), damping = damped_step(*problem, damping, cost_after, _ATTEMPTS, nielsen)
        if not trial_cost < cost:
            break
        model, cost, run = trial, trial_cost, trial_run
        costs.append(cost)
        stalled = len(costs) > _PATIENCE and costs[-_PATIENCE - 1] - cost < _PATIENCE * tolerance
        if stalled or (len(costs) > 3 and costs[-3] - cost < tolerance / 5):
            break
    return model


def mean_squared_error(run: Run, segments: Segments) -> Array:
    return np.asarray(np.mean((segments.measured - run.outputs)[segments.scored] ** 2, axis=0) + _ERROR_FLOOR)


def influence(model: Model, segments: Segments) -> Array:
    """For each weight, the mean square by which a unit change of it moves the standardised free run."""
    importance = np.full(len(model.gain), (segments.scored.sum() * len(model.gain)) ** -0.5)
    with np.errstate(all="ignore"):
        derivatives = jacobian(model, segments, model.run(segments), importance)[:, : len(model.weights)]
        return np.asarray(np.clip(np.nan_to_num(np.sum(derivatives**2, axis=0)), 1e-9, 1e100))


def anchored(model: Model, segments: Segments) -> Model:
    """Let decay pull the weights back to where they are now, each in units that move the outputs by their size."""
    count = len(model.weights)
    return replace(
        model,
        anchor=np.concatenate([model.weights, model.anchor[count:]]),
        spread=np.concatenate([influence(model, segments) ** -0.5, model.spread[count:]]),
    )


def jacobian(model: Model, segments: Segments, run: Run, importance: Array) -> Array:
    """Of each scored output, times its `importance`, to each parameter. Sensitivities run forward in time."""
    length, batch, width = run.unclipped.shape
    size, count = run.states.shape[2], len(model.parameters)
    measured = segments.measured
    inputs = segments.data.delayed_inputs(segments.rows, model.taps)
    innovations = segments.primed[..., None] * (measured - run.unclipped[..., size:])
    low, high = np.hstack([model.state_limits, model.output_limits])
    passed = ((run.unclipped > low) & (run.unclipped < high)).astype(np.float64)
    passed[..., size:] *= importance

    result = np.empty((int(segments.scored.sum()), width - size, count))
    filled = 0
    sensitivity = np.zeros((batch, size, count))
    chunk = max(1, model.dynamics.chunk_elements // (batch * width * count))
    buffer = np.empty((chunk * batch, width, count))
    weights = len(model.weights)
    for times in (slice(first, first + chunk) for first in range(0, length, chunk)):
        # What follows the dynamics is linear in their result: the observer, the clips and the weighting.
        mix = np.tile(np.eye(width), (*passed[times].shape[:2], 1, 1))
        mix[..., :size, size:] = -(segments.primed[times, :, None, None] * model.gain.T)
        mix *= passed[times, :, :, None]
        states, taken, mixes = (a.reshape(-1, *a.shape[2:]) for a in (run.states[times], inputs[times], mix))
        block = buffer[: len(states)]
        by_state = model.dynamics.pull_back(model.weights, states, taken, mixes, block[..., :weights])
        block[..., weights:] = 0
        if segments.primed[times.start].any():
            by_gain = mix[..., None, :size] * innovations[times, :, None, :, None]
            block[..., weights:] = by_gain.reshape(len(block), width, -1)
        totals = block.reshape(-1, batch, width, count)
        sensitivity = propagate(by_state.reshape(-1, batch, width, size), totals, sensitivity).copy()
        rows = totals[:, :, size:][segments.scored[times]]
        result[filled : filled + len(rows)] = rows
        filled += len(rows)
    return result.reshape(-1, count)


def work_per_iteration(model: Model, segments: Segments) -> float:
    count, (outputs, states) = len(model.parameters), model.gain.shape
    per_row = 300 + count * ((states + outputs) * (2.5 + 0.05 * states) + 0.015 * outputs * count)
    return 1e-9 * float(25_000 * len(segments.rows) + per_row * segments.rows.size)
