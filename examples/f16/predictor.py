"""A NARX network predicts an F-16's next state for its control law, and relearns when the elevator is damaged."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

from ...blocks import Ekf
from ...codegen import CheckError
from ...pipeline import Build
from ...runtime import F16, Recording, Runner
from ...train import compile_module, fit_regressor, multisine, random_steps

Array = NDArray[np.float64]

STEPS, SAMPLE_TIME, NOISE = 2400, 0.02, 0.01
EFFECT_LEFT = 0.6
ALPHA_GAIN, RATE_GAIN, INTEGRAL_GAIN = 2.2, 0.8, 3.0
REGRESSORS = {
    "labels": ["alpha", "q", "elevator", "last elevator", "command"],
    "units": ["deg", "deg/s", "deg", "deg", "deg"],
    "low": [-10, -50, -25, -25, -25],
    "high": [25, 50, 25, 25, 25],
}
PREDICTIONS = {"labels": ["next alpha", "next q"], "units": ["deg", "deg/s"], "low": [-15, -60], "high": [30, 60]}


class Flight(NamedTuple):
    wanted: Array
    regressors: Array
    predicted: Array
    measured: Array  # a step later, like `truth`
    truth: Array


def fly(wanted: Array, dither: Array, predictor: Runner | None, rng: np.random.Generator) -> Flight:
    """Follow an angle of attack. A command takes effect one sample late, so the law acts on the predicted state.

    With no predictor, it acts on the measured state and the aircraft stays healthy: that gives the training data.
    """
    aircraft = F16(sample_time=SAMPLE_TIME, noise=(NOISE, NOISE), seed=rng)
    measured = aircraft.measure()
    rows = []
    command = integral = last_elevator = aircraft.state.elevator
    aim = measured[0]
    for step, goal in enumerate(wanted):
        if predictor and step == len(wanted) // 2:
            aircraft.effectiveness = EFFECT_LEFT
        elevator = rng.normal(aircraft.state.elevator, NOISE)
        regressors = np.array([*measured, elevator, last_elevator, command])
        alpha, q = predictor.step(regressors) if predictor else measured
        measured = aircraft.step(command)
        last_elevator = elevator
        if predictor:
            predictor.learn(regressors, measured)
        aim += 0.1 * (goal - aim)
        integral += INTEGRAL_GAIN * SAMPLE_TIME * (alpha - aim)
        command = np.clip(integral + ALPHA_GAIN * (alpha - aim) + RATE_GAIN * q + dither[step], -25, 25)
        rows.append((goal, regressors, (alpha, q), measured, aircraft.truth))
    return Flight(*map(np.array, zip(*rows, strict=True)))


def train_and_compile(rng: np.random.Generator, target: str, progress: Callable[[str], object]) -> Build:
    progress("Exciting the aircraft")
    wanted = 7 + random_steps(6000, SAMPLE_TIME, (1, 3), amplitude=9, seed=rng)[:, 0]
    record = fly(wanted, multisine(6000, SAMPLE_TIME, (0.1, 3), rms=1.5, seed=rng)[:, 0], None, rng)
    progress("Training a NARX network in PyTorch")
    network = fit_regressor(record.regressors, record.measured, units=6, seed=int(rng.integers(2**31)))
    progress("Exporting it to ONNX")
    return compile_module(
        network,
        network.centre[None],
        input_names=["regressors"],
        output_names=["prediction"],
        name="f16",
        target=target,
        precision="int16",
        tolerance="0.2%",  # room for the weights to learn in costs them some of their 16 bits
        ranges={"regressors": REGRESSORS, "prediction": PREDICTIONS},
        learn=Ekf(noise=1.5 * NOISE, drift=2e-4),
        progress=progress,
    )


def run(folder: Path, seed: int, target: str, progress: Callable[[str], object]) -> dict[str, Any]:
    rng = np.random.default_rng(seed)
    build = train_and_compile(rng, target, progress)

    progress(f"Flying {STEPS} steps with the C in the loop")
    offsets = rng.uniform(1.5, 4, STEPS // 150) * np.resize([1, -1], STEPS // 150)
    recording = Recording(build.host())
    flight = fly(np.repeat(6.5 + offsets, 150), np.zeros(STEPS), recording, rng)

    progress("Replaying the flight on the references and the emulated core")
    mismatches = recording.mismatches(build.exact(), *([build.emulated()] if build.image else []))
    reference = build.reference()
    in_float64 = []
    for regressors, measured in zip(flight.regressors, flight.measured, strict=True):
        in_float64.append(reference.step(regressors))
        reference.learn(regressors, measured)
    predictions = {
        "frozen": build.host().step(flight.regressors),
        "learning": flight.predicted,
        "float64": np.array(in_float64),
    }
    errors = {name: (values - flight.truth)[:, 1] for name, values in predictions.items()}

    build.report["summary"] = (
        "Half-way, the elevator loses 40% of its effect. Each rmse is the error of the predicted pitch rate against "
        "the noise-free aircraft over the last quarter, in deg/s: with the factory weights, with the C learning, and "
        "with the float64 reference learning. Mismatches count the steps at which the C differs in any bit from the "
        "exact reference or the emulated core."
    )
    build.report["metrics"] = {"steps": recording.steps, "mismatches": mismatches} | {
        f"rmse_{name}": float(np.sqrt(np.mean(error[-STEPS // 4 :] ** 2))) for name, error in errors.items()
    }
    if mismatches:
        raise CheckError(f"the C differs from its exact reference or the emulated core at {mismatches} steps.")
    build.save(folder, {"The flight, with the generated C in the loop": plot(flight, errors)})
    return build.report


def plot(flight: Flight, errors: dict[str, Array]) -> Figure:
    figure = Figure(figsize=(9, 7), layout="constrained")
    time = SAMPLE_TIME * np.arange(STEPS)
    tracking, effort, learning = axes = figure.subplots(3, sharex=True)
    tracking.plot(time, flight.wanted, color="0.6", label="commanded")
    tracking.plot(time, flight.truth[:, 0], label="flown")
    effort.plot(time, flight.regressors[:, 2], label="position")
    learning.plot(time, errors["frozen"], color="C3", linewidth=0.8, label="frozen")
    learning.plot(time, errors["learning"], linewidth=0.8, label="learning")
    labels = "angle of attack, deg", "elevator, deg", "error in next q, deg/s"
    for axis, label in zip(axes, labels, strict=True):
        axis.axvline(time[STEPS // 2], color="k", linestyle=":", label="damage" if axis is tracking else None)
        axis.set(ylabel=label)
        axis.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=3, frameon=False, borderpad=0)
    learning.set(xlabel="time, s")
    return figure
