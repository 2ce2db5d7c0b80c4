"""From a PyTorch module to checked C in one call."""

import inspect
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from ..pipeline import Build, compile_model
from .export import to_onnx


def compile_module(
    module: torch.nn.Module,
    example_inputs: torch.Tensor | Sequence[torch.Tensor],
    folder: str | Path | None = None,
    *,
    input_names: Sequence[str] = (),
    output_names: Sequence[str] = ("output",),
    **options: Any,
) -> Build:
    """Inputs are named after the parameters of `forward` unless named here. The options are `compile_model`'s."""
    count = 1 if isinstance(example_inputs, torch.Tensor) else len(example_inputs)
    names = input_names or list(inspect.signature(module.forward).parameters)[:count]
    return compile_model(
        to_onnx(module, example_inputs, input_names=names, output_names=output_names), folder, **options
    )
