"""Compile, verify and bench, from start to finish."""

from .builds.build import Build
from .builds.conversion import convert_weights
from .checks.gate import Budget, assert_verified, verify
from .checks.replay import replay
from .compiler import compile_model
from .firmware.image import Firmware, build_firmware
from .flight import Flight, fly
from .options import Options
from .reports.bench import bench
from .simulation import Simulation, simulate

__all__ = [
    "Budget",
    "Build",
    "Firmware",
    "Flight",
    "Options",
    "Simulation",
    "assert_verified",
    "bench",
    "build_firmware",
    "compile_model",
    "convert_weights",
    "fly",
    "replay",
    "simulate",
    "verify",
]
