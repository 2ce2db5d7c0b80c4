"""Runs an image on the QEMU machine that stands in for its target's board."""

from __future__ import annotations

import math
import re
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from ...codegen import CheckError, InputError
from ...codegen.targets import KB, MemoryMap, Target


def command_for(target: Target, image: Path, memory: MemoryMap, serve: bool) -> list[str]:
    machine = target.machine
    assert machine
    system = ["qemu-system-arm"] if target.is_arm else ["qemu-system-riscv32", "-bios", "none"]
    words = [*system, "-M", machine.name, "-display", "none", "-monitor", "none", "-nic", "none"]
    if machine.resizable_soc and memory != machine.map:
        words += ["-global", f"{machine.resizable_soc}.flash-size={-(-memory.flash_size // KB) * KB}"]
        words += ["-global", f"{machine.resizable_soc}.sram-size={memory.ram_size}"]
    if serve:  # the counter then counts about one for each instruction, and not the host's time
        words += ["-icount", f"shift={round(math.log2(1e9 / machine.clock))}"]
    words += ["-serial", "pty" if serve else "none", "-semihosting-config", "enable=on,target=native"]
    return [*words, "-kernel", str(image)]


@contextmanager
def _running(command: Sequence[str]) -> Iterator[subprocess.Popen[str]]:
    if not shutil.which(command[0]):
        raise InputError(f"{command[0]} is not on PATH. Install QEMU to run an image here.")
    with subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def boot(command: Sequence[str], timeout: float) -> str:
    """What an image prints until it ends its own run. Raises CheckError unless it ends well."""
    with _running(command) as process:
        try:
            printed = process.communicate(timeout=timeout)[0]
        except subprocess.TimeoutExpired:
            process.kill()
            raise CheckError(f"the image was still running after {timeout:g} s:\n{process.communicate()[0]}") from None
    printed = "\n".join(line for line in printed.splitlines() if "has no peer" not in line)  # of the unused network
    if process.returncode:
        raise CheckError(f"the image stopped with status {process.returncode} under QEMU:\n{printed}")
    return printed


@contextmanager
def serving(command: Sequence[str]) -> Iterator[str]:
    """Runs QEMU until the block ends, and gives the pseudo-terminal that its UART is on."""
    with _running(command) as process:
        assert process.stdout
        printed = ""
        for line in process.stdout:
            printed += line
            if found := re.search(r"redirected to (\S+)", line):
                yield found[1]
                return
        raise CheckError(f"QEMU did not start:\n{printed}")
