"""Experiment design, fitting and export. Names load on first use, because most of them need PyTorch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .compiling import compile_module
    from .covering import cover_with_count, cover_with_epsilon, coverage, direct_training_set, grid
    from .excitation import doublets, multisine, peak_factor, random_steps
    from .export import export_onnx
    from .fit_report import write_fit_report
    from .fitting import Fit, FittedModel, fit
    from .graybox import Equations, Unknown
    from .regression import fit_regressor

# Those without PyTorch come first, so that looking up one of their names never loads it.
_MODULES = ("excitation", "covering", "export", "regression", "compiling", "graybox", "fitting", "fit_report")

__all__ = [
    "Equations",
    "Fit",
    "FittedModel",
    "Unknown",
    "compile_module",
    "cover_with_count",
    "cover_with_epsilon",
    "coverage",
    "direct_training_set",
    "doublets",
    "export_onnx",
    "fit",
    "fit_regressor",
    "grid",
    "multisine",
    "peak_factor",
    "random_steps",
    "write_fit_report",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
        modules = (import_module(f".{module}", __name__) for module in _MODULES)
        return next(getattr(module, name) for module in modules if hasattr(module, name))
