"""trimtab design"""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import BadParameter, Option, Typer

from .options import Sheet, comma_list, refuse_to_replace

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

app = Typer(
    help="Write an experiment's inputs, or a set of examples, as CSV.", no_args_is_help=True, rich_markup_mode=None
)

Output = Annotated[Path, Option("-o", "--output", metavar="FILE.csv")]
Inputs = Annotated[str, Option(metavar="A,B", help="A name for each input.")]
Duration = Annotated[float, Option(metavar="SECONDS")]
Offset = Annotated[str, Option(metavar="X[,Y]", help="The level that each input moves about.")]
Size = Annotated[str, Option(metavar="X[,Y]", help="One value, or one for each input.")]
Ranges = Annotated[list[str], Option("--range", metavar="NAME=LOW:HIGH", help="One axis of the box. Repeatable.")]
Seed = Annotated[int, Option(min=0)]

_MAX_SAMPLES = 10_000_000


@app.command()
def multisine(
    output: Output,
    duration: Duration,
    sample_time: Duration,
    band: Annotated[str, Option(metavar="LOW:HIGH", help="In Hz.")],
    inputs: Inputs = "u",
    rms: Size = "1",
    offset: Offset = "0",
    seed: Seed = 0,
) -> None:
    """Orthogonal multisines with a low peak factor."""
    from .. import train

    names = comma_list(inputs)
    samples = _samples(duration, sample_time)
    low, high = _numbers(band, "--band", 2)
    sizes = _numbers(rms, "--rms", len(names))
    unit = train.multisine(samples, sample_time, (low, high), channels=len(names), seed=seed)
    _write_signal(output, names, sample_time, unit * sizes + _numbers(offset, "--offset", len(names)))
    print("Peak factor:", ", ".join(f"{n} {f:.2f}" for n, f in zip(names, train.peak_factor(unit), strict=True)))


@app.command()
def doublets(
    output: Output,
    duration: Duration,
    sample_time: Duration,
    width: Annotated[float, Option(metavar="SECONDS", help="Of each half of a doublet.")],
    inputs: Inputs = "u",
    amplitude: Size = "1",
    offset: Offset = "0",
) -> None:
    """One doublet on each input in turn."""
    from .. import train

    names = comma_list(inputs)
    samples = _samples(duration, sample_time)
    sizes = _numbers(amplitude, "--amplitude", len(names))
    signal = train.doublets(samples, sample_time, width, amplitude=sizes, channels=len(names))
    _write_signal(output, names, sample_time, signal + _numbers(offset, "--offset", len(names)))


@app.command()
def steps(
    output: Output,
    duration: Duration,
    sample_time: Duration,
    hold: Annotated[str, Option(metavar="SECONDS[:SECONDS]", help="How long a level lasts, or bounds on that.")],
    inputs: Inputs = "u",
    amplitude: Size = "1",
    offset: Offset = "0",
    seed: Seed = 0,
) -> None:
    """Random steps."""
    from .. import train

    names = comma_list(inputs)
    samples = _samples(duration, sample_time)
    shortest, longest = _numbers(hold, "--hold", 2)
    sizes = _numbers(amplitude, "--amplitude", len(names))
    signal = train.random_steps(
        samples, sample_time, (shortest, longest), amplitude=sizes, channels=len(names), seed=seed
    )
    _write_signal(output, names, sample_time, signal + _numbers(offset, "--offset", len(names)))


@app.command()
def grid(
    output: Output,
    ranges: Ranges,
    points: Annotated[str, Option(metavar="N[,M]", help="Along every axis, or along each.")],
) -> None:
    """Every node of a regular grid: the direct method."""
    from .. import train

    names, low, high = _box(ranges)
    counts = _numbers(points, "--points", len(names))
    if not all(count.is_integer() for count in counts):
        raise BadParameter(f"'{points}' must be integers.", param_hint="--points")
    _write(output, names, train.grid(low, high, [int(count) for count in counts]))
    print(f"Epsilon: {math.hypot(*(0.5 / (count - 1) for count in counts)):.3g}")


@app.command()
def cover(
    output: Output,
    ranges: Ranges,
    count: Annotated[int | None, Option(help="Seek the least epsilon for this many points.")] = None,
    epsilon: Annotated[float | None, Option(help="Seek the fewest points for this epsilon.")] = None,
    among: Annotated[Path | None, Option(metavar="LOG", help="Choose among this log's rows, to cover them.")] = None,
    sheet: Sheet = None,
    seed: Seed = 0,
) -> None:
    """Points that leave no large hole in a box, taking each range as 1."""
    from .. import train
    from ..runtime.logs.log import read_log

    names, low, high = _box(ranges)
    candidates = None
    if among:
        refuse_to_replace(output, [among])
        candidates = read_log(among, sheet=sheet).select(names)
    if count is not None and epsilon is None:
        found = train.cover_with_count(low, high, count, candidates=candidates, seed=seed)
    elif epsilon is not None and count is None:
        found = train.cover_with_epsilon(low, high, epsilon, candidates=candidates, seed=seed)
    else:
        raise BadParameter("Give either --count or --epsilon.")
    _write(output, names, found.points)
    print(f"Epsilon: {found.epsilon:.3g}")


def _numbers(text: str, option: str, count: int) -> list[float]:
    try:
        values = [float(item) for item in text.replace(":", ",").split(",")]
    except ValueError:
        values = []
    if len(values) not in (1, count) or not all(map(math.isfinite, values)):
        raise BadParameter(f"'{text}' must be one number, or {count} of them.", param_hint=option)
    return values * (count // len(values))


def _samples(duration: float, sample_time: float) -> int:
    if not (sample_time > 0 and 1 <= duration / sample_time <= _MAX_SAMPLES):
        raise BadParameter(f"--duration must be from 1 to {_MAX_SAMPLES:,} times --sample-time.")
    return round(duration / sample_time)


def _box(ranges: list[str]) -> tuple[list[str], list[float], list[float]]:
    parts = [text.rpartition("=") for text in ranges]
    if not all(name for name, _, _ in parts):
        raise BadParameter("Write each axis as NAME=LOW:HIGH.", param_hint="--range")
    ends = [_numbers(text, "--range", 2) for _, _, text in parts]
    return [name for name, _, _ in parts], [low for low, _ in ends], [high for _, high in ends]


def _write_signal(path: Path, names: list[str], sample_time: float, signal: "ArrayLike") -> None:
    import numpy as np

    values = np.asarray(signal)
    _write(path, ["time [s]", *names], np.column_stack([sample_time * np.arange(len(values)), values]))


def _write(path: Path, names: list[str], values: "ArrayLike") -> None:
    import numpy as np

    from ..runtime.logs.log import write_log

    write_log(path, names, values)
    print(f"Wrote {np.shape(values)[0]:,} rows to {path}")
