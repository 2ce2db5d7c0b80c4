"""Predictive control on any model: Gauss-Newton steps on a plan that is carried from one call to the next."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import ArrayLike

from .. import codegen as tt
from ..codegen import InputError, Program, Turn, Value
from ..codegen.builder import lift
from ..codegen.graph import Array, Interval, Node
from ..codegen.programs import Entry, Signal, variable
from ..codegen.simplify import simplify
from .bounded_step import LARGEST_SLOPE, bounded_step, repeated
from .estimator import checked_figures, looked_up
from .prediction import Predictor

MOST_UNKNOWNS = 64
LARGEST_OFFSET = 0.25  # in one step, of the radius of a fed-back input
TOLERANCE = 0.01  # of the command's span; feedback and the warm start correct what rounding leaves


@dataclass(frozen=True, kw_only=True)
class Mpc:
    """Figures are physical, for all elements or for each. docs/predictive.md has the equations.

    command: the model's input to choose. low, high: its limits; by default, its range. rate: its most change a sample.
    feedback: for each input that is measured, the output that gives its next value. Other inputs are taken as held.
    horizon: the samples predicted. moves: the knots of the plan, which is straight between them and then held.
    weights: of each output element's squared error; one with no weight has no reference.
    change_penalty, uneven_penalty: of each command's squared change, and its squared distance from their mean.
    delay: the samples before a command takes effect. initial: the command before the first call.
    offset_gain, measurement_gain: the shares of each prediction error that go to the offset and to the state.
    linearisations: Gauss-Newton steps in each call. iterations: of the solver, in each of those.
    preview: take a reference for each sample of the horizon. applied: take the last command as it was really applied.
    on_off: add `switch`, which turns commands into their two limits. diagnostics: also give the plan and estimates.
    """

    command: str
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
        for name, (least, most) in (counts | {"linearisations": (1, 100), "iterations": (1, 10_000)}).items():
            if not (isinstance(count := getattr(self, name), int | np.integer) and least <= count <= most):
                raise InputError(f"`{name}` is {count!r}. Use a whole number from {least} to {most:,}.")
        if not (0 <= self.offset_gain <= 1 and 0 < self.measurement_gain <= 1):
            raise InputError("`offset_gain` must be from 0 to 1, and `measurement_gain` above 0 and at most 1.")
        checked_figures(self.uneven_penalty, 1, "`uneven_penalty`", zero=True)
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


def with_mpc(model: Program, mpc: Mpc) -> Program:
    """A controller whose `step` gives the next command. The model's `learn`, if it has one, is kept.

    `step` takes the model's inputs but for the command; `measured`, the tracked outputs that are not fed back;
    `reference`; and `applied`, if that is asked for.
    """
    model = simplify(model)
    controller = _Controller(model, mpc)
    # A target is coded like the outputs of `step`, which are now commands, so it joins the other inputs.
    learning = {n: replace(e, inputs=e.arguments, target=None) for n, e in model.entries.items() if e.learns}
    switch = {"switch": _switch(controller.command, controller.limits)} if mpc.on_off else {}
    return Program({"step": controller.step(), **learning, **switch}, model.sample_time, TOLERANCE)


class _Controller:
    """Inside, commands run from -1 to 1, and the cost is scaled so that the penalties are of unit size."""

    def __init__(self, model: Program, mpc: Mpc) -> None:
        inputs = {node.data.name: node for node in model.step.inputs}
        outputs = {signal.name: node for signal, node in model.step.outputs.items()}
        command = looked_up(mpc.command, inputs, "input")
        self.inputs = [node for node in model.step.inputs if node is not command]
        self.feedback = {}
        for given, later in mpc.feedback.items():
            node = looked_up(given, {node.data.name: node for node in self.inputs}, "input, besides the command,")
            self.feedback[node] = looked_up(later, outputs, "output")
            if node.size != outputs[later].size:
                raise InputError(f"'{given}' has {node.size} elements, but '{later}' has {outputs[later].size}.")
        weights = checked_figures(mpc.weights, sum(node.size for node in outputs.values()), "`weights`", zero=True)
        if not weights.any():
            raise InputError("no output has a weight, so there is nothing to control. Give one a positive weight.")
        if mpc.moves * command.size > MOST_UNKNOWNS:
            raise InputError(
                f"{mpc.moves} moves of {command.size} commands are past the limit of {MOST_UNKNOWNS}. Use fewer moves."
            )
        self.mpc, self.command, self.limits = mpc, command.data, _limits(command.data, mpc)
        self.tracked = np.flatnonzero(weights)
        self.model = Predictor(model, command, self.feedback, self.tracked)
        described = {node: given.data for given, node in self.feedback.items()}
        self.outputs = [described.get(node, signal) for signal, node in model.step.outputs.items()]

        count, radius = command.size, self.limits.radius
        rate = 2 * radius if mpc.rate is None else checked_figures(mpc.rate, count, "`rate`")
        self.rate = np.minimum(np.append(1, np.diff(mpc.knots))[:, None] * rate / radius, 2)
        shares = mpc.shares(np.arange(mpc.horizon))
        changes = np.diff(shares, axis=0, prepend=0)
        change = checked_figures(mpc.change_penalty, count, "`change_penalty`") * radius**2
        uneven = mpc.uneven_penalty * radius[:, None] * (np.eye(count) - 1 / count)
        penalty = np.kron(changes.T @ changes, np.diag(change)) + np.kron(shares.T @ shares, uneven * radius)
        size = penalty.diagonal().mean()
        self.penalty, self.change, self.gains = penalty / size, change / size, np.sqrt(weights[self.tracked] / size)
        self.levelling = np.kron(shares.sum(axis=0), uneven @ self.limits.middle) / size

    def physical(self, commands: Value) -> Value:
        return commands * self.limits.radius + self.limits.middle

    def step(self) -> Entry:
        mpc, model, count = self.mpc, self.model, self.command.size
        first = np.clip(0.0, *self.limits) if mpc.initial is None else mpc.initial
        first = Signal.checked("initial command", count, "state", *self.limits, initial=first).initial
        start = (first - self.limits.middle) / self.limits.radius
        issued = tt.state("issued commands", (mpc.delay + 1, count), initial=np.tile(start, mpc.delay + 1), **_UNIT)
        plan = tt.state("planned commands", (mpc.moves, count), initial=np.tile(start, mpc.moves), **_UNIT)
        now = {
            node: Value(variable(_renamed(node.data, f"measured {node.data.name}")), (node.size,))
            for node in self.inputs
        }
        measured = [self._port("measured", model.sensed, 1)] if len(model.sensed) else []
        reference = self._port("reference", np.arange(len(self.tracked)), mpc.horizon if mpc.preview else 1)
        applied = [Value(variable(_renamed(self.command, "applied")), (count,))] if mpc.applied else []

        line = issued  # oldest first
        if applied:
            line = tt.concatenate([issued[:-1], ((applied[0] - self.limits.middle) / self.limits.radius)[None]])
        last = tt.clip(issued[-1] if mpc.on_off else line[-1], -1.0, 1.0)
        held = [now[node] for node in model.held]
        with tt.named("estimate"):
            x, offset, bias, updates = self._estimate([now[node] for node in self.feedback], held, measured, line[0])
        with tt.named("delay"):
            ahead = x
            if mpc.delay:
                (ahead,), _ = tt.loop(
                    mpc.delay,
                    lambda turn, x: (
                        [model.following(model.at(x[0], self.physical(turn.rows(line, 1)), held), offset)],
                        [],
                    ),
                    [x],
                )
        wanted = reference.reshape(-1, len(self.tracked)) - bias

        def improve(knots: Value) -> Value:
            with tt.named("predict"):
                slopes, errors = self._rollout(knots, ahead, offset, held, wanted)
            return self._improved(knots, last, slopes, errors)

        best = repeated(mpc.linearisations, improve, plan)
        command = tt.clip(self.physical(best[0]), *self.limits)
        outputs = {replace(self.command, name="command", role="output", range=None): command.node}
        shown = {"plan": self.physical(best), "estimate": x, "offset": tt.concatenate([offset, bias[model.sensed]])}
        outputs |= tt.entry([], shown if mpc.diagnostics else {}).outputs
        updates |= {issued: tt.concatenate([line[1:], best[:1]]), plan: _mixed(mpc.shares(mpc.knots + 1), best)}
        return replace(tt.entry([*now.values(), *measured, reference, *applied], {}, updates), outputs=outputs)

    def _port(self, name: str, elements: Array, rows: int) -> Value:
        """An input with the range, units and names of these tracked outputs."""
        reach = np.hstack([signal.range or np.zeros((2, signal.size)) for signal in self.outputs])[:, self.tracked]
        if len(self.model.sensed):
            reach[:, self.model.sensed] = self.model.sensed_range
        units = np.hstack([signal.units or [""] * signal.size for signal in self.outputs])[self.tracked][elements]
        names = np.hstack([signal.element_names() for signal in self.outputs])[self.tracked][elements]
        labels = [f"{name} {label}" + f" {row + 1}" * (rows > 1) for row in range(rows) for label in names]
        low, high = np.tile(reach[:, elements], rows)
        return tt.input(name, len(labels), low=low, high=high, units=[*units] * rows, labels=labels)

    def _estimate(
        self, fed_back: Sequence[Value], held: Sequence[Value], measured: Sequence[Value], acted: Value
    ) -> tuple[Value, Value, Value, dict[Value, Value]]:
        """The state now; what the model misses in each step of the fed-back inputs, and in each tracked output."""
        mpc, model, sensed = self.mpc, self.model, self.model.sensed
        count = sum(value.size for value in fed_back)
        initial = np.concatenate([model.range.middle[:count], *(n.data.initial for n in model.states[len(fed_back) :])])
        before = tt.state("estimated state", len(initial), initial=initial, low=model.range.low, high=model.range.high)
        started = tt.state("started", low=0, high=1)
        earlier = [_kept(f"last {node.data.name}", node.data.range) for node in model.held]
        updates = {started: lift(1.0)} | dict(zip(earlier, held, strict=True))
        most = LARGEST_OFFSET * model.radius[:count]
        offset = _kept("state offset", Interval(-most, most)) if count else lift(np.zeros(0))
        x = model.following(model.at(before, self.physical(acted), earlier), offset)
        if count:
            readings = tt.concatenate(fed_back)
            error = (readings - x[:count]) * started
            updates[offset] = offset = tt.clip(offset + mpc.offset_gain * error, -most, most)
            x = tt.concatenate([readings - (1 - mpc.measurement_gain) * error, x[count:]])
        updates[before] = x = tt.clip(x, *model.range)
        bias = lift(np.zeros(len(self.tracked)))
        if measured:
            width = 2 * model.sensed_range.radius
            known = _kept("output offset", Interval(-width, width))
            error = measured[0] - model.outputs(model.at(x, self.physical(acted), held))[sensed] - known
            updates[known] = known = tt.clip(known + tt.maximum(1 - started, mpc.offset_gain) * error, -width, width)
            places = np.full(len(self.tracked), len(sensed))
            places[sensed] = np.arange(len(sensed))
            bias = tt.concatenate([known, [0.0]])[places]
        return x, offset, bias, updates

    def _rollout(
        self, knots: Value, x: Value, offset: Value, held: Sequence[Value], wanted: Value
    ) -> tuple[Value, Value]:
        """The weighted errors along the plan, and their slopes with respect to its knots."""
        mpc, model, radius = self.mpc, self.model, self.limits.radius
        table, still = mpc.shares(np.arange(mpc.horizon)), lift(np.zeros((x.size, knots.size)))
        commands = self.physical(knots)

        def linearised(
            of_x: Value, shares: Value, before: Mapping[Node, Node], after: Mapping[Node, Node]
        ) -> list[Value]:
            of_x = model.following_sensitivity(before, of_x, shares, radius)
            slopes = model.output_sensitivity(after, of_x, shares, radius) * self.gains[:, None]
            return [of_x, tt.clip(slopes, -LARGEST_SLOPE, LARGEST_SLOPE)]

        def predict(turn: Turn, carried: list[Value]) -> tuple[list[Value], list[Value]]:
            shares = turn.rows(table) if mpc.moves > 1 else lift([1.0])
            u = tt.clip(shares @ commands, *self.limits) if mpc.moves > 1 else commands[0]
            before = model.at(carried[0], u, held)
            x = model.following(before, offset, packed=True)
            after = model.at(x, u, held)
            errors = (
                model.outputs(after, packed=True) - (turn.rows(wanted) if mpc.preview else wanted[0])
            ) * self.gains
            moved = [] if model.linear else linearised(carried[1], shares, before, after)
            return [x, *moved[:1]], [errors, *moved[1:]]

        _, (errors, *slopes) = tt.loop(mpc.horizon, predict, [x] if model.linear else [x, still])
        if model.linear:  # the slopes are constants, and so is all that follows from them alone
            for shares in table:
                still, row = linearised(still, lift(shares), {}, {})
                slopes.append(row)
        return tt.stack(slopes).reshape(-1, knots.size), errors.reshape(-1)

    def _improved(self, knots: Value, last: Value, slopes: Value, errors: Value) -> Value:
        """One Gauss-Newton step within the limits."""
        moves, count = knots.shape
        with tt.named("limits"):
            flat = knots.reshape(-1)
            pull = (
                self.penalty @ flat + self.levelling - tt.concatenate([last * self.change, np.zeros(flat.size - count)])
            )
            ends = [lift(np.full(flat.size, side)) for side in (-1.0, 1.0)]
            coupling: Array = np.zeros((0, flat.size))
            if self.mpc.rate is not None:
                coupling = np.kron(np.diff(np.eye(moves), axis=0), np.eye(count))
                for k, side in enumerate((-1, 1)):
                    reach = tt.clip(last + side * self.rate[0], -1.0, 1.0)
                    ends[k] = tt.concatenate([reach, ends[k][count:], side * self.rate[1:].ravel()])
            here = tt.concatenate([flat, (knots[1:] - knots[:-1]).reshape(-1)]) if len(coupling) else flat
            low, high = (end - here for end in ends)
        step = bounded_step(slopes, errors, self.penalty, pull, coupling, low, high, self.mpc.iterations)
        with tt.named("limits"):
            rows = [knots[k] + step.reshape(moves, count)[k] for k in range(moves)]
            for k in range(1, moves if len(coupling) else 0):
                rows[k] = tt.clip(rows[k], rows[k - 1] - self.rate[k], rows[k - 1] + self.rate[k])
            return tt.clip(tt.stack(rows), -1.0, 1.0)


_UNIT = {"low": -1.0, "high": 1.0}


def _mixed(shares: Array, knots: Value) -> Value:
    if len(shares) == 1:
        return knots
    return np.kron(shares, np.eye(knots.shape[1])) @ knots.reshape(-1)


def _kept(name: str, reach: Interval) -> Value:
    return tt.state(name, len(reach.low), initial=reach.middle, low=reach.low, high=reach.high)


def _renamed(signal: Signal, name: str) -> Signal:
    return replace(signal, name=name, labels=tuple(f"{name.split()[0]} {label}" for label in signal.labels))


def _limits(command: Signal, mpc: Mpc) -> Interval:
    assert command.range
    low, high = (own if given is None else given for own, given in zip(command.range, (mpc.low, mpc.high), strict=True))
    limits = Signal.checked(command.name, command.size, "input", low, high).range
    assert limits
    if np.any(limits.low < command.range.low) or np.any(limits.high > command.range.high) or not limits.radius.all():
        raise InputError(
            f"the limits of '{command.name}' must differ, and lie within the range that the model declares for it. "
            "Change `low` and `high`, or that range."
        )
    return limits


def _switch(command: Signal, limits: Interval) -> Entry:
    """Sum-up rounding: each source is on whenever it is owed over half a sample, so its mean follows the command."""
    duty = Value(variable(replace(_renamed(command, "duty"), range=limits)), (command.size,))
    # Staggered, so that equal duties do not switch together.
    owed = tt.state("owed", command.size, initial=(np.arange(command.size) + 0.5) / command.size - 0.5, **_UNIT)
    with tt.named("switch"):
        due = owed + (duty - limits.low) / (2 * limits.radius)
        on = due > 0.5
        return tt.entry([duty], {"switched": limits.low + 2 * limits.radius * on}, {owed: due - on})
