"""What a fit found, as lines of text and as a page with plots."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

from ...codegen import CheckError, InputError
from ...firmware_templates import render
from ...pipeline.reports.compile_report import embedded
from ...runtime.atomic_write import write_whole
from ..threads import one_thread
from . import figures
from .dataset import Array, Dataset, Signals
from .fit import Fit, FittedModel
from .responses import Linearisation, linearisations, shown_steps
from .validation import Validation

Table = list[list[str]]  # the first row is the header

_MOST_PAIRS = 10


class Plot(NamedTuple):
    caption: str
    image: str


class Section(NamedTuple):
    title: str
    text: str = ""
    table: Sequence[Sequence[str]] = ()
    plots: Sequence[Plot] = ()


def summary(result: Fit, validation: Validation | None = None) -> list[str]:
    model, data, (epsilon, hole, typical) = result.model, result.model.data, result.coverage
    kind = "Model" if len(model.labels) == 1 else f"A committee of {len(model.labels)}"
    at_hole = _levels(data.inputs, hole[: len(data.inputs)]), _levels(data.outputs, hole[len(data.inputs) :])
    lines = [
        *_described("Data", data),
        *(_described(f"Validation, on '{validation.source}'", validation.data) if validation else ()),
        f"{kind}, with {model.weights} weights: {'; '.join(model.labels)}.",
        f"Why this model: {result.reason}",
    ]
    if model is not result.baseline:
        lines.append(f"Linear baseline, with {result.baseline.weights} weights: {result.baseline.labels[0]}.")
    return [
        *lines,
        f"Coverage: half of the box that the signals span is within {typical:.2g} of a sample, and all of it within "
        f"{epsilon:.2g}, taking each range as 1.",
        f"The largest hole is at {', '.join(at_hole)}.",
    ]


def error_table(result: Fit, validation: Validation | None = None) -> Table:
    model, baseline = result.model, result.baseline
    columns = {"validation": validation.rmse, "linear, validation": validation.baseline_rmse} if validation else {}
    # Each is judged over the steps that suit it, and errors over different steps do not compare.
    steps = "" if model.runs_free or baseline.horizon == model.horizon else f" ({baseline.horizon} steps)"
    columns |= {"held out": model.held_out_rmse, f"linear, held out{steps}": baseline.held_out_rmse}
    columns |= {"training": model.training_rmse, f"linear, training{steps}": baseline.training_rmse}
    if model is baseline:
        columns = {heading: column for heading, column in columns.items() if not heading.startswith("linear")}
    names = figures.headings(model.data.outputs)
    rows = [[name, *(f"{column[k]:.3g}" for column in columns.values())] for k, name in enumerate(names)]
    return [["free-run RMSE" if model.runs_free else f"RMSE over {model.horizon} steps", *columns], *rows]


def write_fit_report(result: Fit, path: str | Path, validation: Validation | None = None) -> None:
    write_whole(path, fit_page(result, validation))


def fit_page(result: Fit, validation: Validation | None = None) -> bytes:
    with one_thread():
        sections = [_errors(result, validation), *_behaviour(result.model), _candidates(result)]
    return render("reports/fit_report.html.j2", summary=summary(result, validation), sections=sections).encode()


def _errors(result: Fit, validation: Validation | None) -> Section:
    model = result.model
    run = "A free run" if model.runs_free else f"Runs of up to {model.horizon} steps, each primed afresh,"
    logs = ({f"'{validation.source}'": validation.data} if validation else {}) | {"the training data": model.data}
    plots = []
    for name, data in logs.items():
        part = f"the first {figures.PLOTTED_ROWS:,} samples of " if len(data) > figures.PLOTTED_ROWS else ""
        caption = f"{run} over {part}{name}. The residual is measured minus predicted."
        plots.append(_plot(caption, figures.prediction_figure(result, data)))
    caption = "Error against prediction horizon: the RMSE of runs that are primed, and then go free for so many steps."
    plots.append(_plot(caption, figures.horizon_figure(result, validation)))
    return Section("Error", table=error_table(result, validation), plots=plots)


def _behaviour(model: FittedModel) -> list[Section]:
    data = model.data
    try:
        points = linearisations(model)
    except (CheckError, InputError) as error:  # a gray box may use operations that only onnxruntime has
        return [Section("Operating points", f"The model cannot be linearised: {error}")]
    rows = [["point", "inputs", "outputs", "behaviour"]]
    for index, linear in enumerate(points):
        levels = _levels(data.inputs, linear.point.commands), _levels(data.outputs, linear.point.outputs)
        rows.append([figures.point_name(index), *levels, stability(linear, data)])
    if not points[0].at_rest:
        text = "No equilibrium was found within the log's ranges, so the model is linearised where the log starts."
    else:
        text = "The model is linearised at a low, a middle and a high equilibrium, where it has them and they differ."

    steps = shown_steps(model, points)
    pairs = [(output, source) for output in range(len(data.outputs)) for source in range(len(data.inputs))]
    plots = []
    caption = "The response to a unit step, and the Bode plot."
    if len(pairs) > _MOST_PAIRS:
        peaks = np.abs(points[len(points) // 2].step_responses(steps, range(len(data.inputs)))[0]).max(axis=2)
        strengths = peaks * data.inputs.deviation / data.outputs.deviation[:, None]
        overview = "The peak of each step response, in standard deviations of the output for one of the input."
        plots.append(_plot(overview, figures.strength_figure(data, strengths)))
        caption += f" These are {_MOST_PAIRS} of the {len(pairs)} pairs: the outputs' strongest inputs."
        pairs = _strongest(strengths)
    if any(point.members for point in points):
        caption += " A band spans the committee's members: where it is wide, the log leaves the answer open."
    plots.append(_plot(caption, figures.response_figure(data, points, pairs, steps)))

    whose = "Each member's poles" if len(model.members) > 1 else "The poles"
    poles = f"{whose}, without pure delays. One outside the circle is unstable, and its damping is negative."
    return [
        Section("Operating points", text, rows),
        Section("Step and frequency responses", plots=plots),
        Section("Poles", plots=[_plot(poles, figures.pole_figure(data, points))]),
    ]


def _strongest(strengths: Array) -> list[figures.Pair]:
    """Every output's strongest input comes before any output's second."""
    ranks = np.argsort(np.argsort(-strengths, axis=1), axis=1)
    order = np.lexsort([-strengths.ravel(), ranks.ravel()])[:_MOST_PAIRS]
    return sorted(divmod(int(index), strengths.shape[1]) for index in order)


def stability(point: Linearisation, data: Dataset) -> str:
    def duration(samples: float) -> str:
        return f"{samples * data.sample_time:.3g} s" if data.sample_time else f"{samples:.3g} samples"

    verdict = "unstable" if point.is_unstable else "integrating" if point.integrates else "stable"
    if not len(point.rates):
        return verdict
    rate = point.rates[0]
    if point.is_unstable:
        mode = f"a deviation doubles in {duration(np.log(2) / rate.real)}"
    elif -rate.real * point.patience > 1:
        mode = f"slowest time constant {duration(-1 / rate.real)}"
    else:
        verdict, mode = "marginally stable", "no damping"
    return f"{verdict}; {mode}" + (f", with a period of {duration(2 * np.pi / abs(rate.imag))}" if rate.imag else "")


def _candidates(result: Fit) -> Section:
    ranked = sorted(result.candidates, key=lambda candidate: candidate.score)
    rows = [[candidate.label, str(candidate.size), f"{100 * candidate.score:.4g}%"] for candidate in ranked]
    error = "held-out RMSE" if result.model.runs_free else "held-out one-step RMSE"
    return Section("Candidates", table=[["structure", "free weights", f"{error}, of the outputs' deviation"], *rows])


def _described(title: str, data: Dataset) -> list[str]:
    period = f" of {data.sample_time:g} s" if data.sample_time else ""
    records = f"{len(data.records)} record{'s' if len(data.records) > 1 else ''}"
    return [f"{title}: {len(data):,} samples{period} in {records}.", *(f"Note: {note}" for note in data.notes)]


def _levels(signals: Signals, values: Array) -> str:
    columns = zip(signals.names, values, signals.units, strict=True)
    return ", ".join(f"{name} = {value:.4g} {unit}".strip() for name, value, unit in columns)


def _plot(caption: str, figure: Figure) -> Plot:
    return Plot(caption, embedded(figure))
