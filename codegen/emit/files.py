"""The header and the source file."""

from __future__ import annotations

from importlib.metadata import version
from typing import Any

from ...firmware_templates import render
from ..lowered.statements import Lowered, Port, Status
from .functions import FunctionPrinter, signature
from .text import C_TYPES, Namer, comment, identifier
from .unit import Unit

MOST_AVR_TABLE_BYTES = 60_000  # its pointers reach 64 KB, which vectors and other tables share


def emit(lowered: Lowered, name: str, model_hash: str = "") -> dict[str, str]:
    """NAME.h and NAME.c, by file name."""
    unit = Unit(lowered, name)
    for function in lowered.all_functions():
        FunctionPrinter(unit, function).define()
    common = {"p": name, "P": name.upper(), "version": version("trimtab"), "lowered": lowered}
    source = render(
        "source.c.j2",
        **common,
        target=unit.target,
        integer=lowered.calls["step"].inputs.dtype != "float32",
        helpers=unit.helpers,
        kernels=sorted(unit.kernels),
        layer_kernels=[text for _, text in unit.layer_kernels.values()],
        tables=list(unit.tables.values()),
        fits_avr=sum(len(content) for _, content in unit.tables) <= MOST_AVR_TABLE_BYTES and unit.longest_loop < 2**15,
        functions=unit.functions,
    )
    return {
        f"{name}.h": render("header.h.j2", **common, **_interface(lowered, name), model_hash=model_hash),
        f"{name}.c": source,
    }


def _interface(lowered: Lowered, name: str) -> dict[str, Any]:
    step, namer, layout = lowered.calls["step"], Namer(), lowered.state_layout()
    assert step.outputs
    ports: dict[Port, str] = {}
    for call in [step, *lowered.calls.values()]:
        stem = "" if call is step else f"{call.name.upper()}_"
        for port, side in (call.inputs, "IN"), (call.outputs, "OUT"):
            if port:
                ports.setdefault(port, f"{stem}{side}")
    return {
        "input_type": C_TYPES[step.inputs.dtype],
        "output_type": C_TYPES[step.outputs.dtype],
        "ports": [(stem, _elements(port, f"{name.upper()}_{stem}", namer)) for port, stem in ports.items()],
        "members": [(C_TYPES[layout[member].base.name], member, layout[member].shape) for member in layout.names or ()],
        "signatures": {function.name: signature(name, function) for function in lowered.functions.values()},
        "Status": Status,
    }


def _elements(port: Port, stem: str, namer: Namer) -> list[tuple[str, str]]:
    rows = []
    for k, (name, unit) in enumerate(zip(port.names, port.units, strict=True)):
        about = f"{name}: {port.low[k]:.7g} to {port.high[k]:.7g} {unit}".rstrip()
        coding = "" if port.dtype == "float32" else f"; resolution {port.scale[k]:.9g}, offset {port.offset[k]:.9g}"
        rows.append((namer(f"{stem}_{identifier(name).upper() or k}"), comment(about) + coding))
    return rows


def host_driver(lowered: Lowered, name: str) -> str:
    """Loops around each function, so that a harness can make many calls at once."""
    functions = [function for function in lowered.functions.values() if function.name != "init"]
    return render("driver.c.j2", p=name, functions=functions, calls=lowered.calls.values(), types=C_TYPES)
