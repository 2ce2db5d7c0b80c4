"""The Program behind a plant model: from an ONNX file, or from a python-control system."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx

from ... import codegen as tt
from ...codegen import Array, InputError, Interval, Program, Signal
from ..arguments import broadcast_setting
from ..learning.output_correction import OutputCorrection
from .committee import member_programs

Ranges = Mapping[str, Mapping[str, Any]]
Noise = dict[str, float]
Trained = dict[str, tuple[float, float]]

DOUBLINGS = 18  # a response is summed over up to 2^18 samples


class Source(NamedTuple):
    """A Program, and what a fit knows besides: each output's noise, and each column's range in the log."""

    program: Program
    noise: Noise
    trained: Trained
    members: Callable[[], tuple[Program, ...]] = tuple  # of a committee


def read_plant(source: Any, sample_time: float | None, ranges: Ranges) -> Source:
    if isinstance(source, str | Path | onnx.ModelProto):
        model = source if isinstance(source, onnx.ModelProto) else tt.load_model(source)
        program, metadata = tt.read_onnx(model, ranges=ranges), tt.metadata_of(model)
        members = partial(member_programs, model, ranges)
        if "trim" not in metadata:
            return Source(program, {}, {}, members)
        fitted = OutputCorrection.stored(metadata["trim"])
        signals = [*program.step.outputs, tt.inputs_of(program.step)[0].signal]
        columns = [name for signal in signals for name in signal.element_names()]
        trained = dict(zip(columns, zip(fitted.low, fitted.high, strict=True), strict=True))
        # Earlier files have only the whole error.
        noise = broadcast_setting(metadata.get("noise", fitted.error), (len(fitted.error),), "the noise", "positive")
        return Source(program, dict(zip(columns, noise.tolist(), strict=False)), trained, members)
    if not isinstance(source, Program):
        return Source(_linear_program(source, sample_time, ranges), {}, {})
    if ranges:
        raise InputError("a Program declares its own ranges. Leave `ranges` out.")
    return Source(source, {}, {})


def _linear_program(system: Any, sample_time: float | None, ranges: Ranges) -> Program:
    import control  # here, since every compile imports the blocks

    if not isinstance(system, control.StateSpace | control.TransferFunction):
        raise InputError(
            f"a {type(system).__name__} is no plant model. Give a Program, an ONNX file, a fitted model's plant(), or "
            "a StateSpace or TransferFunction of python-control."
        )
    try:
        system = control.ss(system)
    except (ValueError, NotImplementedError) as error:
        raise InputError(f"python-control cannot realise this system: {error}. Give it as a StateSpace.") from None
    if control.isctime(system):
        if sample_time is None:
            raise InputError("the system is in continuous time. Give a `sample_time`.")
        system = control.c2d(system, sample_time)
    if not system.nstates:
        raise InputError("the system has no state, so it is a gain and not a plant. Give it its dynamics.")
    names = [*system.input_labels, *system.output_labels]
    if set(ranges) != set(names) or not all(
        isinstance(r, Mapping) and {"low", "high"} <= {*r} for r in ranges.values()
    ):
        raise InputError(f"give `ranges` for each of {names}, as {{'{names[0]}': {{'low': -1, 'high': 1}}}}.")

    def signal(name: str, labels: list[str]) -> Signal:
        low, high, units = ([ranges[label].get(key, "") for label in labels] for key in ("low", "high", "units"))
        return Signal.checked(name, len(labels), "input", low, high, units, labels)

    inputs, outputs = signal("inputs", system.input_labels), signal("outputs", system.output_labels)
    assert inputs.range and outputs.range
    bound = _state_bound(system, inputs.range, outputs.range)
    state = Signal.checked("state", system.nstates, "state", -bound, bound, labels=system.state_labels)
    x, u = tt.declare(state), tt.declare(inputs)
    step = tt.entry(
        [u], {replace(outputs, role="output"): system.C @ x + system.D @ u}, {x: system.A @ x + system.B @ u}
    )
    return Program({"step": step}, None if system.dt is True else system.dt)


def _state_bound(system: Any, inputs: Interval, outputs: Interval) -> Array:
    """An observer rebuilds the state from the inputs and outputs, so their ranges bound it, stable or not."""
    import control

    drive = system.B * inputs.magnitude
    try:
        covariance = drive @ drive.T + 1e-12 * np.sum(drive**2) * np.eye(system.nstates)
        gain = control.dlqe(system.A, np.eye(system.nstates), system.C, covariance, np.diag(outputs.magnitude**2))[0]
    except (np.linalg.LinAlgError, ValueError):
        raise InputError("an unstable mode of the system shows in no output. Remove it, or measure it.") from None
    driven = np.hstack([(system.B - gain @ system.D) * inputs.magnitude, gain * outputs.magnitude])
    return peak_response(system.A - gain @ system.C, driven)


def peak_response(a: Array, b: Array) -> Array:
    """The most that each state of a stable x' = a x + b u reaches while no input passes one in size."""
    for _ in range(DOUBLINGS):
        if np.abs(a).max(initial=0) < 1e-6:
            break
        a, b = a @ a, np.hstack([b, a @ b])
    return np.asarray(np.abs(b).sum(axis=1))
