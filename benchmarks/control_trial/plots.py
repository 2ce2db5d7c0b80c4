"""Flights of several laws, side by side."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from process_plants import Case, Flight, Scenario

Column = tuple[Scenario, Mapping[str, Flight]]  # flights by the law's name; the last is drawn on top


def save_flights(path: Path, case: Case, columns: Mapping[str, Column]) -> None:
    """A row for each output and command. Dotted lines mark the loads and changes."""
    signals = [*case.plant.output_columns, *case.plant.command_columns]
    figure = Figure(figsize=(7 * len(columns), 2.6 * len(signals)), layout="constrained")
    grid = figure.subplots(len(signals), len(columns), sharex="col", squeeze=False)
    for axes, (title, (scenario, flights)) in zip(grid.T, columns.items(), strict=True):
        for axis, set_point in zip(axes, scenario.set_points.T, strict=False):
            axis.plot(set_point, color="0.7")
        for name, flight in flights.items():
            traces = np.c_[flight.errors + scenario.set_points, flight.commands]
            for axis, trace in zip(axes, traces.T, strict=True):
                axis.plot(trace, linewidth=0.9, label=name)
        for axis, signal in zip(axes, signals, strict=True):
            axis.set_ylabel(signal)
            for sample in scenario.events:
                axis.axvline(sample, color="0.7", linestyle=":")
        axes[0].set_title(title)
        axes[-1].set_xlabel("sample")
    grid[0, 0].legend()
    figure.savefig(path, dpi=90)
