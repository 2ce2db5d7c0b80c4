"""Runs a program on a real board, over a serial port."""

from __future__ import annotations

import struct
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Self

import numpy as np
import serial

from ...codegen import CheckError, InputError
from ...codegen.ir.graph import Array
from ...codegen.lir.statements import Buffer, Lowered
from ..runners import CodeRunner
from . import protocol
from .protocol import Command, Outcome

BAUD, TIMEOUT = 115_200, 5.0
GREETING_INTERVAL = 0.25  # seconds; a board may still be starting, since many reset when their port opens
CHUNK = 256  # bytes in one write, so that the timeout holds for a request of any length
_REFUSALS = {
    Outcome.DAMAGED: "received a damaged request. Check the wiring, or lower the baud rate",
    Outcome.RESTARTED: "restarted, and lost its state. Check its supply and its watchdog",
}


class BoardRunner(CodeRunner):
    """`cycles` lists what the board's counter gave for every call of each function. Close it, or use `with`."""

    def __init__(self, lowered: Lowered, identity: str, port: str, baud: int = BAUD, timeout: float = TIMEOUT) -> None:
        super().__init__(lowered)
        if not (baud > 0 and 0 < timeout < float("inf")):
            raise InputError(f"a baud rate of {baud} and a timeout of {timeout} s cannot be used. Make both positive.")
        self.port, self.timeout, self._identity = port, timeout, identity
        self.cycles: dict[str, list[int]] = defaultdict(list)
        self._members = lowered.buffers("state")
        self._sequence = 0
        self._received = b""
        try:
            self._serial = serial.Serial(port, baud, timeout=0.05, write_timeout=timeout, exclusive=True)
        except (OSError, ValueError) as error:
            raise InputError(f"cannot open the port '{port}' ({error}). Check its name, and that it is free.") from None
        try:
            self.reset()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._serial.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def reset(self) -> None:
        self._greet()
        self.raw("init")

    def _raw(self, function: str, arrays: list[Array], status: Array) -> None:
        given = len(self._widths(function))
        index = list(self.lowered.functions).index(function)
        for row in range(len(status)):
            arguments = (array[row] for array in arrays[:given])
            size = sum(a[row].nbytes for a in arrays[given:])
            reply = self._ask(f"a call of {function}", Command.CALL, index, protocol.packed(arguments), 8 + size)
            status[row], cycles = struct.unpack_from("<II", reply)
            self.cycles[function].append(cycles)
            for array in arrays[given:]:
                array[row] = np.frombuffer(reply, array.dtype, offset=8)

    def _state(self, buffer: Buffer) -> Array:
        reply = self._ask("a read of its state", Command.READ, self._members.index(buffer), b"", buffer.nbytes)
        return np.frombuffer(reply, buffer.dtype)

    def _greet(self) -> None:
        expected = protocol.greeting(self._identity)
        deadline = time.monotonic() + self.timeout
        heard = False
        first = len(protocol.NAME)
        while time.monotonic() < deadline:
            head = bytes([self._send(Command.GREET, 0, b""), Outcome.DONE])
            for frame in self._frames(GREETING_INTERVAL):
                heard = True
                if frame == head + expected:
                    return
                if frame and frame.startswith(head + protocol.NAME):
                    raise CheckError(
                        f"the board on '{self.port}' runs build {frame[3 + first :].hex()}, not {self._identity}. "
                        "Make its image again with trimtab firmware --serve, and flash that."
                    )
        cause = "sends something that is not trimtab's protocol" if heard or self._received else "does not answer"
        raise InputError(
            f"the board on '{self.port}' {cause} (waited {self.timeout:g} s). Check that it runs an image from "
            f"trimtab firmware --serve, at {self._serial.baudrate} baud."
        )

    def _ask(self, what: str, command: Command, index: int, content: bytes, size: int) -> bytes:
        """Nothing is sent twice: a call may have changed the state, even if its answer was lost."""
        sequence = self._send(command, index, content)
        on_the_wire = 20 * (len(content) + size) / self._serial.baudrate  # ten bits a byte, and all may be escaped
        for frame in self._frames(self.timeout + on_the_wire):
            if frame is None:
                cause = "sent a damaged answer. Check the wiring, or lower the baud rate"
            elif frame[1] in _REFUSALS:
                cause = _REFUSALS[Outcome(frame[1])]
            elif frame[:2] != bytes([sequence, Outcome.DONE]) or len(frame) != 2 + size:
                cause = "gave an answer that does not fit. Flash the image again"
            else:
                return frame[2:]
            break
        else:
            cause = f"did not answer within {self.timeout:g} s. It may have faulted; if it is slow, raise the timeout"
        raise CheckError(f"during {what}, the board on '{self.port}' {cause}.")

    def _send(self, command: Command, index: int, content: bytes) -> int:
        self._sequence = (self._sequence + 1) % 256
        frame = protocol.framed(struct.pack("<BBH", self._sequence, command, index) + content)
        try:
            for start in range(0, len(frame), CHUNK):
                self._serial.write(frame[start : start + CHUNK])
        except OSError as error:
            raise self._lost(error) from None
        return self._sequence

    def _frames(self, seconds: float) -> Iterator[bytes | None]:
        """The frames that arrive in this time; None for one that is damaged."""
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            if protocol.END in self._received:
                data, _, self._received = self._received.partition(protocol.END)
                if data:
                    yield protocol.unframed(data)
                continue
            try:
                self._received += self._serial.read(max(1, self._serial.in_waiting))
            except OSError as error:
                raise self._lost(error) from None

    def _lost(self, error: OSError) -> CheckError:
        return CheckError(f"the port '{self.port}' stopped working ({error}). Check the cable and the board's supply.")
