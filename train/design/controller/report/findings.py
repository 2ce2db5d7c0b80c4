"""The `control` part of a build's report, and the record of the loop that its ONNX carries."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from .....blocks.control.goals import Goals, physical
from .....codegen import Array, Signal
from .....pipeline import Build
from .....pipeline.builds.control_loop import ControlLoop
from .....pipeline.reports.costs import count_operations
from ..candidates import Candidate, Designer
from ..checks import PAST_LIMIT, NewLaw, in_lanes, noise_moves
from ..episodes import START
from ..learning import RECOVERIES
from ..margins import MAX_NOISE, MORE_GAIN
from ..region import Region
from .figures import condition_scale, flights_figure, margins_figure
from .robustness import Robustness, open_loops, robustness
from .trials import Trial, at_rest, fly_trials, recovery, step_response

POINTS = 9
PLOTTED = {"step": 2, "load": 1, "disturbance": 1, "limits": 1}  # trials of each kind


def control_loop(region: Region, law: str) -> ControlLoop:
    goals, plant = region.dynamics.goals, region.dynamics.plant
    names, conditions = _condition_names(goals), physical(region.conditions, condition_scale(goals))
    ranges = [(name, (min(values), max(values))) for name, values in zip(names, conditions.T.tolist(), strict=True)]
    limited = zip(
        (*plant.commands.labels, *plant.outputs.labels), *np.hstack([goals.commands, goals.outputs]), strict=True
    )
    rates = zip(plant.commands.labels, goals.max_move * goals.commands.radius / plant.sample_time, strict=True)
    return ControlLoop(
        law=law,
        set_points=dict(ranges[: len(goals.tracked)]),
        disturbances=dict(ranges[len(goals.tracked) :]),
        centre=dict(zip(names, conditions[0].tolist(), strict=True)),
        limits={name: (_finite(low), _finite(high)) for name, low, high in limited if np.isfinite([low, high]).any()},
        rates={name: float(rate) for name, rate in rates if np.isfinite(rate)},
        response=goals.response and goals.response * plant.sample_time,
        delay=int(goals.delay),
        commands=list(plant.commands.labels),
        feedback=plant.feedback,
        noise=dict(zip(plant.outputs.labels, plant.noise.tolist(), strict=True)),
        model=ControlLoop.encoded(plant),
    )


def add_findings(build: Build, designer: Designer, candidates: Sequence[Candidate], asked: str) -> None:
    """Fly the build's C, find its margins, and put what they show in its report."""
    goals, region, length, loop = designer.goals, designer.region, designer.tuner.length, build.loop
    assert loop
    plant = goals.plant
    chosen = next(candidate for candidate in candidates if candidate.law == loop.law)
    assert chosen.program
    new_law: NewLaw = lambda _, episodes: in_lanes(goals, build.host().copies(len(episodes)))  # noqa: E731

    indices = region.spread(POINTS)
    indices = indices[np.lexsort(region.conditions[indices].T[::-1])]
    found = [robustness(system, 0.01 / length) for system in open_loops(chosen.program, region, indices)]
    places = physical(region.conditions[indices], condition_scale(goals))
    trials = fly_trials(region, new_law, length)
    moves = noise_moves(region, at_rest(region, indices), new_law, length)
    best = min(candidate.error for candidate in candidates if not candidate.failure)
    signals = plant.outputs, plant.commands, plant.disturbances
    points = [_point(goals, place, point) for place, point in zip(places, found, strict=True)]
    narrowed = (
        f" No law passed over the whole range of set points, so the design fell back on {designer.share:.0%} of it."
    )

    build.report["control"] = {
        "law": loop.law,
        "asked": asked,
        "fell_back": asked not in ("auto", loop.law) or designer.share < 1,
        "reason": reason_for(chosen, candidates, asked) + narrowed * (designer.share < 1),
        "laws": [
            {
                "law": candidate.law,
                "error": _finite(candidate.error / best),
                "operations": candidate.program and count_operations(candidate.program.step),
                "failure": candidate.failure,
                "checked": candidate.is_checked,
            }
            for candidate in candidates
        ],
        "units": {label: unit for signal in signals for label, unit in zip(signal.labels, signal.units, strict=True)},
        **{key: getattr(loop, key) for key in ("set_points", "disturbances", "limits", "rates", "response", "delay")},
        "confined": goals.is_confined,
        "margins": _worst(points),
        "points": points,
        "steps": [_step(goals, trial) for trial in trials if trial.kind == "step"],
        "loads": [_load(goals, trial) for trial in trials if trial.kind in ("load", "disturbance")],
        "noise": dict(zip(plant.commands.labels, moves.tolist(), strict=True)),
        "manual": "manual" in build.lowered.calls,
        "least_effect": chosen.least_effect,
        "checks": _checks(designer) + _learning_checks(chosen.least_effect),
    }
    shown = [trial for trial in trials if trial.signal < PLOTTED[trial.kind]]
    build.plots["flights"] = flights_figure(goals, shown, [_title(goals, trial) for trial in shown])
    build.plots["margins"] = margins_figure(region, indices, found)


def _finite(value: float) -> float | None:
    """JSON has no infinity."""
    return float(value) if math.isfinite(value) else None


def _condition_names(goals: Goals) -> list[str]:
    return [*(goals.plant.outputs.labels[k] for k in goals.tracked), *goals.plant.disturbances.labels]


