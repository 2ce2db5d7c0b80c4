import numpy as np
import pytest
from scipy import stats
from support import STRICT, UBSAN

import trimtab.codegen as tt
from trimtab.codegen import InputError, Status
from trimtab.codegen.ir.operations import constant
from trimtab.codegen.passes.autodiff import pull_back
from trimtab.pipeline import Build, compile_model, verify
from trimtab.runtime import host_compiler
from trimtab.runtime.runners import ReferenceRunner

PRECISIONS = ["int16", "int32", "float32"]
rng = np.random.default_rng(0)
WEIGHTS = rng.uniform(-0.3, 0.3, (4, 2, 12, 12))


def counter(period):
    count = tt.state("count", low=0, high=period - 1)
    return count, tt.where(count > period - 2, 0, count + 1)


def expert(x, k, tanh=tt.tanh):
    return tanh(x @ WEIGHTS[k, 0]) @ WEIGHTS[k, 1]


def experts(many):
    x, (count, following) = tt.input("x", 12, low=-1, high=1), counter(many)
    y, number = tt.switch(count, [lambda k=k: [expert(x, k), 10 * k] for k in range(many)])
    return tt.program([x], {"y": y, "number": number}, {count: following})


def strict(build):
    return build.host(host_compiler().with_flags(*STRICT, *UBSAN))


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_switch_gives_its_case_and_costs_only_that(precision, tmp_path):
    build = compile_model(experts(4), tmp_path, precision=precision, horizon=8)
    x = np.random.default_rng(1).uniform(-1, 1, (9, 12))
    wanted = [[*expert(row, k % 4, np.tanh), 10 * (k % 4)] for k, row in enumerate(x)]
    for runner in strict(build), Build.load(tmp_path).reference():
        assert np.allclose(runner.step(x), wanted, atol=2e-3)
    verify(tmp_path)
    busy = [layer["name"] for layer in build.report["layers"] if layer["cycles"] > 150]
    assert [name for name in busy if name.startswith("dense")] == ["dense", "dense 2"]
    single = compile_model(experts(1), precision=precision, horizon=8).report["costs"]
    assert build.report["costs"]["cycles"]["step"] < 1.3 * single["cycles"]["step"]
    assert build.report["costs"]["ram"] < 1.5 * single["ram"]


@pytest.mark.parametrize("precision", ["auto", "float32"])
def test_switches_and_loops_nest(precision):
    def law(x, xp, switch, repeat):
        shared = xp.tanh(x)

        def turn(y):
            inner = [lambda: [y * 0.5 + xp.sin(x)], lambda: [repeat(2, lambda z: 0.9 * z - shared, y)]]
            return switch(y[0] > 0.1, inner)[0]

        return switch(x[1] > 0.2, [lambda: [shared * shared], lambda: [repeat(3, turn, x)]])[0]

    def repeated(count, function, start):
        return function(repeated(count - 1, function, start)) if count else start

    x = tt.input("x", 3, low=-1, high=1)
    y = law(x, tt, tt.switch, lambda count, f, start: tt.loop(count, lambda _, c: ([f(c[0])], []), [start])[0][0])
    points = np.random.default_rng(2).uniform(-1, 1, (100, 3))
    wanted = [law(point, np, lambda index, cases: cases[int(index)](), repeated) for point in points]
    assert np.allclose(
        strict(compile_model(tt.program([x], {"y": y}), precision=precision)).step(points), wanted, atol=3e-3
    )


def delay_line(length, **limits):
    x, (count, following) = tt.input("x", 2, low=-1, high=1), counter(length)
    ring = tt.state("ring", (length, 2), **limits)
    return tt.program([x], {"y": tt.row(ring, count)}, {count: following, ring: tt.with_row(ring, count, x * [1, 0.5])})


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("limits", [{}, {"low": -1, "high": 1}])
def test_a_ring_buffer_delays(precision, limits):
    x = np.random.default_rng(3).uniform(-1, 1, (30, 2))
    y = strict(compile_model(delay_line(5, **limits), precision=precision, horizon=20)).step(x)
    assert np.allclose(y, np.vstack([np.zeros((5, 2)), x[:-5] * [1, 0.5]]), atol=1e-3)


def test_a_long_ring_buffer_costs_no_more_cycles():
    short, long = (compile_model(delay_line(n, low=-1, high=1), horizon=n + 9).report["costs"] for n in (5, 50))
    assert long["cycles"]["step"] <= short["cycles"]["step"] + 10


