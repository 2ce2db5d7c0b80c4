"""trimtab simulate"""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, BadParameter, Option

from .options import Sheet, Time, comma_list, refuse_to_replace

if TYPE_CHECKING:
    from ..pipeline import Build, Flight, Simulation

WARMUP = 50


def simulate(
    model: Annotated[
        Path, Argument(metavar="MODEL.onnx|DIR", help="A model from fit or a build of one; or a folder from control.")
    ],
    log: Annotated[Path, Argument(metavar="LOG", help="For a controller, its set points and measured disturbances.")],
    output: Annotated[Path, Option("-o", "--output", metavar="FILE.csv")],
    warmup: Annotated[
        int | None,
        Option(min=0, metavar="N", help=f"Rows whose measured outputs prime the model.  [default: {WARMUP}]"),
    ] = None,
    horizon: Annotated[int | None, Option(min=1, metavar="N", help="Prime anew every N rows.")] = None,
    noise: Annotated[bool, Option("--noise", help="Give a controller's sensors the noise that the log had.")] = False,
    inputs: Annotated[str, Option(metavar="A,B", help="The log's columns, if named unlike the model's.")] = "",
    outputs: Annotated[str, Option(metavar="C,D", help="The same for the outputs, or for their set points.")] = "",
    time: Time = None,
    sheet: Sheet = None,
) -> None:
    """Run a fitted model free over a log, or fly a controller on its model through a file of set points."""
    from .. import pipeline
    from ..runtime.logs.log import read_log

    refuse_to_replace(output, [model, log])
    table = read_log(log, sheet=sheet)
    build = pipeline.Build.load(model) if model.is_dir() else None
    given, measured = comma_list(inputs), comma_list(outputs)
    run: Flight | Simulation
    if build and build.loop:
        if warmup or horizon:
            raise BadParameter("A controller's plant starts at rest. Leave out --warmup and --horizon.")
        run = pipeline.fly(build, table, noise=noise, inputs=given, outputs=measured, time=time)
        lines, rows = _tracking(run, build), len(run.time)
    elif noise:
        raise BadParameter(f"'{model}' is not a folder from trimtab control.", param_hint="--noise")
    else:
        warmup = WARMUP if warmup is None else warmup
        run = pipeline.simulate(
            build or model, table, warmup, inputs=given, outputs=measured, time=time, horizon=horizon
        )
        lines, rows = _prediction(run), len(run.predicted)
    run.save(output)
    for note in run.notes:
        print(f"warning: {note}", file=sys.stderr)
    print(*lines, f"Wrote {rows:,} rows to {output}", sep="\n")


def _prediction(run: "Simulation") -> list[str]:
    kind = f"RMSE up to {run.horizon} rows ahead" if run.horizon else "Free-run RMSE"
    errors = [] if run.rmse is None else zip(run.names, run.rmse, run.units, strict=True)
    return [f"{kind} of {name}: {rmse:.4g} {unit}".rstrip() for name, rmse, unit in errors]


def _tracking(flight: "Flight", build: "Build") -> list[str]:
    assert build.loop
    outputs = build.loop.plant.outputs
    units = dict(zip(outputs.labels, outputs.units, strict=True))
    return [
        f"Error of {name}, on the model: mean {error.mean():.4g}, last {error[-1]:.4g} {units[name]}".rstrip()
        for name, error in zip(build.loop.set_points, abs(flight.errors.T), strict=True)
    ]
