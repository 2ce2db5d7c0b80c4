"""Checks the C on the host in a process of its own, since C that was edited may crash or never return."""

from __future__ import annotations

import json
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

from ...runtime.toolchain.compilers import Compiler
from ..builds.build import Build
from .comparison import Check, Scripts, compared, count_calls

PATIENCE, SECONDS_PER_CALL = 300.0, 0.01


def compared_on_host(folder: str | Path, compiler: Compiler, scripts: Scripts) -> Check:
    place = f"the host ({compiler.description})"
    seconds = PATIENCE + SECONDS_PER_CALL * count_calls(scripts)
    with tempfile.TemporaryDirectory(prefix="trimtab-") as scratch:
        answer = Path(scratch, "check.json")
        command = [
            sys.executable,
            "-c",
            f"import sys; sys.path[:] = sys.argv[1:]; import {__name__} as m; m._answer()",
            *sys.path,
        ]
        question = pickle.dumps((place, folder, compiler, scripts, answer))
        try:
            ended = subprocess.run(command, input=question, capture_output=True, timeout=seconds, check=False)
        except subprocess.TimeoutExpired:
            return Check(place, False, f"on {place}, the C does not finish within {seconds:.0f} s.")
        if answer.exists():
            return Check(*json.loads(answer.read_bytes()))
    said = ended.stderr.decode(errors="replace").strip().splitlines()[-10:]
    return Check(place, False, "\n".join([f"on {place}, the C crashes (exit status {ended.returncode}).", *said]))


def _answer() -> None:
    place, folder, compiler, scripts, answer = pickle.load(sys.stdin.buffer)  # from the process that started this one
    check = compared(place, lambda: Build.load(folder).host(compiler), scripts)
    answer.write_text(json.dumps(check), encoding="utf-8")
