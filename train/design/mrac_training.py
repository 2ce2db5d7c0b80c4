"""Trains the correcting network through the frozen model, so that the tracked state follows the reference model."""

from dataclasses import dataclass

import numpy as np

from ... import codegen as tt
from ...blocks.control.mrac.controller import Mrac
from ...blocks.control.reference_model import ReferenceModel
from ...codegen import InputError, Value
from ...codegen.ir.graph import Array
from ..experiments.excitation import Seed, random_steps
from ..optimisation.sensitivity import Simulation
from ..threads import one_thread

EFFECTS = (0.5, 1.1)  # of the actuator, over the runs
EFFECT_ERROR = 0.1  # how far the estimate of that effect may be off, as a fraction
INTEGRAL_WEIGHT = 0.2  # the cost of the baseline's integral, on the scale of `effort`
DECAY = 2e-7
SETTLING, HOLD, RUN = 6, (5, 7), 20  # in time constants of the reference model


@dataclass(frozen=True)
class Actuator:
    """A second-order lag of this frequency, in rad/s, which moves at most `rate_limit` in a second."""

    frequency: float
    damping: float
    rate_limit: float = np.inf

    def __post_init__(self) -> None:
        if not (0 < self.frequency < np.inf and 0 < self.damping < np.inf and self.rate_limit > 0):
            raise InputError("an actuator's frequency, damping and rate limit must all be above zero.")

    def next_motion(self, motion: Value, command: Value, sample_time: float) -> Value:
        """(position, rate) after one sample of the command."""
        linear = ReferenceModel(self.frequency, self.damping, sample_time).transition - [[1, 0, 0], [0, 0, 0]]
        most = self.rate_limit * np.array([sample_time, 1.0])
        return motion * [1, 0] + tt.clip(linear @ tt.concatenate([motion, command.reshape(1)]), -most, most)


@one_thread()
def train_mrac(
    design: Mrac,
    actuator: Actuator | None = None,
    *,
    goals: tuple[float, float] | None = None,
    conditions: tuple[float, float] | None = None,
    effort: float = 0.1,
    runs: int = 64,
    evaluations: int = 25,
    seed: Seed = 0,
) -> Array:
    """The weights for `design.program`, from runs of random steps between two goals, with one sample of delay.

    The runs spread over the conditions and over the actuator's effect. The cost is the tracking error as a fraction of
    the goals' span, and `effort` times each change of command as a fraction of half the actuator's travel.
    Goals and conditions are by default the ranges of their inputs. With no actuator, commands act as they are.
    """
    goals, conditions = goals or _ends(design.goal), conditions or _ends(design.condition)
    if not (goals[0] < goals[1] and conditions[0] <= conditions[1] and effort >= 0 and min(runs, evaluations) > 0):
        raise InputError("give goals and conditions as (low, high), no negative effort, and at least one run.")
    rng = np.random.default_rng(seed)
    states = design.state_range
    case = tt.input("case", 3, low=0, high=2)
    effect, misjudged, scored = case[0], case[1], case[2]
    start = np.r_[np.mean(goals), states.middle[1:]]
    state = tt.state("plant", len(start), initial=start, low=states.low, high=states.high)
    middle, half = design.travel.middle.item(), design.travel.radius.item()
    motion = tt.state("actuator", 2, initial=[middle, 0.0])
    sent = tt.state("sent", initial=middle)
    weights = tt.state("weights", design.weight_count)

    law = design.law(weights, state, effect * misjudged, (1.0 - effect * misjudged) * middle)
    next_motion = actuator.next_motion(motion, sent, design.baseline.reference.sample_time) if actuator else motion
    position = (motion[0] + next_motion[0]) / 2 if actuator else sent
    next_state = state + design.change(state, middle + effect * (position - middle))
    errors = [
        scored * (state[0] - law.reference) / (goals[1] - goals[0]),
        scored * (law.command - sent) * (effort / half),
        # The integral would hide any steady error of the network, but only after a jolt on engaging.
        scored * law.integral * (INTEGRAL_WEIGHT / half),
    ]
    updates = law.updates | {state: next_state, motion: next_motion, sent: law.command}
    script = _script(design, goals, conditions, runs, rng)
    simulation = Simulation([*design.conditions, design.goal, case], script, updates, errors, weights)
    return simulation.tuned(design.untrained(rng), DECAY, evaluations)


def _script(
    design: Mrac, goals: tuple[float, float], conditions: tuple[float, float], runs: int, rng: np.random.Generator
) -> Array:
    """For each step of each run: any condition, the goal, the effect, its relative estimate, and whether it counts."""
    reference, knots = design.baseline.reference, design.baseline.knots
    period = reference.sample_time
    time_constant = 1 / reference.frequency
    steps = round(RUN * time_constant / period)
    settling = round(SETTLING * time_constant / period)

    def spread(low: float, high: float) -> Array:
        return rng.permutation(np.linspace(low, high, runs))

    hold = (HOLD[0] * time_constant, HOLD[1] * time_constant)
    amplitude = (goals[1] - goals[0]) / 2
    offsets = random_steps(steps, period, hold, amplitude=amplitude, channels=runs, seed=rng)
    indices = np.arange(len(knots))
    columns = (
        np.interp(spread(*np.interp(conditions, knots, indices)), indices, knots),
        np.mean(goals) + offsets,
        spread(*EFFECTS),
        spread(1 - EFFECT_ERROR, 1 + EFFECT_ERROR),
        np.arange(steps)[:, None] >= settling,
    )
    return np.stack(np.broadcast_arrays(*columns[design.condition is None :]), axis=-1)


def _ends(scalar: Value | None) -> tuple[float, float]:
    low, high = (0.0, 0.0) if scalar is None else np.ravel(scalar.range)
    return low, high
