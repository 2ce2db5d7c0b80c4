"""Runs whole demos over several seeds, and holds each run to the goals that its script lists."""

import argparse
import sys
import tempfile
import time
from typing import Any

import numpy as np

from trimtab.examples.catalogue import DEMOS, demo_script, run_demo

MAX_SECONDS = 180


def misses_of(name: str, seeds: range) -> list[str]:
    goals = {"under three minutes": lambda metrics: metrics["seconds"] < MAX_SECONDS}
    goals |= getattr(demo_script(name), "GOALS", {})
    runs: list[dict[str, Any]] = []
    for seed in seeds:
        start = time.monotonic()
        with tempfile.TemporaryDirectory() as folder:
            runs.append(run_demo(name, folder, seed=seed)["metrics"] | {"seconds": time.monotonic() - start})
    print(f"{name}, seeds {seeds[0]} to {seeds[-1]}: median (least to most)")
    for key in runs[0]:
        if values := [run[key] for run in runs if isinstance(run.get(key), int | float)]:
            print(f"  {key:<34} {np.median(values):.4g} ({min(values):.4g} to {max(values):.4g})", flush=True)
    by_seed = zip(seeds, runs, strict=True)
    return [f"{name}, seed {seed}: {goal}" for seed, run in by_seed for goal, holds in goals.items() if not holds(run)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", default=list(DEMOS))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    options = parser.parse_args()
    seeds = range(options.first, options.first + options.seeds)
    misses = [miss for name in options.names for miss in misses_of(name, seeds)]
    print("\n".join(f"MISSED {miss}" for miss in misses) or "Every goal is met.")
    sys.exit(bool(misses))


if __name__ == "__main__":
    main()
