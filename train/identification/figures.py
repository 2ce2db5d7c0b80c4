"""The plots of a fit's report."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import NullFormatter

from .dataset import Array, Dataset, Signals
from .fit import Fit, FittedModel
from .responses import Linearisation, shown_frequencies
from .segments import for_scoring
from .validation import Validation, longest_record, rmse_within

Pair = tuple[int, int]  # an output and an input

PLOTTED_ROWS = 5000
_WIDTH = 11.0
_HORIZONS = 9
_SCORED_ROWS = 30_000  # at each horizon
_POINT_COLOURS = ("tab:blue", "tab:green", "tab:red")


def headings(signals: Signals) -> list[str]:
    return [f"{name} [{unit}]" if unit else name for name, unit in zip(signals.names, signals.units, strict=True)]


def point_name(index: int) -> str:
    return "ABC"[index]


def prediction_figure(result: Fit, data: Dataset) -> Figure:
    shown = slice(0, min(len(data), PLOTTED_ROWS))
    horizon = PLOTTED_ROWS if result.model.runs_free else result.model.horizon
    segments = for_scoring(data, shown, horizon, 100 * PLOTTED_ROWS)
    measured = data.outputs.physical(data.outputs.values[shown])
    times = (data.sample_time or 1) * np.arange(len(measured))
    figure, axes = _panels(len(data.outputs), 2, 2.4 if len(data.outputs) < 4 else 1.4, sharex=True)
    for (left, right), signal, heading in zip(axes, measured.T, headings(data.outputs), strict=True):
        left.plot(times, signal, color="black", linewidth=1.6, label="measured")
        left.set_ylabel(heading, parse_math=False)
        right.set_ylabel("residual")
    for label, fitted, colour in _compared(result):
        predicted = np.full_like(measured, np.nan)
        predicted[segments.rows[segments.scored]] = fitted.predict(segments)[segments.scored]
        for (left, right), signal, guess in zip(axes, measured.T, predicted.T, strict=True):
            left.plot(times, guess, color=colour, linewidth=0.9, label=label)
            right.plot(times, signal - guess, color=colour, linewidth=0.9)
    for axis in axes[-1]:
        axis.set_xlabel(_time_label(data))
    return _with_legend(figure, axes[0, 0].get_lines())


def horizon_figure(result: Fit, validation: Validation | None) -> Figure:
    model, outputs = result.model, result.model.data.outputs
    columns = min(len(outputs), 4)
    figure, axes = _panels(-(-len(outputs) // columns), columns, 3.0 if columns < 3 else 2.2)
    logs = {"training": (model.data, "--" if validation else "-")}
    logs |= {"validation": (validation.data, "-")} if validation else {}
    for name, (data, style) in logs.items():
        longest = min(longest_record(data), 4 * model.horizon if model.unstable else PLOTTED_ROWS)
        horizons = np.unique(np.geomspace(1, longest, _HORIZONS).round().astype(int))
        for label, fitted, colour in _compared(result):
            errors = np.transpose([rmse_within(fitted, data, horizon, _SCORED_ROWS) for horizon in horizons])
            for axis, error in zip(axes.flat, errors, strict=False):
                axis.loglog(horizons, error + 1e-300, style, marker=".", color=colour, label=f"{label}, {name}")
    for axis, heading, deviation in zip(axes.flat, headings(outputs), outputs.deviation, strict=False):
        axis.axhline(deviation, color="gray", linestyle=":", label="the output's standard deviation")
        axis.set_title(heading, parse_math=False, fontsize="medium")
        axis.set(xlabel="steps ahead, at most", ylabel="RMSE")
        axis.yaxis.set_minor_formatter(NullFormatter())
    for axis in axes.flat[len(outputs) :]:
        axis.remove()
    return _with_legend(figure, axes[0, 0].get_lines())


def response_figure(data: Dataset, points: Sequence[Linearisation], pairs: Sequence[Pair], steps: int) -> Figure:
    """A row for each pair: its step response, gain and phase. A band spans the members of a committee."""
    step = data.sample_time or 1
    inputs = sorted({k for _, k in pairs})
    frequencies = shown_frequencies(points)
    abscissas = step * np.arange(steps + 1), *[frequencies / (2 * np.pi * step)] * 2
    figure, axes = _panels(len(pairs), 3, 2.8 if len(pairs) < 3 else 1.8, sharex="col")
    first_phases: dict[Pair, Array] = {}
    for index, point in enumerate(points):
        responses = point.step_responses(steps, inputs), *point.bode(frequencies, inputs)
        for row, pair in zip(axes, pairs, strict=True):
            in_time, gains, phases = (response[:, pair[0], inputs.index(pair[1])] for response in responses)
            # A panel's first curve starts between -270 and 90 degrees, and the others take the turn nearest to it.
            first = first_phases.setdefault(pair, phases[0] - 360 * (phases[0, 0] > 91))
            phases -= 360 * np.round(np.median(phases - first, axis=1, keepdims=True) / 360)
            for axis, x, curves in zip(row, abscissas, (in_time, gains, phases), strict=True):
                axis.plot(x, curves[0], color=_POINT_COLOURS[index], label=f"at {point_name(index)}")
                if point.members:
                    band = curves[1:].min(axis=0), curves[1:].max(axis=0)
                    axis.fill_between(x, *band, color=_POINT_COLOURS[index], alpha=0.15, linewidth=0)
    for (in_steps, gain, phase), (output, source) in zip(axes, pairs, strict=True):
        title = f"{data.inputs.names[source]} → {data.outputs.names[output]}"
        in_steps.set_title(title, loc="left", parse_math=False, fontsize="medium")
        units = data.outputs.units[output], data.inputs.units[source]
        in_steps.set_ylabel(
            " per ".join(unit or "unit" for unit in units) if any(units) else "response", parse_math=False
        )
        gain.set(xscale="log", ylabel="gain [dB]")
        phase.set(xscale="log", ylabel="phase [deg]")
    for axis, label in zip(axes[-1], [_time_label(data), *[_frequency_label(data)] * 2], strict=True):
        axis.set_xlabel(label)
    return _with_legend(figure, axes[0, 0].get_lines())


def strength_figure(data: Dataset, strengths: Array) -> Figure:
    figure = Figure(figsize=(_WIDTH, 1.8 + 0.3 * len(data.outputs)), layout="constrained")
    axis = figure.subplots()
    figure.colorbar(axis.imshow(strengths, cmap="Blues", vmin=0, aspect="auto"))
    axis.set_xticks(range(len(data.inputs)), data.inputs.names, rotation=45, ha="right", parse_math=False)
    axis.set_yticks(range(len(data.outputs)), data.outputs.names, parse_math=False)
    return figure


def pole_figure(data: Dataset, points: Sequence[Linearisation]) -> Figure:
    """Slow poles crowd together at one, so they are also drawn by frequency and damping."""
    figure, ((plane, spread),) = _panels(1, 2, 3.6, width_ratios=[2, 3])
    circle = np.exp(2j * np.pi * np.linspace(0, 1, 200))
    plane.plot(circle.real, circle.imag, color="gray", linewidth=0.8)
    plane.set(aspect="equal", xlabel="real part of z", ylabel="imaginary part of z")
    spread.axhline(0, color="gray", linewidth=0.8)
    spread.set(xlabel=f"natural {_frequency_label(data)}", ylabel="damping ratio", ylim=(-1.1, 1.1))
    for index, point in enumerate(points):
        style = {"linestyle": "", "marker": "x+1"[index], "markersize": 8, "color": _POINT_COLOURS[index]}
        plane.plot(point.poles.real, point.poles.imag, label=f"at {point_name(index)}", **style)
        natural = np.abs(point.rates)
        if len(natural):
            spread.semilogx(natural / (2 * np.pi * (data.sample_time or 1)), -point.rates.real / natural, **style)
    spread.xaxis.set_minor_formatter(NullFormatter())
    left, right = spread.get_xlim()
    spread.set_xlim(*((left / 3, 3 * right) if spread.get_xscale() == "log" else (0, 1)))
    return _with_legend(figure, plane.get_lines()[1:])


def _compared(result: Fit) -> list[tuple[str, FittedModel, str]]:
    baseline = [] if result.baseline is result.model else [("linear", result.baseline, "tab:orange")]
    return [*baseline, ("model", result.model, "tab:blue")]


def _panels(rows: int, columns: int, height: float, **options: Any) -> tuple[Figure, Any]:
    figure = Figure(figsize=(_WIDTH, 0.7 + height * rows), layout="constrained")
    axes = figure.subplots(rows, columns, squeeze=False, **options)
    axis: Axes
    for axis in axes.flat:
        axis.grid(alpha=0.3)
    return figure, axes


def _with_legend(figure: Figure, lines: Sequence[Line2D]) -> Figure:
    figure.legend(handles=lines, loc="outside upper center", ncols=len(lines), frameon=False)
    return figure


def _time_label(data: Dataset) -> str:
    return "time [s]" if data.sample_time else "sample"


def _frequency_label(data: Dataset) -> str:
    return "frequency [Hz]" if data.sample_time else "frequency [cycles per sample]"
