"""Eighteen magnetrons heat one plate. Controllers that know nothing of their patterns learn to heat it evenly."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ...pipeline import Build, compile_model, replay
from ...runtime import Recording, Runner
from . import plots
from .control import CUT_OFF, LIMIT, PARTS, SAMPLE_TIME, Bake, bake, compiled, programs, random_oven, scores
from .estimators import errors_ahead, estimators, excited_run, settled

OVENS, FAULTY_OVENS, MHZ = 11, 1, 48
LEARNING = "mpc", "nmpc", "nmpc_on_off", "spsa"
FAULTS: dict[str, dict[str, Any]] = {
    "dead magnetron": {"fault": (900, lambda oven, powers: oven.kill(int(powers.argmax())))},
    "stuck sensor": {"fault": (300, lambda oven, _: oven.stick(int(oven.truth.argmax())))},
    "lost sensor": {"fault": (900, lambda oven, _: oven.lose(int(oven.truth.argmax())))},
    "recipe too hot": {"hold": 125.0},
}
GOALS: dict[str, Callable[[dict[str, Any]], bool]] = {
    "both MPCs leave a quarter of the PID's spread": lambda m: (
        max(m["spread_mpc"], m["spread_nmpc"]) <= m["spread_pid"] / 4
    ),
    "SPSA leaves half of it": lambda m: m["spread_spsa"] <= m["spread_pid"] / 2,
    "the mean is within 1 K": lambda m: all(m[f"mean_error_{way}"] <= 1 for way in LEARNING),
    "overshoot is under 3 K": lambda m: all(m[f"overshoot_{way}"] < 3 for way in LEARNING),
    "the EKF has half of momentum's error": lambda m: m["rmse_ekf"] <= m["rmse_momentum"] / 2,
    "the MPCs recover from a dead magnetron": lambda m: (
        max(m["spread_mpc_dead_magnetron"], m["spread_nmpc_dead_magnetron"]) <= m["spread_pid"] / 4
    ),
    "no fault passes the limit": lambda m: m["hottest_sensor_in_faults"] <= m["temperature_limit"],
    "no healthy run is cut off": lambda m: m["false_trips"] == 0,
    "everything fits 32 kB": lambda m: m["ram"] <= 32_768,
}
SUMMARY = (
    f"Each controller heats the same {OVENS} random ovens to 80 C and holds them there, with its generated C in the "
    "loop. Temperatures are in kelvin, free of noise, and medians over the ovens. Spread is the hottest sensor less "
    "the coldest, and mean_error the furthest that their mean strays, both over the last five minutes. Overshoot is "
    "of that mean. The PID regulates the hottest sensor, so its mean lies low. Evening out five sensors can leave the "
    "plate as a whole less even than the PID does. plate_spread shows that, for the linear MPC both with its penalty "
    "on uneven power and without. Each rmse is an estimator's error twenty steps ahead; ekf, momentum and window "
    f"train the same neural network. The supervisor cuts the power at {CUT_OFF:g} C, and cannot see the cells between "
    "its sensors. Cycles are modelled, for all the calls of one sample, and period_share is the largest, of "
    f"{SAMPLE_TIME} s at {MHZ} MHz. ram is the most that one controller takes with its supervisor and stack. These are "
    "results of our own simulator. The rest of this page describes the nonlinear MPC's build; the others are in "
    "folders beside it."
)


def recorded_costs(builds: Mapping[str, Build], recordings: Mapping[str, Recording]) -> dict[str, Any]:
    """Of programs that ran side by side, after checking each on the emulated core."""
    replays = [
        replay(builds[name], recording, period=SAMPLE_TIME, clock=1e6 * MHZ) for name, recording in recordings.items()
    ]
    costs = [builds[name].report["costs"] for name in recordings]
    totals = {
        key: replays[0][key] and sum(row[key] for row in replays) for key in ("cycles", "period_share", "mismatches")
    }
    return totals | {"ram": sum(cost["ram"] for cost in costs) + max(cost["stack"] or 0 for cost in costs)}


def run(folder: Path, seed: int, target: str, progress: Callable[[str], object]) -> dict[str, Any]:
    builds = {}
    models = estimators()
    for name, program in programs().items():
        progress(f"Compiling {name}")
        builds[name] = compiled(name, program, target)
    for name, program in models.items():
        progress(f"Compiling the {name} estimator")
        builds[name] = compile_model(program, name=f"oven_{name}", target=target, precision="int16")
    hosts = {name: build.host() for name, build in builds.items()}

    def bakes(way: str, numbers: range, runners: Mapping[str, Runner] = hosts, **trouble: Any) -> list[Bake]:
        return [bake(way, runners, random_oven(seed, k), **trouble) for k in numbers]

    healthy = {}
    costs = {}
    for way, parts in PARTS.items():
        progress(f"Heating {OVENS} ovens with {way}, and replaying one on the emulated core")
        recordings = {part: Recording(hosts[part]) for part in parts}
        healthy[way] = bakes(way, range(1), recordings) + bakes(way, range(1, OVENS))
        costs[way] = recorded_costs(builds, recordings)

    progress("Injecting faults")
    faulty = {
        (way, name): bakes(
            way, range(OVENS if name == "dead magnetron" and way in ("mpc", "nmpc") else FAULTY_OVENS), **trouble
        )
        for way in PARTS
        if way != "mpc_unpenalised"
        for name, trouble in FAULTS.items()
    }

    progress("Learning each oven with each estimator")
    runs = [excited_run(seed, k) for k in range(OVENS)]
    errors = {}
    for name in models:
        recording = Recording(hosts[name], counted="learn")
        errors[name] = np.array([errors_ahead(hosts[name] if k else recording, run) for k, run in enumerate(runs)])
        costs[name] = recorded_costs(builds, {name: recording})

    scored = {way: [scores(run) for run in runs] for way, runs in healthy.items()}
    metrics: dict[str, Any] = {
        f"{key}_{way}": float(np.median([row[key] for row in rows]))
        for key in scored["pid"][0]
        for way, rows in scored.items()
    }
    for way in "mpc", "nmpc":
        spreads = [scores(run)["spread"] for run in faulty[way, "dead magnetron"]]
        metrics[f"spread_{way}_dead_magnetron"] = float(np.median(spreads))
    metrics |= {f"rmse_{name}": float(np.median([settled(row) for row in rows])) for name, rows in errors.items()}
    troubled = [run for runs in faulty.values() for run in runs]
    metrics |= {
        "temperature_limit": LIMIT,
        "hottest_sensor_in_faults": max(float(run.trace.truth.max()) for run in troubled),
        "hottest_cell_in_faults": max(float(run.hottest) for run in troubled),
        "false_trips": sum(bool(run.trace.outputs[-1, -1]) for runs in healthy.values() for run in runs),
        "mismatches": sum(cost["mismatches"] for cost in costs.values()),
        "ram": max(cost["ram"] for cost in costs.values()),
    }
    if costs["pid"]["cycles"]:
        metrics |= {f"cycles_{name}": cost["cycles"] for name, cost in costs.items()}
        metrics["period_share"] = max(cost["period_share"] for cost in costs.values())

    progress("Writing the report")
    typical = int(np.argsort([row["spread"] for row in scored["pid"]])[OVENS // 2])
    shown = {way: runs[typical] for way, runs in healthy.items()}
    figures = {
        "Temperatures and powers, in the oven where the PID's spread is the median": plots.traces(shown),
        "The plate at the end, with the sensors marked": plots.plates(shown, random_oven(seed, typical).spots),
        "Faults under the nonlinear MPC": plots.faults({name: faulty["nmpc", name][0] for name in FAULTS}),
        "The estimators' errors, and the cost of one sample": plots.errors_and_costs(errors, costs),
    }
    main = builds.pop("nmpc")
    main.report |= {"summary": SUMMARY, "metrics": metrics}
    main.save(folder, figures)
    for name, build in builds.items():
        build.save(folder / name)
    return main.report
