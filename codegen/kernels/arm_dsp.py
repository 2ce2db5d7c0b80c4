"""Kernels for Arm cores with the DSP extension and an FPU."""

from .base import Cost, Kernel
from .formats import FLOAT32, INT16, INT32


class Smlad(Kernel):
    step_template = "dense/smlad.c.j2"
    group = 2
    streams_bias = True
    loop_cycles = 7


class Smmla(Kernel):
    step_template = "dense/smmla.c.j2"
    loop_cycles = 7


class Vfp(Kernel):
    step_template = "dense/vfp.c.j2"
    advances = True


SMLAD = Smlad("smlad", INT16, max_rows=5, step=Cost(2, 4), row=Cost(2, 8))
SMMLA = Smmla("smmla", INT32, max_rows=5, step=Cost(2, 4), row=Cost(2, 8))
VFP = Vfp("vfp", FLOAT32, max_rows=12, step=Cost(3, 8), row=Cost(3, 8))
