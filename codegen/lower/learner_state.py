"""The state of learners and filters: its formats, its factory values, and the functions that manage it."""

from __future__ import annotations

import numpy as np

from ..ir.entries import Signal
from ..ir.graph import Array, Interval
from ..kalman.fixed import CORRECTION_BITS, ONE
from ..lir.blob import HEADER_WORDS
from ..lir.expressions import literal
from ..lir.statements import Buffer, Function, Meaning, Publish, Ref, Transfer
from .blob_identity import blob_identity
from .context import Context
from .fixed import WIDE
from .formats import Format
from .function_builder import Writer

MAX_RUNS = 8  # an initial value made of so few constant runs is written by loops, and needs no table
LEARNED_ROLES = ("weights", "covariance", "learner")


def state_format(signal: Signal, dtype: str) -> Format:
    ones, factory = np.ones(signal.size), _middle_of_bounds(signal)
    if dtype == "float32":
        return Format.real(signal.size, signal.range, signal.range is not None)._replace(factory=factory)
    if signal.range is None:  # a covariance, which only its kernel reads
        return Format(dtype, ones / ONE, 0 * ones, Interval(-2 * ONE * ones, (2 * ONE - 1) * ones))
    if signal.role == "estimate":  # in steps of the filter's corrections, which then add exactly
        top = ones * 2**CORRECTION_BITS
        return Format(dtype, signal.range.radius / top, signal.range.middle, Interval(-top, top), declared=True)
    if signal.role != "weights":
        return Format.integer(signal.range, WIDE, declared=True)
    # A power of two times the step of the filter's corrections: floored sums would make the weights creep.
    radius = signal.range.radius.max()
    scale = radius / ONE * 2.0 ** np.ceil(np.log2(1.05 * signal.range.magnitude.max() / radius))
    limits = Interval(np.ceil(signal.range.low / scale), np.floor(signal.range.high / scale))
    if factory is not None:
        factory, steps = np.rint(factory / scale), np.floor(radius / scale - 1)
        limits = Interval(factory - steps, factory + steps)
    return Format(dtype, scale * ones, 0 * ones, limits, True, factory)


def _middle_of_bounds(signal: Signal) -> Array | None:
    """The factory weights, if every bound lies the same distance from them."""
    if signal.role != "weights" or signal.range is None or signal.initial is None:
        return None
    distances = np.abs(np.array(signal.range) - signal.initial)
    return signal.initial if np.ptp(distances) <= 1e-9 * distances.max() and np.ptp(signal.initial) else None


def store_initial(writer: Writer, signal: Signal, ref: Ref, held: Format, zeroed: bool = True) -> None:
    """`zeroed` says that the memory holds zeros."""
    assert signal.initial is not None
    real = held.dtype == "float32"
    codes = signal.initial
    if not real:
        codes = np.rint(((np.sqrt(codes) if signal.role == "covariance" else codes) - held.offset) / held.scale)
    runs = np.split(np.arange(signal.size), np.flatnonzero(np.diff(codes)) + 1)
    if len(runs) > MAX_RUNS:
        runs = [np.flatnonzero(codes) if 2 * np.count_nonzero(codes) < signal.size else np.arange(signal.size)]
    runs = [run for run in runs if codes[run].any()]
    if not zeroed and sum(map(len, runs)) < signal.size:
        writer.store(writer.name, ref, literal(0, signal.size, real))
    for run in runs:
        writer.store(writer.name, ref.at(run), literal(codes[run], len(run), real))


def services(context: Context, frozen: Ref, publish: Publish) -> dict[str, Function]:
    """freeze, resume, reset, save and restore."""
    writers = {name: Writer(name) for name in ("freeze", "resume", "reset", "save", "restore")}
    writers["freeze"].store("freeze", frozen, literal(1, 1))
    writers["resume"].store("resume", frozen, literal(0, 1))
    kept = [(s.data, *place) for role in LEARNED_ROLES for s, place in context.states.items() if s.data.role == role]
    for signal, ref, held in kept:
        store_initial(writers["reset"], signal, ref, held, zeroed=False)
    writers["reset"].body.append(publish)

    members = tuple(ref.buffer for _, ref, _ in kept)
    scales = tuple(float(held.scale[0]) for signal, _, held in kept if signal.role == "weights")
    meanings = tuple(_meaning(held) for _, _, held in kept)
    identity = blob_identity(context.analysis.program, [signal for signal, _, _ in kept], members, meanings)
    size = HEADER_WORDS + sum(member.size for member in members) + 1
    blobs = {"save": Buffer("blob", "uint32", size, "result"), "restore": Buffer("blob", "uint32", size, "argument")}
    for name, blob in blobs.items():
        writers[name].body.append(Transfer(name, blob, members, scales, identity, meanings))
    writers["restore"].body.append(publish)
    return {name: writer.finish([blobs[name]] if name in blobs else []) for name, writer in writers.items()}


def _meaning(held: Format) -> Meaning:
    limits = held.limits or np.array([[-np.inf], [np.inf]])
    arrays = (np.asarray(values, np.float64) for values in (held.scale, held.offset, *limits))
    return Meaning(*(values[:1] if np.all(values == values[0]) else values for values in arrays))
