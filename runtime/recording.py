"""Records the calls that a closed loop makes to one runner, to make them again on others."""

from __future__ import annotations

import hashlib

from ..codegen.ir.graph import Array
from ..codegen.lir.statements import Buffer
from .runners import CodeRunner


class Recording(CodeRunner):
    """Stands in for a runner. Each call of the counted entry starts a new step of the record."""

    def __init__(self, runner: CodeRunner, counted: str = "step") -> None:
        super().__init__(runner.lowered)
        self._runner, self._counted = runner, counted
        self.reset()

    def reset(self) -> None:
        self._runner.reset()
        self.steps = 0
        self.calls: list[tuple[int, str, list[Array], bytes]] = []

    def _raw(self, function: str, arrays: list[Array], status: Array) -> None:
        arguments = [array.copy() for array in arrays[: len(self._widths(function))]]
        self._runner._raw(function, arrays, status)
        if function == self._counted:
            self.steps += len(status)
        expected = self._fingerprint(self._runner, arrays[len(arguments) :], status)
        self.calls.append((self.steps, function, arguments, expected))

    def _state(self, buffer: Buffer) -> Array:
        return self._runner._state(buffer)

    @staticmethod
    def _fingerprint(runner: CodeRunner, results: list[Array], status: Array) -> bytes:
        arrays = *results, status, *runner.state().values()
        return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).digest()

    def mismatches(self, *others: CodeRunner) -> int:
        """At how many steps any of the others differs in any bit of a result, a status or the state."""
        differing = set()
        for other in others:
            other.reset()
            for step, function, arguments, expected in self.calls:
                result, status = other.raw(function, *arguments)
                if self._fingerprint(other, [result], status) != expected:
                    differing.add(step)
        return len(differing)
