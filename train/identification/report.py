"""What a fit found, as lines of text and as a page with plots."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from ...firmware_templates import render
from ...pipeline.reports.compile_report import embedded
from ...runtime.atomic_write import write_whole
from .dataset import Signals
from .fit import Fit
from .segments import for_scoring

_PLOTTED_ROWS = 5000


def summary(result: Fit) -> list[str]:
    model, data, (epsilon, hole, typical) = result.model, result.model.data, result.coverage
    period = f" of {data.sample_time:g} s" if data.sample_time else ""
    kind = "Model" if len(model.labels) == 1 else f"A committee of {len(model.labels)}"
    point = zip([*data.inputs.names, *data.outputs.names], hole, [*data.inputs.units, *data.outputs.units], strict=True)
    return [
        f"Data: {len(data):,} samples{period} in {len(data.records)} record{'s' if len(data.records) > 1 else ''}.",
        *(f"Note: {note}" for note in data.notes),
        f"{kind}, with {model.weights} weights: {'; '.join(model.labels)}.",
        "No network was clearly better than the linear baseline, or none was asked for."
        if model is result.baseline
        else f"Linear baseline, with {result.baseline.weights} weights: {result.baseline.labels[0]}.",
        f"Coverage: half of the box that the signals span is within {typical:.2g} of a sample, and all of it within "
        f"{epsilon:.2g}, taking each range as 1.",
        f"The largest hole is at {', '.join(f'{name} = {value:.4g} {unit}'.strip() for name, value, unit in point)}.",
    ]


def error_table(result: Fit) -> list[list[str]]:
    """Free-run RMSE. The first row is the header."""
    model, baseline = result.model, result.baseline
    columns = model.held_out_rmse, baseline.held_out_rmse, model.training_rmse, baseline.training_rmse
    rows = [[name, *(f"{column[k]:.3g}" for column in columns)] for k, name in enumerate(_headings(model.data.outputs))]
    return [["free-run RMSE", "held out", "linear, held out", "training", "linear, training"], *rows]


def write_fit_report(result: Fit, path: str | Path) -> None:
    write_whole(path, fit_page(result))


def fit_page(result: Fit) -> bytes:
    ranked = sorted(result.candidates, key=lambda candidate: candidate.score)
    candidates = [[candidate.label, str(candidate.size), f"{candidate.score:.2%}"] for candidate in ranked]
    tables = {
        "Error": error_table(result),
        "Candidates": [["structure", "weights", "held-out RMSE, of the outputs' deviation"], *candidates],
    }
    caption = "A free run over the training data, and its residuals."
    plots = {caption: embedded(fit_figure(result))}
    return render("reports/fit_report.html.j2", summary=summary(result), tables=tables, plots=plots).encode()


def fit_figure(result: Fit) -> Figure:
    data = result.model.data
    shown = slice(0, min(len(data), _PLOTTED_ROWS))
    segments = for_scoring(data, shown, _PLOTTED_ROWS, 100 * _PLOTTED_ROWS)
    measured = data.outputs.physical(data.outputs.values[shown])
    figure = Figure(figsize=(11, 0.6 + 2.4 * len(data.outputs)), layout="constrained")
    axes = figure.subplots(len(data.outputs), 2, sharex=True, squeeze=False)
    for (left, right), signal, heading in zip(axes, measured.T, _headings(data.outputs), strict=True):
        left.plot(signal, color="black", linewidth=1.6, label="measured")
        left.set_ylabel(heading, parse_math=False)
        right.set_ylabel("measured - predicted")
    for label, fitted, color in ("linear", result.baseline, "tab:orange"), ("model", result.model, "tab:blue"):
        predicted = np.full_like(measured, np.nan)
        predicted[segments.rows[segments.scored]] = fitted.predict(segments)[segments.scored]
        for (left, right), signal, guess in zip(axes, measured.T, predicted.T, strict=True):
            left.plot(guess, color=color, linewidth=0.9, label=label)
            right.plot(signal - guess, color=color, linewidth=0.9)
    figure.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False)
    for axis in axes[-1]:
        axis.set_xlabel("sample")
    return figure


def _headings(signals: Signals) -> list[str]:
    return [f"{name} [{unit}]" if unit else name for name, unit in zip(signals.names, signals.units, strict=True)]
