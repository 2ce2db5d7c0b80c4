"""Cycles, flash and stack of the workloads, held to their recorded values. They are deterministic for one compiler."""

import argparse
import csv
import sys
from pathlib import Path

import workloads

RECORD = Path(__file__).with_name("recorded_costs.csv")
HELD = ("cycles", "flash", "stack")
BUILDS = {"cortex-m4f": ("int16", "float32"), "cortex-m0plus": ("int16", "int32"), "rv32imac": ("int16", "int32")}


def measure():
    rows = []
    for target, precisions in BUILDS.items():
        for precision in precisions:
            for name in workloads.NAMES:
                build = workloads.compiled(name, target, precision)
                error = f"{100 * build.report['measured']['error']:.2g}"
                what = {"workload": name, "target": target, "precision": precision}
                rows.append(
                    what | workloads.cost_of(build) | {"error_percent": error, "compiler": build.image.compiler}
                )
    return rows


def growth(rows):
    with RECORD.open() as file:
        recorded = {(row["workload"], row["target"], row["precision"]): row for row in csv.DictReader(file)}
    for row in rows:
        before = recorded[row["workload"], row["target"], row["precision"]]
        for key in HELD:
            if row[key] > int(before[key]):
                where = f"{row['workload']} in {row['precision']} on {row['target']}"
                yield f"{where}: {key} grew from {before[key]} ({before['compiler']}) to {row[key]} ({row['compiler']})"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--record", action="store_true", help="accept the present costs")
    record = parser.parse_args().record
    rows = measure()
    if record:
        with RECORD.open("w", newline="") as file:
            writer = csv.DictWriter(file, rows[0], lineterminator="\n")
            writer.writeheader()
            writer.writerows(rows)
    grown = list(growth(rows))
    print("\n".join(grown) or f"None of {len(rows)} builds grew in {', '.join(HELD)}.")
    sys.exit(bool(grown))


if __name__ == "__main__":
    main()
