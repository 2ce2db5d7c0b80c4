"""Verifying and timing a build."""

from __future__ import annotations

import timeit
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from ..codegen import CheckError, Status
from ..runtime.runners import CodeRunner
from .build import Build
from .costs import measure_costs
from .equivalence import Calls, exercise, first_difference


def check_runners(build: Build, scripts: Sequence[Sequence[Calls]]) -> dict[str, Any]:
    """Raise CheckError unless the C answers as the scripts say, on the host and on the emulated core."""
    with ThreadPoolExecutor() as pool:
        compiling, image = pool.submit(build.host), build.image
        host = compiling.result()
    runners: dict[str, CodeRunner] = {f"the host ({host.compiler.description})": host}
    if image:
        runners[f"an emulated {image.target} ({image.compiler})"] = build.emulated()
    for place, runner in runners.items():
        for script in scripts:
            if difference := first_difference(runner, script):
                raise CheckError(f"on {place}, the C differs from the exact reference: {difference}.")
    return {"on": list(runners), "calls": sum(len(calls.status) for script in scripts for calls in script)}


def verify(folder: str | Path, seed: int = 1) -> dict[str, Any]:
    """Check a folder's C, as it stands, against its golden vectors and on further inputs. Raises CheckError."""
    build = Build.load(folder)
    return check_runners(build, [build.golden, *(exercise(build.lowered, seed + k) for k in range(3))])


def bench(folder: str | Path) -> dict[str, Any]:
    """The costs of a folder's C on its core, and each entry's seconds for one call on this machine."""
    build = Build.load(folder)
    host, seconds = build.host(), {}
    for calls in build.golden:
        if calls.function in build.lowered.calls:
            valid = [
                np.repeat(argument[calls.status & Status.INVALID_INPUT == 0], 8, axis=0) for argument in calls.arguments
            ]
            times = timeit.repeat(lambda: host.raw(calls.function, *valid), number=1, repeat=7)  # noqa: B023
            seconds[calls.function] = min(times) / len(valid[0])
    costs = measure_costs(build.lowered, build.name, build.image, build.golden)
    return costs | {"target": build.lowered.target, "host_seconds": seconds, "host_compiler": host.compiler.description}
