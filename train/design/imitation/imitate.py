"""The narrowest network that flies as a predictive controller does."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from .... import codegen as tt
from ....blocks import Mpc, PlantModel
from ....blocks.arguments import broadcast_setting, looked_up
from ....blocks.control.mpc.controller import designed
from ....blocks.control.mpc.design import Design
from ....codegen import Array, CheckError, InputError, Interval, Program
from ....codegen.ir.interpreter import Reference
from ....codegen.ranges.calibration import work
from ....pipeline import Build
from ...threads import one_thread
from .check import Comparison, Flights, Judge, Tolerance
from .episodes import Law, Simulator
from .features import Features
from .network import Network, Rows
from .training import LoopTraining, fitted_to_commands

WIDTHS = 0, 1, 2, 4, 6, 8, 12, 16, 24, 32
MIN_EPISODES, MAX_EPISODES = 100, 1000
EFFORT = 2e10  # multiply-adds for the MPC to fly all the episodes for one horizon
ROWS = 6000  # of the solver's commands
MAX_CHECKS = 4


@dataclass(frozen=True)
class Imitation:
    """program: has the entries and signals of `with_mpc`'s. comparison: on episodes that training never saw."""

    program: Program
    units: int
    comparison: Comparison
    _judge: Judge = field(repr=False)
    _teacher: Flights = field(repr=False)

    def check(self, build: Build) -> Comparison:
        """Flies the generated C through the same episodes, and raises CheckError if it misses a tolerance."""
        runners = build.host().copies(len(self._teacher))

        def step(rows: Array) -> Array:
            return np.array([runner.step(row) for runner, row in zip(runners, rows, strict=True)])

        found = self._judge.compare(self._teacher, _law_of_steps(self._judge.simulator.design, step))
        if not self._judge.passes(found):
            raise CheckError(f"the C does not fly as the network does: {found}. Compile it with more precision.")
        return found


@one_thread()
def imitate_mpc(
    model: Program | PlantModel,
    mpc: Mpc | None = None,
    *,
    set_points: Mapping[str, tuple[float, float]] | None = None,
    hold: int = 1,
    tolerance: float = 0.1,
    limit_tolerance: float = 0.01,
    max_units: int = WIDTHS[-1],
    episodes: int | None = None,
    seed: int = 0,
    progress: Callable[[str], None] = lambda message: None,
) -> Imitation:
    """`with_mpc(model, mpc)` with a network in place of its solver. If none passes its check, CheckError is raised.

    set_points: {output: (low, high)}; by default, its trained range. The network's references saturate to these.
    hold: the fewest samples between two changes of set point.
    tolerance: how much more than the MPC's any episode may cost, as a fraction.
    limit_tolerance: how much further it may pass a limit, as a fraction of the room between the two.
    episodes: to train on, and as many again for the check.
    """
    for name, value in ("tolerance", tolerance), ("limit_tolerance", limit_tolerance):
        broadcast_setting(value, (), f"`{name}`", "positive")
    for name, count, least in ("hold", hold, 1), ("max_units", max_units, 0), ("episodes", episodes, 32):
        if count is not None and not (isinstance(count, int | np.integer) and count >= least):
            raise InputError(f"`{name}` is {count!r}. Use a whole number of at least {least}.")
    design = _imitable(designed(model, mpc or Mpc()))
    problem, random = design.problem, np.random.default_rng(seed)
    references = _set_points(design, set_points or {})
    scaled = Interval(*(references - problem.centre[problem.tracked]) / problem.unit[problem.tracked])
    judge = Judge(Simulator(design, scaled, hold), Tolerance(tolerance, limit_tolerance))
    features = Features(design)
    teacher = _Teacher(features, judge, episodes, random)

    progress("Flying the MPC")
    flights, rows, commands = teacher.flown()
    observer = features.telling(solves=False)
    training = LoopTraining(judge, flights, lambda network: _law_of_network(observer, network))
    network, checks = Network.empty(features, rows.features), 0
    nearest = np.inf, network
    for units in [*(width for width in WIDTHS if width < max_units), max_units]:
        network = fitted_to_commands(network, units, rows, commands, random)
        tuned, worst = training.improved(network, random)
        progress(f"{units} units: {worst:.3g} of the tolerance in the worst episode")
        nearest = min(nearest, (worst, tuned), key=lambda each: each[0])
        if worst <= 1 and checks < MAX_CHECKS:
            checks += 1
            program, fresh = _program(features, tuned, references), teacher.flown()[0]
            found = judge.compare(fresh, _law_of_program(design, program))
            progress(f"Checked: {found}")
            if judge.passes(found):
                return Imitation(program, units, found, judge, fresh)
    if not checks:
        found = judge.compare(flights, _law_of_network(observer, nearest[1]))
    raise CheckError(
        f"no network of up to {max_units} units flies as the MPC does: {found}. Keep the MPC, narrow `set_points`, or "
        "raise `hold`, `tolerance` or `limit_tolerance`."
    )


