"""The demos, by name."""

from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

from ..codegen import InputError
from ..pipeline import Options

DEMOS = ["f16", "f16-estimator", "f16-graybox", "learners"]


def run_demo(
    name: str, folder: str | Path, *, seed: int = 0, target: str = "cortex-m4f", progress: Callable[[str], object] = str
) -> dict[str, Any]:
    """Run a demo, write its build folder and report, and give the report."""
    if name not in DEMOS:
        raise InputError(f"there is no demo '{name}'. Choose one of {', '.join(DEMOS)}.")
    Options(target=target)  # refuses a wrong target before any training
    script = import_module(f".{name.replace('-', '_')}", __package__)
    report: dict[str, Any] = script.run(Path(folder), seed, target, progress)
    return report
