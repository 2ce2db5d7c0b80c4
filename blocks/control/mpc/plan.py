"""The settings of a predictive controller, and its plan of commands: their limits, their cost, and one improvement."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from .... import codegen as tt
from ....codegen import Array, InputError, Interval, Signal, Value
from ...arguments import broadcast_setting
from ...plants.signals import trained_range
from .admm import Limits, solve_qp_admm

MAX_UNKNOWNS = 64


@dataclass(frozen=True, kw_only=True)
class Mpc:
    """Values are physical, for all elements or for each. docs/predictive.md has the equations.

    command, feedback: as `commands` and `feedback` of a PlantModel, which needs neither. Disturbances are held.
    low, high: the command's limits; by default, its trained range. rate: its largest change in a sample.
    horizon: the samples predicted. moves: the knots of the plan, which is straight between them and then held.
    weights: of each output element's squared error; one with no weight has no reference.
    change_penalty, uneven_penalty: of each command's squared change, and its squared distance from their mean.
    delay: the samples before a command takes effect. initial: the command before the first call.
    offset_gain, measurement_gain: the fractions of each innovation that go to the offset and to the state.
    linearisations: Gauss-Newton steps in each call. iterations: of the solver, in each of those.
    preview: take a reference for each sample of the horizon. applied: take the last command as it was really applied.
    on_off: add `switch`, which turns commands into their two limits. diagnostics: also give the plan and estimates.
    """

    command: str | Sequence[str] | None = None
    horizon: int
    change_penalty: ArrayLike
    feedback: Mapping[str, str] = field(default_factory=dict)
    moves: int = 1
    weights: ArrayLike = 1.0
    uneven_penalty: float = 0.0
    low: ArrayLike | None = None
    high: ArrayLike | None = None
    rate: ArrayLike | None = None
    delay: int = 0
    initial: ArrayLike | None = None
    offset_gain: float = 0.1
    measurement_gain: float = 1.0
    linearisations: int = 1
    iterations: int = 20
    preview: bool = False
    applied: bool = False
    on_off: bool = False
    diagnostics: bool = False

    def __post_init__(self) -> None:
        counts = {"horizon": (1, 500), "moves": (1, self.horizon), "delay": (0, 100)}
        for name, (minimum, maximum) in (counts | {"linearisations": (1, 100), "iterations": (1, 10_000)}).items():
            if not (isinstance(count := getattr(self, name), int | np.integer) and minimum <= count <= maximum):
                raise InputError(f"`{name}` is {count!r}. Use a whole number from {minimum} to {maximum:,}.")
        if not (0 <= self.offset_gain <= 1 and 0 < self.measurement_gain <= 1):
            raise InputError("`offset_gain` must be from 0 to 1, and `measurement_gain` above 0 and at most 1.")
        broadcast_setting(self.uneven_penalty, 1, "`uneven_penalty`", "zero or positive")
        if self.on_off and self.rate is not None:
            raise InputError("a command that is switched on and off cannot keep to a rate. Drop `rate` or `on_off`.")

    @property
    def knots(self) -> Array:
        """The samples at which the plan may bend: close together at first, where it matters most."""
        order = np.arange(self.moves)
        return np.asarray(order + np.floor((self.horizon - self.moves) * (order / self.moves) ** 2).astype(int))

    def shares(self, samples: Array) -> Array:
        """The matrix that takes a plan's knots to its commands at these samples."""
        return np.column_stack([np.interp(samples, self.knots, unit) for unit in np.eye(self.moves)])


