"""Plans on any model: Gauss-Newton steps on knots that are carried from one call to the next."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from .... import codegen as tt
from ....codegen import Array, InputError, Turn, Value
from .admm import MAX_JACOBIAN, Limits, SoftLimits, repeated, solve_qp_admm
from .design import Design
from .estimator import Situation
from .linear import times
from .prediction import MAX_SENSITIVITY, Point

MAX_UNKNOWNS = 64
TRUST_RADIUS = 0.3  # the most that the knots about which the model is linearised move in a step
MAX_KNOT = 4.0  # under feedback, a knot is not the command, and may pass its limits
MIN_SLOPE, MAX_SLOPE = 0.1, 16.0  # of a checked row, over its slope at the point of design


class Linearised(NamedTuple):
    """Values, and their derivatives by the knots on a last axis."""

    value: Value
    slopes: Value

    def at(self, *index: Array | int | slice) -> Linearised:
        return Linearised(self.value[index], self.slopes[index])


class GaussNewtonPlanner:
    """The cost is divided by `unit`, which brings the penalties on the commands to about one."""

    def __init__(self, design: Design) -> None:
        self.design = design
        plan, count = design.plan, design.problem.command.size
        unknowns = plan.moves * count
        if unknowns > MAX_UNKNOWNS:
            raise InputError(
                f"{plan.moves} moves of {count} commands are past the limit of {MAX_UNKNOWNS}. Use fewer moves."
            )
        self._fed = bool(plan.gain.any())
        self._reach = MAX_KNOT if self._fed else 1.0
        self._knots = tt.state("planned commands", (plan.moves, count), low=-self._reach, high=self._reach)
        # The penalties' gradient, as a matrix on the knots, the last command, the steady command and a one.
        knots, last, steady, one = np.hsplit(np.eye(unknowns + 2 * count + 1), unknowns + count * np.arange(3))
        course = plan.shares @ knots.reshape(len(knots), plan.moves, count)
        before = np.concatenate([last[:, None], course[:, :-1]], axis=1)
        terms = plan.penalties(design.cost, course, before, steady[:, None], one[:, None])
        residuals = np.hstack([term.reshape(len(term), -1) for term in terms])
        gradient = residuals[:unknowns] @ residuals.T
        self._unit = float(gradient.diagonal().mean())
        self._gradient = gradient / self._unit
        self._basis = np.transpose(course[:unknowns], (1, 2, 0))
        rows = len(plan.checks) + self._fed * (plan.rates.size - count) * (1 + plan.rated)
        self._multipliers = SoftLimits.memory(rows, unknowns * 2 - count if self._coupled else unknowns)

    @property
    def _coupled(self) -> bool:
        """Whether the rates limit the knots' differences."""
        return self.design.plan.rated and self.design.plan.moves > 1 and not self._fed

    def at_rest(self, command: Value) -> dict[Value, Value]:
        rest = {self._knots: tt.broadcast_to(command, self._knots.shape)}
        return rest | {memory: tt.lift(np.zeros(memory.size)) for memory in self._multipliers}

    def planned(self, now: Situation, references: Value) -> tuple[Value, dict[Value, Value]]:
        """The knots, of which the first is the command, and the updates."""
        design = self.design
        mpc, predictor, problem = design.mpc, design.predictor, design.problem
        drift = times(design.observer.on_state * predictor.radius[:, None], now.offsets)

        def wait(iteration: Turn, x: list[Value]) -> tuple[list[Value], list[Value]]:
            point = predictor.at(x[0], problem.physical(iteration.rows(now.waiting)), now.held)
            return [tt.clip(predictor.next_state(point) + drift, *predictor.inner)], []

        with tt.named("delay"):
            ahead = tt.loop(mpc.delay, wait, [now.state])[0][0] if mpc.delay else now.state

        def improve(_: Value, knots: Value, *multipliers: Value) -> list[Value]:
            with tt.named("predict"):
                rollout = self._rollout(knots, now._replace(state=ahead), drift)
            best, *following = self._improved(knots, multipliers, now, references, *rollout)
            # Whole steps can leap to and fro across a steep part of the model, and never linearise on it.
            trusted = TRUST_RADIUS / tt.maximum(tt.max(abs(best - knots)), TRUST_RADIUS)
            return [best, tt.clip(knots + trusted * (best - knots), -self._reach, self._reach), *following]

        first = tt.where(now.started, self._knots, now.last[None])
        best, knots, *multipliers = repeated(mpc.linearisations, improve, [first, first, *self._multipliers])
        shift = np.kron(mpc.shares(mpc.knots + 1), np.eye(problem.command.size))
        later = shift @ knots.reshape(-1) if len(knots) > 1 else knots
        return best, {self._knots: later} | dict(zip(self._multipliers, multipliers, strict=True))

    def _rollout(self, knots: Value, now: Situation, drift: Value) -> tuple[Linearised, Linearised, Linearised]:
        """The outputs and the commands at each sample, and the state's last change; all scaled."""
        design = self.design
        plan, predictor, problem = design.plan, design.predictor, design.problem
        bound = MAX_SENSITIVITY if self._fed else predictor.max_sensitivity(plan.horizon)
        ends = len(design.root) or design.cost.command.any() or len(design.terminal.outputs)
        known = problem.command.range if self._fed else problem.limits
        assert known

        def predict(iteration: Turn, carried: list[Value]) -> tuple[list[Value], list[Value]]:
            x, sensitivity = carried[:2]
            basis = iteration.rows(plan.shares) if plan.moves > 1 else tt.lift([1.0])
            u, fed = basis @ knots if plan.moves > 1 else knots[0], None
            if self._fed:
                u = tt.clip(u + plan.gain / predictor.radius @ (x - now.state), -MAX_KNOT, MAX_KNOT)
                fed = tt.clip(plan.gain @ sensitivity, -bound, bound)
            command = tt.clip(problem.physical(u), *known)
            before: Point = predictor.at(x, command, now.held)
            later = tt.clip(predictor.next_state(before, packed=True) + drift, *predictor.inner)
            after = predictor.at(later, command, now.held)
            moved = tt.clip(predictor.state_jacobian.chained(before, sensitivity, basis, fed), -bound, bound)
            slopes = tt.clip(predictor.output_jacobian.chained(after, moved, basis, fed), -MAX_JACOBIAN, MAX_JACOBIAN)
            emitted = [predictor.outputs(after, packed=True), slopes, *([] if fed is None else [u, fed])]
            return [later, moved, x, sensitivity][: len(carried)], emitted

        first = [now.state, tt.lift(np.zeros((now.state.size, knots.size)))]
        last, (outputs, slopes, *commands) = tt.loop(plan.horizon, predict, first * (2 if ends else 1))
        course, fed = commands or (plan.shares @ knots, tt.lift(0.0))
        return (
            Linearised(outputs + times(design.observer.on_outputs, now.offsets), slopes),
            Linearised(course, fed + self._basis),
            Linearised((last[0] - last[-2]) / predictor.radius, last[1] - last[-1]),
        )

    def _improved(
        self,
        knots: Value,
        multipliers: tuple[Value, ...],
        now: Situation,
        references: Value,
        outputs: Linearised,
        commands: Linearised,
        change: Linearised,
    ) -> list[Value]:
        design = self.design
        plan, problem, cost, terminal = design.plan, design.problem, design.cost, design.terminal
        flat, last, gains = knots.reshape(-1), now.last, np.sqrt(cost.outputs / self._unit)
        with tt.named("cost"):
            errors = outputs.at(slice(None), problem.tracked)
            errors = errors._replace(value=errors.value - references.reshape(-1, len(problem.tracked)))
            end = Linearised(
                tt.concatenate([change.value, errors.value[-1], commands.value[-1] - problem.preferred]),
                tt.concatenate([change.slopes, errors.slopes[-1], commands.slopes[-1]]),
            )
            # The steady state does not depend on the plan where the model is linear, so it is not differentiated.
            steady = commands.value[-1] - times(terminal.command, end.value)
            terms = [Linearised(errors.value * gains[problem.tracked], errors.slopes * gains[problem.tracked, None])]
            if len(others := np.setdiff1d(problem.weighted, problem.tracked)):
                value, slopes = outputs.at(slice(None), others)
                resting = value[-1] - times(terminal.outputs, end.value)
                terms.append(Linearised((value - resting) * gains[others], slopes * gains[others, None]))
            if len(design.root):
                root = design.root / np.sqrt(self._unit)
                terms.append(Linearised(root @ end.value, root @ end.slopes))
            if self._fed:
                terms += self._penalties(commands, last, steady)
                penalty, linear_term = np.zeros((flat.size, flat.size)), tt.lift(np.zeros(flat.size))
            else:
                penalty = self._gradient[:, : flat.size]
                linear_term = times(self._gradient[:, :-1], tt.join([flat, last, steady])) + self._gradient[:, -1]
            residuals = tt.join(term.value for term in terms)
            jacobian = tt.concatenate([term.slopes.reshape(-1, flat.size) for term in terms])
        with tt.named("limits"):
            hard = self._knot_limits(flat, last)
            soft = self._other_limits(outputs, commands, *multipliers) if multipliers else None
        step, following = solve_qp_admm(
            jacobian, residuals, penalty, linear_term, hard, soft, design.mpc.iterations, design.mpc.relaxation
        )
        with tt.named("limits"):
            knots = tt.clip(flat + step, -self._reach, self._reach).reshape(*knots.shape)
        return [plan.within_rates(knots, last, whole=True) if self._coupled else knots, *following]

    def _penalties(self, commands: Linearised, last: Value, steady: Value) -> list[Linearised]:
        plan, cost, (course, slopes) = self.design.plan, self.design.cost, commands
        values = plan.penalties(cost, course, tt.concatenate([last[None], course[:-1]]), steady, np.ones(1))
        before = tt.concatenate([np.zeros((1, *slopes.shape[1:])), slopes[:-1]])
        rows = plan.penalties(cost, slopes.transpose(0, 2, 1), before.transpose(0, 2, 1), tt.lift(0.0), np.zeros(1))
        size = np.sqrt(self._unit)
        return [Linearised(v / size, r.transpose(0, 2, 1) / size) for v, r in zip(values, rows, strict=True)]

    def _knot_limits(self, flat: Value, last: Value) -> Limits:
        """On the step. The first knot's rate is one more bound on its position."""
        rates, count = self.design.plan.rates, last.size
        later = np.full(flat.size - count, self._reach)
        ends = [tt.concatenate([tt.clip(last + side * rates[0], -1.0, 1.0), side * later]) for side in (-1, 1)]
        rows, room, here = np.eye(flat.size), np.append(np.minimum(rates[0], 1), later), flat
        if self._coupled:
            ends = [tt.concatenate([end, side * rates[1:].ravel()]) for end, side in zip(ends, (-1, 1), strict=True)]
            rows, room = np.vstack([rows, rows[count:] - rows[:-count]]), np.append(room, rates[1:])
            here = tt.concatenate([flat, flat[count:] - flat[:-count]])
        return Limits(rows, ends[0] - here, ends[1] - here, room)

    def _other_limits(self, outputs: Linearised, commands: Linearised, multipliers: Value) -> SoftLimits:
        """Those on the outputs and, under feedback, on the later commands. Each row's largest slope is one."""
        design = self.design
        plan, problem = design.plan, design.problem
        samples, signals = plan.checks.T
        parts = []
        if len(samples):
            condensed = design.condensed(design.models[0])
            usual = np.abs(condensed.outputs[condensed.known :, samples, problem.limited[signals]]).max(axis=0)
            value, slopes = outputs.at(samples, problem.limited[signals])
            limits = problem.soft_limits.at(signals)
            parts.append((slopes / usual[:, None], (limits.low - value) / usual, (limits.high - value) / usual))
        if self._fed and len(plan.means) > 1:
            means = [(plan.means[1:], np.ones_like(plan.rates[1:]))]
            for matrix, room in means + [(np.diff(plan.means, axis=0), plan.rates[1:])] * plan.rated:
                value = (matrix @ commands.value).reshape(-1)
                slopes = (matrix @ commands.slopes.reshape(plan.horizon, -1)).reshape(value.size, -1)
                parts.append((slopes, -room.ravel() - value, room.ravel() - value))
        rows, low, high = (tt.concatenate(list(side)) for side in zip(*parts, strict=True))
        rows = tt.clip(rows, -MAX_SLOPE, MAX_SLOPE)
        weights = 1 / tt.maximum(tt.max(abs(rows), -1), MIN_SLOPE)
        low, high = (tt.clip(tt.clip(side, -64.0, 64.0) * weights, -2 * MAX_KNOT, 2 * MAX_KNOT) for side in (low, high))
        return SoftLimits(tt.clip(rows * weights[:, None], -1.0, 1.0), low, high, multipliers)
