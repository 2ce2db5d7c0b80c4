"""Every table of a lowered program. The C prints these and no others; the report counts them and verify checks them."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ..kalman import fixed, floating
from .loops import Loop, is_idle, table_of
from .statements import (
    Assign,
    Buffer,
    Dense,
    Function,
    KalmanPredict,
    KalmanUpdate,
    Lowered,
    Statement,
    Transfer,
    flattened,
    own_buffers,
)

CRC_POLYNOMIAL = 0xEDB88320


def _crc_nibbles() -> Buffer:
    words = np.arange(16, dtype=np.uint32)
    for _ in range(4):
        words = words >> 1 ^ CRC_POLYNOMIAL * (words & 1)
    return Buffer("checksum", "uint32", len(words), "constant", words)


CRC_NIBBLES = _crc_nibbles()


def kalman_tables(call: KalmanUpdate | KalmanPredict) -> dict[str, Buffer]:
    """The tables that a kernel reads, by the names that its template knows them by."""
    tables: dict[str, Buffer] = {}

    def add(key: str, name: str, values: object, needed: object = True) -> None:
        if needed:
            tables[key] = table_of(name, np.asarray(values))

    add("inverse_roots", "inverse roots", fixed.INVERSE_ROOTS, call.scaling)
    if isinstance(call, KalmanPredict):
        if call.scaling:
            add("noise", "process noise", fixed.noise_codes(call.settings, call.scaling))
        else:
            add("noise", "process noise", floating.noise_variances(call.settings).astype(np.float32))
        add("pattern", "pattern", call.settings.pattern, not all(call.settings.pattern))
        return tables
    add("blocks", "blocks", call.settings.blocks, len(call.settings.blocks) > 1)
    add("skipped", "leading zeros", call.settings.leading_zeros, any(call.settings.leading_zeros))
    add("boundaries", "phases", call.settings.boundaries, call.settings.drift)
    if call.scaling:
        add("jacobian_bits", "jacobian bits", call.scaling.jacobian)
        add("innovation_bits", "innovation bits", call.scaling.innovations)
    return tables


def content_of(table: Buffer) -> tuple[str, bytes]:
    """Tables of the same content are one table in the C."""
    assert table.data is not None
    return table.data.dtype.name, table.data.tobytes()


class Constants:
    """`tables` gives each distinct table, with the first function and statement that read it; `step` comes first."""

    def __init__(self, lowered: Lowered) -> None:
        self.loops: dict[tuple[Function, Statement], Loop] = {}
        found: dict[tuple[str, bytes], tuple[Buffer, Function, Statement]] = {}
        for function in sorted(lowered.all_functions(), key=lambda function: function.name != "step"):
            for statement in flattened(function.body):
                for table in () if is_idle(statement, function.offsets) else self._read_by(function, statement):
                    found.setdefault(content_of(table), (table, function, statement))
        self.tables = {table: (function, statement) for table, function, statement in found.values()}

    @property
    def nbytes(self) -> int:
        return sum(table.nbytes for table in self.tables)

    def _read_by(self, function: Function, statement: Statement) -> Iterator[Buffer]:
        # A bias that lies among its layer's weights needs no table of its own.
        inside = statement.product.bias if isinstance(statement, Dense) and statement.product.plan.bias_first else None
        yield from (buffer for buffer in own_buffers(statement) if buffer.kind == "constant" and buffer is not inside)
        match statement:
            case Assign() | Dense():
                loop = self.loops[function, statement] = Loop.of(statement, function.offsets)
                yield from loop.tables()
            case KalmanUpdate() | KalmanPredict():
                yield from kalman_tables(statement).values()
            case Transfer():
                yield CRC_NIBBLES