def _imitable(design: Design) -> Design:
    if design.problem.learns:
        raise InputError("a network would ignore what the model learns. Give the model without its learner.")
    for name in "preview", "diagnostics":
        if getattr(design.mpc, name):
            raise InputError(f"a network has no plan, which `{name}` needs. Leave that out.")
    if not design.equilibria.found:
        raise InputError("the model has no equilibrium within its commands' limits, from which episodes could start.")
    return design


def _set_points(design: Design, given: Mapping[str, tuple[float, float]]) -> Interval:
    problem = design.problem
    assert problem.signal.range
    tracked, allowed = problem.tracked, problem.signal.range.at(problem.tracked)
    ends = np.clip(problem.centre + np.outer([-1, 1], problem.unit), *problem.bounds)[:, tracked]
    indices = {problem.signal.labels[row]: k for k, row in enumerate(tracked)}
    for name, sides in given.items():
        k = looked_up(name, indices, "tracked output")
        ends[:, k] = low, high = broadcast_setting(sides, 2, f"the set points of '{name}'")
        if not allowed.low[k] <= low < high <= allowed.high[k]:
            raise InputError(
                f"the set points of '{name}' are {sides!r}. Give (low, high), within {allowed.low[k]:g} to "
                f"{allowed.high[k]:g}."
            )
    return Interval(*ends)


def _program(features: Features, network: Network, references: Interval) -> Program:
    controller = features.controller(network.law)
    program, wide = controller.program(), controller.reference
    narrow = tt.declare(replace(wide.signal, range=references))
    entries = {
        name: tt.rewire(entry, [narrow if value is wide else value for value in tt.inputs_of(entry)], {wide: narrow})
        for name, entry in program.entries.items()
    }
    return replace(program, entries=entries, wide=program.has_memory, tolerance=None)


def _told(reference: Reference, inputs: Array, last: Array) -> tuple[Array, Rows]:
    told = reference.call("step", np.hstack([inputs, last]))
    command, *rows = np.hsplit(told, last.shape[1] * np.arange(1, 4))
    return command, Rows(*rows)


def _law_of_network(observer: Program, network: Network) -> Law:
    reference = Reference(observer)
    return lambda inputs, last: network.command(_told(reference, inputs, last)[1])


def _law_of_program(design: Design, program: Program) -> Law:
    reference = Reference(program)
    return _law_of_steps(design, lambda rows: reference.call("step", rows))


def _law_of_steps(design: Design, step: Callable[[Array], Array]) -> Law:
    limits = design.problem.limits
    return lambda inputs, last: (
        (step(np.hstack([inputs, last]) if design.mpc.applied else inputs) - limits.middle) / limits.radius
    )


class _Teacher:
    def __init__(self, features: Features, judge: Judge, count: int | None, random: np.random.Generator) -> None:
        self._features, self._judge, self._random = features, judge, random
        self._program, horizon = features.telling(solves=True), features.design.plan.horizon
        self._count = count or int(np.clip(EFFORT / horizon / work(self._program.step), MIN_EPISODES, MAX_EPISODES))

    def flown(self) -> tuple[Flights, Rows, Array]:
        """New episodes that the MPC gets through; and some of what it was told in them, with its scaled commands."""
        reference, record, random = Reference(self._program), list[tuple[Array, ...]](), self._random

        def law(inputs: Array, last: Array) -> Array:
            command, rows = _told(reference, inputs, last)
            record.append((command, *rows))
            return command

        flights, kept = self._judge.settled(self._judge.simulator.draw(self._count, random), law)
        if kept.mean() < 0.75:
            raise CheckError(
                f"the MPC itself misses its set point in {1 - kept.mean():.0%} of the episodes, so there is nothing to "
                "imitate. Narrow `set_points`, or raise `hold`."
            )
        commands, *told = (np.concatenate([step[kept] for step in field]) for field in zip(*record, strict=True))
        # Most samples are near rest and much alike, so those in which the network has work to do are preferred.
        base = self._features.base(told[-1].shape[1])
        busy = np.abs(commands - np.column_stack([told[-1], np.ones(len(commands))]) @ base.T).max(axis=1) > 0.01
        odds = np.where(busy, 2 / max(busy.sum(), 1), 1 / max((~busy).sum(), 1))
        chosen = random.choice(len(odds), min(ROWS, len(odds)), replace=False, p=odds / odds.sum())
        return flights.at(np.flatnonzero(kept)), Rows(*(field[chosen] for field in told)), commands[chosen]
