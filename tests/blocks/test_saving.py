"""Freezing, resetting, saving and restoring."""

import numpy as np
import pytest
from support import UNIT, lowered_to, mlp

from trimtab.codegen import InputError, Status
from trimtab.pipeline import Build, Options, compile_model
from trimtab.pipeline.checks.onnxruntime_check import open_session
from trimtab.pipeline.frontend import prepare
from trimtab.runtime.runners import ExactRunner

POINTS = np.random.default_rng(0).uniform(-1, 1, (200, 3)).astype(np.float32)
TARGETS = 0.4 * POINTS[:, :2] * POINTS[:, 1:]


@pytest.fixture(scope="module", params=[("cortex-m4f", "ekf"), ("cortex-m0plus", "ekf"), ("rv32imac", "momentum")])
def build(request, tmp_path_factory):
    folder, (target, method) = tmp_path_factory.mktemp("learner"), request.param
    compile_model(mlp([3, 5, 2]), folder, ranges=UNIT, target=target, learn=method)
    return Build.load(folder)


@pytest.fixture
def taught(build):
    host = build.host()
    host.learn(POINTS, TARGETS)
    return host


def test_a_frozen_learner_changes_nothing_until_it_resumes(build):
    for runner in build.host(), build.exact():
        blob = runner.save()
        runner.freeze()
        assert runner.learn(POINTS[0], TARGETS[0]) == Status.FROZEN
        assert runner.save() == blob
        runner.freeze(False)
        assert not runner.learn(POINTS[0], TARGETS[0]) & Status.FROZEN
        assert runner.save() != blob


def test_reset_returns_to_the_factory(build, taught):
    factory = build.host()
    assert not np.array_equal(taught.step(POINTS), factory.step(POINTS))
    taught.forget()
    assert taught.save() == factory.save()
    np.testing.assert_array_equal(taught.step(POINTS), factory.step(POINTS))


def test_a_restored_device_carries_on_exactly_as_the_one_that_saved(build, taught):
    device = build.emulated()
    assert device.restore(taught.save()) == Status.OK
    np.testing.assert_array_equal(device.step(POINTS[:20]), taught.step(POINTS[:20]))
    for runner in device, taught:
        runner.learn(POINTS[:5], -TARGETS[:5])
    assert device.save() == taught.save()


def test_a_torn_or_foreign_blob_is_refused_and_changes_nothing(build, taught):
    other_model = prepare(mlp([3, 5, 2], seed=1), Options(**build.options)).analysis
    foreign = ExactRunner(lowered_to(other_model, "int16", build.lowered.target)).save()
    good, other = taught.save(), build.host()
    factory, half = other.save(), len(good) // 2
    flipped = [good[:k] + bytes([good[k] ^ 4]) + good[k + 1 :] for k in (0, 4, 8, 12, half, len(good) - 1)]
    assert len(foreign) == len(good)
    for blob in foreign, good[:half] + factory[half:], good[:-4], b"", b"\xff" * len(good), *flipped:
        assert other.restore(blob) == Status.BAD_BLOB
        assert other.save() == factory
        with pytest.raises(InputError, match="blob cannot be used"):
            build.learned_model(blob)


def test_python_reads_a_blob_back_into_onnx(build, taught):
    _, run = open_session(build.learned_model(taught.save()))
    from_onnx = np.array([run({"x": row[None]})["y"][0] for row in POINTS])
    np.testing.assert_allclose(from_onnx, taught.step(POINTS), atol=2e-3)
    assert np.abs(from_onnx - build.host().step(POINTS)).max() > 0.1
