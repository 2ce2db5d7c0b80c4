"""Cycles and memory, layer by layer."""

from __future__ import annotations

import re
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence

from ..codegen import Status
from ..codegen.emit.text import comment
from ..codegen.layers import INPUTS
from ..codegen.lowered.statements import Assign, Buffer, Dense, flattened, own_buffers
from ..runtime.profiling import Profiler
from .build import Build


def layer_costs(build: Build, layers: Sequence[str]) -> dict[str, dict[str, int | None]]:
    """For each layer of `step`: its part of one call's cycles, the constants it reads, and the RAM that it writes."""
    read, written = defaultdict[str, set[Buffer]](set), defaultdict[str, set[Buffer]](set)
    for statement in flattened(build.lowered.functions["step"].body):
        read[statement.label] |= set(own_buffers(statement))
        if isinstance(statement, Assign | Dense):
            written[statement.label].add(statement.target.buffer)
        if isinstance(statement, Dense) and statement.product.plan.bias_first:
            read[statement.label].discard(statement.product.bias)
    cycles = _cycles(build, layers)
    return {
        label: {
            "cycles": None if cycles is None else cycles[label],
            "constants": _bytes(read[label], "constant"),
            "ram": _bytes(written[label], "scratch", "state") + 2 * _bytes(read[label], "banked"),
        }
        for label in layers
    }


def _bytes(buffers: Iterable[Buffer], *kinds: str) -> int:
    return sum(buffer.nbytes for buffer in buffers if buffer.kind in kinds)


def _cycles(build: Build, labels: Sequence[str]) -> Counter[str] | None:
    if build.image is None:
        return None
    calls, runner = next(calls for calls in build.golden if calls.function == "step"), build.emulated()
    inputs = calls.arguments[0][calls.status & Status.INVALID_INPUT == 0]
    profiler = Profiler(build.image, _owner_of(build.sources[f"{build.name}.c"], build.name, labels))
    spent = profiler.cycles(runner.core, lambda: runner.raw("step", inputs[len(inputs) // 2]))
    spent[INPUTS] += spent.pop("", 0)  # with the call itself
    return spent


def _owner_of(source: str, name: str, labels: Sequence[str]) -> Callable[[int], str | None]:
    """Each layer is a function under a comment of its name. Every function ends with a brace in the first column."""
    by_comment = {f"/* {comment(label)} */": label for label in labels}
    starts, owners, lines = [0], list[str | None]([None]), source.splitlines()
    for number, line in enumerate(lines, 1):
        if re.match(rf"static void {name}_layer_|{name}_status {name}_step\(|}}", line):
            starts.append(number + (line[0] == "}"))
            owners.append(None if line[0] == "}" else by_comment.get(lines[number - 2], INPUTS))
    return lambda line: owners[bisect_right(starts, line) - 1]
