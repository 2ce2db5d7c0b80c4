"""The QEMU machine that stands in for each target's board, and running an image on it."""

from __future__ import annotations

import math
import re
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from ..codegen import CheckError, InputError

KB, MB = 1024, 1024**2


@dataclass(frozen=True)
class MemoryMap:
    flash_address: int
    flash_size: int
    ram_address: int
    ram_size: int

    def __post_init__(self) -> None:
        regions = {"flash": (self.flash_address, self.flash_size), "ram": (self.ram_address, self.ram_size)}
        for name, (address, size) in regions.items():
            if not (address >= 0 and address % 128 == 0 and size > 0 and address + size <= 2**32):
                raise InputError(
                    f"{size:,} bytes of {name} at {address:#x} cannot be used. Give --{name}-address a multiple of "
                    f"128, and --{name}-size a size that ends within 32 bits."
                )
        if max(self.flash_address, self.ram_address) < min(sum(region) for region in regions.values()):
            raise InputError("flash and RAM overlap. Give the address and the size of each.")


@dataclass(frozen=True)
class Machine:
    name: str
    map: MemoryMap
    clock: float  # what its cycle counter counts, in hertz
    uart: str
    uart_address: int

    def command(self, image: Path, memory: MemoryMap, serve: bool) -> list[str]:
        system = ["qemu-system-riscv32", "-bios", "none"] if self.name == "virt" else ["qemu-system-arm"]
        command = [*system, "-M", self.name, "-display", "none", "-monitor", "none", "-nic", "none"]
        if self.name == "microbit" and memory != self.map:
            command += ["-global", f"nrf51-soc.flash-size={-(-memory.flash_size // KB) * KB}"]
            command += ["-global", f"nrf51-soc.sram-size={memory.ram_size}"]
        if serve:  # the counter then counts about one for each instruction, and not the host's time
            command += ["-icount", f"shift={round(math.log2(1e9 / self.clock))}"]
        command += ["-serial", "pty" if serve else "none", "-semihosting-config", "enable=on,target=native"]
        return [*command, "-kernel", str(image)]


_MPS2 = MemoryMap(0, 4 * MB, 0x2000_0000, 4 * MB)
MACHINES = {
    "cortex-m0plus": Machine("microbit", MemoryMap(0, 256 * KB, 0x2000_0000, 16 * KB), 16e6, "nrf51", 0x4000_2000),
    "cortex-m3": Machine("mps2-an385", _MPS2, 25e6, "cmsdk", 0x4000_4000),
    "cortex-m4f": Machine("mps2-an386", _MPS2, 25e6, "cmsdk", 0x4000_4000),
    "cortex-m7": Machine("mps2-an500", _MPS2, 25e6, "cmsdk", 0x4000_4000),
    "cortex-m33": Machine(
        "mps2-an505", MemoryMap(0x1000_0000, 4 * MB, 0x3800_0000, 2 * MB), 20e6, "cmsdk", 0x5020_0000
    ),
    "rv32imac": Machine("virt", MemoryMap(0x8000_0000, 16 * MB, 0x8100_0000, 16 * MB), 1e9, "ns16550", 0x1000_0000),
}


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
