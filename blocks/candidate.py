"""The weights that a learner trains. They replace those in use only once they predict better."""

from __future__ import annotations

from dataclasses import replace

from ..codegen import Value, clip, maximum, where
from ..codegen import operations as op
from ..codegen.calibrate import LEARNED_SHARE
from ..codegen.entries import variable
from ..codegen.graph import Interval, Node
from .evidence import Evidence
from .learnable import Learnable
from .lesson import Steps
from .memory import learner_state


class Candidate:
    """It is kept as its difference from the weights in use, and takes part only while the inputs are excited.

    `network` reads it through stand-ins, each of which is to be replaced by its entry in `weights`.
    """

    def __init__(self, in_use: Learnable, evidence: Evidence) -> None:
        self._evidence = evidence
        self._differences: list[Value] = []
        self.weights: dict[Node, Node] = {}
        stand_ins = {state: variable(state.data) for state in in_use.weights}
        for k, state in enumerate(in_use.weights):
            farthest = LEARNED_SHARE * state.data.range.radius
            difference = learner_state(f"(candidate {k})", Interval(-farthest, farthest), 0.0)
            self._differences.append(difference)
            self.weights[stand_ins[state]] = op.add(state, where(evidence.excited, difference, 0.0).node)
        step = in_use.step.rewritten(lambda old, new: stand_ins.get(old, new))
        self.network = replace(in_use, step=step, weights=list(self.weights))

    def vetted(self, steps: Steps, residual: Value) -> tuple[list[Value], dict[Node, Node]]:
        """From the candidate's steps and its residual: how the weights in use change, and the next memory."""
        evidence = self._evidence
        wins = evidence.rival_wins(residual)
        dropped = maximum(wins, evidence.at_rest)
        changes, memory = [], dict(evidence.updates)
        descents = self.network.changes(steps.against_offset) if steps.against_offset else None
        for k, change in enumerate(self.network.changes(steps.layers)):
            difference = self._differences[k]
            farthest = difference.node.data.range
            ahead = difference + where(evidence.excited, change, 0.0)
            memory[difference.node] = where(dropped, 0.0, clip(ahead, *farthest)).node
            changes.append(where(wins, ahead, descents[k] if descents else evidence.offset_share * change))
        return changes, memory
