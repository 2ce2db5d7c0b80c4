"""Designs a linear-quadratic law with integral action, as fast as its stability margins allow."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike
from scipy.linalg import solve_discrete_are
from scipy.signal import cont2discrete, tf2ss

from ..blocks.lqi import Lqi, Margins
from ..blocks.reference_model import ReferenceModel
from ..codegen import InputError
from ..codegen.graph import Array

Transfer = tuple[Sequence[float], Sequence[float]]  # numerator and denominator in s, highest power first
IDEAL: Transfer = ([1.0], [1.0])


def design_lqi(
    a: ArrayLike,
    b: ArrayLike,
    reference: ReferenceModel,
    *,
    trim: tuple[ArrayLike, float] = (0.0, 0.0),
    actuator: Transfer = IDEAL,
    delay: int = 1,
    gain_margin: float = 6.0,
    phase_margin: float = 45.0,
    integral_weight: float = 1.0,
    rate_weight: float = 0.0,
) -> Lqi:
    """The law that makes the first state of x' = a x + b u follow `reference`; x and u count from `trim`.

    With e the tracking error and w the reference's frequency, it minimises the sum of e^2 + (integral_weight w
    integral of e)^2 + (rate_weight e' / w)^2 + effort u^2. The effort's weight is the least at which the loop keeps
    both margins, in dB and degrees, with the actuator and `delay` samples in it.
    """
    a, b = np.array(a, np.float64, ndmin=2), np.reshape(b, (-1, 1)).astype(np.float64)
    count, period, pace = len(a), reference.sample_time, reference.frequency
    if a.shape != (len(b), len(b)) or not np.isfinite(a).all() or not np.isfinite(b).all():
        raise InputError(f"a is shaped {a.shape} and b has {len(b)} values. Give a finite n x n matrix and n values.")
    first = np.eye(count)[0]
    balance = np.block([[a, b], [first, 0.0]])
    if np.linalg.matrix_rank(balance) <= count:
        raise InputError("no steady command holds the first state away from trim. Put the tracked state first.")
    steady = np.linalg.solve(balance, np.eye(count + 1)[-1])  # the state and command that hold a goal of one

    # The design's states count from that steady state: x, the integral of e, r and r'.
    moves, pushes = _sampled(a, b, period)
    error = np.r_[first, 0, -1, 0]
    dynamics = np.zeros((count + 3, count + 3))
    dynamics[:count, :count], dynamics[-2:, -2:] = moves, reference.transition[:, :2]
    dynamics[count] = np.eye(count + 3)[count] + period * error
    drive = np.vstack([pushes, np.zeros((3, 1))])
    total, rate = np.eye(count + 3)[count], np.r_[a[0], 0, 0, -1]
    costs = np.array([error, integral_weight * pace * total, rate_weight / pace * rate])
    loop = _Loop(a, b, period, actuator, delay)

    def design(effort: float) -> Lqi:
        riccati = solve_discrete_are(dynamics, drive, costs.T @ costs, [[effort]])
        gains = -(drive.T @ riccati @ dynamics)[0] / (effort + (drive.T @ riccati @ drive).item())
        feedback, integral = gains[:count], float(period * gains[count])
        feedforward = np.r_[gains[-2:], steady[-1] - feedback @ steady[:-1] - gains[-2]]
        state = np.broadcast_to(np.asarray(trim[0], np.float64), count)
        offset = trim[1] - feedback @ state - (feedforward[0] + feedforward[2]) * state[0]
        return Lqi(feedback, feedforward, integral, float(offset), reference, loop.margins(feedback, integral))

    def keeps_margins(effort: float) -> bool:
        margins = design(effort).margins
        return margins.gain >= gain_margin and margins.phase >= phase_margin

    # An unstable plant loses its margins at low gains too, so come from the high ones.
    scale = abs(np.linalg.solve(1j * pace * np.eye(count) - a, b)[0, 0]) ** 2
    effort = next(filter(keeps_margins, scale * 2.0 ** np.arange(-14, 15)), None)
    if effort is None:
        raise InputError(
            f"no weight on effort leaves {gain_margin:g} dB and {phase_margin:g} degrees of margin. "
            "Ask for less, lower integral_weight, or shorten the delay."
        )
    for halving in range(1, 6):
        if keeps_margins(lighter := effort / 2.0**0.5**halving):
            effort = lighter
    return design(effort)


def lqi_margins(law: Lqi, a: ArrayLike, b: ArrayLike, *, actuator: Transfer = IDEAL, delay: int = 1) -> Margins:
    """The margins of a law on another plant than its own. They are zero if the loop is unstable."""
    loop = _Loop(np.array(a, np.float64, ndmin=2), np.reshape(b, (-1, 1)), law.reference.sample_time, actuator, delay)
    return loop.margins(law.feedback, law.integral)


def _sampled(a: Array, b: Array, period: float) -> tuple[Array, Array]:
    moves, pushes, *_ = cont2discrete((a, b, np.eye(len(a)), 0 * b), period)
    return moves, pushes


class _Loop:
    """The sampled plant behind its actuator and delay, with the sum of its first state, broken at the command."""

    def __init__(self, a: Array, b: Array, period: float, actuator: Transfer, delay: int) -> None:
        inner, inlet, outlet, through = tf2ss(*actuator)
        inner = inner if len(actuator[1]) > 1 else -np.eye(1)  # scipy gives a pure gain one idle state, at zero
        joined = np.block([[a, b @ outlet], [np.zeros((len(inner), len(a))), inner]])
        moves, pushes = _sampled(joined, np.vstack([b @ through, inlet]), period)
        size = len(moves)
        whole = np.zeros((size + delay + 1, size + delay + 2))  # the sum comes first, and the last column is the input
        whole[0, :2] = 1.0
        whole[1 : size + 1, 1 : size + 2] = np.hstack([moves, pushes])
        whole[size + 1 :, size + 2 :] = np.eye(delay)
        self._moves, self._pushes = whole[:, :-1], whole[:, -1:]
        self._frequencies = np.geomspace(1e-4, 1.0, 600) * np.pi / period
        points = np.exp(1j * period * self._frequencies)[:, None, None]
        self._responses = np.linalg.solve(points * np.eye(len(whole)) - self._moves, self._pushes)[..., 0]

    def margins(self, feedback: Array, integral: float) -> Margins:
        gains = np.r_[integral, feedback, np.zeros(len(self._moves) - len(feedback) - 1)]
        if np.abs(np.linalg.eigvals(self._moves + self._pushes * gains)).max() >= 1:
            return Margins(0.0, 0.0, 0.0)
        loop = -self._responses @ gains
        loop[-1] = loop[-1].real
        real = _where_zero(loop.imag, loop.real)
        size = np.log(np.abs(loop))
        phases = 180 - np.abs(np.angle(_where_zero(size, loop), deg=True))
        return Margins(
            float(np.abs(20 * np.log10(-real[real < 0])).min(initial=np.inf)),
            float(phases.min(initial=180.0)),
            float(_where_zero(size, self._frequencies).max(initial=0.0)),
        )


def _where_zero(curve: Array, values: Array) -> Array:
    """`values` at each place where `curve` reaches zero."""
    k = np.flatnonzero((curve[:-1] * curve[1:] <= 0) & (curve[:-1] != 0))
    return np.asarray(values[k] + (values[k + 1] - values[k]) * curve[k] / (curve[k] - curve[k + 1]))
