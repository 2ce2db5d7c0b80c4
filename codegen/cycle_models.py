"""Models of how many cycles an instruction takes.

They follow Arm's technical reference manuals, with no wait states, a single-cycle multiplier and no
dependency stalls. They are models: no count from them was measured on a board.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass

_MULTIPLE = ("ldm", "stm", "push", "pop", "vldm", "vstm", "vpush", "vpop")


@dataclass(frozen=True)
class CycleModel:
    name: str
    instruction: Callable[[str, str, bool], int]  # of the mnemonic, its operands, and whether a load came just before
    refill: int  # after a taken branch

    def block(self, instructions: Iterable[tuple[str, str]]) -> int:
        cycles, after_load = 0, False
        for mnemonic, operands in instructions:
            cycles += self.instruction(mnemonic, operands, after_load)
            after_load = mnemonic.startswith(("ldr", "vldr")) and not mnemonic.startswith("ldrd")
        return cycles


def _words_moved(operands: str) -> int:
    registers = operands[operands.index("{") + 1 : operands.index("}")].split(", ")
    return sum(2 if name[0] == "d" else 1 for name in registers)


def _m0plus(mnemonic: str, operands: str, after_load: bool) -> int:
    if mnemonic.startswith(_MULTIPLE):
        return 1 + _words_moved(operands)
    return 2 if mnemonic.startswith(("ldr", "str")) or mnemonic == "bl" else 1


def _m4(mnemonic: str, operands: str, after_load: bool) -> int:
    if mnemonic.startswith(_MULTIPLE):
        return 1 + _words_moved(operands)
    if mnemonic.startswith(("ldrd", "strd")) or (mnemonic.startswith(("vldr", "vstr")) and operands[0] == "d"):
        return 3
    if mnemonic.startswith(("ldr", "vldr", "vstr")):
        return 1 if after_load else 2
    slow = {
        ("vdiv", "vsqrt"): 14,
        ("sdiv", "udiv"): 7,
        ("vfma", "vfms", "vfnm", "vmla", "vmls", "vnml"): 3,
        ("tbb", "tbh"): 2,
    }
    return next((cycles for names, cycles in slow.items() if mnemonic.startswith(names)), 1)


CORTEX_M0PLUS = CycleModel("Cortex-M0+ instruction timings, no wait states", _m0plus, refill=1)
CORTEX_M4 = CycleModel("Cortex-M4 instruction timings, no wait states", _m4, refill=2)
SINGLE_CYCLE = CycleModel("one cycle for each instruction", lambda *_: 1, refill=0)
