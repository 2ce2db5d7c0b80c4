"""Finds C compilers and runs them. GNU's are preferred; zig, a dependency, serves for any that is missing."""

from __future__ import annotations

import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from ...codegen import CheckError
from ...codegen.targets import TARGETS

ZIG = (sys.executable, "-m", "ziglang", "cc")
ONLY_WHAT_IS_USED = ("-ffunction-sections", "-fdata-sections", "-Wl,--gc-sections")
PRINTED = "printed.txt"  # beside what `build` gives: the tools' standard output


@dataclass(frozen=True)
class Compiler:
    command: tuple[str, ...]
    flags: tuple[str, ...] = ("-O2",)
    libraries: tuple[str, ...] = ()

    def with_flags(self, *flags: str) -> Compiler:
        return replace(self, flags=flags)

    @property
    def is_zig(self) -> bool:
        return self.command[: len(ZIG)] == ZIG

    @property
    def description(self) -> str:
        zig = self.is_zig
        name = "zig clang" if zig else Path(self.command[0]).name
        return f"{name} {_version(ZIG if zig else self.command[:1])} {' '.join(self.flags)}"

    @contextmanager
    def build(self, files: Mapping[str, str], arguments: Sequence[str]) -> Iterator[Path]:
        """Compile and link the .c files among `files`; the result lasts until the block ends."""
        with tempfile.TemporaryDirectory(prefix="trimtab-", ignore_cleanup_errors=True) as folder:
            for name, text in files.items():
                Path(folder, name).write_text(text, encoding="utf-8", errors="surrogateescape")
            sources = [name for name in files if name.endswith(".c")]
            command = [*self.command, *self.flags, *arguments, *sources, *self.libraries, "-o", "linked.out"]
            result = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace", check=False)
            if result.returncode:
                messages = "\n".join(result.stderr.strip().splitlines()[:20])
                raise CheckError(f"the C does not build with {self.description}:\n{messages}")
            Path(folder, PRINTED).write_text(result.stdout, encoding="utf-8")
            yield Path(folder, "linked.out")


@cache
def _version(command: tuple[str, ...]) -> str:
    return subprocess.run([*command, "-dumpversion"], capture_output=True, text=True, check=False).stdout.strip()


def host_compiler(gnu: bool = True) -> Compiler:
    return Compiler(("gcc",) if gnu and shutil.which("gcc") else ZIG)


def can_emulate(target: str) -> bool:
    return bool(TARGETS[target].emulated_cpu)


def gnu_cross_compiler(target: str) -> Compiler:
    """The generated C needs no C library, so a GNU toolchain without one will do."""
    return Compiler((*TARGETS[target].gcc.split(), "-ffreestanding", "-nostdlib"), libraries=("-lgcc",))


def cross_compiler(target: str, gnu: bool = True) -> Compiler:
    if gnu and shutil.which(gnu_cross_compiler(target).command[0]):
        return gnu_cross_compiler(target)
    zig_flags = TARGETS[target].zig.split()
    return Compiler((*ZIG, "-target", *zig_flags, "-fno-sanitize=undefined", "-g"))  # -g keeps the symbols
