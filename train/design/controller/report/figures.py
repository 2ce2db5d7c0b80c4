"""The plots of a controller's report."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from .....blocks.control.goals import Goals, physical
from .....codegen import Array, Interval, Signal
from ..episodes import START
from ..margins import MORE_GAIN
from ..region import Region
from .robustness import Robustness
from .trials import Trial

WIDTH = 10.5  # inches
STYLES: dict[str, dict[str, Any]] = {
    "the model, with the sensors' noise": {"color": "tab:blue", "linewidth": 1.3, "zorder": 3},
    f"{MORE_GAIN:g} times the gain, a sample later": {"color": "tab:orange", "linewidth": 1},
    "set point": {"color": "black", "linestyle": "--", "linewidth": 0.9},
    "limit": {"color": "tab:red", "linestyle": ":", "linewidth": 1.2},
}


def flights_figure(goals: Goals, trials: Sequence[Trial], titles: Sequence[str]) -> Figure:
    """A column for each trial, and a row for each output and command."""
    plant = goals.plant
    count, headings = plant.outputs.size, [*_headings(plant.outputs), *_headings(plant.commands)]
    scale, limits = (np.hstack([outputs, goals.commands]) for outputs in (goals.output_scale, goals.outputs))
    figure, axes = _grid(len(headings), len(trials), 1.9 if len(headings) < 5 else 1.3, top=0.75, sharex="col")
    nominal, changed, wanted, limit = STYLES.values()
    for column, trial, title in zip(axes.T, trials, titles, strict=True):
        shown = len(trial.clean.outputs) // (1 if trial.kind == "limits" else 2)
        time = plant.sample_time * (np.arange(shown) - START)
        for flight, style in (trial.noisy, nominal), (trial.changed, changed):
            signals = physical(np.hstack([flight.outputs, flight.commands])[:shown], Interval(*scale))
            for row, axis in enumerate(column):
                axis.plot(time, signals[:, row], drawstyle="default" if row < count else "steps-post", **style)
        set_points = physical(trial.clean.set_points[:shown], goals.set_point_scale)
        for axis, values in zip(column[goals.tracked], set_points.T, strict=True):
            axis.plot(time, values, drawstyle="steps-post", **wanted)
        for axis, sides in zip(column, limits.T, strict=True):
            low, high = axis.get_ylim()
            for side in sides[np.isfinite(sides) & ((trial.kind == "limits") | ((low < sides) & (sides < high)))]:
                axis.axhline(side, **limit)
        column[0].set_title(title, parse_math=False, fontsize="medium")
        column[-1].set_xlabel("time [s]")
    for axis, heading in zip(axes[:, 0], headings, strict=True):
        axis.set_ylabel(heading, parse_math=False)
    keys = [Line2D([], [], label=label, **style) for label, style in STYLES.items()]
    figure.legend(handles=keys, loc="upper center", ncols=len(keys), frameon=False)
    return figure


def margins_figure(region: Region, indices: Array, found: Sequence[Robustness]) -> Figure:
    """The sensitivity at each point, and beside it where those lie if there are several conditions."""
    goals = region.dynamics.goals
    figure, axes = _grid(1, min(region.conditions.shape[1], 2), 2.8, top=0.45)
    curves, *places = axes[0]
    for number, point in enumerate(found, start=1):
        hertz = point.frequencies / (2 * np.pi * goals.plant.sample_time)
        curves.semilogx(hertz, 20 * np.log10(np.maximum(point.peaks, 1e-9)), linewidth=1, label=f"point {number}")
    lowest, highest = max(20 * np.log10(min(point.peaks.min() for point in found)), -30), curves.get_ylim()[1]
    curves.set(xlabel="frequency [Hz]", ylabel="sensitivity [dB]", ylim=(lowest - 1, highest))
    curves.set_xlim(20 * hertz[0], hertz[-1])
    figure.legend(loc="upper center", ncols=len(found), frameon=False, fontsize="small", columnspacing=1)
    for axis in places:
        conditions = physical(region.conditions, condition_scale(goals))[:, :2]
        axis.plot(*conditions.T, ".", color="silver")
        for number, place in enumerate(conditions[indices], start=1):
            axis.plot(*place, "o")
            axis.annotate(str(number), place, (4, 4), textcoords="offset points")
        headings = [*np.array(_headings(goals.plant.outputs))[goals.tracked], *_headings(goals.plant.disturbances)]
        axis.set_xlabel(headings[0], parse_math=False)
        axis.set_ylabel(headings[1], parse_math=False)
    return figure


def condition_scale(goals: Goals) -> Interval:
    return Interval(*np.hstack([goals.set_point_scale, goals.disturbance_scale]))


def _headings(signal: Signal) -> list[str]:
    return [label + f" [{unit}]" * bool(unit) for label, unit in zip(signal.labels, signal.units, strict=True)]


def _grid(rows: int, columns: int, height: float, top: float, **options: Any) -> tuple[Figure, Any]:
    """The margins are fixed, in inches, since a layout engine would draw every panel twice."""
    bottom = 0.5
    total = top + rows * height + bottom
    spacing = {"left": 0.085, "right": 0.99, "top": 1 - top / total, "bottom": bottom / total, "wspace": 0.3}
    figure = Figure(figsize=(WIDTH, total))
    axes = figure.subplots(rows, columns, squeeze=False, gridspec_kw=spacing | {"hspace": 0.12}, **options)
    for axis in axes.flat:
        axis.grid(alpha=0.3)
        axis.locator_params(nbins=4)
        axis.tick_params(labelsize="small")
        axis.ticklabel_format(useOffset=False)
    return figure, axes
