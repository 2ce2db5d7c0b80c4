"""trimtab control"""

from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option

from .options import comma_list
from .printing import print_costs, progress_printer


def _limit(text: str) -> tuple[str, tuple[float | None, float | None]]:
    name, _, sides = text.rpartition("=")
    try:
        low, high = (float(side) if side.strip() else None for side in sides.split(":"))
    except ValueError:
        name = ""
    if not name:
        raise BadParameter(f"'{text}' is not of the form NAME=LOW:HIGH.", param_hint="--limit")
    return name.strip(), (low, high)


def _rate(text: str) -> tuple[str, float]:
    name, _, amount = text.rpartition("=")
    try:
        rate = float(amount)
    except ValueError:
        name = ""
    if not name:
        raise BadParameter(f"'{text}' is not of the form NAME=PER_SECOND.", param_hint="--rate")
    return name.strip(), rate


def control(
    model: Annotated[Path, Argument(metavar="MODEL.onnx", help="A model from fit.")],
    output: Annotated[Path, Option("-o", "--output", metavar="DIR", help="The build folder to write.")],
    track: Annotated[str, Option(metavar="A,B", help="The outputs that get set points.  [default: all]")] = "",
    limit: Annotated[
        list[str] | None,
        Option(metavar="NAME=LOW:HIGH", help="Of a command or an output; a side may be empty. Repeatable."),
    ] = None,
    rate: Annotated[
        list[str] | None, Option(metavar="NAME=PER_SECOND", help="The fastest that a command may move. Repeatable.")
    ] = None,
    disturbances: Annotated[str, Option(metavar="A,B", help="Inputs that are measured, not chosen.")] = "",
    law: Annotated[str, Option(help="auto, pid, linear, neural or mpc.")] = "auto",
    response: Annotated[
        float | None, Option(metavar="SECONDS", help="The time to 63% of a step.  [default: as fast as is safe]")
    ] = None,
    delay: Annotated[int, Option(min=0, metavar="SAMPLES", help="From a measurement until its command acts.")] = 1,
    learn: Annotated[str | None, Option(metavar="ekf", help="Adapt to the actuators on the device.")] = None,
    name: Annotated[str | None, Option(help="The prefix of every C name.  [default: controller]")] = None,
    target: Annotated[str, Option(help="The core.")] = "cortex-m4f",
    package: Annotated[
        list[str] | None, Option(metavar="A,B", help="Besides CMake: arduino, platformio, zephyr or esp-idf.")
    ] = None,
    seed: Annotated[int, Option(min=0)] = 0,
) -> None:
    """Design a controller for a fitted plant, and write it as checked C."""
    limits, rates = dict(map(_limit, limit or ())), dict(map(_rate, rate or ()))

    from ..train import design_controller

    controller = design_controller(
        model,
        output,
        track=comma_list(track),
        limits=limits,
        rates=rates,
        disturbances=comma_list(disturbances),
        law=law,
        response=response,
        delay=delay,
        learn=learn,
        name=name,
        target=target,
        package=[kind for text in package or () for kind in comma_list(text)],
        seed=seed,
        progress=progress_printer(),
    )
    build = controller.build
    for candidate in controller.candidates:
        print(candidate.law, candidate.error, candidate.failure)
    print_costs(build.report["costs"])
    print(f"Wrote {output / build.name}.h, {output / build.name}.c and {output / 'report.html'}")
