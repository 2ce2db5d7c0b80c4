"""Plants to control, each with the experiment that logs it and the scenario that scores a law on it.

case = CASES["reactor"]
fit(case.write_log("reactor.csv", seed=0), case.inputs, case.outputs)
flight = case.scenario.fly(case.plant(np.random.default_rng(0)), law)
"""

from .cases import CASES, Case
from .pid import Gains, Pid
from .process import Process
from .scenario import Flight, Law, Scenario

__all__ = ["CASES", "Case", "Flight", "Gains", "Law", "Pid", "Process", "Scenario"]
