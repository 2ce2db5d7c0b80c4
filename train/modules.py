"""From a PyTorch module to checked C, or to a Program, in one call."""

import inspect
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx
import torch

from ..codegen import Program, read_onnx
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
    return compile_model(_exported(module, example_inputs, input_names, output_names), folder, **options)


def read_module(
    module: torch.nn.Module,
    example_inputs: torch.Tensor | Sequence[torch.Tensor],
    ranges: Mapping[str, Mapping[str, Any]],
    *,
    input_names: Sequence[str] = (),
    output_names: Sequence[str] = ("output",),
) -> Program:
    """The module as a Program, to build on. `ranges` is as a ranges file has them."""
    return read_onnx(_exported(module, example_inputs, input_names, output_names), ranges=ranges)


def _exported(
    module: torch.nn.Module,
    example_inputs: torch.Tensor | Sequence[torch.Tensor],
    input_names: Sequence[str],
    output_names: Sequence[str],
) -> onnx.ModelProto:
    count = 1 if isinstance(example_inputs, torch.Tensor) else len(example_inputs)
    names = input_names or list(inspect.signature(module.forward).parameters)[:count]
    return to_onnx(module, example_inputs, input_names=names, output_names=output_names)
