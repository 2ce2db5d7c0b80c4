"""Checks a build's C against the exact reference, wherever it can run."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from ...codegen import CheckError
from ...runtime.runners import CodeRunner
from ..builds.build import Build
from .test_vectors import Calls, first_difference

Scripts = Sequence[Sequence[Calls]]


class Check(NamedTuple):
    name: str
    passed: bool
    message: str


def count_calls(scripts: Scripts) -> int:
    return sum(len(calls.status) for script in scripts for calls in script)


def compared(place: str, runner: Callable[[], CodeRunner], scripts: Scripts) -> Check:
    """C that does not build, or that faults, fails like C that differs."""
    try:
        opened = runner()
        for script in scripts:
            if difference := first_difference(opened, script):
                raise CheckError(f"the C differs from the exact reference: {difference}.")
    except CheckError as error:
        return Check(place, False, f"on {place}, {error}")
    return Check(place, True, f"No bit differs in {count_calls(scripts):,} calls on {place}.")


def require(checks: Sequence[Check]) -> None:
    if failures := [check.message for check in checks if not check.passed]:
        raise CheckError("\n".join(failures))


def check_runners(build: Build, scripts: Scripts) -> dict[str, Any]:
    """Raise CheckError unless the C answers as the scripts say, on the host and on the emulated core."""
    with ThreadPoolExecutor() as pool:
        compiling = pool.submit(build.host)
        image = build.image
        host = compiling.result()
    checks = [compared(f"the host ({host.compiler.description})", lambda: host, scripts)]
    checks += [compared(f"an emulated {image.target} ({image.compiler})", build.emulated, scripts)] if image else []
    require(checks)
    return {"on": [check.name for check in checks], "calls": count_calls(scripts)}
