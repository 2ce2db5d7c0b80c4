"""Fits the log of a real two-heater board, and controls the fitted model with the predictive block.

    python benchmarks/tclab_mpc.py LOG [--seed 0] [--plot FILE.png]

LOG is data.txt from APMonitor's `arduino` repository, in 2_Regression/Energy_balance_MIMO/Python_minimize. Both the
plant and the controller run as generated C. No board is in the loop.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import trimtab.codegen as tt
from trimtab.blocks import Mpc, with_mpc
from trimtab.pipeline import compile_model, replay
from trimtab.runtime import Recording, Runner, Trace, closed_loop
from trimtab.train import fit

HEATERS, TEMPERATURES = [2, 3], [4, 5]  # columns
HOLD, NOISE = 600, 0.1  # samples of a second, and degC
SET_POINTS = np.repeat([[40.0, 35.0], [45.0, 40.0], [45.0, 40.0]], HOLD, axis=0)
POWER_LEFT = 0.8  # of the first heater, during the last hold; the controller is not told
MPC = Mpc(command="u", horizon=60, moves=2, change_penalty=0.5, low=0, high=100, rate=10, delay=1, offset_gain=0.05)


class Board:
    """A fitted model as a plant. Its output belongs to the sample that is ending, so the sensors are one late."""

    sample_time = 1.0

    def __init__(self, model: Runner, seed: int) -> None:
        self.model = model
        self.rng = np.random.default_rng(seed)
        self.power = np.ones(2)
        self.truth = model.step([0, 0])

    def measure(self) -> np.ndarray:
        return self.rng.normal(self.truth, NOISE)

    def step(self, command: np.ndarray) -> np.ndarray:
        self.truth = self.model.step(self.power * command)
        return self.measure()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("log", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", type=Path)
    arguments = parser.parse_args()

    fitted = fit(arguments.log, HEATERS, TEMPERATURES, seed=arguments.seed).model
    with tempfile.TemporaryDirectory() as folder:
        model = tt.load_model(fitted.save(Path(folder, "tclab.onnx")))
    board = Board(compile_model(model, target="generic").host(), arguments.seed)
    build = compile_model(with_mpc(tt.read_onnx(model), MPC), horizon=20)
    recording = Recording(build.host())
    trace = closed_loop(
        board,
        lambda step, measured: recording.step([*measured, *SET_POINTS[step]]),
        len(SET_POINTS),
        first_command=[0, 0],
        delay=0,
        events={2 * HOLD: lambda: board.power.put(0, POWER_LEFT)},
    )

    errors = (trace.truth - SET_POINTS).reshape(-1, HOLD, 2)
    print("held-out RMSE of the fit, degC:", np.round(fitted.held_out_rmse, 2))
    print("worst error in the last minute of each hold, degC:", np.abs(errors[:, -60:]).max(axis=(1, 2)).round(2))
    print("overshoot, degC:", errors[:2].max().round(2))
    print("fastest change of a heater, % a sample:", np.abs(np.diff(trace.commands, axis=0)).max().round(2))
    print(
        replay(build, recording, period=1.0, clock=168e6), {key: build.report["costs"][key] for key in ("ram", "flash")}
    )
    if arguments.plot:
        plot(trace).savefig(arguments.plot)


def plot(trace: Trace) -> Figure:
    figure = Figure(figsize=(9, 6), layout="constrained")
    temperatures, heaters = figure.subplots(2, sharex=True)
    temperatures.plot(trace.time, SET_POINTS, color="0.7")
    temperatures.plot(trace.time, trace.truth)
    temperatures.set(ylabel="temperatures, degC")
    heaters.plot(trace.time, trace.commands)
    heaters.set(xlabel="time, s", ylabel="heaters, %")
    return figure


if __name__ == "__main__":
    main()
