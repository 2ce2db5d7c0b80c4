"""Every inference goal in one run, beside the peers. Prints Markdown tables, draws a chart, and exits 1 on a miss."""

import csv
import json
import subprocess
import sys
from itertools import pairwise
from pathlib import Path
from statistics import geometric_mean

import costs
import peers
import torch
import workloads
from matplotlib.figure import Figure

from trimtab.train import compile_module

HERE, OUTPUT = Path(__file__).parent, Path("build/bench")
# (target, precision, class of peer): how many times faster, as a geometric mean over the workloads
GOALS = {
    ("cortex-m4f", "int16", "16-bit"): 2.0,
    ("cortex-m0plus", "int16", "16-bit"): 4.2,
    ("rv32imac", "int16", "16-bit"): 2.2,
    **{(target, "int16", "8-bit"): 1.0 for target in costs.BUILDS},
    ("cortex-m4f", "float32", "float"): 1.25,
    ("cortex-m0plus", "int32", "float"): 8.0,
    ("rv32imac", "int32", "float"): 8.0,
}
# Cycles for each product, for each neuron, and for the call.
BUDGETS = {"cortex-m4f": (1.4, 18, 100), "cortex-m0plus": (3.9, 36, 150), "rv32imac": (3.5, 18, 100)}
ODD_NETWORKS = [
    ([3, 5, 2], "ReLU"),
    ([7, 33, 17, 3], "Tanh"),
    ([13, 37, 29, 5], "Sigmoid"),
    ([31, 63, 65, 7], "ReLU"),
    ([17, 129, 127, 11], "Tanh"),
    ([9, *[21] * 5, 3], "Tanh"),
    ([5, *[7] * 8, 2], "Tanh"),
    ([25, 8, 2], "Tanh"),
    ([100, 1], "ReLU"),
]
missed = []


def table(heading, rows):
    print(
        "",
        *(f"| {' | '.join(map(str, row))} |" for row in (heading, ["---"] * len(heading), *rows)),
        sep="\n",
        flush=True,
    )


def judged(text, met, goal):
    if not met:
        missed.append(goal)
    return text if met else f"**{text}**"


def cycles_of(rows, **match):
    """The fewest cycles for each workload among the matching rows."""
    matching = [row for row in rows if match.items() <= row.items()]
    return [
        min((int(r["cycles"]) for r in matching if r["workload"] == name), default=None) for name in workloads.NAMES
    ]


def speed_ups(ours, theirs, target, precision, kind):
    mine = cycles_of(ours, target=target, precision=precision)
    best = cycles_of(theirs, **{"target": target, "class": kind})
    return [peer / own for peer, own in zip(best, mine, strict=True)]


def against_peers(ours, recorded, live):
    """The goals were set on the recorded peers. Some of those built in this run are faster."""
    rows = []
    for case, goal in GOALS.items():
        ratios = speed_ups(ours, recorded + live, *case)
        mean = geometric_mean(speed_ups(ours, recorded, *case))
        verdict = judged(f"{mean:.2f}", mean >= goal, "{1} on {0} against {2} peers".format(*case))
        rows.append([*case, *(f"{ratio:.2f}" for ratio in (*ratios, geometric_mean(ratios))), verdict, goal])
    table(["core", "ours", "best peer", *workloads.NAMES, "mean", "mean, recorded peers only", "goal"], rows)


def on_odd_networks():
    rows = []
    for sizes, activation in ODD_NETWORKS:
        torch.manual_seed(0)
        module = workloads.dense_network(sizes, getattr(torch.nn, activation))
        products, neurons = sum(a * b for a, b in pairwise(sizes)), sum(sizes[1:])
        rows.append([f"{'-'.join(map(str, sizes))} {activation}"])
        for target, (per_product, per_neuron, call) in BUDGETS.items():
            options = {"name": "net", "target": target, "precision": "int16", "tolerance": "5%"}
            cost = workloads.cost_of(
                compile_module(module, torch.zeros(1, sizes[0]), ranges={"input": workloads.UNIT}, **options)
            )
            time = cost["cycles"] / (per_product * products + per_neuron * neurons + call)
            flash = cost["flash"] / (2 * products + 6 * neurons + 9000)
            verdicts = (
                judged(f"{used:.2f}", used <= 1, f"{what} of {rows[-1][0]} on {target}")
                for what, used in [("cycles", time), ("flash", flash)]
            )
            rows[-1].append(" / ".join(verdicts))
    table(["fraction of the budget: cycles / flash", *BUDGETS], rows)


def on_the_host():
    results = OUTPUT / "latency.json"
    options = [
        "-q",
        "--benchmark-max-time=0.3",
        "--benchmark-quiet",
        f"--benchmark-json={results}",
        "--import-mode=prepend",
    ]
    subprocess.run(
        [sys.executable, "-m", "pytest", HERE / "test_host_latency.py", *options], check=True, stdout=subprocess.DEVNULL
    )
    times = {
        tuple(run["params"][key] for key in ("rows", "runtime", "name")): 1e6 * run["stats"]["median"]
        for run in json.loads(results.read_text())["benchmarks"]
    }
    rows = []
    for count, runtime in sorted({key[:2] for key in times}):
        rows.append([count, runtime])
        for name in workloads.NAMES:
            met = runtime != "trimtab" or times[count, runtime, name] < times[count, "onnxruntime", name]
            rows[-1].append(judged(f"{times[count, runtime, name]:.1f}", met, f"{name} on the host, {count} rows"))
    table(["rows", "microseconds", *workloads.NAMES], rows)


def chart(ours, theirs):
    figure = Figure(figsize=(10, 3.2), layout="constrained")
    for axis, target in zip(figure.subplots(1, 3), costs.BUILDS, strict=True):
        for shift, kind, colour in (-0.2, "16-bit", "C0"), (0.2, "8-bit", "0.7"):
            ratios = speed_ups(ours, theirs, target, "int16", kind)
            positions = [k + shift for k in range(len(ratios))]
            axis.bar(positions, ratios, 0.4, color=colour, label=f"against the best {kind} peer")
        axis.axhline(1, color="k", linewidth=0.8)
        axis.set(title=target, xticks=range(len(ratios)), xticklabels=workloads.NAMES)
    figure.axes[0].set(ylabel="times faster in int16 (modelled)")
    figure.legend(*axis.get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(OUTPUT / "speed.png", dpi=100)


def main():
    OUTPUT.mkdir(parents=True, exist_ok=True)
    ours = costs.measure()
    missed.extend(costs.growth(ours))
    live = [row for target in costs.BUILDS for name in workloads.NAMES for row in peers.measure(name, target)]
    with (HERE / "recorded_peers.csv").open() as file:
        recorded = list(csv.DictReader(file))
    against_peers(ours, recorded, live)
    chart(ours, recorded + live)
    for rows, key in (ours, "precision"), (live, "peer"):
        kinds = dict.fromkeys((row["target"], row[key]) for row in rows)
        lines = [
            [*kind, *(f"{n:,}" if n else "" for n in cycles_of(rows, **{"target": kind[0], key: kind[1]}))]
            for kind in kinds
        ]
        table(["cycles", key, *workloads.NAMES], lines)
    on_odd_networks()
    on_the_host()
    print("\nMissed:" if missed else "\nEvery goal is met.", *missed, sep="\n- ")
    sys.exit(bool(missed))


if __name__ == "__main__":
    main()
