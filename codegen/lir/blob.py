"""The saved form of what has been learned, in 32-bit words: a mark, a version, an identity, the state, a CRC-32."""

from __future__ import annotations

import zlib
from collections.abc import Sequence

import numpy as np

from ..errors import InputError
from ..ir.graph import Array
from .statements import Lowered, Transfer

MARK, VERSION = int.from_bytes(b"TRIM", "little"), 1
HEADER_WORDS = 3


def header(transfer: Transfer) -> list[int]:
    return [MARK, VERSION, transfer.identity]


def checksum(words: Array) -> int:
    return zlib.crc32(words.astype("<u4").tobytes())


def pack(transfer: Transfer, members: Sequence[Array]) -> Array:
    words = np.concatenate([np.array(header(transfer), np.uint32), *(values.view(np.uint32) for values in members)])
    return np.append(words, np.uint32(checksum(words)))


def unpack(transfer: Transfer, words: Array) -> list[Array]:
    pieces = np.split(words, np.cumsum([HEADER_WORDS, *(member.size for member in transfer.members)]), axis=-1)
    return [piece.view(member.dtype) for member, piece in zip(transfer.members, pieces[1:-1], strict=True)]


def fault(transfer: Transfer, words: Array) -> str | None:
    if words[:2].tolist() != header(transfer)[:2]:
        return f"it does not start as version {VERSION} of the format does"
    if words[2:HEADER_WORDS].tolist() != [transfer.identity]:
        return "it was saved by another model, or with other options"
    if len(words) != transfer.blob.size or checksum(words[:-1]) != words[-1]:
        return "it is cut short or damaged"
    return None


def transfer_of(lowered: Lowered) -> Transfer:
    if "save" not in lowered.functions:
        raise InputError("this build does not learn, so no blob belongs to it. Use the build made with --learn.")
    return next(statement for statement in lowered.functions["save"].body if isinstance(statement, Transfer))


def saved_members(transfer: Transfer, blob: bytes) -> list[Array]:
    """The words of each member of a blob that a device wrote."""
    words = np.frombuffer(blob, "<u4", len(blob) // 4).astype(np.uint32)
    cause = fault(transfer, words)
    if not cause and not all(np.isfinite(member).all() for member in unpack(transfer, words)):
        cause = "it holds a NaN or an infinity"
    if cause:
        raise InputError(f"the blob cannot be used: {cause}. Give all that this build's save function wrote.")
    return unpack(transfer, words)
