"""Levenberg-Marquardt on the free-run error.

The cost is the sum over the outputs of the logarithm of their mean squared error, plus weight decay. The logarithm
weighs each output by its own noise, and makes one range of decays suit clean and noisy logs alike.
"""

from dataclasses import replace

import numpy as np
from scipy.linalg import LinAlgError, cho_factor, cho_solve

from .dataset import Array
from .model import Model, Run
from .segments import Segments

_GAIN_DECAY = 100.0  # divided by the rows of data
_ERROR_FLOOR = 1e-10  # keeps the logarithm finite on noise-free data
_PATIENCE = 5


def train(model: Model, segments: Segments, decay: float, iterations: int, tolerance: float = 2e-3) -> Model:
    """Stops early once several steps in a row gain less than `tolerance` each, on average."""
    gain_decay = _GAIN_DECAY / len(segments.data) + 0.1 * decay
    stiffness = np.concatenate([np.full(len(model.weights), decay), np.full(model.gain.size, gain_decay)])
    stiffness /= model.spread**2

    def evaluate(candidate: Model) -> tuple[float, Run]:
        with np.errstate(all="ignore"):
            run = candidate.run(segments)
            penalty = stiffness @ (candidate.parameters - candidate.anchor) ** 2
            return float(np.log(mean_squared_error(run, segments)).sum() + penalty), run

    cost, run = evaluate(model)
    costs, damping, scale = [cost], 1e-3, np.zeros(len(stiffness))
    for _ in range(iterations):
        with np.errstate(all="ignore"):
            curvature, descent = normal_equations(model, segments, run)
        if not np.isfinite(curvature).all():
            break
        model = replace(model, work=model.work + work_per_iteration(model, segments))
        curvature += np.diag(stiffness)
        descent -= stiffness * (model.parameters - model.anchor)
        scale = np.maximum(0.5 * scale, np.diag(curvature) + 1e-9)
        for attempt in range(8):
            step = _solve(curvature + np.diag(damping * scale), descent)
            trial = replace(model, parameters=model.parameters + step)
            trial_cost, trial_run = evaluate(trial)
            if trial_cost < cost:
                break
            damping *= 3.0 * 2**attempt
        else:
            break
        agreement = (cost - trial_cost) / float(step @ (descent + damping * scale * step))
        damping = max(damping * max(0.1, 1 - (2 * agreement - 1) ** 3), 1e-14)
        model, cost, run = trial, trial_cost, trial_run
        costs.append(cost)
        crawling = len(costs) > _PATIENCE and costs[-_PATIENCE - 1] - cost < _PATIENCE * tolerance
        if crawling or (len(costs) > 3 and costs[-3] - cost < tolerance / 5):
            break
    return model


def mean_squared_error(run: Run, segments: Segments) -> Array:
    return np.asarray(np.mean((segments.measured - run.outputs)[segments.scored] ** 2, axis=0) + _ERROR_FLOOR)


def influence(model: Model, segments: Segments) -> Array:
    """For each weight, the mean square by which a unit change of it moves the standardised free run."""
    run = model.run(segments)
    curvature = np.diag(normal_equations(model, segments, run)[0])[: len(model.weights)]
    return np.asarray(curvature / np.mean(1 / mean_squared_error(run, segments)) + 1e-9)


def anchored(model: Model, segments: Segments) -> Model:
    """Let decay pull the weights back to where they are now, each in units that move the outputs by their size."""
    count = len(model.weights)
    return replace(
        model,
        anchor=np.concatenate([model.weights, model.anchor[count:]]),
        spread=np.concatenate([influence(model, segments) ** -0.5, model.spread[count:]]),
    )


def normal_equations(model: Model, segments: Segments, run: Run) -> tuple[Array, Array]:
    """Half the Gauss-Newton Hessian, and half the downhill gradient, of the cost without its decay."""
    length, batch, width = run.unclipped.shape
    size, count = run.states.shape[2], len(model.parameters)
    measured, inputs = segments.measured, segments.data.delayed_inputs(segments.rows, model.taps)
    importance = segments.scored[..., None] / np.sqrt(mean_squared_error(run, segments) * segments.scored.sum())
    residuals = importance * (measured - run.outputs)
    innovations = segments.primed[..., None] * (measured - run.unclipped[..., size:])
    low, high = np.hstack([model.state_limits, model.output_limits])
    passed = ((run.unclipped > low) & (run.unclipped < high)).astype(np.float64)
    passed[..., size:] *= importance

    curvature, descent = np.zeros((count, count)), np.zeros(count)
    sensitivity = np.zeros((batch, size, count))
    chunk = max(1, model.dynamics.chunk_elements // (batch * width * count))
    buffer, weights = np.empty((chunk * batch, width, count)), len(model.weights)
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
        jacobian = block.reshape(-1, batch, width, count)
        for transition, total in zip(by_state.reshape(-1, batch, width, size), jacobian, strict=True):
            total += transition @ sensitivity
            sensitivity = total[:, :size]
        sensitivity = sensitivity.copy()
        rows = jacobian[:, :, size:][segments.scored[times]].reshape(-1, count)
        curvature += rows.T @ rows
        descent += residuals[times][segments.scored[times]].ravel() @ rows
    return curvature, descent


def work_per_iteration(model: Model, segments: Segments) -> float:
    count, (outputs, states) = len(model.parameters), model.gain.shape
    per_row = 300 + count * ((states + outputs) * (2.5 + 0.05 * states) + 0.015 * outputs * count)
    return 1e-9 * float(15_000 * len(segments.rows) + per_row * segments.rows.size)


def _solve(matrix: Array, vector: Array) -> Array:
    """A matrix that rounding has left indefinite gives no step, which the caller answers with more damping."""
    try:
        return np.asarray(cho_solve(cho_factor(matrix, check_finite=False), vector, check_finite=False))
    except LinAlgError:
        return np.zeros_like(vector)
