"""Noise must not move a network that is right, and a change of the plant must. benchmarks/harm.py is the full trial."""

from functools import cache

import numpy as np
import pytest
from scipy.signal import lfilter
from support import SHARED, UNIT, lowered_to, mlp, on_host, with_shared

from trimtab.codegen import Status
from trimtab.pipeline import Options, compile_model
from trimtab.pipeline.frontend import prepare

BUILDS = [("ekf", "cortex-m0plus"), ("momentum", "cortex-m4f"), ("window", "rv32imac")]
POINTS = np.array([[0.3, -0.2, 0.5], [-0.6, 0.1, 0.7], [0.8, -0.7, -0.4]])
ELSEWHERE = np.random.default_rng(0).uniform(-1, 1, (300, 3))


class Bench:
    """A learner, and its factory network as the plant. Noise and errors are shares of span."""

    def __init__(self, lowered, elsewhere=ELSEWHERE):
        self.host, self.factory, self.elsewhere = on_host(lowered, "-O1"), on_host(lowered, "-O1").step, elsewhere
        self.span, self.rng = np.ptp(self.factory(elsewhere), axis=0), np.random.default_rng(1)

    def held(self, samples, point=POINTS[0]):
        return point + self.rng.normal(0, 0.02, (samples, 3))

    def teach(self, x, change=0.0, noise=0.002):
        targets = self.factory(x)
        return self.host.learn(x, targets + self.span * (change + self.rng.normal(0, noise, targets.shape)))

    def error(self, x=None, change=0.0):
        x = self.elsewhere if x is None else x
        return np.sqrt(np.mean(((self.host.step(x) - self.factory(x)) / self.span - change) ** 2, axis=0)).max()


@cache
def lowered(method, target):
    return lowered_to(prepare(mlp([3, 5, 2], gain=2), Options(ranges=UNIT, learn=method)).analysis, "int16", target)


@pytest.fixture(scope="module", params=BUILDS, ids="-".join)
def shared_bench(request):
    return Bench(lowered(*request.param))


@pytest.fixture
def bench(shared_bench):
    shared_bench.host.reset()
    shared_bench.rng = np.random.default_rng(1)
    return shared_bench


def wandering(samples):
    return np.sin(np.arange(samples)[:, None] * [0.011, 0.017, 0.007])


@pytest.mark.parametrize("noise", [0, 0.002, 0.02])
@pytest.mark.parametrize("motion", ["held", "set points", "wandering", "one input", "roaming"])
def test_noise_alone_does_no_harm(bench, motion, noise):
    samples = 3000
    x = {
        "held": bench.held(samples),
        "set points": bench.held(samples, POINTS[np.arange(samples) // 100 % 3]),
        "wandering": wandering(samples),
        "one input": np.column_stack([bench.rng.uniform(-1, 1, samples), bench.held(samples)[:, 1:]]),
        "roaming": bench.rng.uniform(-1, 1, (samples, 3)),
    }[motion]
    for part in np.split(x, [3, 10, 30, 100, 300, 1000]):
        assert not np.any(bench.teach(part, noise=noise) & Status.SATURATED)
        assert bench.error() < 0.002


@pytest.mark.parametrize("moving", [False, True])
def test_correlated_noise_does_less_harm_than_its_own_size(bench, moving):
    noise = 0.01 * lfilter([np.sqrt(1 - 0.9**2)], [1, -0.9], bench.rng.normal(size=(3000, 2)), axis=0)
    bench.teach(wandering(3000) if moving else bench.held(3000), noise, noise=0)
    assert bench.error() < 0.01


@pytest.mark.parametrize("start", ["fresh", "aged", "reset", "restored"])
def test_a_change_at_rest_is_learned_there_and_does_no_more_elsewhere(bench, start):
    if start != "fresh":
        bench.teach(bench.held(1000, POINTS[1]), noise=0.02)
    if start == "reset":
        bench.host.forget()
    if start == "restored":
        blob = bench.host.save()
        bench.host.reset()
        bench.host.restore(blob)
    bench.teach(bench.held(60), 0.1, noise=0.02)
    assert bench.error(POINTS[:1], 0.1) < 0.03
    bench.teach(bench.held(3000), 0.1, noise=0.02)
    assert bench.error(POINTS[:1], 0.1) < 0.01
    assert bench.error() < 0.15


@pytest.mark.parametrize("roaming", [False, True])
def test_a_slow_ramp_is_followed(bench, roaming):
    x = bench.rng.uniform(-1, 1, (4000, 3)) if roaming else bench.held(4000)
    bench.teach(x, np.linspace(0, 0.1, 4000)[:, None])
    assert bench.error(x[:200], 0.1) < 0.005


def test_the_ekf_learns_a_change_of_slope_from_small_motion():
    bench = Bench(lowered(*BUILDS[0]))
    x = bench.held(700)
    change = 0.5 * (x - POINTS[0])[:, :1]
    bench.teach(x[:500], change[:500])
    assert bench.error(x[500:], change[500:]) < np.std(change) / 4


@with_shared
@pytest.mark.slow
@pytest.mark.parametrize("name", ["arch_pendulum", "skl_meltpool_mlp", "lsnc_quad2d_output"])
def test_other_peoples_networks_survive_being_held(name):
    path = SHARED / "models" / f"{name}.onnx"
    build = compile_model(path, ranges=path.with_suffix(".range.json"), learn="ekf")
    box = build.program.step.box
    bench = Bench(build.lowered, np.random.default_rng(0).uniform(*box, (300, len(box.low))))
    bench.teach(bench.rng.normal(box.middle + box.radius / 3, 0.02 * box.radius, (2000, len(box.low))), noise=0.01)
    assert bench.error() < 0.01
