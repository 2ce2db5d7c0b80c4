"""Compares the C's statements with those that were generated, and so every bound, shift and threshold in them.

Calls cannot show them all, since few inputs reach a saturation deep inside a layer.
"""

from __future__ import annotations

import hashlib
import re
from collections import Counter
from collections.abc import Mapping, Sequence

from ..codegen import CheckError
from ..codegen.emit import emit
from ..runtime.toolchain import Compiler
from .build import Build
from .c_text import TABLE, Statement, blank, code_of, statements_of
from .checks import Check

REMEDY = "Undo the edit, or change the model and compile it again."
_ASSIGNMENT = re.compile(r"const \w+ v\d+ =|total =|(state->\w+|out|codes|values)\[")
_SCALAR = re.compile(r"(?<![\w.])(?:\d[\d.]*(?:e[-+]\d+)?f|\d{3,})(?![\w.]| *\])")  # not the shifts and indices
_HINT = re.compile(r"\w+_UNROLL\s*\(\s*\d+\s*\)|__attribute__\s*\(\((?:[^()]|\([^()]*\))*\)\)")


def as_generated(build: Build, file: str) -> str | None:
    """A folder from 0.1.0 has only the file's hash, which the file as it stands or as it prints today may have."""
    if file in build.generated:
        return build.generated[file]
    hashes = build.report.get("hashes", {})

    def is_original(text: str) -> bool:
        return bool(hashlib.sha256(text.encode("utf-8", "surrogateescape")).hexdigest() == hashes.get(file))

    if is_original(build.sources[file]):
        return build.sources[file]
    printed = emit(build.lowered, build.name, hashes.get("the model", ""), build.report.get("trimtab"))[file]
    return printed if is_original(printed) else None


def check_statements(build: Build, compilers: Sequence[Compiler]) -> Check:
    """Code may be added or moved. A statement may be rewritten only if that leaves the machine code as it was."""
    file = f"{build.name}.c"
    source, original = build.sources[file], as_generated(build, file)
    if original is None:
        return _check_scalars(build, file)
    expected, found = _statements(original), _statements(source)
    lost = _first_surplus(expected, found)
    if lost is None:
        return Check("statements", True, f"The C has all {len(expected):,} generated statements, with their numbers.")
    if same_machine_code(build.sources, build.sources | {file: original}, compilers):
        return Check("statements", True, f"{file} is edited, and compiles to the same code as it did when generated.")
    change = f"{file} has lost the generated statement '{lost.text}'"
    if new := _first_surplus(found, expected):
        line = source.count("\n", 0, new.start) + 1
        change = f"line {line} of {file} has '{new.text}', and the generated '{lost.text}' is gone"
    return Check("statements", False, f"{change}. {REMEDY}")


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


def _first_surplus(these: Sequence[Statement], others: Sequence[Statement]) -> Statement | None:
    """Of the statements that occur more often here than among the others, the first that is out of step with them."""
    surplus = Counter(s.tokens for s in these) - Counter(s.tokens for s in others)
    in_step = {s for s, other in zip(these, others, strict=False) if s.tokens == other.tokens}
    return min((s for s in these if s.tokens in surplus), key=lambda s: s in in_step, default=None)


def same_machine_code(files: Mapping[str, str], others: Mapping[str, str], compilers: Sequence[Compiler]) -> bool:
    try:
        return all(_assembly(files, compiler) == _assembly(others, compiler) for compiler in compilers)
    except CheckError:  # which the check that runs the C reports
        return False


def _assembly(files: Mapping[str, str], compiler: Compiler) -> str:
    """Without line numbers, and with labels numbered in order, since names make no difference to the code."""
    with compiler.build(files, ["-S", "-w", "-g0", "-fno-lto", "-fno-verbose-asm"]) as path:
        text = re.sub(r'.*\.c".*', "", path.read_text("utf-8", "replace"))
    labels = {label: f"L{k}" for k, label in enumerate(re.findall(r"^([\w.]+):", text, re.MULTILINE))}
    return re.sub(r"[\w.]+", lambda word: labels.get(word[0], word[0]), text)
