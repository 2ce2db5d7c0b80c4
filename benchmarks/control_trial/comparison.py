"""Our controller beside the searched PID and the textbook's."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from process_plants import Case, Gains

from trimtab.codegen import CheckError, InputError
from trimtab.pipeline import build_firmware

from .goals import MISSING, Goal, geometric_mean, median_and_worst, print_heading, print_row, worst
from .plots import save_flights
from .route import Route
from .searched_pid import read_record
from .textbook_pid import textbook_pid
from .trial import NOISE_LIMIT, Scores, Trial

NOISE_ALLOWANCE = 1.5  # our design knows the noise only from the log, and promises "about" the limit
NETWORK_CYCLES = {"cortex-m4f": 1000, "cortex-m0plus": 4000}
COLUMNS = [
    "plant",
    "law",
    "error / PID's",
    "changed",
    "error / textbook's",
    "move, % (PID's)",
    "noise, % (PID's)",
    "M4F cycles",
    "M0+ cycles",
    "CPU s",
    "failed",
]


class Run(NamedTuple):
    law: str
    cpu_seconds: float
    ours: Scores
    searched: Scores
    textbook: Scores


@dataclass
class PlantResult:
    case: Case
    runs: list[Run] = field(default_factory=list)
    failures: dict[int, list[str]] = field(default_factory=dict)  # by seed
    cycles: dict[str, dict[str, int]] = field(default_factory=dict)  # by law and target, of each law's first run

    @property
    def ratios(self) -> list[float]:
        return [run.ours.error / run.searched.error for run in self.runs]

    @property
    def changed_ratios(self) -> list[float]:
        return [run.ours.changed_error / run.searched.changed_error for run in self.runs]

    @property
    def textbook_ratios(self) -> list[float]:
        """Only where the textbook's PID settles: a ratio to a runaway would flatter us."""
        return [run.ours.error / run.textbook.error for run in self.runs if run.textbook.unsettled <= 1]

    def cells(self) -> list[str]:
        if not self.runs:
            return [self.case.name, *[MISSING] * (len(COLUMNS) - 2), str(len(self.failures))]
        laws = Counter(run.law for run in self.runs)
        moves = 100 * np.median([(run.ours.move, run.searched.move) for run in self.runs], axis=0)
        noises = 100 * np.max([(run.ours.noise, run.searched.noise) for run in self.runs], axis=0)
        cycles = [", ".join(f"{law[target]:,}" for law in self.cycles.values()) for target in NETWORK_CYCLES]
        return [
            self.case.name,
            ", ".join(f"{law} x{count}" for law, count in laws.items()),
            *map(median_and_worst, (self.ratios, self.changed_ratios, self.textbook_ratios)),
            *(f"{ours:.2f} ({searched:.2f})" for ours, searched in (moves, noises)),
            *cycles,
            median_and_worst([run.cpu_seconds for run in self.runs], digits=0),
            str(len(self.failures)),
        ]


def compare(cases: list[Case], seeds: range, route: Route) -> list[Goal]:
    pids = read_record()
    print("Ratios and CPU seconds are the median over seeds, with the worst in brackets. Cycles are modelled.\n")
    print_heading(COLUMNS)
    results = [PlantResult(case) for case in cases]
    for result in results:
        for seed in seeds:
            try:
                faults = _add_run(result, Trial(result.case, seed), route, pids[result.case.name])
            except (CheckError, InputError) as error:
                faults = [str(error)]
            if faults:
                result.failures[seed] = faults
        print_row(result.cells())
    print()
    for result in results:
        for seed, faults in result.failures.items():
            print(f"{result.case.name}-{seed} failed: {'; '.join(faults)}")
    return _goals(results)


def _add_run(result: PlantResult, trial: Trial, route: Route, searched: Gains) -> list[str]:
    """Gives the run's faults."""
    controller = route.design(trial, route.fitted_model(trial))
    ours = trial.score(controller.new_law)
    run = Run(
        controller.law, controller.cpu_seconds, ours, trial.score_pid(searched), trial.score_pid(textbook_pid(trial))
    )
    result.runs.append(run)

    scenario = trial.case.scenario
    nominal = {"searched PID": run.searched.nominal, run.law: ours.nominal}
    changed = {"searched PID": run.searched.changed, run.law: ours.changed}
    columns = {"nominal": (scenario, nominal), "changed": (scenario, changed)}
    save_flights(route.output / f"{trial.name}.png", trial.case, columns)

    if run.law not in result.cycles:
        result.cycles[run.law] = {target: controller.cycles(target) for target in NETWORK_CYCLES}
    if len(result.runs) == 1:
        build_firmware(controller.folder, semihosting=True).boot()
    return _faults(trial, ours)


def _faults(trial: Trial, scores: Scores) -> list[str]:
    faults = []
    for plant, flight, unsettled in (
        ("nominal", scores.nominal, scores.unsettled),
        ("changed", scores.changed, scores.changed_unsettled),
    ):
        if fault := trial.fault(flight):
            faults.append(f"{fault} on the {plant} plant")
        elif unsettled > 1:
            faults.append(f"does not settle on the {plant} plant ({unsettled:.1f} times the band)")
    if scores.noise > NOISE_ALLOWANCE * NOISE_LIMIT:
        faults.append(f"noise moves a command by {scores.noise:.1%} of its range")
    return faults


def _goals(results: list[PlantResult]) -> list[Goal]:
    """Each plant counts once, by its median over the seeds."""
    flown = [result for result in results if result.runs]
    nominal = {result.case.name: np.median(result.ratios) for result in flown}
    changed = [np.median(result.changed_ratios) for result in flown]
    textbook = [np.median(result.textbook_ratios) for result in flown if result.textbook_ratios]
    goals = [
        Goal("failed runs", sum(len(result.failures) for result in results), 0),
        Goal("error / PID's, geometric mean", geometric_mean(list(nominal.values())), 0.9),
        Goal("the same on the changed plants", geometric_mean(changed), 0.7),
        Goal("error / PID's on the worst plant, nominal or changed", worst([*nominal.values(), *changed]), 1.05),
    ]
    single_loops = [result for result in flown if len(result.case.outputs) == 1]
    if networks := [result.cycles["neural"] for result in single_loops if "neural" in result.cycles]:
        for target, limit in NETWORK_CYCLES.items():
            goals.append(Goal(f"a single-loop network's cycles, {target}", worst(n[target] for n in networks), limit))
    else:
        print("No single loop got a network, so its cycles went unchecked. Run --law neural for them.")
    name = f"error / textbook's, geometric mean of the {len(textbook)} plants where that settles"
    goals.append(Goal(name, geometric_mean(textbook), 0.5, is_required=False))
    if "tanks" in nominal:
        goals.append(Goal("error / crossed PI's on the four tanks", worst([nominal["tanks"]]), 0.5, is_required=False))
    return goals
