"""The weights that a learner trains. They replace those in use only once they predict better."""

from __future__ import annotations

from dataclasses import replace

from ...codegen import Value, clip, declare, maximum, named, substitute, where
from ..memory import learner_state
from .evidence import Evidence
from .sample import Steps
from .trainable import Learnable


class Candidate:
    """It is kept as its difference from the weights in use, and takes part only while the inputs are excited.

    `network` reads it through stand-ins, each of which is to be replaced by its entry in `weights`.
    """

    def __init__(self, in_use: Learnable, evidence: Evidence) -> None:
        self._evidence = evidence
        self._differences: list[Value] = []
        self.weights: dict[Value, Value] = {}
        for k, layer in enumerate(in_use.layers):
            difference = learner_state(f"(candidate {k})", layer.weights.size, -layer.scaled_for, layer.scaled_for)
            self._differences.append(difference)
            stand_in = declare(layer.weights.signal)
            self.weights[stand_in] = layer.weights.reshape(-1) + where(evidence.excited, difference, 0.0)
        (predicted,) = substitute([in_use.predicted], dict(zip(in_use.weights, self.weights, strict=True)))
        self.network = replace(in_use, predicted=predicted, weights=list(self.weights))

    def vetted(self, steps: Steps, residual: Value) -> tuple[list[Value], dict[Value, Value]]:
        """From the candidate's steps and its residual: how the weights in use change, and the next memory."""
        evidence = self._evidence
        with named("contest"):
            wins = evidence.rival_wins(residual)
        dropped = maximum(wins, evidence.at_rest)
        changes = []
        memory = dict(evidence.updates)
        descents = self.network.changes(steps.against_offset) if steps.against_offset else None
        for k, change in enumerate(self.network.changes(steps.layers)):
            difference = self._differences[k]
            next_difference = difference + where(evidence.excited, change, 0.0)
            memory[difference] = where(dropped, 0.0, clip(next_difference, *difference.range))
            changes.append(where(wins, next_difference, descents[k] if descents else evidence.offset_fraction * change))
        return changes, memory
