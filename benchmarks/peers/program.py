"""One peer's C for one workload, and the driver that times it."""

from dataclasses import dataclass
from pathlib import Path

import jinja2
import numpy as np

TEMPLATES = Path(__file__).parent / "templates"
Q15_ONE = 2**15
_ENVIRONMENT = jinja2.Environment(
    loader=jinja2.FileSystemLoader(TEMPLATES), undefined=jinja2.StrictUndefined, trim_blocks=True
)


def render(template, **values):
    return _ENVIRONMENT.get_template(template).render(**values)


def encode(values, full_scale):
    """As q15 fractions of a full scale, or as float32 when there is none."""
    if full_scale is None:
        return np.asarray(values, np.float32)
    return np.clip(np.rint(values / full_scale * Q15_ONE), -Q15_ONE, Q15_ONE - 1).astype(np.int16)


@dataclass(frozen=True)
class Program:
    peer: str
    source: str
    call: str  # reads the array `in` and writes the array `out`
    includes: tuple[Path, ...] = ()
    options: tuple[str, ...] = ("",)  # the peer's own build switches, each tried with every set of flags
    input_scales: np.ndarray | None = None  # the full scale of each element, in a 16-bit program
    output_scales: np.ndarray | None = None

    @property
    def is_float(self):
        return self.input_scales is None

    def encoded(self, inputs):
        return encode(inputs, self.input_scales)

    def decoded(self, outputs):
        return outputs if self.is_float else outputs * self.output_scales / Q15_ONE

    def driver(self, inputs, output_count):
        element = "float" if self.is_float else "int16_t"
        return render(
            "driver.c.j2", program=self, element=element, inputs=self.encoded(inputs), output_count=output_count
        )
