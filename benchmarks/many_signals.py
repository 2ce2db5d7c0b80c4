"""Times a default fit of 20 inputs, 10 outputs and 20,000 rows, and sets its progress beside the clock.

python benchmarks/many_signals.py [--seed 0]
"""

import argparse
import resource
import time

import numpy as np

from trimtab.runtime import Log
from trimtab.train import fit, random_steps, validate

INPUTS, OUTPUTS, STATES, ROWS = 20, 10, 12, 20_000
NOISE = 0.02  # of each output's deviation


def plant_log(seed: int) -> Log:
    """Coupled lags of 3 to 30 samples, behind actuators that begin to saturate."""
    random = np.random.default_rng(seed)
    inputs = random_steps(2 * ROWS, 1, (5, 60), channels=INPUTS, seed=random)
    poles = np.exp(-1 / np.geomspace(3, 30, STATES))
    drives = np.tanh(0.5 * inputs) @ random.standard_normal((INPUTS, STATES))
    states = np.zeros_like(drives)
    for row in range(1, len(states)):
        states[row] = poles * states[row - 1] + (1 - poles) * drives[row - 1]
    outputs = states @ random.standard_normal((STATES, OUTPUTS))
    outputs = random.normal(outputs / outputs.std(axis=0), NOISE)
    return Log.from_columns({f"{x}{k}": v for x, both in (("u", inputs), ("y", outputs)) for k, v in enumerate(both.T)})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, default=0)
    seed = parser.parse_args().seed
    log, start = plant_log(seed), time.process_time()

    def show(step: str, done: float) -> None:
        print(f"{time.process_time() - start:4.0f} CPU s {done:4.0%}  {step}", flush=True)

    inputs, outputs = [f"u{k}" for k in range(INPUTS)], [f"y{k}" for k in range(OUTPUTS)]
    result = fit(log[:ROWS], inputs, outputs, seed=seed, progress=show)
    result.model.onnx_bytes()
    show("exported", 1)
    print(f"{', '.join(result.model.labels)}: {result.model.weights} weights. {result.reason}")
    print(f"RMSE on {ROWS:,} more rows: {validate(result, log[ROWS:]).rmse.mean():.4f}, with noise of {NOISE}.")
    print(f"Peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.0f} MB")


if __name__ == "__main__":
    main()
