"""What other tools cost on the benchmark's workloads, measured on the same emulated cores as trimtab.

Needs the `bench` extra, and GNU cross compilers with their C libraries (newlib-nano and picolibc).
"""

from .cmsis import cmsis_programs
from .generators import generated_programs
from .trial import fastest_build

__all__ = ["measure"]


def measure(workload: str, target: str) -> list[dict]:
    """A row for each peer: the columns of recorded_peers.csv, and the flags that made it fastest."""
    programs = [*cmsis_programs(workload), *generated_programs(workload)]
    return [fastest_build(program, workload, target) for program in programs]