class Planner:
    """Here commands run from -1 to 1, and the cost is divided by `unit`, which brings the penalties to about one."""

    def __init__(self, mpc: Mpc, command: Signal) -> None:
        count = command.size
        if mpc.moves * count > MAX_UNKNOWNS:
            raise InputError(
                f"{mpc.moves} moves of {count} commands are past the limit of {MAX_UNKNOWNS}. Use fewer moves."
            )
        self.mpc, self.limits = mpc, _limits(command, mpc)
        first = np.clip(0.0, *self.limits) if mpc.initial is None else mpc.initial
        first = Signal.checked(command.name, count, "state", *self.limits, initial=first).initial
        middle, radius = self.limits.middle, self.limits.radius
        self.start = np.clip((first - middle) / radius, -1, 1)
        rate = 2 * radius if mpc.rate is None else broadcast_setting(mpc.rate, count, "`rate`", "positive")
        self._rates = np.minimum(np.append(1, np.diff(mpc.knots))[:, None] * rate / radius, 2)  # into each knot

        basis = mpc.shares(np.arange(mpc.horizon))
        changes = np.diff(basis, axis=0, prepend=0)
        change = broadcast_setting(mpc.change_penalty, count, "`change_penalty`", "positive") * radius**2
        uneven = mpc.uneven_penalty * radius[:, None] * (np.eye(count) - 1 / count)
        penalty = np.kron(changes.T @ changes, np.diag(change)) + np.kron(basis.T @ basis, uneven * radius)
        self.unit = float(penalty.diagonal().mean())
        self._penalty, self._change = penalty / self.unit, change / self.unit
        self._levelling = np.kron(basis.sum(axis=0), uneven @ middle) / self.unit

    def physical(self, commands: Value) -> Value:
        return commands * self.limits.radius + self.limits.middle

    def scaled(self, commands: Value) -> Value:
        return tt.clip((commands - self.limits.middle) / self.limits.radius, -1.0, 1.0)

    def shifted(self, knots: Value) -> Value:
        """The same plan, a sample later."""
        if len(knots) == 1:
            return knots
        return np.kron(self.mpc.shares(self.mpc.knots + 1), np.eye(knots.shape[1])) @ knots.reshape(-1)

    def improved(self, knots: Value, last: Value, jacobian: Value, residuals: Value) -> Value:
        """One Gauss-Newton step, given the weighted residuals along the plan and their Jacobian, within the limits."""
        moves, count = knots.shape
        flat = knots.reshape(-1)
        rates = self._rates
        later = np.ones(flat.size - count)
        coupled = self.mpc.rate is not None and moves > 1
        with tt.named("limits"):
            linear_term = self._penalty @ flat + self._levelling - tt.concatenate([last * self._change, 0 * later])
            # The first knot's rate is one more bound on its position.
            ends = [tt.concatenate([tt.clip(last + side * rates[0], -1.0, 1.0), side * later]) for side in (-1, 1)]
            rows = np.eye(flat.size)
            room = np.append(np.minimum(rates[0], 1), later)
            here = flat
            if coupled:
                ends = [
                    tt.concatenate([end, side * rates[1:].ravel()]) for end, side in zip(ends, (-1, 1), strict=True)
                ]
                rows, room = np.vstack([rows, rows[count:] - rows[:-count]]), np.append(room, rates[1:])
                here = tt.concatenate([flat, flat[count:] - flat[:-count]])
            limits = Limits(rows, ends[0] - here, ends[1] - here, room)
        step = solve_qp_admm(jacobian, residuals, self._penalty, linear_term, limits, self.mpc.iterations)
        with tt.named("limits"):
            knots = tt.clip(flat + step, -1.0, 1.0).reshape(moves, count)
            if not coupled:
                return knots

            def rate_limited(iteration: tt.Turn, before: list[Value]) -> tuple[list[Value], list[Value]]:
                rate = iteration.rows(rates, 1)
                knot = tt.clip(tt.clip(iteration.rows(knots, 1), before[0] - rate, before[0] + rate), -1.0, 1.0)
                return [knot], [knot]

            return tt.concatenate([knots[:1], tt.loop(moves - 1, rate_limited, [knots[0]])[1][0]])


def _limits(command: Signal, mpc: Mpc) -> Interval:
    assert command.range
    sides = zip(trained_range(command), (mpc.low, mpc.high), strict=True)
    low, high = (trained if given is None else given for trained, given in sides)
    limits = Signal.checked(command.name, command.size, "input", low, high).range
    assert limits
    if np.any(limits.low < command.range.low) or np.any(limits.high > command.range.high) or not limits.radius.all():
        raise InputError(
            f"the limits of '{command.name}' must differ, and lie within the range that the model declares for it. "
            "Change `low` and `high`, or that range."
        )
    return limits
