"""Monte Carlo campaigns, which give the same results wherever they run."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from typing import TypeVar

import numpy as np

from ...codegen import InputError

Outcome = TypeVar("Outcome")
MAX_TASKS = 64  # each carries its own copy of `run` to a worker


def campaign(
    run: Callable[[np.random.Generator], Outcome], count: int, *, seed: int = 0, executor: Executor | None = None
) -> list[Outcome]:
    """run(generator), `count` times and in order. Run k's generator depends only on the seed and on k.

    For an executor of other processes, `run` must be picklable: a module's function, or a partial of one on a Build.
    """
    if count < 1 or seed < 0:
        raise InputError(f"a campaign needs at least one run and a seed that is not negative, not {count} and {seed}.")
    seeds = np.random.SeedSequence(seed).spawn(count)
    if executor is None:
        return _run_each(run, seeds)
    size = -(-count // MAX_TASKS)
    tasks = [executor.submit(_run_each, run, seeds[k : k + size]) for k in range(0, count, size)]
    try:
        return [outcome for task in tasks for outcome in task.result()]
    finally:
        for task in tasks:
            task.cancel()


def _run_each(run: Callable[[np.random.Generator], Outcome], seeds: Sequence[np.random.SeedSequence]) -> list[Outcome]:
    return [run(np.random.default_rng(seed)) for seed in seeds]
