"""Compilers and flags that a user names, written as on a command line. No shell reads them."""

from __future__ import annotations

import os
import shlex
import shutil
import subprocess
from dataclasses import replace
from itertools import islice
from pathlib import Path

from ...codegen import InputError
from .compilers import Compiler, can_emulate, cross_compiler, gnu_cross_compiler, host_compiler


def user_host_compiler(command: str | None, flags: str | None) -> Compiler:
    return _flagged(host_compiler() if command is None else Compiler(_command(command)), flags)


def user_cross_compiler(target: str, command: str | None, flags: str | None) -> Compiler | None:
    """It is given the core's options in GCC's spelling, and then the flags. None for a target with no core."""
    if not can_emulate(target):
        if command is not None or flags is not None:
            raise InputError(f"the target '{target}' has no core to emulate. Use --cc and --cflags for the host.")
        return None
    if command is None:
        return _flagged(cross_compiler(target), flags)
    gnu = gnu_cross_compiler(target)
    theirs = replace(gnu, command=(*_command(command), *gnu.command[1:]))
    # Clang often comes without the routines that a core lacks instructions for, and can use GCC's.
    found = (path for compiler in (theirs, gnu) if (path := _support_library(compiler)))
    return _flagged(replace(theirs, libraries=tuple(islice(found, 1))), flags)


def _support_library(compiler: Compiler) -> str | None:
    if not shutil.which(compiler.command[0]):
        return None
    asked = subprocess.run([*compiler.command, "-print-libgcc-file-name"], capture_output=True, text=True, check=False)
    path = Path(asked.stdout.strip())
    return str(path) if path.is_absolute() and path.is_file() else None


def _flagged(compiler: Compiler, flags: str | None) -> Compiler:
    return compiler if flags is None else compiler.with_flags(*words(flags))


def _command(text: str) -> tuple[str, ...]:
    """With an absolute path, since the compiler runs in a folder of its own."""
    program, *options = words(text) or [""]
    if not (found := shutil.which(program)):
        raise InputError(f"the compiler '{program}' cannot be found. Put it on PATH, or give its path.")
    return str(Path(found).absolute()), *options


def words(text: str) -> list[str]:
    try:
        return shlex.split(text.replace(os.sep, "/"))  # a backslash would be read as an escape
    except ValueError as error:
        raise InputError(f"cannot read the options '{text}': {error}. Balance their quotes.") from None
