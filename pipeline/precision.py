"""Chooses 16 or 32 bits for each layer, and holds the result to the tolerance."""

from __future__ import annotations

from collections import Counter
from collections.abc import Set
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..codegen import CheckError
from ..codegen.calibrate import repeats, work_of
from ..codegen.layers import INPUTS, OUTPUTS
from ..codegen.lower import Analysis, lower
from ..codegen.lowered.statements import Lowered
from ..codegen.targets import target_named
from .accuracy import Errors, Trial
from .options import Options

SAFE_SHARE = 0.6  # of the tolerance: a sampled worst case is an underestimate, so a narrow pass is a miss
MOST_GROUPS = 10  # of neighbouring layers, which are weighed together
MOST_STEPS_FOR_ADVICE = 1000  # operations one after another, counting each turn of a loop

Group = tuple[str, ...]


@dataclass(frozen=True)
class Choice:
    lowered: Lowered
    wide: Set[str] | None  # None for float32
    errors: Errors


class PrecisionSearch:
    def __init__(self, analysis: Analysis, trial: Trial, options: Options, tolerance: float) -> None:
        self.analysis, self.trial, self.options, self.tolerance = analysis, trial, options, tolerance
        self.everything = frozenset(analysis.layers.names)

    def _try(self, wide: Set[str] | None, briefly: bool = False) -> Choice:
        lowered = lower(self.analysis, target_named(self.options.target), wide, self.options.favour_size)
        return Choice(lowered, wide, self.trial.measure(lowered, briefly))

    @cached_property
    def harm(self) -> dict[Group, float]:
        """The error with only this group of layers at 16 bits."""
        first, *inner, last = self.analysis.layers.names
        runs = np.array_split(np.arange(len(inner)), min(len(inner), MOST_GROUPS)) if inner else []
        groups = [(first,), *(tuple(inner[k] for k in run) for run in runs), (last,)]
        return {group: self._try(self.everything - set(group), briefly=True).errors.share for group in groups}

    def worst_layer(self, choice: Choice) -> str | None:
        """Among the 16-bit layers; if there are none, the one that would suffer most from 16 bits.

        None in float32, and where finding out would take far longer than the compile and could change nothing.
        """
        slow = sum(map(repeats, self.analysis.program.step.nodes)) > MOST_STEPS_FOR_ADVICE
        if choice.wide is None or (slow and choice.wide == self.everything):
            return None
        narrow = [group for group in self.harm if not choice.wide >= set(group)]
        group = max(narrow or self.harm, key=self.harm.__getitem__)
        return group[0] if len(group) == 1 else f"{group[0]}' to '{group[-1]}"

    def choose(self) -> Choice:
        fixed: dict[str, Set[str] | None] = {"int16": frozenset(), "int32": self.everything, "float32": None}
        precision = self.options.precision
        choice = self._try(fixed[precision]) if precision in fixed else self._automatic()
        if choice.errors.share > self.tolerance:
            raise CheckError(self._explain(choice))
        return choice

    def _automatic(self) -> Choice:
        if self.analysis.program.wide:
            return self._try(self.everything)
        limits = self.analysis.calibration.limits
        exact = {node for node in self.analysis.whole if node in limits and limits[node].magnitude.max() < 2**15}
        needed = frozenset(self.analysis.layers.before_jumps(self.analysis.program, exact))
        if any(state.data.role == "estimate" for state in self.analysis.program.states):
            needed |= {INPUTS, OUTPUTS}  # a filter resolves far less than its sensors' noise
        goal = SAFE_SHARE * self.tolerance
        choice = self._try(needed)
        if choice.errors.share <= goal or needed == self.everything:
            return choice
        # The brief errors understate the full ones; what all the layers gave together says by how much.
        candidates = [group for group in self.harm if not needed & set(group)]
        understated = max(1.0, choice.errors.share / max(self._together(candidates), 1e-300))
        saving = Counter[str]()
        for node in self.analysis.program.step.nodes:
            saving[self.analysis.layers.of(node)] += work_of(node)
        narrow: list[Group] = []
        for group in sorted(
            candidates, key=lambda group: self.harm[group] ** 2 / (1 + sum(saving[name] for name in group))
        ):
            if len(narrow) + 1 < len(candidates) and min(understated, 1.5) * self._together([*narrow, group]) <= goal:
                narrow.append(group)
        while True:
            choice = self._try(self.everything - {name for group in narrow for name in group})
            if choice.errors.share <= goal or not narrow:
                return choice
            narrow.remove(max(narrow, key=self.harm.__getitem__))

    def _together(self, groups: list[Group]) -> float:
        return float(np.linalg.norm([self.harm[group] for group in groups]))

    def _explain(self, choice: Choice) -> str:
        errors, precision = choice.errors, self.options.precision
        name = self.trial.names[int(errors.shares.argmax())]
        how = "even with 32-bit integers" if precision == "auto" else f"with --precision {precision}"
        found = (
            f"'{name}' is off by {percent(errors.share)} of its span {how}; the tolerance is {percent(self.tolerance)}."
        )
        if precision == "int16":
            cause = f"Most of that comes from layer '{self.worst_layer(choice)}'."
            return f"{found}\n{cause} Use --precision auto, or raise --tolerance."
        if precision != "float32" and self._try(None).errors.share <= self.tolerance:
            return (
                f"{found}\nIts values vary too widely in size for fixed point. Use --precision float32, which meets it."
            )
        return f"{found}\nNarrow the input ranges, shorten --horizon if the state is unstable, or raise --tolerance."


def percent(share: float) -> str:
    return f"{100 * share:.2g}%" if share < 0.1 else f"{100 * share:.0f}%"
