"""trimtab fit"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from .options import Sheet, Time, comma_list, refuse_to_replace
from .printing import progress_printer


def fit(
    logs: Annotated[
        list[Path], Argument(metavar="LOG...", help="Text tables, .xlsx, .mat, .parquet, .ulg or .tdms files.")
    ],
    inputs: Annotated[str, Option(metavar="A,B", help="Columns, by name or by number from 1.")],
    outputs: Annotated[str, Option(metavar="C,D", help="Columns, by name or by number from 1.")],
    output: Annotated[Path, Option("-o", "--output", metavar="MODEL.onnx", help="Plots go to MODEL.fit.html.")],
    seed: Annotated[int, Option(min=0)] = 0,
    model: Annotated[str, Option(help="auto, linear, narx, state-space, gru or graybox.")] = "auto",
    equations: Annotated[Path | None, Option(metavar="FILE.py", help="Run this file for a gray box.")] = None,
    max_weights: Annotated[int, Option(min=1, help="The most weights that the model may have.")] = 1200,
    effort: Annotated[float, Option(help="Scales the length of the search.")] = 1.0,
    validate: Annotated[Path | None, Option(metavar="LOG", help="Score the finished model on this log.")] = None,
    time: Time = None,
    sample_time: Annotated[
        float | None, Option(metavar="SECONDS", help="Resample to this step. [default: from the time column]")
    ] = None,
    sheet: Sheet = None,
) -> None:
    """Learn a dynamic model from logs, and write it as ONNX."""
    from ..runtime.atomic_write import exclusive
    from ..runtime.logs.log import read_log

    page = output.with_suffix(".fit.html")
    for written in output, page:
        refuse_to_replace(written, [*logs, *filter(None, [equations, validate])])
    columns = comma_list(inputs), comma_list(outputs)
    tables = [read_log(path, sheet=sheet) for path in logs]
    for table in tables:  # before the wait for PyTorch
        table.select([*columns[0], *columns[1]])
    second = read_log(validate, sheet=sheet) if validate else None

    from .. import train
    from ..train.identification import dataset, graybox, report, validation

    if second is not None:  # a fault in it must not cost a whole fit
        validation.gather_like(dataset.gather(tables, *columns, time, sample_time), second, time=time)

    show = progress_printer()
    result = train.fit(
        tables,
        *columns,
        model=model,
        equations=graybox.load_equations(equations) if equations else None,
        seed=seed,
        max_weights=max_weights,
        effort=effort,
        time=time,
        sample_time=sample_time,
        progress=lambda step, done: show(f"{done:4.0%}  {step}"),
    )
    scores = None if second is None else train.validate(result, second, time=time)
    show("writing the model and its report")
    files = {output.name: result.model.onnx_bytes(), page.name: report.fit_page(result, scores)}
    with exclusive(output.parent) as writer:
        writer.replace(files)
    print(*report.summary(result, scores), "", sep="\n")
    table_rows = report.error_table(result, scores)
    widths = [max(map(len, column)) for column in zip(*table_rows, strict=True)]
    for row in table_rows:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
    print(f"\nWrote {output} and {page}")
