"""The one form in which blocks take a plant."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ... import codegen as tt
from ...codegen import Array, Calibration, InputError, Interval, Operand, Program, Signal, Value
from ..arguments import broadcast_setting, looked_up
from .signals import addressable, as_input, joined, separated, spread, trained_range
from .sources import Ranges, Trained, read_plant

Names = str | Sequence[str]

DEFAULT_NOISE = 0.001  # of an output's trained span
AT_REST = 1e-9  # of a range's radius: the most that a trimmed state moves in a sample, or is off its target
TRIM_STARTS = 8


class OperatingPoint(NamedTuple):
    state: Array
    commands: Array
    disturbances: Array
    outputs: Array


class PlantModel:
    """x' = f(x, u, d) and y = h(x, u, d): a Program, and what each of its signals is to a controller.

    source: a Program, an ONNX file or model, a python-control system, or a PlantModel to change.
    commands, disturbances: inputs or elements of inputs, by name. Give either; the other inputs are then the other.
    feedback: for each input that is a measured state, the output that gives its next value.
    noise: by output, the standard deviation of its sensor. A fitted model brings its own.
    sample_time: in seconds, if the source has none. ranges: as for `read_onnx`.

    `states`, `commands`, `disturbances` and `outputs` are signals with labels, units, a range and a trained range.
    The states are the inputs that are fed back, and then the Program's own. An output that is fed back stands for the
    present value of its input.
    """

    _trained: Trained
    _members: Callable[[], tuple[Program, ...]]

    def __init__(
        self,
        source: Any,
        *,
        commands: Names | None = None,
        disturbances: Names | None = None,
        feedback: Mapping[str, str] | None = None,
        noise: Mapping[str, float] | None = None,
        sample_time: float | None = None,
        ranges: Ranges | None = None,
    ) -> None:
        self.feedback: dict[str, str] = dict(feedback or {})
        if sample_time is not None:
            broadcast_setting(sample_time, (), "`sample_time`", "positive")
        if isinstance(source, PlantModel):
            program, known_noise, self._trained = source.program, source._noise, source._trained
            self._members = source._members
            self.feedback = source.feedback | self.feedback
            if commands is None and disturbances is None:
                disturbances = source.disturbances.labels
        else:
            program, known_noise, self._trained, self._members = read_plant(source, sample_time, ranges or {})
        self._noise: dict[str, float] = {**known_noise, **(noise or {})}
        if sample_time and program.sample_time and not np.isclose(sample_time, program.sample_time):
            raise InputError(f"the model steps every {program.sample_time:g} s. Leave `sample_time` out.")
        if program.step.adapts:
            raise InputError("the model's `step` learns, so it cannot be run ahead. Give learning an entry of its own.")
        program = replace(program, sample_time=program.sample_time or sample_time)
        program = addressable(program, [*self.feedback, *self.feedback.values()])
        program, self.command_inputs = _with_commands(program, commands, disturbances, self.feedback)
        self.program: Program = tt.simplify(program)

        outputs = tt.outputs_of(self.program.step)
        commanded = set(self.command_inputs)
        others = {value.signal.name: value for value in tt.inputs_of(self.program.step) if value not in commanded}
        results = {signal.name: value for signal, value in outputs.items()}
        if self.program.has_memory and (strays := [name for name in self.feedback if name not in others]):
            raise InputError(
                f"'{strays[0]}' is no input that could be fed back; those are {list(others)}. A model with a state of "
                "its own, as a fitted one has, needs no `feedback` for its outputs: leave it out."
            )
        if self.feedback and not others:
            raise InputError("every input of the model is a command, so none can be fed back. Name fewer `commands`.")
        self.next_state: dict[Value, Value] = {}
        for given, later in self.feedback.items():
            state, value = looked_up(given, others, "other input"), looked_up(later, results, "output")
            if state.size != value.size:
                raise InputError(f"'{given}' has {state.size} elements, but '{later}' has {value.size}.")
            self.next_state[state] = value
        self.fed_back = list(self.next_state)
        self.disturbance_inputs = [value for value in others.values() if value not in self.next_state]
        present = {later: others[given] for given, later in self.feedback.items()}
        self.observed: dict[Signal, Value] = dict(
            (present[s.name].signal, present[s.name]) if s.name in present else (s, value)
            for s, value in outputs.items()
        )
        self.next_state = self.memory_behind(self.observed.values())
        columns = dict.fromkeys(name for signal in self.observed for name in signal.element_names())
        for name, deviation in (noise or {}).items():
            looked_up(name, columns, "output")
            broadcast_setting(deviation, (), f"the noise of '{name}'", "positive")

    def memory_behind(self, roots: Iterable[Value]) -> dict[Value, Value]:
        """The next values of the inputs that are fed back, and of the states that they or the roots follow from."""
        roots = list(roots)
        updates = tt.updates_of(self.program.step)
        needed = {state: self.next_state[state] for state in self.fed_back}
        while found := set(tt.variables_of([*roots, *needed.values()])) & set(updates) - set(needed):
            needed |= {state: update for state, update in updates.items() if state in found}
        return needed

    @property
    def sample_time(self) -> float:
        if self.program.sample_time is None:
            raise InputError("the model has no sample time. Give one, as PlantModel(model, sample_time=0.1).")
        return self.program.sample_time

    @cached_property
    def calibration(self) -> Calibration:
        return tt.calibrate(self.program)

    def _described(self, name: str, values: Iterable[tuple[Signal, Value]]) -> Signal:
        """These signals as one. A range that is not declared is calibrated."""
        whole = joined(name, [replace(s, range=s.range or self.calibration.limits_of(value)) for s, value in values])
        sides = zip(whole.labels, *trained_range(whole), strict=True)
        trained = np.reshape([self._trained.get(label, side) for label, *side in sides], (-1, 2))
        return replace(whole, trained=Interval(*trained.T))

    def state_signal(self, states: Collection[Value]) -> Signal:
        if not states:
            raise InputError("the model has no state, so there is nothing to predict. Name its inputs in `feedback`.")
        initial = [state.range.middle if state.is_input else np.asarray(state.signal.initial) for state in states]
        return replace(
            self._described("states", ((value.signal, value) for value in states)), initial=np.hstack(initial)
        )

    @cached_property
    def states(self) -> Signal:
        return self.state_signal(self.next_state)

    @cached_property
    def commands(self) -> Signal:
        return self._described("commands", ((value.signal, value) for value in self.command_inputs))

    @cached_property
    def disturbances(self) -> Signal:
        return self._described("disturbances", ((value.signal, value) for value in self.disturbance_inputs))

    @cached_property
    def outputs(self) -> Signal:
        return self._described("outputs", self.observed.items())

    @cached_property
    def noise(self) -> Array:
        """The standard deviation of each output's sensor."""
        defaults = zip(self.outputs.labels, 2 * DEFAULT_NOISE * trained_range(self.outputs).radius, strict=True)
        return np.array([self._noise.get(name, default) for name, default in defaults])

    @cached_property
    def members(self) -> tuple[PlantModel, ...]:
        """Each model of a fitted committee, with the same roles. Any other plant is its own only member."""
        return tuple(self._on(program, tuple) for program in self._members()) or (self,)

    @cached_property
    def measured_states(self) -> Array | None:
        """Which state each output is, if the outputs are all the states and nothing else."""
        outputs = tt.join(self.observed.values())
        count = self.states.size
        if not (outputs.is_selection and set(tt.variables_of([outputs])) <= set(self.next_state)):
            return None
        indices = self.observe(np.arange(count), np.zeros(self.commands.size + self.disturbances.size)).astype(int)
        return indices if sorted(indices) == [*range(count)] else None

    @cached_property
    def measured(self) -> Value:
        """An input for the outputs, as blocks such as `Tracker` take."""
        return as_input(replace(self.outputs, name="measured"))

    @cached_property
    def applied(self) -> Value:
        """An input for the commands, within their trained range."""
        return as_input(replace(self.commands, name="applied", range=trained_range(self.commands)))

    def equations(self, x: Operand, u: Operand, d: Operand = ()) -> tuple[Value, Value]:
        """f and h of symbolic vectors. A model that learns is taken at its factory weights."""
        given = {state: tt.lift(np.asarray(state.signal.initial)) for state in tt.states_of(self.program)}
        for variables, values in (list(self.next_state), x), (self.command_inputs, u), (self.disturbance_inputs, d):
            given |= spread(tt.lift(values), variables)
        next_state, observed = tt.substitute(
            [tt.join(self.next_state.values()), tt.join(self.observed.values())], given
        )
        return next_state, observed

    def advance(self, x: ArrayLike, u: ArrayLike, d: ArrayLike = ()) -> tuple[Array, Array]:
        """The state after the commands have been held for a sample, and the outputs then.

        The state saturates to a range that the Program declares, as it does in a runner.
        """
        next_state = np.clip(self._evaluate(np.hstack([x, u, d]))[: self.states.size], *self._declared)
        return next_state, self.observe(next_state, u, d)

    def observe(self, x: ArrayLike, u: ArrayLike, d: ArrayLike = ()) -> Array:
        return self._evaluate(np.hstack([x, u, d]))[self.states.size :]

    def with_loads(self) -> PlantModel:
        """The same plant with one more disturbance for each command, "NAME load", which is added to it."""
        if not self.command_inputs:
            raise InputError("the model has no command to put a load on. Name its `commands`, or the `unknowns`.")
        loads = {}
        for command in self.command_inputs:
            signal = command.signal
            bound = trained_range(signal).radius
            labels = [f"{name} load" for name in signal.element_names()]
            loads[command] = tt.input(
                f"{signal.name} load", signal.size, low=-bound, high=bound, units=signal.units, labels=labels
            )
        inputs = [*tt.inputs_of(self.program.step), *loads.values()]
        step = tt.rewire(
            self.program.step, inputs, {command: command.reshape(-1) + load for command, load in loads.items()}
        )
        loaded = replace(self.program, entries={"step": step})
        return self._on(loaded, lambda: tuple(m.with_loads().program for m in self.members if m is not self))

    def addressing(self, names: Collection[str]) -> PlantModel:
        """The same plant, in whose program each of these names of elements is a signal of its own."""
        program = addressable(self.program, names)
        return self if program is self.program else self._on(program, self._members)

    def _on(self, program: Program, members: Callable[[], tuple[Program, ...]]) -> PlantModel:
        changed = copy(self)
        changed.program = replace(program, sample_time=self.program.sample_time)
        changed._members = members
        return PlantModel(changed, commands=self.commands.labels)

    def trim(self, given: Mapping[str, float] | None = None) -> OperatingPoint:
        """An equilibrium at which the named outputs, states, commands and disturbances have these values.

        Other disturbances are at the middle of their trained range. So are the other commands, unless an output or a
        state is given: then they are solved for. With nothing given, a plant that the middle of its commands does not
        hold within its outputs' trained range, as one that integrates, is trimmed at the middle of that range.
        """
        point = self._equilibrium(given or {})
        trained = trained_range(self.outputs)
        if not given and (point is None or np.any(np.abs(point.outputs - trained.middle) > trained.radius)):
            steered = self.outputs.labels[: self.commands.size]
            point = self._equilibrium(dict(zip(steered, trained.middle, strict=False))) or point
        if point is None:
            raise InputError(
                f"the model has no equilibrium inside its ranges at {given or 'the middle of its inputs'}. Ask for "
                "outputs that the commands can hold, and no more of them than there are commands."
            )
        return point

    def _equilibrium(self, given: Mapping[str, float]) -> OperatingPoint | None:
        from scipy.optimize import least_squares  # here, since every compile imports the blocks

        count = self.states.size
        signals = self._point_signal
        names = [*signals.labels, *self.outputs.labels]
        indices = {name: k for k, name in enumerate(names)}
        pinned = {
            looked_up(name, indices, "signal"): float(broadcast_setting(x, (), f"'{name}'"))
            for name, x in given.items()
        }
        held = {k: x for k, x in pinned.items() if count <= k < signals.size}
        targets = {k: x for k, x in pinned.items() if k not in held}
        first_held = count + self.commands.size * bool(targets)
        free = [k for k in range(first_held) if k not in held]
        assert signals.range and self.outputs.range and self.states.initial is not None
        box = Interval(*np.hstack([signals.range, self.outputs.range]))
        for k, value in pinned.items():
            if not box.low[k] <= value <= box.high[k]:
                raise InputError(f"'{names[k]}' cannot be {value:g}. Keep it from {box.low[k]:g} to {box.high[k]:g}.")
        start = np.append(self.states.initial, trained_range(signals).middle[count:])
        start[list(held)] = list(held.values())
        unit = np.where(box.radius > 0, box.radius, 1)
        scale = np.append(unit[:count], unit[list(targets)])

        def point_at(offsets: Array) -> Array:
            point = start.copy()
            point[free] += offsets * unit[free]
            return point

        def residual(offsets: Array) -> Array:
            point = point_at(offsets)
            next_state, outputs = np.split(self._evaluate(point), [count])
            errors = np.append(point, outputs)[list(targets)] - list(targets.values())
            return np.asarray(np.append(next_state - point[:count], errors) / scale)

        def jacobian(offsets: Array) -> Array:
            rows = self._jacobian(point_at(offsets))
            identity = np.eye(len(start))
            rows = np.vstack([rows[:count] - identity[:count], np.vstack([identity, rows[count:]])[list(targets)]])
            return np.asarray(rows[:, free] * unit[free] / scale[:, None])

        low, high = (np.array(box.at(np.array(free))) - start[free]) / unit[free] + [[-AT_REST], [AT_REST]]
        fractions = np.random.default_rng(0).uniform(0.3, 0.7, (TRIM_STARTS, len(free)))
        for guess in 0 * low, (low + high) / 2, *(low + fractions * (high - low)):
            found = least_squares(residual, guess, jacobian, (low, high), "dogbox", gtol=None, xtol=1e-14, max_nfev=60)
            if np.abs(found.fun).max() < AT_REST:
                x, u, d = np.split(point_at(found.x), [count, count + self.commands.size])
                return OperatingPoint(x, u, d, self.observe(x, u, d))
        return None

    def linearise(self, point: OperatingPoint | None = None) -> Any:
        """A discrete `control.StateSpace` in deviations from the point, from the commands and then the disturbances."""
        import control  # here, since every compile imports the blocks

        rows = self._jacobian(np.hstack((point or self.trim())[:3]))
        count = self.states.size
        # python-control keeps the dot for a subsystem's signals.
        labels = [label.replace(".", "_") for label in (*self._point_signal.labels, *self.outputs.labels)]
        names = {"states": labels[:count], "inputs": labels[count : rows.shape[1]], "outputs": labels[rows.shape[1] :]}
        blocks = (block for side in np.vsplit(rows, [count]) for block in np.hsplit(side, [count]))
        return control.ss(*blocks, self.program.sample_time or True, **names)

    @cached_property
    def _declared(self) -> Array:
        """The lowest and highest of each state."""
        return np.hstack([n.signal.range or np.outer([-np.inf, np.inf], np.ones(n.size)) for n in self.next_state])

    @cached_property
    def _point_signal(self) -> Signal:
        return joined("point", [self.states, self.commands, self.disturbances])

    @cached_property
    def _symbolic(self) -> tuple[Value, Value]:
        """x, u and d as one input, and f and h of it as one vector."""
        point = as_input(self._point_signal)
        edges = np.cumsum([self.states.size, self.commands.size])
        return point, tt.concatenate(self.equations(point[: edges[0]], point[slice(*edges)], point[edges[1] :]))

    @cached_property
    def _evaluate(self) -> Callable[[Array], Array]:
        return _function(*self._symbolic)

    @cached_property
    def _jacobian(self) -> Callable[[Array], Array]:
        point, values = self._symbolic
        return _function(point, tt.jacobian(values, point))


