"""Compares the C's statements with those that were generated, and so every bound, shift and threshold in them.

Calls cannot show them all, since few inputs reach a saturation deep inside a layer.
"""

from __future__ import annotations

import hashlib
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from difflib import SequenceMatcher
from functools import lru_cache

from ...codegen import CheckError
from ...codegen.emit import emit
from ...runtime.toolchain.compilers import Compiler
from ..builds.build import Build
from .c_text import TABLE, Statement, blank, code_of, statements_of
from .comparison import Check

MAX_PASSAGES = 200  # that are tried, each at the cost of hashing the file
REMEDY = "Undo the edit, or change the model and compile it again."
_ASSIGNMENT = re.compile(r"const \w+ v\d+ =|total =|(state->\w+|out|codes|values)\[")
_SCALAR = re.compile(r"(?<![\w.])(?:\d[\d.]*(?:e[-+]\d+)?f|\d{3,})(?![\w.]| *\])")  # not the shifts and indices
_HINT = re.compile(r"\w+_UNROLL\s*\(\s*\d+\s*\)|__attribute__\s*\(\((?:[^()]|\([^()]*\))*\)\)")


def as_generated(build: Build, file: str) -> str | None:
    """A folder from 0.1.0 has only the file's hash, by which the original may be recognised."""
    if file in build.generated:
        return build.generated[file]
    digest = build.report.get("hashes", {}).get(file)
    for text in _possible_originals(build, file) if digest else ():
        if hashlib.sha256(text.encode("utf-8", "surrogateescape")).hexdigest() == digest:
            return text
    return None


def _possible_originals(build: Build, file: str) -> Iterator[str]:
    """The file as it stands; as it prints today; and as it stands, with one passage as that prints today."""
    yield build.sources[file]
    model_hash = build.report["hashes"].get("the model", "")
    release = build.report.get("trimtab")
    yield (printed := emit(build.lowered, build.name, model_hash, release)[file])
    ours, todays = build.sources[file].splitlines(keepends=True), printed.splitlines(keepends=True)
    changes = [change for change in SequenceMatcher(None, ours, todays).get_opcodes() if change[0] != "equal"]
    for _, start, end, first, last in changes[:MAX_PASSAGES]:
        yield "".join([*ours[:start], *todays[first:last], *ours[end:]])


def check_statements(build: Build, compilers: Sequence[Compiler]) -> Check:
    """Code may be added. A statement may be rewritten or moved only if that leaves the machine code as it was."""
    file = f"{build.name}.c"
    source, original = build.sources[file], as_generated(build, file)
    if original is None:
        return _check_scalars(build, file)
    expected, found = _statements(original), _statements(source)
    remaining = (statement.tokens for statement in found)
    if all(statement.tokens in remaining for statement in expected):
        return Check("statements", True, "The C has every generated statement, with its numbers, in order.")
    if same_machine_code(build.sources, build.sources | {file: original}, compilers):
        return Check("statements", True, f"{file} is edited, and compiles to the same code as it did when generated.")
    lost, start = _first_change(expected, found)
    line = source.count("\n", 0, start) + 1
    return Check("statements", False, f"line {line} of {file} no longer has the generated '{lost.text}'. {REMEDY}")


def _check_scalars(build: Build, file: str) -> Check:
    """With no original, the stored program still gives its bounds and gains, which every release prints alike."""
    printed = _statements(emit(build.lowered, build.name)[file])
    expected = [(s, number) for s in printed if _ASSIGNMENT.match(s.text) for number in _SCALAR.findall(s.text)]
    found = Counter(number for s in _statements(build.sources[file]) for number in _SCALAR.findall(s.text))
    lost = Counter(number for _, number in expected) - found
    for statement, number in expected:
        if number in lost:
            message = f"{file} has lost the stored constant {number}, as in '{statement.text}'. {REMEDY}"
            return Check("statements", False, message)
    note = "The folder has no copy of the generated C, so only calls check the rest of its code."
    return Check("statements", True, f"The C's statements hold {len(expected):,} stored bounds and gains. {note}")


def _statements(source: str) -> list[Statement]:
    """Without the entries of tables, which have their own check, and without hints to the compiler."""
    code = _HINT.sub(blank, code_of(source))
    code = TABLE.sub(lambda table: table[0][: table.start(2) - table.start()].ljust(len(table[0])), code)
    return list(statements_of(code))


def _first_change(expected: Sequence[Statement], found: Sequence[Statement]) -> tuple[Statement, int]:
    """A generated statement that is gone, and where in the file it would be."""
    matcher = SequenceMatcher(None, [s.tokens for s in expected], [s.tokens for s in found])
    _, lost, _, instead, _ = next(change for change in matcher.get_opcodes() if change[0] in ("replace", "delete"))
    return expected[lost], found[min(instead, len(found) - 1)].start if found else 0


def same_machine_code(files: Mapping[str, str], others: Mapping[str, str], compilers: Sequence[Compiler]) -> bool:
    try:
        return all(_assembly(tuple(files.items()), c) == _assembly(tuple(others.items()), c) for c in compilers)
    except CheckError:  # which the check that runs the C reports
        return False


@lru_cache(maxsize=8)
def _assembly(files: tuple[tuple[str, str], ...], compiler: Compiler) -> str:
    """Without line numbers, and with labels numbered in order, since names make no difference to the code."""
    with compiler.build(dict(files), ["-S", "-w", "-g0", "-fno-lto", "-fno-verbose-asm"]) as path:
        text = re.sub(r'.*\.c".*', "", path.read_text("utf-8", "replace"))
    labels = {label: f"L{k}" for k, label in enumerate(re.findall(r"^([\w.]+):", text, re.MULTILINE))}
    return re.sub(r"[\w.]+", lambda word: labels.get(word[0], word[0]), text)
