"""From a log to a controller, on thirteen plants, beside a PID found by search on the true plant.

    python benchmarks/control.py [PLANT ...] [--seeds 5] [--first 0] [--law auto] [--models DIR] [--output DIR]
    python benchmarks/control.py [PLANT ...] --learning
    python benchmarks/control.py [PLANT ...] --retune

For each plant and seed it writes a log, runs `fit` and `control` at their defaults, and flies the generated C on the
true plant, with noise, loads and a sample of delay (none on the reactor). It does so again on the changed plant, which
has 1.4 times the gain and a sample more delay. The error is the mean absolute error of the true outputs.

The searched PID has a set-point weight and a derivative filter, and no feedforward; on the four tanks it is the crossed
PI. It minimises error / logged output range + 0.25 mean |move| / logged command range on seed 0's nominal flight, among
those that settle on both plants and whose commands move by at most 2% of their range a sample, RMS, from sensor noise.
`--retune` searches again and rewrites recorded_pids.csv. The textbook PID is SIMC on a model of the log. Every law is
held to the logged range of the commands.

A run fails if `fit`, `control` or `firmware --run` does, or if, on either plant, it
- diverges: an error reaches the output's logged range, or a command is not a number;
- does not settle: over the last fifth of the stretch after any step or load, the mean error is above 2% of the set
  points' span, or a command moves by more than 5% of its range a sample;
- leaves the command limits; or passes the noise limit by half, on the nominal plant.

The exit status is 0 only if every goal is met, and one goal is to have run every plant on five seeds.
"""

import sys
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from pathlib import Path

if __name__ == "__main__":
    from control_trial.command import main

    sys.exit(main(__doc__))
elif __name__ == "control":
    # This folder leads the path of every benchmark, so `import control` finds this file. Give python-control instead.
    elsewhere = [entry for entry in sys.path if Path(entry).resolve() != Path(__file__).resolve().parent]
    spec = PathFinder.find_spec("control", elsewhere)
    sys.modules["control"] = module_from_spec(spec)
    spec.loader.exec_module(sys.modules["control"])
