import multiprocessing
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from scipy import signal

import trimtab.codegen as tt
from trimtab.codegen import CheckError, InputError
from trimtab.pipeline import compile_model, replay
from trimtab.runtime import Recording, campaign, closed_loop


class Lag:
    sample_time = 0.1

    def __init__(self, rng=None):
        self.truth, self.gain, self.rng = np.zeros(1), 0.2, rng

    def measure(self):
        return self.truth + (self.rng.normal(0, 0.01) if self.rng else 0)

    def step(self, command):
        self.truth = 0.8 * self.truth + self.gain * command
        return self.measure()


@pytest.fixture(scope="module")
def build():
    error, integral = tt.input("error", low=-4, high=4), tt.state("integral", low=-2, high=2)
    return compile_model(tt.program([error], {"command": error + integral}, {integral: integral + 0.1 * error}))


def regulate(runner, rng):
    return closed_loop(Lag(rng), lambda _, measured: runner.step(1 - measured), 100, first_command=0)


@pytest.mark.parametrize("delay", [0, 1, 3])
def test_the_loop_is_the_delayed_transfer_function(delay):
    trace = closed_loop(Lag(), lambda _, y: [1 - y[0], 7], 40, first_command=0, delay=delay)
    denominator = np.polyadd(np.polymul([1, -0.8], [1] + [0] * delay), [0.2])
    assert np.allclose(trace.truth, signal.dstep(([0.2], denominator, 0.1), n=40)[1][0])
    assert np.all(trace.outputs[:, 1] == 7)


def test_a_refused_step_repeats_the_last_command_and_events_act_on_time():
    plant = Lag()
    events = {3: lambda: setattr(plant, "gain", 0)}
    trace = closed_loop(plant, lambda k, _: np.nan if k == 2 else k, 5, first_command=9, events=events)
    assert trace.commands[:, 0].tolist() == [9, 0, 1, 1, 3]
    assert trace.truth[4] == 0.8 * trace.truth[3]


def test_a_law_that_gives_too_few_commands_is_refused():
    with pytest.raises(InputError, match="row of 2"):
        closed_loop(Lag(), lambda k, y: 1.0, 5, first_command=[0, 0])


def test_a_replay_times_the_loop_and_can_fail(build):
    recording = Recording(build.host())
    assert abs(regulate(recording, None).truth[-1, 0] - 1) < 0.02
    metrics = replay(build, recording, period=0.1, clock=1e6)
    worst = build.report["costs"]["cycles"]["step"]
    assert metrics["steps"] == 100
    assert 0.5 * worst < metrics["cycles"] <= worst
    assert metrics["period_share"] == metrics["cycles"] / 1e5
    changed = {name: text.replace("bytes[i] = 0;", "bytes[i] = 1;") for name, text in build.sources.items()}
    with pytest.raises(CheckError, match="differ"):
        replay(replace(build, sources=changed), recording, period=0.1, clock=1e6)


def final_value(build, rng):
    return regulate(build.host(), rng).truth[-1, 0]


def test_every_executor_gives_the_same_campaign(build):
    distributed = pytest.importorskip("distributed", reason="needs dask")
    run = partial(final_value, build)
    alone = campaign(run, 70, seed=3)
    assert len(set(alone)) == 70
    assert campaign(run, 5, seed=3) == alone[:5] != campaign(run, 5, seed=4)
    for pool in ThreadPoolExecutor(3), ProcessPoolExecutor(2, multiprocessing.get_context("fork")):
        with pool:
            assert campaign(run, 70, seed=3, executor=pool) == alone
    local = {"n_workers": 2, "processes": False, "protocol": "tcp", "host": "127.0.0.1", "dashboard_address": None}
    with distributed.LocalCluster(**local) as cluster, distributed.Client(cluster) as client:
        assert campaign(run, 70, seed=3, executor=client.get_executor()) == alone
