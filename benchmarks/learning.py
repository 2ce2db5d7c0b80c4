"""Modelled cycles of learning and filtering beside the recorded peers, and how well the defaults learn.

Exits 1 if a goal is missed. The peers' cycles are for the filter's algebra alone, with Jacobians given;
ours are whole calls, with the model and its derivatives.
"""

import csv
import sys
from pathlib import Path

import numpy as np
import torch
from workloads import UNIT, dense_network

import trimtab.codegen as tt
from trimtab.blocks import Ekf, Unknown, with_estimator
from trimtab.codegen.targets import TARGETS
from trimtab.pipeline import compile_model
from trimtab.train.export import to_onnx

CORES = ("cortex-m4f", "cortex-m0plus", "rv32imac")
NETWORKS = {"weights25": [4, 4, 1], "weights97": [4, 16, 1], "weights114": [4, 16, 2]}
SYSTEMS = {"state4": (4, 2), "state12": (12, 6)}
LEARN_CYCLES, WORST_RATIO, LEARN_BYTES = dict(zip(CORES, (105_000, 550_000, 165_000), strict=True)), 1.3, 24_000
SPEED_UPS = {"state4": (2, 4, 4), "state12": (1.6, 4, 4)}
NOISE, SAMPLES, RMS = 0.01, 3000, 0.02
with Path(__file__).with_name("recorded_filter_peers.csv").open() as file:
    PEERS = list(csv.DictReader(file))


def network(sizes, seed=0):
    torch.manual_seed(seed)
    module = dense_network(sizes, torch.nn.Tanh).eval()
    return module, to_onnx(module, (torch.zeros(1, sizes[0]),), input_names=["x"], output_names=["y"])


def learner(model, target, learn="ekf", **options):
    ranges = {"x": UNIT, "y": {"low": -2, "high": 2}}
    return compile_model(model, ranges=ranges, target=target, learn=learn, **options)


def smooth_plant(rng):
    """A random sum of two waves and a product."""
    frequencies, phases, (a, b) = rng.normal(0, 0.6, (4, 2)), rng.uniform(0, 6, 2), rng.permutation(4)[:2]
    return lambda x: 0.4 * np.sin(x @ frequencies + phases).sum(axis=1, keepdims=True) + 0.3 * x[:, [a]] * x[:, [b]]


def metered(build, calls):
    """The cycles of each group of calls, and the deepest stack."""
    device = build.emulated(metered=True)
    cycles = []
    for group in calls:
        cycles.append(0)
        for entry, *values in group:
            encoders = build.lowered.calls[entry].encoders
            device.raw(entry, *(device.raw(name, v).outputs for name, v in zip(encoders, values, strict=True)))
            cycles[-1] += device.core.costs[-1].cycles
    return np.array(cycles), max(cost.stack for cost in device.core.costs)


def learning_cost(sizes, target):
    """The worst case also covers a build whose variances sit at their bound, so that rows are rescaled."""
    rng = np.random.default_rng(0)
    model = network(sizes)[1]
    build = learner(model, target)
    x = rng.uniform(-1, 1, (48, 4))
    y = np.repeat(smooth_plant(rng)(x), sizes[-1], axis=1)
    cycles, stack = metered(build, [[("learn", *sample)] for sample in zip(x, y, strict=True)])
    restless = learner(model, target, Ekf(drift=0.02, noise=1))
    bounded, _ = metered(restless, [[("learn", x[0], y[0])]] * 12)
    return cycles.mean(), max(*cycles, *bounded), build.report["costs"]["ram"] + stack


def filter_cost(states, sensors, target):
    """Dense matrices. The worst case also covers a drift so large that every row is rescaled in every step."""
    rng = np.random.default_rng(0)
    x = tt.input("x", states, low=-4, high=4)
    transition, sensing = 0.95 * np.linalg.qr(rng.normal(size=(states, states)))[0], rng.normal(size=(sensors, states))
    model = tt.program([x], {"next": transition @ x, "y": sensing @ x})
    calls = [[("predict", [0]), ("update", z)] for z in rng.normal(0, 0.1, (24, sensors))]
    costs = []
    for drift in 0.03, 4:
        program = with_estimator(model, {"x": Unknown(next="next", drift=drift, deviation=1)}, {"y": 0.1})
        build = compile_model(program, target=target, precision="float32" if TARGETS[target].has_fpu else "auto")
        costs.append(metered(build, calls))
    (usual, stack), (bounded, _) = costs
    return usual.mean(), max(*usual, *bounded), build.report["costs"]["ram"] + stack


def speed_rows():
    for workload in (*NETWORKS, *SYSTEMS):
        for k, target in enumerate(CORES):
            peers = {p["peer"]: int(p["cycles"]) for p in PEERS if (p["workload"], p["target"]) == (workload, target)}
            plain, library = peers.pop("plain C"), min(peers.values())
            if workload in SYSTEMS:
                mean, worst, ram = filter_cost(*SYSTEMS[workload], target)
                goal = library / SPEED_UPS[workload][k]
                met = mean <= goal
            else:
                mean, worst, ram = learning_cost(NETWORKS[workload], target)
                goal = LEARN_CYCLES[target] if workload == "weights97" else None
                met = not goal or (mean <= goal and worst <= WORST_RATIO * goal and ram <= LEARN_BYTES)
            cells = [f"{value:,.0f}" if value else "" for value in (mean, worst, goal, library, plain, ram)]
            yield met, [workload, target, *cells, f"{library / mean:.1f}"]


def accuracy_rows(seeds=range(1, 6)):
    models = {seed: network(NETWORKS["weights97"], seed)[1] for seed in seeds}
    for target in TARGETS:
        errors = []
        for seed, model in models.items():
            rng = np.random.default_rng(seed)
            host = learner(model, target).host()
            first, second, fresh = smooth_plant(rng), smooth_plant(rng), rng.uniform(-1, 1, (2000, 4))
            moving = rng.uniform(-1, 1, (2, SAMPLES, 4))
            for plant, x in (first, moving[0]), (first, np.tile(moving[0, 0], (20_000, 1))), (second, moving[1]):
                host.learn(x, rng.normal(plant(x), NOISE))
                errors.append(np.sqrt(np.mean((host.step(fresh) - plant(fresh)) ** 2)))
        learned, _, relearned = np.reshape(errors, (-1, 3)).max(axis=0)
        yield max(learned, relearned) <= RMS, [target, f"{learned:.4f}", f"{relearned:.4f}", f"{RMS}"]


def print_table(header, rows):
    """Gives whether every goal was met."""
    print(f"| {' | '.join(header)} | |\n" + "|---" * (len(header) + 1) + "|")
    passed = True
    for met, cells in rows:
        print(f"| {' | '.join(cells)} | {'' if met else 'MISSED'} |", flush=True)
        passed &= bool(met)
    print()
    return passed


def main():
    costs = ["mean cycles", "worst", "goal", "best library", "plain C", "RAM and stack", "times the library"]
    fast = print_table(["workload", "core", *costs], speed_rows())
    errors = [f"worst RMS of 5 plants after {SAMPLES:,} samples", "after a constant input and a change", "goal"]
    accurate = print_table(["target", *errors], accuracy_rows())
    sys.exit(not (fast and accurate))


if __name__ == "__main__":
    main()
