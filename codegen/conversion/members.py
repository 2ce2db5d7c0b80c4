"""Fills each member of a new build's blob from an old build's: weights, covariance and the learner's memory."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ..errors import InputError
from ..ir.graph import Array, Interval
from ..lir import blob
from ..lir.statements import Buffer, Lowered, Meaning
from .weights import carried_weights


class Converted(NamedTuple):
    blob: bytes
    error: float  # the RMS difference between the two builds, as a fraction of range, at the worst output
    restarted: list[str]  # the signals that start from their initial values


def converted_blob(old: Lowered, saved: bytes, new: Lowered) -> Converted:
    from .covariance import carried_covariance, weight_filter  # SciPy is slow to import

    source = blob.transfer_of(old)
    transfer = blob.transfer_of(new)
    if not transfer.meanings:
        raise InputError(
            "the new build was made by an earlier trimtab, and does not state its bounds. Compile it again."
        )
    given = dict(zip(source.members, blob.saved_members(source, saved), strict=True))
    meanings = dict(zip(transfer.members, transfer.meanings, strict=True))
    carried = carried_weights(old, list(given.values()), new)
    initial = dict(zip(transfer.members, carried.new.initial_members, strict=True))

    layers = {transfer.members[layer]: carried.weights[layer] for layer in carried.origins}
    filled = {member: _words(weights, member, meanings[member]) for member, weights in layers.items()}
    if (before := weight_filter(old)) and (after := weight_filter(new)):
        factors = carried_covariance(carried, before[1], given[before[0]], after[1], initial[after[0]])
        filled |= {} if factors is None else {after[0]: factors}
    memory = {(member.signal, member.size): member for member in source.members if member.name.startswith("learner")}
    for member, meaning in meanings.items():
        if (namesake := memory.get((member.signal, member.size))) and (held := _meaning(old, namesake, meaning)):
            filled[member] = _words(given[namesake] * held.scale + held.offset, member, meaning)

    words = blob.pack(transfer, list((initial | filled).values()))
    restarted = [member.signal for member in transfer.members if member not in filled]
    return Converted(words.astype("<u4").tobytes(), carried.error, restarted)


def _words(values: Array, member: Buffer, meaning: Meaning) -> Array:
    words = (values - meaning.offset) / meaning.scale
    inside = np.clip(words if member.dtype == "float32" else np.rint(words), meaning.low, meaning.high)
    return np.asarray(inside, member.dtype)


def _meaning(old: Lowered, member: Buffer, today: Meaning) -> Meaning | None:
    """Of the old build's learner memory. 0.1.0 stored none, so its rule for scales is applied to its ranges."""
    transfer = blob.transfer_of(old)
    if transfer.meanings:
        return transfer.meanings[transfer.members.index(member)]
    if member.dtype == "float32":
        return Meaning(np.ones(1), np.zeros(1), np.full(1, -np.inf), np.full(1, np.inf))
    values = _range_in_first_release(old, member, today)
    if values is None:
        return None
    offset = np.where(values.magnitude > 3 * values.radius, values.middle, 0)
    scale = np.maximum(1.01 * np.maximum(values.high - offset, offset - values.low) / (2**30 - 1), 1e-30)
    return Meaning(scale, offset, *((end - offset) / scale for end in values))


def _range_in_first_release(old: Lowered, member: Buffer, today: Meaning) -> Interval | None:
    inputs, outputs = old.calls["step"].inputs, old.calls["step"].outputs
    assert outputs
    learns_outputs = any("encode_target" in call.encoders for call in old.calls.values())
    if member.signal == "(mean error)" and learns_outputs:
        return Interval(0 * outputs.low, outputs.high - outputs.low)
    if member.signal == "(window)":
        if not learns_outputs or any(buffer.name.startswith("state") for buffer in old.buffers("state")):
            return None  # its rows hold values whose ranges were not stored
        trust = np.outer([0, 1], np.ones(len(outputs.low)))
        row = np.hstack([[inputs.low, inputs.high], [outputs.low, outputs.high], trust])
        return Interval(*(np.resize(end, member.size) for end in row))
    # The other ranges come from settings, not from calibration.
    return Interval(*(end * today.scale + today.offset for end in (today.low, today.high)))
