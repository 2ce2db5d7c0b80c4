"""Compile, verify and bench, from start to finish."""

from .build import Build
from .checks import bench, verify
from .compiling import compile_model
from .options import Options

__all__ = ["Build", "Options", "bench", "compile_model", "verify"]
