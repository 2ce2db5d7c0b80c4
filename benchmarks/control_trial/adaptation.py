"""A controller with `learn="ekf"` beside the frozen one: after a fault, and on a plant that does not change.

It flies laps of the plant's scenario, with steps and loads shrunk so that half an actuator can still meet them. The
actuator loses half its effect after the first lap, and all the laps after that are scored, so learning time counts.
"""

from collections.abc import Callable

import numpy as np
from process_plants import Case, Law, Scenario

from trimtab.codegen import CheckError, InputError

from .goals import Goal, median_and_worst, print_heading, print_row, worst
from .plots import save_flights
from .route import Route
from .trial import Trial

LAPS = 6
SHRINK = 0.35
REST_SAMPLES = 20_000
LIMITS = {"half the effect": 0.7, "unchanged, moving": 1.05, "unchanged, at rest": 1.05}


def scenarios(base: Scenario) -> dict[str, tuple[Scenario, int]]:
    """By the names of LIMITS, each with the first sample that is scored."""
    rest = np.array(base.steps[0])
    lap_steps = {sample: tuple(rest + SHRINK * (point - rest)) for sample, point in base.steps.items()}
    lap_loads = {sample: np.multiply(SHRINK, value) for sample, (name, value) in base.events.items() if name == "load"}
    starts = range(0, LAPS * base.samples, base.samples)
    steps = {start + sample: point for start in starts for sample, point in lap_steps.items()}
    loads = {start + sample: ("load", load) for start in starts for sample, load in ({0: 0.0} | lap_loads).items()}
    fault = base.samples + 1
    flights = [
        (Scenario(starts.stop, steps, loads | {fault: ("gain", 0.5)}, base.delay), fault),
        (Scenario(starts.stop, steps, loads, base.delay), 0),
        (Scenario(REST_SAMPLES, {0: base.steps[0]}, {}, base.delay), 0),
    ]
    return dict(zip(LIMITS, flights, strict=True))


def compare_learning(cases: list[Case], seeds: range, route: Route) -> list[Goal]:
    print("The learner's error over the frozen law's: the median over seeds, with the worst in brackets.\n")
    print_heading(["plant", "frozen / learning", *LIMITS, "failed"])
    everywhere: list[dict[str, float]] = []
    failures: list[str] = []
    for case in cases:
        laws, runs, failed = set(), [], []
        for seed in seeds:
            trial = Trial(case, seed)
            try:
                model = route.fitted_model(trial)
                frozen, learner = route.design(trial, model), route.design(trial, model, learn="ekf")
            except (CheckError, InputError) as error:
                faults = [str(error)]
            else:
                ratios, faults = _fly_both(trial, route, frozen.new_law, learner.new_law)
                laws.add(f"{frozen.law} / {learner.law}")
                runs.append(ratios)
            if faults:
                failed.append(f"{trial.name} failed: {'; '.join(faults)}")
        cells = [median_and_worst([run[name] for run in runs]) for name in LIMITS]
        print_row([case.name, ", ".join(sorted(laws)), *cells, str(len(failed))])
        everywhere += runs
        failures += failed
    print("", *failures, sep="\n")
    goals = [Goal(f"{name}, worst run", worst(run[name] for run in everywhere), most) for name, most in LIMITS.items()]
    return [Goal("failed runs", len(failures), 0), *goals]


def _fly_both(
    trial: Trial, route: Route, new_frozen: Callable[[], Law], new_learner: Callable[[], Law]
) -> tuple[dict[str, float], list[str]]:
    """The ratio of the errors in each scenario, under the same noise, and the learner's faults."""
    ratios, faults, columns = {}, [], {}
    for name, (scenario, start) in scenarios(trial.case.scenario).items():
        frozen, learning = trial.fly(scenario, new_frozen()), trial.fly(scenario, new_learner())
        ratios[name] = trial.error(learning, start) / trial.error(frozen, start)
        columns[name] = (scenario, {"frozen": frozen, "learning": learning})
        if fault := trial.fault(learning):
            faults.append(f"the learner {fault} ({name})")
    save_flights(route.output / f"{trial.name}-learning.png", trial.case, columns)
    return ratios, faults
