"""Levenberg-Marquardt on the error of a free run, or on the observer's error one step ahead.

The cost is the sum over the outputs of the logarithm of their mean squared residual, plus weight decay. The logarithm
weighs each output by its own noise, and makes one range of decays suit clean and noisy logs alike.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..optimisation.levenberg_marquardt import Solver, damped_step, nielsen
from .dataset import Array
from .model import Model, Run
from .residuals import Residuals, residuals
from .segments import Segments

# Divided by the rows of data. A free run says little about the observer, but a prediction rests on it.
_FREE_RUN_GAIN_DECAY, _PREDICTOR_GAIN_DECAY = 100.0, 1.0
_ERROR_FLOOR = 1e-10  # keeps the logarithm finite on noise-free data
_PATIENCE = 5
_FD_STEP = 0.1
_MAX_ACCELERATION = 0.5
_ATTEMPTS = 8
_MOST_WORK = 2.0  # in one training, at an effort of one
_FEWEST_ITERATIONS = 3


class Point(NamedTuple):
    model: Model
    run: Run
    residuals: Residuals

    @property
    def variances(self) -> Array:
        return np.asarray(np.mean(self.residuals.values**2, axis=0) + _ERROR_FLOOR)

    @property
    def importance(self) -> Array:
        """The weight of each output's residuals under which their sum of squares has the cost's gradient."""
        return np.asarray((self.variances * len(self.residuals.values)) ** -0.5)

    def jacobian(self, importance: Array) -> Array:
        """Of each scored output, filtered as the residuals are and times its `importance`, to each free parameter."""
        segments, count = self.residuals.segments, int(self.model.free.sum())
        derivatives = np.empty((int(segments.tracked.sum()), len(importance), count))
        self.model.dynamics.differentiate(self.model, segments, self.run, derivatives)
        derivatives = self.residuals.filtered(derivatives)
        derivatives *= importance[:, None]
        return derivatives.reshape(-1, count)


@np.errstate(all="ignore")
def evaluate(model: Model, segments: Segments) -> Point:
    run = model.run(segments)
    return Point(model, run, residuals(run.outputs, segments))


@np.errstate(all="ignore")
def train(model: Model, segments: Segments, decay: float, iterations: int, tolerance: float = 2e-3) -> Model:
    """Stops early once several steps in a row gain less than `tolerance` each, on average."""
    free = model.free
    decays = penalties(model, segments, decay)
    point = trial = evaluate(model, segments)

    def offsets(point: Point) -> Array:
        return np.asarray((point.model.parameters - model.anchor)[free])

    def cost_of(point: Point) -> float:
        return float(np.log(point.variances).sum() + decays @ offsets(point) ** 2)

    def moved(step: Array) -> Model:
        parameters = point.model.parameters.copy()
        parameters[free] += step
        return replace(model, parameters=parameters)

    def cost_after(steps: Array, solvers: list[Solver]) -> Array:
        """Geodesic acceleration: the step is bent by the outputs' second derivative along it."""
        nonlocal trial
        (step,), (solve,) = steps, solvers
        probed = (moved(_FD_STEP * step).run(segments).outputs - point.run.outputs)[segments.tracked]
        change = (importance * point.residuals.filtered(probed[..., None])[..., 0]).ravel()
        acceleration = -solve((change / _FD_STEP - derivatives @ step) @ derivatives) / _FD_STEP
        if not scale @ acceleration**2 < _MAX_ACCELERATION**2 * scale @ step**2:
            acceleration = np.zeros_like(acceleration)
        trial = evaluate(moved(step + acceleration), segments)
        return np.array([cost_of(trial)])

    costs = [cost_of(point)]
    damping = np.array([1e-3])
    scale = np.zeros(len(decays))
    work = model.work
    for _ in range(iterations):
        importance = point.importance
        derivatives = point.jacobian(importance)
        curvature = derivatives.T @ derivatives + np.diag(decays)
        if not np.isfinite(curvature).all():
            break
        work += work_per_iteration(model, segments)
        descent = (importance * point.residuals.values).ravel() @ derivatives - decays * offsets(point)
        scale = np.maximum(0.5 * scale, np.diag(curvature) + 1e-9)
        problem = np.array(costs[-1:]), descent[None], curvature[None], scale[None]
        _, (cost,), damping = damped_step(*problem, damping, cost_after, _ATTEMPTS, nielsen)
        if not cost < costs[-1]:
            break
        point = trial
        costs.append(cost)
        stalled = len(costs) > _PATIENCE and costs[-_PATIENCE - 1] - cost < _PATIENCE * tolerance
        if stalled or (len(costs) > 3 and costs[-3] - cost < tolerance / 5):
            break
    return replace(point.model, work=work)


def penalties(model: Model, segments: Segments, decay: float) -> Array:
    """The cost of each free parameter's squared distance from its anchor."""
    gain_decay = (_FREE_RUN_GAIN_DECAY if segments.runs_free else _PREDICTOR_GAIN_DECAY) / len(segments.data)
    decays = np.repeat([decay, gain_decay + 0.1 * decay], [len(model.weights), model.gain.size])
    return np.asarray(decays[model.free] / model.spread[model.free] ** 2)


@np.errstate(all="ignore")
def natural_spread(model: Model, segments: Segments) -> Array:
    """For each weight, the change that moves the outputs by their own size, or a prediction by their usual step."""
    size = np.ones(len(model.gain))
    if not segments.runs_free:
        size = np.diff(segments.measured, axis=0)[segments.scored[1:]].std(axis=0) + 1e-9
    importance = (segments.scored.sum() * len(model.gain)) ** -0.5 / size
    influence = np.sum(evaluate(model, segments).jacobian(importance) ** 2, axis=0)
    spread = np.zeros(len(model.parameters))
    spread[model.free] = np.clip(np.nan_to_num(influence), 1e-9, 1e100) ** -0.5
    return spread[: len(model.weights)]


def anchored(model: Model, segments: Segments) -> Model:
    """Let decay pull the weights back to where they are now, each in units of its natural spread."""
    count = len(model.weights)
    return replace(
        model,
        anchor=np.concatenate([model.weights, model.anchor[count:]]),
        spread=np.concatenate([natural_spread(model, segments), model.spread[count:]]),
    )


def affordable_iterations(model: Model, segments: Segments, usual: int, effort: float) -> int:
    """Fewer than usual for a model of many signals, or one training would take the time of the whole search."""
    paid_for = _MOST_WORK * max(effort, 1) / work_per_iteration(model, segments)
    return int(np.clip(paid_for, _FEWEST_ITERATIONS, usual))


def work_per_iteration(model: Model, segments: Segments) -> float:
    count, (outputs, states) = int(model.free.sum()), model.gain.shape
    per_row = 250 + count * (2 * (states + outputs) + 0.022 * outputs * count)
    return 1e-9 * float(per_row) * segments.rows.size * (1 if segments.runs_free else 1.4)
