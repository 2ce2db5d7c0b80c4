"""trimtab simulate"""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from .options import Sheet, Time, comma_list, refuse_to_replace


def simulate(
    model: Annotated[Path, Argument(metavar="MODEL.onnx|DIR", help="A model from fit, or a build of one.")],
    log: Annotated[Path, Argument(metavar="LOG")],
    output: Annotated[Path, Option("-o", "--output", metavar="PREDICTED.csv")],
    warmup: Annotated[int, Option(min=0, metavar="N", help="Rows whose measured outputs prime the model.")] = 50,
    horizon: Annotated[int | None, Option(min=1, metavar="N", help="Prime anew every N rows.")] = None,
    inputs: Annotated[str, Option(metavar="A,B", help="The log's columns, if named unlike the model's.")] = "",
    outputs: Annotated[str, Option(metavar="C,D", help="The same for the outputs.")] = "",
    time: Time = None,
    sheet: Sheet = None,
) -> None:
    """Prime a fitted model with the start of a log, then run it free."""
    from .. import pipeline
    from ..runtime.logs.log import read_log

    refuse_to_replace(output, [model, log])
    table = read_log(log, sheet=sheet)
    run = pipeline.simulate(
        model, table, warmup, inputs=comma_list(inputs), outputs=comma_list(outputs), time=time, horizon=horizon
    )
    run.save(output)
    for note in run.notes:
        print(f"warning: {note}", file=sys.stderr)
    if run.rmse is not None:
        kind = f"RMSE up to {run.horizon} rows ahead" if run.horizon else "Free-run RMSE"
        for name, rmse, unit in zip(run.names, run.rmse, run.units, strict=True):
            print(f"{kind} of {name}: {rmse:.4g} {unit}".rstrip())
    print(f"Wrote {len(run.predicted):,} rows to {output}")
