"""Tunes the oven demo's PID and its three learners, in float64, on ovens that the demo is not run on."""

from itertools import product

import numpy as np

from trimtab.blocks import Ekf, Momentum, Pid, Window, neural_model, pid_controller, supervisor
from trimtab.examples.oven.control import CUT_OFF, POWERS, SAMPLE_TIME, TEMPERATURES, bake, random_oven
from trimtab.examples.oven.estimators import errors_ahead, excited_run, settled
from trimtab.runtime.runners import ReferenceRunner

SEED, OVENS = 987_654_321, 3
# Twelve candidates each: four settings, by three scales of the network.
CANDIDATES = [
    product([Ekf(noise=noise, drift=drift, ram=28_000) for noise in (0.2, 0.4) for drift in (1e-4, 2e-3)], (1, 3, 10)),
    product([Momentum(noise=0.2, rate=rate, momentum=0.95) for rate in (0.008, 0.015, 0.03, 0.06)], (0.1, 0.3, 1)),
    product([Window(noise=0.2, rate=rate) for rate in (0.25, 0.5, 1.0, 2.0)], (0.1, 0.3, 1)),
]


def pid_cost(pid: Pid) -> float:
    """The hottest sensor's RMS error in kelvin, plus the RMS change of the command in tenths of full power."""
    runners = {
        "pid": ReferenceRunner(pid_controller(TEMPERATURES, POWERS, pid)),
        "supervisor": ReferenceRunner(supervisor(TEMPERATURES, POWERS, limit=CUT_OFF)),
    }
    run = bake("pid", runners, random_oven(SEED, 0))
    errors, changes = run.trace.truth.max(axis=1) - run.wanted, np.diff(run.trace.commands[:, 0])
    return float(np.sqrt(np.mean(errors**2)) + 10 * np.sqrt(np.mean(changes**2)))


def main() -> None:
    pids = [
        Pid(sample_time=SAMPLE_TIME, gain=gain, integral_time=integral, derivative_time=derivative)
        for gain, integral, derivative in product((0.03, 0.06, 0.12), (5, 10, 20, 40), (0, 2))
    ]
    print(*min(((pid_cost(pid), pid) for pid in pids), key=lambda pair: pair[0]), flush=True)

    runs = [excited_run(SEED, k) for k in range(OVENS)]
    for candidates in CANDIDATES:
        tried = []
        for learner, change in candidates:
            model = ReferenceRunner(neural_model(TEMPERATURES, POWERS, learner, change=change))
            tried.append((np.mean([settled(errors_ahead(model, run)) for run in runs]), learner, change))
        print(*min(tried, key=lambda row: row[0]), flush=True)


if __name__ == "__main__":
    main()
