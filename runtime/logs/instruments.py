"""What autopilots, LabVIEW and oscilloscopes write. Each channel there may have a clock of its own."""

import io
from collections import Counter
from contextlib import redirect_stdout
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from ...codegen import InputError
from .cells import Column, Table, column_of, is_number, numbers
from .tables import Row

LABVIEW_TITLE = "LabVIEW Measurement"


def ulog_columns(path: Path) -> list[Column]:
    """`topic.field`, and `topic_1.field` for a topic's second instance."""
    from pyulog import ULog

    with path.open("rb") as file, redirect_stdout(io.StringIO()):  # it prints a line for each damaged message
        topics = ULog(file).data_list
    columns: list[Column] = []
    for topic in topics:
        name = f"{topic.name}_{topic.multi_id}" if topic.multi_id else topic.name
        clock = len(columns)
        columns.append(Column(f"{name}.timestamp [us]", numbers(topic.data["timestamp"])))
        for field, values in topic.data.items():
            if field != "timestamp" and "_padding" not in field:
                columns.append(Column(f"{name}.{field}", numbers(values), clock=clock))
    return columns


def tdms_columns(path: Path) -> list[Column]:
    """A channel goes by its name, or by `group.channel` where two groups share that."""
    from nptdms import TdmsFile

    channels = [channel for group in TdmsFile.read(path).groups() for channel in group.channels() if len(channel) > 1]
    uses = Counter(channel.name for channel in channels)
    names = [f"{c.group_name}.{c.name}" if uses[c.name] > 1 else c.name for c in channels]
    columns = [
        column_of(_heading(name, channel.properties.get("unit_string", "")), channel[:])
        for name, channel in zip(names, channels, strict=True)
    ]
    clocks: dict[tuple[float, float, int], int] = {}
    earliest = min((c.properties["wf_start_time"] for c in channels if "wf_start_time" in c.properties), default=None)
    has_time_channel = any("time" in name.casefold() for name in names)
    for name, channel, column in zip(names, channels, list(columns), strict=True):
        step = channel.properties.get("wf_increment")
        if step is None or (step == 1 and has_time_channel):  # LabVIEW writes 1 for an array that has no timing
            continue
        start = channel.properties.get("wf_start_offset", 0.0)
        if "wf_start_time" in channel.properties:
            start += (channel.properties["wf_start_time"] - earliest) / np.timedelta64(1, "s")
        column.clock = clocks.setdefault((start, step, len(channel)), len(columns))
        if column.clock == len(columns):
            columns.append(Column(f"{name}.time [s]", start + step * np.arange(len(channel), dtype=np.float64)))
    return columns


def read_labview(path: Path, text: str) -> Table:
    """The segments follow one another, and a channel's time is its X column, or else X0 and Delta_X."""
    import lvm_read

    try:
        content = lvm_read.read_str(text)  # its read() would unpickle a cache that lies beside the file
        segments = [_labview_channels(content[number]) for number in range(content["Segments"])]
    except (ValueError, SyntaxError, LookupError, TypeError) as error:
        raise InputError(f"'{path}' is not a readable LabVIEW file ({error}). Save it again, or as CSV.") from error
    signals: list[Column] = []
    clocks: list[Column] = []
    headings = list(dict.fromkeys(heading for segment in segments for heading in segment))
    for heading in headings:
        times, values = np.hstack([segment[heading] for segment in segments if heading in segment])
        same = next((k for k, clock in enumerate(clocks) if np.array_equal(clock.values, times)), len(clocks))
        if same == len(clocks):
            clocks.append(Column(f"X_Value{same or ''} [s]", times))
        signals.append(Column(heading, values, clock=same))
    if not signals:
        raise InputError(f"'{path}' has no rows of numbers. Give a table with one row per sample.")
    return Table.of([*clocks, *signals])


def _labview_channels(segment: dict[str, Any]) -> dict[str, Any]:
    """Each channel's times and values, as two rows."""
    names = segment["Channel names"]
    first = int(names[0] == "X_Value")  # the header's lists have no entry for the first X column
    channels = {}
    x_values = None

    def setting(key: str, index: int, default: Any) -> Any:
        listed = segment.get(key, [])
        return listed[index - first] if index - first < len(listed) else default

    for index, (name, values) in enumerate(zip(names, segment["data"].T, strict=False)):
        if name == "X_Value":
            x_values = values if np.isfinite(values).any() else None
        elif name != "Comment" and np.isfinite(values).any():
            spaced = setting("X0", index, 0.0) + setting("Delta_X", index, np.nan) * np.arange(len(values))
            heading = _heading(name, setting("Y_Unit_Label", index, ""))
            channels[f"{name}_{index}" if heading in channels else heading] = np.array(
                [spaced if x_values is None else x_values, numbers(values)]
            )
    return channels


def tidy_scope_header(sample: list[Row]) -> float:
    """Rewrite an oscilloscope's two header rows as names over units. Returns the factor that its first column needs."""
    for (_, names), (_, units) in pairwise(sample):
        if names[0].casefold() == "x-axis":  # Keysight numbers its channels
            names[:] = [f"CH{name}" if name.isdecimal() else name for name in names]
        elif units[0] == "Sequence" and "Start" in names and "Increment" in names[: len(units)]:  # Rigol counts samples
            increment = units[names.index("Increment")]
            if is_number(increment):
                width = names.index("Start")
                names[:], units[:] = names[:width], ["s", *units[1:width]]
                return float(increment.replace(",", "."))
    return 1.0


def _heading(name: str, unit: str) -> str:
    return f"{name} [{unit}]" if unit else name