def test_a_table_stays_in_flash_and_its_index_saturates():
    x, table = tt.input("x", low=0, high=1), np.random.default_rng(4).uniform(-1, 1, (100, 3))
    index = 60 * tt.sum(x > np.array([0.3, 0.6]))
    build = compile_model(tt.program([x], {"y": tt.row(table, index)}))
    outputs, status = strict(build).call("step", [[0.1], [0.5], [0.9]])
    assert np.allclose(outputs, table[[0, 60, 99]], atol=1e-3)
    assert status.tolist() == [0, 0, Status.SATURATED]
    assert build.report["costs"]["ram"] < 100


def test_derivatives_follow_the_index():
    x = tt.input("x", 4, low=-1, high=1)
    y = tt.row(tt.with_row(x * x, x[0] > 0, 3 * x[3]), 1.0 * (x[1] > 0))
    (slope,) = pull_back(y.node, constant(1), [x.node])
    runner = ReferenceRunner(tt.program([x], {"y": y, "slope": tt.Value(slope, (4,))}))
    for point in np.random.default_rng(5).uniform(-0.9, 0.9, (12, 4)):
        differences = (runner.step(point + 1e-7 * np.eye(4))[:, 0] - runner.step(point)[0]) / 1e-7
        assert np.allclose(runner.step(point)[1:], differences, atol=1e-5)


def test_bad_indices_and_cases_are_refused():
    x = tt.input("x", 2, low=0, high=1)
    with pytest.raises(InputError, match="an integer"):
        tt.program([x], {"y": tt.row(x, x[0])})
    with pytest.raises(InputError, match="one number"):
        tt.row(x, x > 0)
    with pytest.raises(InputError, match="same shapes"):
        tt.switch(x[0] > 0, [lambda: [x], lambda: [x[0]]])


def dice(seed):
    x, generator = tt.input("x", low=0, high=1), tt.random_state("generator", seed)
    numbers, following = tt.random_uniform(generator, 5)
    signs, following = tt.random_signs(following, 50)
    return tt.program([x], {"numbers": numbers, "signs": signs}, {generator: following})


@pytest.mark.parametrize("precision", ["auto", "float32"])
def test_random_numbers_are_even_unrelated_and_the_same_everywhere(precision):
    build, calls = compile_model(dice(1), precision=precision, target="cortex-m0plus", horizon=10), np.zeros((4000, 1))
    assert build.report["precision"] != "int32"
    drawn = strict(build).step(calls)
    assert np.allclose(drawn[:300], build.reference().step(calls[:300]), atol=1e-4)
    assert not np.allclose(drawn[:3], ReferenceRunner(dice(2)).step(calls[:3]), atol=0.1)
    assert stats.kstest(drawn[:, :5].ravel(), stats.uniform(-1, 2).cdf).pvalue > 0.01
    assert np.allclose(np.abs(drawn[:, 5:]), 1, atol=1e-4)
    now_and_next = np.hstack([drawn[:-1], drawn[1:]])
    assert np.abs(np.corrcoef(now_and_next.T) - np.eye(110)).max() < 5 / np.sqrt(len(calls))


def test_whole_numbers_carried_by_a_loop_add_exactly_in_32_bits():
    build, calls = compile_model(dice(1), precision="int32", target="cortex-m0plus", horizon=10), np.zeros((50, 1))
    assert np.allclose(build.host().step(calls), build.reference().step(calls), atol=1e-4)


def test_a_called_program_keeps_its_loops_ranges_and_state():
    u, level = tt.input("u", 2, low=-1, high=1), tt.state("level", 2, low=-2, high=2)
    cubed = tt.loop(2, lambda turn, c: ([c[0] * turn.rows(u) * u], []), [u])[0][0]
    inner = tt.program([u], {"y": cubed + level}, {level: level + u})
    x, mine = tt.input("x", 2, low=-3, high=3), tt.state("mine", 2, low=-2, high=2)
    first, updates = tt.call(inner, [x])
    second, more = tt.call(inner, [first["y"]], {"level": mine})
    build = compile_model(tt.program([x], second, updates | more), horizon=10)
    points = np.random.default_rng(6).uniform(-3, 3, (10, 2))
    wanted = ReferenceRunner(inner).step(ReferenceRunner(inner).step(points))
    assert np.allclose(strict(build).step(points), wanted, atol=5e-3)
    with pytest.raises(InputError, match=r"\[2, 2\] elements"):
        tt.call(inner, [x[0]])
