"""Compile, verify and bench, from start to finish."""

from .benching import bench
from .build import Build
from .compiling import compile_model
from .conversion import convert_weights
from .firmware import Firmware, build_firmware
from .gate import Budget, assert_verified, verify
from .options import Options
from .replaying import replay
from .simulate import Simulation, simulate

__all__ = [
    "Budget",
    "Build",
    "Firmware",
    "Options",
    "Simulation",
    "assert_verified",
    "bench",
    "build_firmware",
    "compile_model",
    "convert_weights",
    "replay",
    "simulate",
    "verify",
]
