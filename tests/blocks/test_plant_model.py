import control
import numpy as np
import pytest
from support import ROOT, rms

import trimtab.codegen as tt
from trimtab.blocks import Mpc, PlantModel, with_mpc
from trimtab.runtime import Faulty, SimulatedPlant, closed_loop
from trimtab.runtime.runners import ReferenceRunner

FITTED = ROOT / "tests/stored/fitted1.onnx"


def between(low, high):
    return {"low": low, "high": high}


def two_tanks():
    """Shaped as a fitted model is: one input and one output, whose elements are a log's columns."""
    u = tt.input("u", 3, low=0, high=2, labels=["inflow", "u", "valve"], units=["l/s", "V", ""])
    level = tt.state("level", 2, initial=1, low=0.01, high=9)
    flow = 0.5 * tt.sqrt(level)
    following = level + 0.1 * tt.stack([u[1] + 0.2 * u[0] - flow[0], flow[0] - flow[1] * (0.5 + 0.5 * u[2])])
    return tt.program([u], {"depth": level[1]}, {level: following})


def test_columns_take_roles_by_name():
    plant = PlantModel(two_tanks(), commands=["u"], sample_time=0.5, noise={"depth": 0.02})
    for same in plant, PlantModel(plant), PlantModel(two_tanks(), disturbances=["inflow", "valve"]):
        assert (same.commands.labels, same.commands.units) == (("u",), ("V",))
        assert same.disturbances.labels == ("inflow", "valve")
    assert (PlantModel(plant).sample_time, PlantModel(plant).noise) == (0.5, 0.02)
    assert PlantModel(plant.program, commands=["valve", "u"]).commands.labels == ("u", "valve")
    assert PlantModel(two_tanks(), commands="u").commands.size == 3
    assert plant.with_loads().disturbances.labels == ("inflow", "valve", "u load")


def test_trim_and_linearise_match_the_equations():
    plant = PlantModel(two_tanks(), commands=["u"], sample_time=0.5)
    point = plant.trim({"depth": 4.0, "inflow": 0.5})
    np.testing.assert_allclose(np.hstack(point), [4, 4, 0.9, 0.5, 1, 4], atol=1e-6)
    np.testing.assert_allclose(plant.trim({"u": 0.9, "inflow": 0.5}).outputs, 4, atol=1e-5)
    system = plant.linearise(point)
    np.testing.assert_allclose(system.A, [[0.9875, 0], [0.0125, 0.9875]], atol=1e-8)
    np.testing.assert_allclose(system.dcgain(), [[8, 1.6, -4]], atol=1e-5)
    assert (system.dt, system.input_labels, system.output_labels) == (0.5, ["u", "inflow", "valve"], ["depth"])


@pytest.mark.parametrize("denominator", [[1, 3, 2], [1, 1, 0], [1, 1, -1]], ids=["stable", "integrating", "unstable"])
def test_a_python_control_system_is_simulated_and_linearised_as_it_was(denominator):
    system = control.tf([1, 2.5], denominator, inputs="drive", outputs="angle")
    plant = PlantModel(system, sample_time=0.1, ranges={"drive": between(-2, 2), "angle": between(-5, 5)})
    sampled, commands = control.c2d(system, 0.1), np.sin(np.arange(30.0))
    trace = closed_loop(plant, lambda step, _: commands[step], 30, first_command=0, delay=0)
    np.testing.assert_allclose(trace.truth[:, 0], control.forced_response(sampled, U=commands).outputs, atol=1e-9)
    point = plant.trim({"angle": 2.0})
    assert point.commands == pytest.approx(2 * denominator[-1] / 2.5, abs=1e-6)
    assert plant.linearise(point)(0.3j) == pytest.approx(sampled(0.3j))


def test_a_released_fit_is_simulated_with_its_noise():
    plant = PlantModel(FITTED, sample_time=1)
    assert plant.commands.labels == ("u",) and plant.outputs.labels == ("y",) and 0 < plant.noise < 0.01
    simulated = SimulatedPlant(plant, plant.trim({"y": 0.5}))
    trace = closed_loop(simulated, lambda *_: plant.commands.trained.middle, 500, first_command=0.5)
    assert rms(trace.measured - trace.truth) == pytest.approx(plant.noise[0], rel=0.1)


@pytest.mark.parametrize("command", ["valve", pytest.param(["u", "valve"], marks=pytest.mark.slow)])
def test_mpc_chooses_columns_and_holds_the_others(command):
    plant = PlantModel(two_tanks(), commands=command, sample_time=0.5)
    runner = ReferenceRunner(with_mpc(two_tanks(), Mpc(command=command, horizon=12, change_penalty=0.1, initial=1)))
    start = plant.trim({"u": 0.7} if command == "valve" else {"depth": 2.0})
    loaded = Faulty(SimulatedPlant(plant, start), changes={"load": -0.05, "noise": 0.0})
    trace = closed_loop(
        loaded, lambda _, y: runner.step([*y[1:], y[0], 3.0]), 450, first_command=start.commands, delay=0
    )
    assert trace.truth[-1] == pytest.approx(3.0, abs=0.03)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (
            lambda: with_mpc(
                PlantModel(FITTED).program, Mpc(command="u", feedback={"y": "y"}, horizon=5, change_penalty=1)
            ),
            "needs no `feedback`",
        ),
        (lambda: PlantModel(two_tanks(), commands=["pump"]), "no input 'pump'. Choose among .*'valve'"),
        (lambda: PlantModel(two_tanks(), commands=["u"], disturbances=["valve"]), "not both"),
        (lambda: PlantModel(two_tanks(), noise={"level": 1}), "no output 'level'"),
        (lambda: PlantModel(two_tanks()).sample_time, "no sample time"),
        (lambda: PlantModel(PlantModel(two_tanks(), sample_time=1), sample_time=2), "steps every 1 s"),
        (lambda: PlantModel(two_tanks(), commands=["u"]).trim({"depth": 8, "valve": 2}), "no equilibrium"),
        (lambda: PlantModel(two_tanks()).trim({"valve": 3}), "'valve' cannot be 3"),
        (lambda: PlantModel(control.tf(1, [1, 1])), "Give a `sample_time`"),
        (lambda: PlantModel(control.tf(1, [1, 1]), sample_time=1), "give `ranges`"),
        (lambda: PlantModel(np.eye(2)), "is no plant model"),
    ],
)
def test_what_cannot_be_done_is_named(attempt, message):
    with pytest.raises(tt.InputError, match=message):
        attempt()
