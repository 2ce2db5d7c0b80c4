"""A committee of fitted models as one ONNX step function, with all that the compiler needs in its metadata."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from functools import reduce
from itertools import pairwise
from typing import Any

import numpy as np
import onnx
import torch

from ...blocks.learning.output_correction import OutputCorrection
from ...codegen import CheckError, InputError
from ...codegen.onnx_io.model_file import METADATA_KEY
from ...pipeline.accuracy.precision import SAMPLED_FRACTION, PrecisionSearch
from ...pipeline.accuracy.trial import AccuracyTest
from ...pipeline.frontend import prepare
from ...pipeline.options import Options
from ..export import to_onnx
from .dataset import Array, Dataset, Signals
from .model import Model, poles
from .selection import trimmed
from .torch_layers import Clip, Scaling, dense

_TRAINED_SLACK = 0.05  # of the span, so that noise on an input at its edge is not flagged
_FINEST_NOISE = 1e-6  # of the span: about what float32 resolves
_FINEST_ERROR = 1e-4  # of the span; a log without noise would leave the learner no room to move


class Member(torch.nn.Module):
    """One model's output, its next state running free, and its next state when primed."""

    def __init__(self, model: Model, inputs: int) -> None:
        super().__init__()
        self.cell = model.dynamics.module(model.weights)
        self.observer = dense(model.gain)
        self.clip_state, self.clip_output = Clip(model.state_limits), Clip(model.output_limits)
        self.columns = torch.nn.Buffer(torch.tensor(model.taps[:, 0] * inputs + model.taps[:, 1]))
        self.inputs = inputs

    def forward(
        self, state: torch.Tensor, line: torch.Tensor, steady: torch.Tensor, measured: torch.Tensor, fresh: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        proposed, output = self.cell(state, line.index_select(1, self.columns))
        guess = self.clip_state(self.cell.start(line[:, : self.inputs], measured))
        tracked, expected = self.cell(torch.where(fresh, guess, state), steady.index_select(1, self.columns))
        primed = tracked + self.observer(measured - expected)
        return self.clip_output(output), self.clip_state(proposed), self.clip_state(primed)


class Committee(torch.nn.Module):
    """The state is the past inputs (newest first), then each member's own. `fresh` is one until the first call.

    That flag is a state of its own, since the compiler gives 32 bits to all that feeds a comparison.
    """

    def __init__(self, models: Sequence[Model], data: Dataset) -> None:
        super().__init__()
        self.inputs = Scaling(data.inputs.mean, data.inputs.deviation)
        self.outputs = Scaling(data.outputs.mean, data.outputs.deviation)
        self.clip_inputs, self.clip_measured = Clip(data.inputs.limits), Clip(data.outputs.limits)
        self.members = torch.nn.ModuleList(Member(model, len(data.inputs)) for model in models)
        self.delays = max(int(model.taps[:, 0].max()) for model in models)
        self.sizes = [self.delays * len(data.inputs), *(model.gain.shape[1] for model in models)]

    def forward(
        self, u: torch.Tensor, measured: torch.Tensor, state: torch.Tensor, fresh: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        u = self.inputs.standardise(self.clip_inputs(u))
        measured = self.outputs.standardise(self.clip_measured(measured))
        edges = np.cumsum([0, *self.sizes]).tolist()
        past, *states = (state[:, start:stop] for start, stop in pairwise(edges))
        cleared = torch.zeros_like(fresh)
        fresh = fresh > 0
        # The first priming sample stands for all the inputs before it.
        line = steady = u
        if self.delays:
            line = torch.cat([u, past], dim=1)
            steady = torch.cat([u, torch.where(fresh, torch.cat([u] * self.delays, dim=1), past)], dim=1)
        results = [member(own, line, steady, measured, fresh) for member, own in zip(self.members, states, strict=True)]
        outputs, free, primed = zip(*results, strict=True)

        def join(inputs: torch.Tensor, own: Sequence[torch.Tensor]) -> torch.Tensor:
            return torch.cat([*([inputs[:, : self.sizes[0]]] if self.delays else []), *own], dim=1)

        return self.outputs.physical(_trimmed_mean(outputs)), join(line, free), join(steady, primed), cleared


def committee_to_onnx(
    models: Sequence[Model], data: Dataset, tolerance: float, rmse: Array, noise: Array, horizons: dict[str, int]
) -> onnx.ModelProto:
    committee = Committee(models, data).float()
    first_input, first_output = data.inputs.values[:1], data.outputs.values[:1]
    past_limits = np.tile(data.inputs.standardise(data.inputs.limits), committee.delays)
    limits = np.hstack([past_limits, *(model.state_limits for model in models)])
    # Without priming, the model starts as the log did.
    starts = [model.dynamics.start(first_input, first_output) for model in models]
    initial = np.clip(np.hstack([np.tile(first_input, committee.delays), *starts])[0], *limits)
    trained = trained_inputs(data)
    metadata = {
        "version": 1,
        "sample_time": data.sample_time,
        "tolerance": tolerance,
        "trim": asdict(_trim(models, data, rmse)),
        "noise": np.maximum(noise, _FINEST_NOISE * np.ptp(data.outputs.seen, axis=0)).tolist(),
        **horizons,
        "signals": {
            "u": _describe(data.inputs) | {"trained_low": trained[0].tolist(), "trained_high": trained[1].tolist()},
            "measured": _describe(data.outputs),
            "y": {"units": data.outputs.units, "labels": data.outputs.names},
            "state": {"low": limits[0].tolist(), "high": limits[1].tolist(), "initial": initial.tolist()},
            "fresh": {"low": [0], "high": [1], "initial": [1]},
        },
        "entries": {
            "step": {"inputs": ["u"], "outputs": ["y"], "updates": {"state": "next_state", "fresh": "next_fresh"}},
            "prime": {
                "inputs": ["u", "measured"],
                "outputs": [],
                "updates": {"state": "primed_state", "fresh": "next_fresh"},
            },
        },
    }
    examples = [torch.zeros(1, size) for size in (len(data.inputs), len(data.outputs), len(initial), 1)]
    try:
        model = to_onnx(
            committee,
            examples,
            input_names=["u", "measured", "state", "fresh"],
            output_names=["y", "next_state", "primed_state", "next_fresh"],
            metadata=metadata,
        )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().splitlines()[0]
        raise InputError(f"PyTorch cannot export the equations to ONNX: {cause}. Use simpler operations.") from error
    metadata["tolerance"] = max(tolerance, _reachable_tolerance(model))
    onnx.helper.set_model_props(model, {METADATA_KEY: json.dumps(metadata)})
    return model


def trained_inputs(data: Dataset) -> Array:
    """The lowest and highest inputs that do not count as extrapolation."""
    return np.asarray(data.inputs.seen + _TRAINED_SLACK * np.outer([-1, 1], np.ptp(data.inputs.seen, axis=0)))


def _trim(models: Sequence[Model], data: Dataset, rmse: Array) -> OutputCorrection:
    low, high = np.hstack([data.outputs.seen, data.inputs.seen]).tolist()
    slowest = np.median([np.abs(1 - poles(model, data)).min() for model in models])
    error = np.maximum(rmse, _FINEST_ERROR * np.ptp(data.outputs.seen, axis=0))
    return OutputCorrection(error.tolist(), low, high, float(1 / np.clip(slowest, 10 / len(data), 1)))


def _reachable_tolerance(model: onnx.ModelProto) -> float:
    """Just above what 32 bits give, so that the compiler then widens every layer and passes.

    The compiler tests on inputs far harsher than any log, where a sound model may magnify the least rounding.
    """
    options = Options(precision="int32")
    try:
        prepared = prepare(model, options)
    except (CheckError, InputError):  # the file still runs as ONNX, and compiling it will name the cause
        return 0.0
    test = AccuracyTest(prepared.analysis, prepared.horizon, None)
    errors = PrecisionSearch(prepared.analysis, test, options).closest().errors
    return min(1.0, 0.95 * errors.worst_relative / SAMPLED_FRACTION)


def _describe(signals: Signals) -> dict[str, Any]:
    low, high = signals.limits.tolist()
    return {"low": low, "high": high, "units": signals.units, "labels": signals.names}


def _trimmed_mean(values: Sequence[torch.Tensor]) -> torch.Tensor:
    """As `selection.combine`, by passes of a bubble sort that each carry off one extreme."""
    kept = list(values)
    for carry, leave in [(torch.maximum, torch.minimum), (torch.minimum, torch.maximum)] * trimmed(len(values)):
        extreme = kept.pop()
        for index, value in enumerate(kept):
            extreme, kept[index] = carry(extreme, value), leave(extreme, value)
    return reduce(torch.add, kept) / len(kept)
