"""Runs a recorded closed loop again on the emulated core, to check it and to time it."""

from __future__ import annotations

from typing import Any

from ...codegen import CheckError
from ...runtime.recording import Recording
from ..builds.build import Build
from ..reports.costs import METERED_INSTRUCTIONS

MAX_METERED_STEPS = 100


def replay(build: Build, recording: Recording, *, period: float, clock: float) -> dict[str, Any]:
    """Metrics of a loop that ran through Recording(build.host()). Raises CheckError if a bit differs.

    `cycles` is the modelled cost of all the entries called in one step, at its worst over steps spread through the
    record, and `period_share` is that as a fraction of `period` seconds at `clock` hertz. Both are None on a core with
    no timing model. A target with no core is replayed on the exact reference.
    """
    if mismatches := recording.mismatches(build.emulated() if build.image else build.exact()):
        raise CheckError(f"the C on the host and on the {build.lowered.target} differ at {mismatches} steps.")
    cycles = _worst_cycles(build, recording) if build.report["costs"]["cycles"] else None
    fraction = cycles and cycles / (period * clock)
    return {"steps": recording.steps, "mismatches": mismatches, "cycles": cycles, "period_share": fraction}


def _worst_cycles(build: Build, recording: Recording) -> int:
    """Metering is slow, so the host carries the state from one metered step to the next."""
    affordable = 2 * METERED_INSTRUCTIONS // sum(build.report["costs"]["instructions"].values())
    every = -(-recording.steps // max(3, min(MAX_METERED_STEPS, affordable)))
    host, metered = build.host(), build.emulated(metered=True)
    totals: dict[int, int] = {}
    for step, function, arguments, _ in recording.calls:
        if (recording.steps - step) % every == 0 and function in build.lowered.calls:
            metered.core.write(metered.STATE, host.memory.tobytes())
            metered.raw(function, *(argument[:1] for argument in arguments))
            totals[step] = totals.get(step, 0) + (metered.core.costs[-1].cycles or 0)
        host.raw(function, *arguments)
    return max(totals.values())
