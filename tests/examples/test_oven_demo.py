import io

import numpy as np
import pytest

from trimtab.blocks import Trip
from trimtab.examples.oven import plots
from trimtab.examples.oven.control import LIMIT, PARTS, bake, compiled, programs, random_oven, scores
from trimtab.examples.oven.demo import FAULTS, recorded_costs
from trimtab.examples.oven.estimators import errors_ahead, estimators, excited_run, settled
from trimtab.runtime import Recording
from trimtab.runtime.runners import ReferenceRunner

SEED = 41


@pytest.fixture(scope="module")
def builds():
    wanted = {*PARTS["pid"], *PARTS["mpc"]}
    return {name: compiled(name, program, "cortex-m0plus") for name, program in programs().items() if name in wanted}


@pytest.fixture(scope="module")
def hosts(builds):
    return {name: build.host() for name, build in builds.items()}


@pytest.mark.parametrize("number", [0, 2], ids=["silicone", "CFRP"])
def test_the_linear_mpc_evens_out_what_the_pid_cannot(hosts, number):
    pid, mpc = (scores(bake(way, hosts, random_oven(SEED, number))) for way in ("pid", "mpc"))
    assert pid["hottest_overshoot"] < 1.5
    assert mpc["spread"] < pid["spread"] / 4
    assert mpc["mean_error"] < 1 and mpc["overshoot"] < 3


def test_no_fault_passes_the_limit(hosts):
    runs = {name: bake("mpc", hosts, random_oven(SEED, 0), **trouble) for name, trouble in FAULTS.items()}
    assert [run.trace.outputs[-1, -1] for run in runs.values()] == [Trip.NONE, Trip.STUCK, Trip.LOST, Trip.OVER_LIMIT]
    assert max(run.trace.truth.max() for run in runs.values()) < LIMIT
    assert scores(runs["dead magnetron"])["spread"] < scores(bake("pid", hosts, random_oven(SEED, 0)))["spread"] / 2
    plots.faults(runs).savefig(io.BytesIO(), dpi=20)


def test_a_run_replays_on_the_core(builds, hosts):
    recordings = {name: Recording(hosts[name]) for name in PARTS["pid"]}
    bake("pid", recordings, random_oven(SEED, 0))
    costs = recorded_costs(builds, recordings)
    assert costs["mismatches"] == 0 and costs["cycles"] < 12_000 and costs["ram"] < 1000


def test_the_ekf_halves_the_error_of_momentum():
    run, models = excited_run(SEED, 0), estimators()
    ekf, momentum = (errors_ahead(ReferenceRunner(models[name]), run) for name in ("ekf", "momentum"))
    assert settled(ekf) < settled(momentum) / 2 < np.mean(momentum[:5])
