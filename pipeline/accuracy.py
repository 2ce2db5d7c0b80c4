"""Measures a lowered program against the float64 reference."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ..codegen import InputError, Status, sampling
from ..codegen.calibrate import as_runs, work
from ..codegen.graph import Array, Interval, Node
from ..codegen.lower import Analysis
from ..codegen.lowered.exact import Exact
from ..codegen.lowered.statements import Lowered
from ..codegen.programs import Entry
from ..codegen.reference import Reference

EFFORT = 6e8  # multiply-adds, which bounds the number of samples for a large model
CHUNK = 512
BINS = 40
STRETCH = 1.5  # real inputs reach this far beyond recorded ones
FINEST_SPAN = 2.0**-12  # of the size that an output can reach: 0.1% of that is about what float32 can resolve
LEAST_MOVEMENT = 2.0**-7  # of how far it can move: for one that the samples leave saturated
NEAR_TIE = 2.0**-20  # of the size of what is compared
FAR_OUTSIDE = 8  # spans; a value further than this from the usual ones is judged against that share of its distance

Script = list[tuple[str, Array]]  # calls to make in turn from the initial state, each on the same lanes


@dataclass(frozen=True)
class Errors:
    shares: Array  # the worst error of each output element, as a share of its span
    span: Array
    samples: int
    saturated: int
    of_calls: Array  # each call's worst share, in no order
    by_level: Array  # the worst share in each of BINS slices of an output's usual values, lowest first
    by_step: Array  # and at each call of a run

    @property
    def share(self) -> float:
        return float(self.shares.max())


class Trial:
    """Inputs that calibration has not seen, with the extremes that it found, and the reference's answers to them."""

    def __init__(self, analysis: Analysis, horizon: int, recorded: Array | None) -> None:
        self.program, self._rng = analysis.program, np.random.default_rng(3)
        self._limits, entries = analysis.calibration.range_of, self.program.signal_entries
        self.names = [name for entry in entries.values() for signal in entry.outputs for name in signal.element_names()]
        widths = {name: sum(signal.size for signal in entry.outputs) for name, entry in entries.items()}
        self._columns = {
            name: slice(end - widths[name], end)
            for name, end in zip(widths, np.cumsum(list(widths.values())), strict=True)
        }
        if self.program.has_memory:
            runs, defining = self._runs(horizon, recorded)
            scripts = [list(sampling.free_run(self.program, batch, self._rng)) for batch in runs]
        else:
            typical, others = self._points(analysis, recorded)
            scripts, defining = [[call] for call in (*typical, *others)], len(typical)
        self._scripts = [[(name, arguments.astype(np.float32)) for name, arguments in script] for script in scripts]
        self._expected = [self._answers(script) for script in self._scripts]
        self._usual = self._band(defining)
        if not np.isfinite(self._usual).all():
            raise InputError("a comparison is within rounding of a tie for every input. Give it a clear margin.")
        nodes = [node for entry in entries.values() for node in entry.outputs.values()]
        reach = Interval(*np.hstack([analysis.calibration.range_of(node) for node in nodes]))
        span = np.max([2 * self._usual.radius, FINEST_SPAN * reach.magnitude, LEAST_MOVEMENT * reach.radius], axis=0)
        self.span = np.where(span > 0, span, 1.0)

    def _points(self, analysis: Analysis, recorded: Array | None) -> tuple[Script, Script]:
        typical, others = [], []
        for name, entry in self.program.signal_entries.items():
            count = int(np.clip(EFFORT / work(entry), 256, sampling.SPAN_SAMPLES))
            if name == "step" and recorded is not None:
                usual = _spread_over(recorded, 2 * count, self._rng)
                harder = _stretched(usual, entry.box)
            else:
                usual = sampling.uniform_with_corners(entry.box, count, self._rng)
                spread = sampling.thorough(entry.box, [node.data.shape for node in entry.inputs], count, self._rng)
                harder = np.vstack([spread, self._rng.permutation(analysis.calibration.extremes[name])[:count]])
            typical += [(name, usual[k : k + CHUNK]) for k in range(0, len(usual), CHUNK)]
            others += [(name, harder[k : k + CHUNK]) for k in range(0, len(harder), CHUNK)]
        return typical, others

    def _runs(self, horizon: int, recorded: Array | None) -> tuple[list[Array], int]:
        """One batch of runs. Its first lanes define the span, and the others are harder."""
        box, lanes = self.program.step.box, 10
        if recorded is None:
            usual = (
                sampling.uniform_with_corners(box, horizon * lanes, self._rng)
                .reshape(lanes, horizon, -1)
                .swapaxes(0, 1)
            )
            harder = sampling.held_steps(
                box, int(np.clip(EFFORT / horizon / work(self.program.step), 12, 54)), horizon, self._rng
            )
        else:
            every = as_runs(recorded, horizon)
            usual = every[:, np.unique(np.linspace(0, every.shape[1] - 1, 32).astype(int))]
            harder = _stretched(usual, box)
        self._usual_lanes = usual.shape[1]
        return [np.hstack([usual, harder])], 1

    def _answers(self, script: Script) -> list[Array]:
        """NaN from where a comparison is so near a tie that even float32 might rightly decide it the other way."""
        reference, answers = Reference(self.program), []
        latest: dict[Node, Array] = {}
        undecided = np.zeros(len(script[0][1]), bool)

        def watch(node: Node, values: Array) -> None:
            latest[node] = values
            if node.operation.jumps:
                a, b = node.operands
                gap, size = np.abs(latest[a] - latest[b]), self._limits(a).hull(self._limits(b)).magnitude
                undecided[:] |= ((gap > 0) & (gap < NEAR_TIE * size)).any(axis=1)

        for name, arguments in script:
            outputs = reference.call(name, arguments.astype(np.float64), watch)
            answers.append(np.where(undecided[:, None], np.nan, outputs))
        return answers

    def _band(self, defining: int) -> Interval:
        low, high = np.full(len(self.names), np.inf), np.full(len(self.names), -np.inf)
        for script, answers in zip(self._scripts[:defining], self._expected, strict=False):
            for (name, _), values in zip(script, answers, strict=True):
                usual, columns = values[: self._usual_lanes if self.program.has_memory else None], self._columns[name]
                low[columns] = np.fmin(low[columns], np.fmin.reduce(usual))
                high[columns] = np.fmax(high[columns], np.fmax.reduce(usual))
        return Interval(low, high)

    def measure(self, lowered: Lowered, briefly: bool = False) -> Errors:
        """Through encode, the entry and decode, as firmware would. A brief measure serves to compare choices."""
        exact, worst, samples, saturated = Exact(lowered), np.zeros(len(self.names)), 0, 0
        of_calls, by_level, by_step = [], np.zeros(BINS), np.zeros(max(map(len, self._scripts)))
        lanes = max(48, int(EFFORT / 16 / work(self.program.step))) if briefly else None
        for script, answers in zip(self._scripts[: 1 if briefly else None], self._expected, strict=False):
            exact.reset()
            for step, (name, arguments) in enumerate(script[: 40 if briefly else None]):
                call, columns = lowered.calls[name], self._columns[name]
                arguments, expected = arguments[:lanes], answers[step][:lanes]
                codes, status = exact.call(name, exact.call(call.encoders[0], arguments)[0])
                familiar = _within_training(self.program.entries[name], arguments)
                samples, saturated = samples + len(status), saturated + int(np.sum(status[familiar] & Status.SATURATED))
                if call.decoder:
                    outside = np.abs(expected - np.clip(expected, *self._usual.at(columns)))
                    size = np.maximum(self.span[columns], outside / FAR_OUTSIDE)
                    error = np.nan_to_num(np.abs(exact.call(call.decoder, codes)[0] - expected) / size, nan=np.inf)
                    error[np.isnan(expected)] = 0
                    worst[columns] = np.maximum(worst[columns], error.max(axis=0))
                    levels = np.nan_to_num((expected - self._usual.low[columns]) / self.span[columns])
                    np.maximum.at(by_level, np.clip(BINS * levels, 0, BINS - 1).astype(int), error)
                    of_calls.append(error.max(axis=1))
                    by_step[step] = max(by_step[step], error.max())
        return Errors(worst, self.span, samples, saturated, np.concatenate(of_calls), by_level, by_step)


def _within_training(entry: Entry, arguments: Array) -> NDArray[np.bool_]:
    """Other calls report a saturation by design, which says nothing about the scaling."""
    low, high = np.hstack(
        [node.data.trained or np.outer([-np.inf, np.inf], np.ones(node.size)) for node in entry.arguments]
    )
    return np.asarray(np.all((low <= arguments) & (arguments <= high), axis=1))


def _spread_over(rows: Array, count: int, rng: np.random.Generator) -> Array:
    """A sample of the rows that keeps each column's extremes."""
    chosen = np.concatenate([rows.argmin(axis=0), rows.argmax(axis=0), rng.permutation(len(rows))[:count]])
    return np.asarray(rows[rng.permutation(np.unique(chosen))])


def _stretched(rows: Array, box: Interval) -> Array:
    flat = rows.reshape(-1, rows.shape[-1])
    middle = Interval(flat.min(axis=0), flat.max(axis=0)).middle
    return np.asarray(np.clip(middle + STRETCH * (rows - middle), *box))
