"""A PID controller that gives every actuator the same command."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from ... import codegen as tt
from ...codegen import InputError, Program, Value
from .channels import commanding, set_point_for

DERIVATIVE_FILTER = 8  # the derivative time, over its filter's time constant


@dataclass(frozen=True, kw_only=True)
class Pid:
    """gain: the fraction of the commands' range for a unit of error. Times are in the unit of `sample_time`."""

    sample_time: float
    gain: float
    integral_time: float = math.inf
    derivative_time: float = 0.0

    def __post_init__(self) -> None:
        if not (0 < self.sample_time < math.inf and 0 < abs(self.gain) < math.inf):
            raise InputError("a PID needs a positive sample time, and a gain that is finite and not zero.")
        if not (self.integral_time > 0 and 0 <= self.derivative_time < math.inf):
            raise InputError("a PID's integral time must be positive, and its derivative time zero or positive.")

    def level(self, measured: Value, set_point: Value) -> tuple[Value, dict[Value, Value]]:
        """The command as a fraction of its range, and the updates of the law's state."""
        error = self.gain * (set_point - measured)
        updates = {}
        wanted = error
        if self.derivative_time:  # of the measurement, so that a step of the set point gives no kick
            smooth = tt.state("smoothed")
            started = tt.state("started", low=0, high=1)
            lag = self.derivative_time / DERIVATIVE_FILTER + self.sample_time
            rate = started * (measured - smooth) / lag
            wanted -= self.gain * self.derivative_time * rate
            updates = {smooth: measured + (self.sample_time - lag) * rate, started: tt.maximum(started, 1.0)}
        if self.integral_time < math.inf:
            integral = tt.state("integral", low=0, high=1)
            # It goes no further than saturates the command, and so does not wind up.
            low, high = tt.minimum(integral, -wanted), tt.maximum(integral, 1 - wanted)
            added = tt.clip(integral + error * self.sample_time / self.integral_time, low, high)
            updates[integral] = tt.clip(added, 0.0, 1.0)
            wanted += updates[integral]
        return tt.clip(wanted, 0.0, 1.0), updates


def pid_controller(outputs: Value, commands: Value, pid: Pid, regulated: Callable[[Value], Value] = tt.max) -> Program:
    """`step` takes the outputs and a set point for regulated(outputs), and gives the commands.

    The first two arguments are made by input(); `commands` only lends its name and its range.
    """
    set_point = set_point_for(outputs)
    with tt.named("pid"):
        level, updates = pid.level(regulated(outputs), set_point)
        return commanding([outputs, set_point], commands, level, updates, pid.sample_time)
