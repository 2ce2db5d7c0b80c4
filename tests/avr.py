"""Runs generated C on a simulated AVR, where int has 16 bits and tables lie in another address space.

The simulator is simavr. QEMU 7.2's AVR hangs in correct code that simavr runs.
"""

import os
import subprocess
import tty
from contextlib import contextmanager
from pathlib import Path

import pytest
from support import STRICT

from trimtab.firmware_templates import render
from trimtab.pipeline.firmware.sources import board_values
from trimtab.runtime.board.runner import BoardRunner

with_simavr = pytest.mark.skipif(not Path("/usr/include/simavr").is_dir(), reason="needs libsimavr-dev")

# The chip's UART is this program's standard input and output.
SIMULATOR = """#include <poll.h>
#include <stdio.h>
#include <unistd.h>
#include <simavr/avr_uart.h>
#include <simavr/sim_avr.h>
static int full;
static void sent(avr_irq_t *irq, uint32_t value, void *unused) { putchar((int)value); }
static void flow(avr_irq_t *irq, uint32_t value, void *stop) { full = stop != NULL; }
int main(int count, char **words)
{
    static uint8_t code[1 << 18];
    uint32_t quiet = 0, uart = AVR_IOCTL_UART_GETIRQ('0');
    avr_t *avr = avr_make_mcu_by_name(words[1]);
    avr_init(avr);
    avr_loadcode(avr, code, fread(code, 1, sizeof code, fopen(words[2], "rb")), 0);
    avr_ioctl(avr, AVR_IOCTL_UART_SET_FLAGS('0'), &quiet);
    avr_irq_register_notify(avr_io_getirq(avr, uart, UART_IRQ_OUTPUT), sent, NULL);
    avr_irq_register_notify(avr_io_getirq(avr, uart, UART_IRQ_OUT_XON), flow, NULL);
    avr_irq_register_notify(avr_io_getirq(avr, uart, UART_IRQ_OUT_XOFF), flow, &full);
    for (struct pollfd input = {0, POLLIN};; fflush(stdout)) {
        uint8_t byte;
        for (int k = 0; k < 1000; k++) if (avr_run(avr) >= cpu_Done) return 1;
        while (!full && poll(&input, 1, 0) > 0 && read(0, &byte, 1) == 1)
            avr_raise_irq(avr_io_getirq(avr, uart, UART_IRQ_INPUT), byte);
    }
}
"""
HOOKS = """#include <avr/io.h>
#include "net_board.h"
static net_state state;
uint8_t net_uart_read(void) { while (!(UCSR0A & _BV(RXC0))) {} return UDR0; }
void net_uart_write(uint8_t byte) { while (!(UCSR0A & _BV(UDRE0))) {} UDR0 = byte; }
uint32_t net_board_cycles(void) { return 0; }
int main(void) { UBRR0 = 0; UCSR0B = _BV(RXEN0) | _BV(TXEN0); for (;;) net_serve(&state); }
"""
IDENTITY = "00" * 8


@contextmanager
def simulated(chip, image):
    """Gives the serial port."""
    simulator, binary = image.with_name("simulator"), image.with_suffix(".bin")
    subprocess.run(["gcc", "-x", "c", "-", "-lsimavr", "-o", simulator], input=SIMULATOR, text=True, check=True)
    subprocess.run(["avr-objcopy", "-O", "binary", "-R", ".eeprom", image, binary], check=True)
    ours, theirs = os.openpty()
    tty.setraw(theirs)
    with subprocess.Popen([simulator, chip, binary], stdin=ours, stdout=ours) as process:
        try:
            yield os.ttyname(theirs)
        finally:
            process.kill()
            os.close(ours)
            os.close(theirs)


@contextmanager
def on_avr(lowered, folder):
    """`folder` holds net.c and net.h. They are compiled as Arduino compiles them, but with no warning allowed."""
    values = board_values("net", lowered, IDENTITY)
    (folder / "net_board.h").write_text(render("board/board.h.j2", **values))
    (folder / "server.c").write_text(render("board/server.c.j2", **values))
    (folder / "hooks.c").write_text(HOOKS)
    command = ["avr-gcc", "-mmcu=atmega1284p", "-Os", "-flto", *STRICT, "-std=gnu11", "-Waddr-space-convert"]
    subprocess.run([*command, "net.c", "server.c", "hooks.c", "-o", "avr.elf"], cwd=folder, check=True)
    with (
        simulated("atmega1284p", folder / "avr.elf") as port,
        BoardRunner(lowered, IDENTITY, port, timeout=30) as board,
    ):
        yield board
