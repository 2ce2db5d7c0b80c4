"""From a plant model to a controller's checked C."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from ....blocks.control.goals import Goals, Limits
from ....codegen import CheckError, InputError
from ....codegen.emit import checked_prefix
from ....codegen.targets import DEFAULT_TARGET
from ....pipeline import Build, compile_model
from ....pipeline.builds.folder import check_writable
from ....pipeline.options import Options
from .candidates import LAWS, Candidate, Designer
from .checks import first_failure, in_lanes
from .report.findings import add_findings, control_loop
from .source import open_plant

AS_GOOD = 1.03  # times the best law's error
DEFAULT_NAME = "controller"


@dataclass(frozen=True)
class Controller:
    """law: the one that was written. candidates: every law that was tried, the cheapest first."""

    law: str
    build: Build
    candidates: tuple[Candidate, ...]


def design_controller(
    model: Any,
    folder: str | Path | None = None,
    *,
    track: Sequence[str] | None = None,
    limits: Limits | None = None,
    rates: Mapping[str, float] | None = None,
    disturbances: Sequence[str] = (),
    law: str = "auto",
    response: float | None = None,
    delay: int = 1,
    learn: str | None = None,
    name: str | None = None,
    target: str = DEFAULT_TARGET,
    package: str | Sequence[str] = (),
    seed: int = 0,
    progress: Callable[[str], object] = str,
) -> Controller:
    """Design a controller for anything that `PlantModel` takes, compile it, and write it to `folder` if one is given.

    Raises InputError for goals that the plant cannot meet and CheckError if no law is safe; nothing is written then.
    """
    if law not in ("auto", *LAWS):
        raise InputError(f"there is no law '{law}'. Choose one of auto, {', '.join(LAWS)}.")
    if learn not in (None, "ekf"):
        raise InputError(f"a controller cannot learn by '{learn}'. Use ekf.")
    name = checked_prefix(DEFAULT_NAME if name is None else name)
    Options(target=target, package=package)
    if folder is not None:
        check_writable(Path(folder), name, also=[f"{name}.onnx"])

    plant = open_plant(model, disturbances)
    goals = Goals(plant, track, limits, rates, response, delay)
    with threadpool_limits(1), np.errstate(all="ignore"):  # the matrices are small, and a trial step may diverge
        designer = Designer(goals, seed, progress)
        candidates = designer.candidates(law)
        while candidate := _choice(candidates, law):
            progress(f"Compiling the {candidate.law} law, and flying its C on fresh episodes")
            try:
                build = _checked_build(designer, candidate, name=name, target=target, package=package)
                break
            except CheckError as error:
                candidate.failure = f"in C, {error}"
        else:
            raise CheckError(_no_safe_law(candidates, law))
        progress("Finding the margins, and flying the C for the report")
        add_findings(build, designer, candidates, law)
    if folder is not None:
        for path in build.save(folder):
            progress(f"Leaving {path} as it is: trimtab did not write it, or it has been edited")
    return Controller(candidate.law, build, tuple(candidates))


def _choice(candidates: Sequence[Candidate], law: str) -> Candidate | None:
    safe = [candidate for candidate in candidates if not candidate.failure]
    if not safe or law != "auto":
        return safe[-1] if safe else None
    best = min(candidate.error for candidate in safe)
    return next(candidate for candidate in safe if candidate.error <= AS_GOOD * best)


def _checked_build(designer: Designer, candidate: Candidate, **options: Any) -> Build:
    assert candidate.program
    build = compile_model(candidate.program, loop=control_loop(designer.region, candidate.law), **options)
    failure = first_failure(
        lambda _, episodes: in_lanes(designer.goals, [build.host() for _ in range(len(episodes))]),
        designer.tuner.trials(),
        designer.tuner.length,
    )
    if failure:
        raise CheckError(failure.reason)
    return build


def _no_safe_law(candidates: Sequence[Candidate], law: str) -> str:
    reasons = "".join(f"\n  {candidate.law}: {candidate.failure}." for candidate in candidates)
    other_laws = "" if law == "auto" else "--law auto, "
    return (
        f"no law passed the checks, so nothing was written.{reasons}\nTry {other_laws}narrower limits on the outputs, "
        "less delay, or a log with a shorter sample time."
    )
