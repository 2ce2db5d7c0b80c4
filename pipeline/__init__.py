"""Compile, verify and bench, from start to finish."""

from .build import Build
from .checks import bench, verify
from .compiling import compile_model
from .options import Options
from .replaying import replay
from .simulate import Simulation, simulate

__all__ = ["Build", "Options", "Simulation", "bench", "compile_model", "replay", "simulate", "verify"]
