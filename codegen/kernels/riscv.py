"""Kernels for RV32 with the M extension."""

from .base import Cost, Kernel
from .formats import INT16, INT32


class Riscv(Kernel):
    step_template = "dense/riscv.c.j2"
    loop_cycles = 3


RISC16 = Riscv("risc16", INT16, max_rows=18, step=Cost(1, 4), row=Cost(3, 10))
RISC32 = Riscv("risc32", INT32, max_rows=18, step=Cost(1, 4), row=Cost(3, 10), max_written=250)
