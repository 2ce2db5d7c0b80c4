"""Designs a linear-quadratic law with integral action, as fast as its stability margins allow."""

from __future__ import annotations

from collections.abc import Sequence

import control
import numpy as np
from numpy.typing import ArrayLike
from scipy.linalg import block_diag

from ...blocks.control.lqi import Lqi, Margins
from ...blocks.control.reference_model import ReferenceModel
from ...codegen import InputError
from ...codegen.ir.graph import Array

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
    plant = _continuous(a, b)
    return tuned_lqi(
        plant,
        control.c2d(plant, reference.sample_time),
        reference,
        [Loop(_behind(actuator, plant, reference.sample_time), delay)],
        trim=trim,
        gain_margin=gain_margin,
        phase_margin=phase_margin,
        integral_weight=integral_weight,
        rate_weight=rate_weight,
    )


def lqi_margins(law: Lqi, a: ArrayLike, b: ArrayLike, *, actuator: Transfer = IDEAL, delay: int = 1) -> Margins:
    """The margins of a law on another plant than its own. They are zero if the loop is unstable."""
    plant = _behind(actuator, _continuous(a, b), law.reference.sample_time)
    return Loop(plant, delay).margins(law.feedback, law.integral)


def tuned_lqi(
    rates: control.StateSpace,
    sampled: control.StateSpace,
    reference: ReferenceModel,
    loops: Sequence[Loop],
    *,
    trim: tuple[ArrayLike, float],
    gain_margin: float = 6.0,
    phase_margin: float = 45.0,
    integral_weight: float = 1.0,
    rate_weight: float = 0.0,
    noise: ArrayLike = 0.0,
) -> Lqi:
    """The fastest law that keeps the margins in all the loops. `rates` and `sampled` are the one plant.

    `noise` is each state's, in units of the most that it may move the command.
    """
    a, b, count, period, frequency = rates.A, rates.B, rates.nstates, reference.sample_time, reference.frequency
    first = np.eye(count)[0]
    balance = np.block([[a, b], [first, 0.0]])
    if np.linalg.matrix_rank(balance) <= count:
        raise InputError("no steady command holds the first state away from trim. Put the tracked state first.")
    steady = np.linalg.solve(balance, np.eye(count + 1)[-1])  # the state and command that hold a goal of one

    # The design's states count from that steady state: x, the integral of e, r and r'.
    error, integral_of_error, rate = np.r_[first, 0, -1, 0], np.eye(count + 3)[count], np.r_[a[0], 0, 0, -1]
    a_augmented = block_diag(sampled.A, 1, reference.transition[:, :2])
    a_augmented[count] += period * error
    b_augmented = np.vstack([sampled.B, np.zeros((3, 1))])
    costs = np.array([error, integral_weight * frequency * integral_of_error, rate_weight / frequency * rate])

    def design(effort: float) -> Lqi | None:
        gains = -control.dlqr(a_augmented, b_augmented, costs.T @ costs, effort, method="scipy")[0][0]
        feedback, integral = gains[:count], float(period * gains[count])
        if np.linalg.norm(feedback * noise) > 1:
            return None
        each = [loop.margins(feedback, integral) for loop in loops]
        margins = min(each, key=lambda m: m.phase)._replace(gain=min(m.gain for m in each))
        if margins.gain < gain_margin or margins.phase < phase_margin:
            return None
        feedforward = np.r_[gains[-2:], steady[-1] - feedback @ steady[:-1] - gains[-2]]
        state = np.broadcast_to(np.asarray(trim[0], np.float64), count)
        offset = trim[1] - feedback @ state - (feedforward[0] + feedforward[2]) * state[0]
        return Lqi(feedback, feedforward, integral, float(offset), reference, margins)

    # An unstable plant loses its margins at low gains too, so come from the high ones.
    for effort in abs(rates[0, 0](1j * frequency)) ** 2 * 2.0 ** np.arange(-14, 15):
        if law := design(effort):
            for halving in range(1, 6):
                if faster := design(lighter := effort / 2.0**0.5**halving):
                    effort, law = lighter, faster
            return law
    raise InputError(
        f"no weight on effort leaves {gain_margin:g} dB and {phase_margin:g} degrees of margin. "
        "Ask for less, lower integral_weight, or shorten the delay."
    )


class Loop:
    """A sampled plant from its command to the state that is fed back, broken at the command."""

    def __init__(self, plant: control.StateSpace, delay: int) -> None:
        count, period = plant.noutputs, plant.dt
        with_sum = control.ss(1, np.eye(1, count), np.eye(count + 1, 1), np.eye(count + 1, count, -1), period)
        self._system = with_sum * plant * control.tf(1, np.eye(delay + 1)[0], period)
        # A little past the Nyquist frequency, where the phase often crosses.
        self._frequencies = np.geomspace(1e-4, 1.01, 600) * np.pi / period
        self._responses = self._system(np.exp(1j * period * self._frequencies))[:, 0]

    def margins(self, feedback: Array, integral: float) -> Margins:
        gains = np.r_[integral, feedback]
        if np.abs(control.feedback(self._system, gains[None], sign=1).poles()).max() >= 1:
            return Margins(0.0, 0.0, 0.0)
        response = control.frd(-gains @ self._responses, self._frequencies, smooth=True)
        ratios, phases, _, _, crossovers, _ = control.stability_margins(response, returnall=True)
        return Margins(
            float(np.abs(control.mag2db(ratios)).min(initial=np.inf)),
            float(np.abs(phases).min(initial=180.0)),
            float(crossovers.max(initial=0.0)),
        )


def _continuous(a: ArrayLike, b: ArrayLike) -> control.StateSpace:
    a = np.array(a, np.float64, ndmin=2)
    b = np.reshape(b, (-1, 1)).astype(np.float64)
    if a.shape != (len(b), len(b)) or not np.isfinite(a).all() or not np.isfinite(b).all():
        raise InputError(f"a is shaped {a.shape} and b has {len(b)} values. Give a finite n x n matrix and n values.")
    return control.ss(a, b, np.eye(len(a)), 0)


def _behind(actuator: Transfer, plant: control.StateSpace, period: float) -> control.StateSpace:
    return control.c2d(plant * control.tf(*actuator), period)
