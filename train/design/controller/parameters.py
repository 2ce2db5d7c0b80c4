"""A law's weights as one vector, and how its gains depend on them."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np
from scipy.special import expit, logit

from ....blocks.control.incremental import SCHEDULED_RANGE, IncrementalLaw
from ....codegen import Array

MAX_CARRY = 0.97


def packed(law: IncrementalLaw) -> Array:
    return np.hstack([law.gains.ravel(), logit(law.carry / MAX_CARRY), law.unit_gains.ravel(), law.layer.ravel()])


def unpacked(law: IncrementalLaw, weights: Array) -> IncrementalLaw:
    gains, carry, unit_gains, layer = np.split(weights, np.cumsum([law.gains.size, 1, law.unit_gains.size]))
    return replace(
        law,
        gains=gains.reshape(law.gains.shape),
        carry=MAX_CARRY * float(expit(np.clip(carry[0], -8, 8))),
        unit_gains=unit_gains.reshape(law.unit_gains.shape),
        layer=layer.reshape(law.layer.shape),
    )


def units_at(law: IncrementalLaw, conditions: Array) -> tuple[Array, Array]:
    """The network's inputs, with a one for the bias, and its units' values."""
    inputs = np.concatenate(
        [np.clip(conditions, -SCHEDULED_RANGE, SCHEDULED_RANGE), np.ones_like(conditions[..., :1])], -1
    )
    return inputs, np.tanh(inputs @ law.layer.T)


def gains_at(law: IncrementalLaw, conditions: Array) -> Array:
    """[..., command, term]"""
    gains = np.tile(law.gains, (*conditions.shape[:-1], 1, 1))
    gains[..., law.terms.scheduled] += np.tensordot(units_at(law, conditions)[1], law.unit_gains, 1)
    return gains


def by_weights(law: IncrementalLaw, conditions: Array, by_gains: Array) -> Array:
    """A derivative by the gains at some conditions, [..., command, term], as one by the weights."""
    inputs, units = units_at(law, conditions)
    lead = by_gains.shape[:-2]

    def flat(part: Array) -> Array:
        return part.reshape(*lead, math.prod(part.shape[len(lead) :]))

    scheduled = flat(by_gains[..., law.terms.scheduled])
    by_sums = scheduled @ law.unit_gains.reshape(len(law.layer), scheduled.shape[-1]).T * (1 - units**2)
    by_unit_gains, by_layer = units[..., None] * scheduled[..., None, :], by_sums[..., None] * inputs[..., None, :]
    return np.concatenate([flat(by_gains), np.zeros((*lead, 1)), flat(by_unit_gains), flat(by_layer)], axis=-1)


def is_free(law: IncrementalLaw) -> Array:
    """All weights but the gains that draw spare commands to mid-range. Those stay gentle, or a hand-over would bump."""
    spare = np.arange(len(law.terms.goals.tracked), len(law.gains))
    free = np.ones(law.gains.shape, bool)
    free[:, spare] = False
    return np.hstack([free.ravel(), np.ones(len(packed(law)) - free.size, bool)])
