"""trimtab verify and trimtab bench"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from .printing import print_costs, print_row

Folder = Annotated[Path, Argument(metavar="DIR", help="A folder written by trimtab compile.")]


def verify(folder: Folder, seed: Annotated[int, Option(min=0, help="For the further inputs.")] = 1) -> None:
    """Check a folder's C against its stored reference, bit for bit."""
    from .. import pipeline

    checked = pipeline.verify(folder, seed)
    for place in checked["on"]:
        print(f"No bit differs in {checked['calls']:,} calls on {place}.")


def bench(folder: Folder) -> None:
    """Measure a folder's cycles, flash, RAM, stack and host latency."""
    from .. import pipeline

    costs = pipeline.bench(folder)
    print(f"{folder}, for {costs['target']}")
    print_costs(costs)
    times = ", ".join(f"{entry} {1e6 * seconds:.3g} us" for entry, seconds in costs["host_seconds"].items())
    print_row("on this host", f"{times} ({costs['host_compiler']})")
