"""From a PyTorch module to one self-contained ONNX file."""

import json
import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import onnx
import torch
from onnxscript.optimizer import fold_constants, remove_unused_nodes

from ..codegen.onnx_io.model_file import METADATA_KEY
from ..runtime.atomic_write import write_whole


def export_onnx(
    module: torch.nn.Module,
    example_inputs: torch.Tensor | Sequence[torch.Tensor],
    path: str | Path,
    *,
    input_names: Sequence[str],
    output_names: Sequence[str],
    metadata: Mapping[str, Any] | None = None,
) -> Path:
    """Write `module` with the shapes of `example_inputs`. `metadata` is stored as JSON under the key "trimtab"."""
    model = to_onnx(module, example_inputs, input_names=input_names, output_names=output_names, metadata=metadata)
    write_whole(path, model.SerializeToString())
    return Path(path)


def to_onnx(
    module: torch.nn.Module,
    example_inputs: torch.Tensor | Sequence[torch.Tensor],
    *,
    input_names: Sequence[str],
    output_names: Sequence[str],
    metadata: Mapping[str, Any] | None = None,
) -> onnx.ModelProto:
    """The model that `export_onnx` writes, in memory."""
    arguments = (example_inputs,) if isinstance(example_inputs, torch.Tensor) else tuple(example_inputs)
    was_training = module.training
    try:
        with _quiet():
            # The optimiser's rewrite rules can break a graph: fusing Min and Max into Clip drops a bound.
            program = torch.onnx.export(
                module.eval(),
                arguments,
                input_names=input_names,
                output_names=output_names,
                verbose=False,
                optimize=False,
            )
            assert program is not None
            fold_constants(program.model)
            remove_unused_nodes(program.model)
    finally:
        module.train(was_training)
    model: onnx.ModelProto = program.model_proto
    # The exporter's notes hold stack traces, with paths from the machine that ran it.
    for part in (model.graph, *model.graph.node, *model.graph.input, *model.graph.output, *model.graph.value_info):
        part.ClearField("metadata_props")
    if metadata is not None:
        onnx.helper.set_model_props(model, {METADATA_KEY: json.dumps(metadata)})
    return model


@contextmanager
def _quiet() -> Iterator[None]:
    earlier = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(earlier)