def _function(argument: Value, result: Value) -> Callable[[Array], Array]:
    evaluator = tt.evaluator([argument], result)

    def evaluate(values: Array) -> Array:
        if values.shape != argument.shape:
            raise InputError(f"the model takes {argument.size} states, commands and disturbances, not {values.size}.")
        return evaluator(values)

    return evaluate


def _with_commands(
    program: Program, commands: Names | None, disturbances: Names | None, feedback: Mapping[str, str]
) -> tuple[Program, list[Value]]:
    """The program with no input that is a command only in part, and the inputs that are commands."""
    signals = [value.signal for value in tt.inputs_of(program.step)]
    labels = [label for signal in signals for label in signal.element_names()]
    ends = accumulate(signal.size for signal in signals)
    spans = {signal.name: slice(end - signal.size, end) for signal, end in zip(signals, ends, strict=True)}
    elements = {label: slice(k, k + 1) for k, label in enumerate(labels)}

    def marked(names: Names) -> Array:
        # A fitted model's input is "u", and so may one of its columns be. A list means the column.
        offered = elements | spans if isinstance(names, str) else spans | elements
        found = np.zeros(len(labels), bool)
        for name in [names] if isinstance(names, str) else names:
            found[looked_up(name, offered, "input")] = True
        return found

    chosen = ~marked(disturbances or ())
    if commands is None:
        for name in set(feedback) & set(spans):
            chosen[spans[name]] = False
    elif disturbances is None:
        chosen = marked(commands)
    else:
        raise InputError("give `commands` or `disturbances`, and not both. The other inputs are then the other.")
    mixed = [labels[span.start] for span in spans.values() if chosen[span].any() != chosen[span].all()]
    program = separated(program, mixed)
    inputs = tt.inputs_of(program.step)
    ends = accumulate(value.size for value in inputs)
    return program, [value for value, end in zip(inputs, ends, strict=True) if chosen[end - 1]]
