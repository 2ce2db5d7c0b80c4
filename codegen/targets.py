"""The cores that code is generated for, and the dense-layer kernels that suit each."""

from __future__ import annotations

from dataclasses import dataclass

from .errors import InputError


@dataclass(frozen=True)
class Kernel:
    """One way to run a dense layer. A step multiplies `group` inputs into each row of a block.

    Costs are (fixed, for each row) and only guide the choice of blocking and unrolling.
    """

    name: str  # of its macro in the templates
    dtype: str
    most_rows: int
    step_cycles: tuple[float, float]
    step_bytes: tuple[int, int]
    group: int = 1  # 0 for all of them, in a plain loop that a compiler can vectorise
    loop_cycles: int = 5
    most_written: int = 400  # rows times steps, in one turn of the inner loop
    paired: bool = False  # two rows share a word, the low one offset by 32768
    advances: bool = False  # its step moves the pointer to the weights
    streams_bias: bool = False  # it can read constant biases from among the weights
    whole_layer: bool = False  # a function in assembly, which leaves all the sums in memory


KERNELS = {
    kernel.name: kernel
    for kernel in [
        Kernel("smlad", "int16", 5, (2, 2), (4, 8), group=2, loop_cycles=7, streams_bias=True),
        Kernel("smmla", "int32", 5, (2, 2), (4, 8), loop_cycles=7),
        Kernel("vfp", "float32", 12, (3, 3), (8, 8), advances=True),
        Kernel(
            "packed",
            "int16",
            6,
            (3, 3),
            (4, 5),
            loop_cycles=4,
            most_written=144,
            paired=True,
            whole_layer=True,
            streams_bias=True,
        ),
        Kernel("halves", "int32", 5, (4, 19), (6, 36), loop_cycles=4, most_written=24, whole_layer=True),
        Kernel("thumb16", "int16", 2, (4, 6), (6, 10)),
        Kernel("risc16", "int16", 18, (1, 3), (4, 10), loop_cycles=3),
        Kernel("risc32", "int32", 18, (1, 3), (4, 10), loop_cycles=3, most_written=250),
        Kernel("dot", "int16", 4, (1, 2), (0, 0), group=0),
        Kernel("plain16", "int16", 6, (2, 2), (4, 8)),
        Kernel("plain32", "int32", 4, (2, 4), (4, 12)),
        Kernel("plain_float", "float32", 8, (2, 4), (4, 12)),
        Kernel("soft_float", "float32", 1, (2, 200), (4, 20)),
    ]
}


@dataclass(frozen=True)
class Target:
    name: str
    kernels: tuple[str, ...]
    assembly: str = ""  # the preprocessor test under which its assembly is used
    spilling_passes: tuple[str, ...] = ()  # of GCC, which are turned off around the integer kernels
    has_fpu: bool = False
    has_dsp: bool = False  # saturating instructions and the sticky Q flag
    has_long_multiply: bool = True
    short_mask: int = 0  # the widest mask that one instruction applies, where sign extension takes two

    def kernels_for(self, dtype: str) -> list[Kernel]:
        return [KERNELS[name] for name in self.kernels if KERNELS[name].dtype == dtype]


_DSP = "defined(__ARM_FEATURE_DSP) && defined(__ARM_FEATURE_UNALIGNED) && defined(__thumb2__)"
_SPILLING = ("schedule-insns", "tree-pre", "move-loop-invariants", "gcse")
_THUMB = "defined(__ARM_ARCH_6M__)"

TARGETS = {
    target.name: target
    for target in [
        Target("generic", ("dot", "plain32", "plain_float"), has_fpu=True),
        Target("cortex-m0plus", ("packed", "thumb16", "halves", "soft_float"), _THUMB, has_long_multiply=False),
        Target("cortex-m3", ("plain16", "plain32", "soft_float")),
        *(
            Target(f"cortex-{core}", ("smlad", "smmla", "vfp"), _DSP, _SPILLING, has_fpu=True, has_dsp=True)
            for core in ("m4f", "m7", "m33")
        ),
        Target("rv32imac", ("risc16", "risc32", "soft_float"), "defined(__riscv)", _SPILLING[:1], short_mask=0x7FF),
    ]
}
DEFAULT_TARGET = "cortex-m4f"


def target_named(name: str) -> Target:
    if name not in TARGETS:
        raise InputError(f"there is no target '{name}'. Choose one of {', '.join(TARGETS)}.")
    return TARGETS[name]