def reason_for(chosen: Candidate, candidates: Sequence[Candidate], asked: str) -> str:
    if asked == chosen.law:
        return "It was asked for, and passed the checks."
    if asked != "auto":
        return f"This is a fall-back: the {asked} law that was asked for failed the checks."
    if len(candidates) == 1:
        return "It is the only law that can meet these goals."
    others = [
        candidate
        for candidate in candidates
        if candidate is not chosen and not candidate.failure and candidate.is_checked
    ]
    if not others:
        return "It is the only law that passed the checks."
    rival = min(others, key=lambda candidate: candidate.error)
    if rival.error < chosen.error:
        excess = chosen.error / rival.error - 1
        return f"It is cheaper than the best, the {rival.law} law, and its error is only {excess:.1%} more."
    excess = rival.error / chosen.error - 1
    return f"It has the least error of the laws that passed the checks; the {rival.law} law has {excess:.0%} more."


def _point(goals: Goals, place: Array, found: Robustness) -> dict[str, Any]:
    commands = {
        name: {key: _finite(value) for key, value in margins._asdict().items()}
        | {"delay": _finite(margins.delay * goals.plant.sample_time)}
        for name, margins in zip(goals.plant.commands.labels, found.commands, strict=True)
    }
    return {
        "at": dict(zip(_condition_names(goals), place.tolist(), strict=True)),
        "stable": found.stable,
        "commands": commands,
        "disk": float(found.disk),
        "peak_sensitivity": float(found.peaks.max()),
    }


def _worst(points: Sequence[dict[str, Any]]) -> dict[str, Any]:
    loops = [margins for point in points for margins in point["commands"].values()]
    least = {
        key: min((margins[key] for margins in loops if margins[key] is not None), default=None)
        for key in ("gain_up", "phase", "delay")
    }
    return {
        "stable": all(point["stable"] for point in points),
        "gain_down": max(margins["gain_down"] for margins in loops),
        **least,
        "disk": min(point["disk"] for point in points),
    }


def _seconds(goals: Goals, samples: int | None) -> float | None:
    return None if samples is None else samples * goals.plant.sample_time


def _step(goals: Goals, trial: Trial) -> dict[str, Any]:
    output = goals.tracked[trial.signal]
    response = step_response(trial.clean.outputs[:, output], trial.size)
    first, last = physical(trial.clean.set_points[[0, -1]], goals.set_point_scale)[:, trial.signal].tolist()
    return {
        "output": goals.plant.outputs.labels[output],
        "from": first,
        "to": last,
        "response": _seconds(goals, response.response),
        "settling": _seconds(goals, response.settling),
        "overshoot": _finite(response.overshoot),
    }


def _load(goals: Goals, trial: Trial) -> dict[str, Any]:
    """Of the tracked output that it moves most, for its range."""
    errors = (trial.clean.outputs[:, goals.tracked] - trial.clean.set_points)[START:]
    peaks = np.abs(errors).max(axis=0)
    worst = peaks.argmax()
    radius = (goals.commands if trial.kind == "load" else goals.disturbance_scale).radius[trial.signal]
    return {
        "kind": trial.kind,
        "input": _moved(goals, trial).labels[trial.signal],
        "size": float(trial.size * radius),
        "output": _condition_names(goals)[worst],
        "peak": _finite(peaks[worst] * goals.set_point_scale.radius[worst]),
        "recovery": _seconds(goals, recovery(errors[:, worst], 0.1 * peaks[worst])),
    }


def _moved(goals: Goals, trial: Trial) -> Signal:
    return goals.plant.commands if trial.kind == "load" else goals.plant.disturbances


def _title(goals: Goals, trial: Trial) -> str:
    if trial.kind == "limits":
        return "to the edge and back"
    names = _condition_names(goals) if trial.kind == "step" else _moved(goals, trial).labels
    return f"{'load on' if trial.kind == 'load' else 'step of'} {names[trial.signal][:18]}"


def _checks(designer: Designer) -> list[str]:
    """What the C passed before it was written."""
    (_, own), *others = designer.tuner.trials()
    checks = [
        f"On the model, the C settles on its set points, or is still closing on them steadily, in each of {len(own)} "
        f"episodes that training never saw. They are steps and loads from {len(np.unique(own.start, axis=0))} "
        f"operating points, and {own.later.sum()} have {MORE_GAIN:g} times the gain and a sample more delay."
    ]
    members = len(designer.goals.plant.members)
    if members > 1:
        left_out = " The others cannot hold the middle of the range, and were left out." * (len(others) < members)
        total = sum(len(episodes) for _, episodes in others)
        checks.append(f"So it does in {total} more, on {len(others)} of the committee's {members} members.{left_out}")
    if np.isfinite(designer.goals.outputs).any():
        checks.append(
            f"On the unchanged model, no step of a set point takes an output past its limit by over "
            f"{PAST_LIMIT / 2:.0%} of its logged range. A load, a disturbance or a wrong model may."
        )
    return [
        *checks,
        f"At rest, the sensors' noise moves no command by over about {MAX_NOISE:.0%} of its range a sample.",
    ]


def _learning_checks(least_effect: float | None) -> list[str]:
    if least_effect is None:
        return []
    return [
        f"It learns each actuator's effect, and may raise its gain up to {1 / least_effect:.2g} times. From that gain "
        f"it settles in {RECOVERIES} more episodes, in which the actuators are whole again. The margins and the noise "
        "are those of the law before it has learned of any change."
    ]
