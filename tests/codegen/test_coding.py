"""`encode` and `decode`, against float64 arithmetic on the scales that the header gives."""

import numpy as np
import pytest
from support import UBSAN, analysed, lowered_to, needs, on_host

import trimtab.codegen as tt
from trimtab.codegen import Status
from trimtab.codegen.emit import emit
from trimtab.codegen.lower.interface import encoding_error
from trimtab.runtime.emulation.core import Image
from trimtab.runtime.runners import EmulatedRunner, ExactRunner

RANGES = {
    "usual": [
        (-1, 1),
        (0, 300),
        (-20, 100),
        (-3e6, -0.0),
        (270.1, 330.3),
        (-7.3, -0.1),
        (1e-9, 1),
        (-1e-7, 3e-7),
        (5, 5),
    ],
    "narrow": [(1000, 1000.01), (-1, 1)],
    "tiny": [(-1e-25, 1e-25), (0, 0)],
}


def lowered_for(ranges, precision, target):
    low, high = np.transpose(ranges)
    x = tt.input("x", len(low), low=low, high=high)
    return lowered_to(analysed(tt.program([x], {"y": x * np.linspace(0.7, 1.9, len(low))})), precision, target)


def values_for(port):
    """The ends and their neighbours, zeros, subnormal numbers and what is not finite; then values in range."""
    ends = np.array([port.low, port.high], np.float32)
    beside = [np.nextafter(ends, np.float32(side)) for side in (-np.inf, np.inf)]
    special = np.outer([0, -0.0, 1e-42, -1e-42, 3e38, -3e38, np.inf, -np.inf, np.nan], np.ones(len(port.low)))
    rng = np.random.default_rng(0)
    inside = rng.uniform(port.low, port.high + 0.0, (60, len(port.low)))
    edges = np.vstack([ends, *beside, special])
    # Each beside values in range, so that the status is its own.
    alone = np.where(np.eye(len(port.low), dtype=bool), edges[:, None], inside[0]).reshape(-1, len(port.low))
    return np.vstack([alone, inside, inside * 10 ** rng.uniform(-9, 0, inside.shape)]).astype(np.float32)


@pytest.mark.parametrize("target", ["cortex-m4f", "cortex-m0plus"])
@pytest.mark.parametrize("precision", ["int16", "int32"])
@pytest.mark.parametrize("kind", RANGES)
def test_codes_are_the_nearest_and_the_status_is_exact(kind, precision, target):
    lowered = lowered_for(RANGES[kind], precision, target)
    host, exact, call = on_host(lowered, *UBSAN), ExactRunner(lowered), lowered.calls["step"]
    port, values = call.inputs, values_for(call.inputs)
    codes, status = host.raw("encode", values)
    np.testing.assert_equal((codes, status), tuple(exact.raw("encode", values)))

    finite, inside = np.isfinite(values), np.clip(values, np.float32(port.low), np.float32(port.high))
    expected = Status.INVALID_INPUT * ~finite.all(axis=1) | Status.SATURATED * (finite & (inside != values)).any(axis=1)
    np.testing.assert_array_equal(status, expected)
    np.testing.assert_array_equal(codes == np.iinfo(precision).min, ~finite)
    read = codes * port.scale + port.offset
    assert np.all((np.abs(read - inside) <= encoding_error(port) * port.scale)[finite & (port.scale > 0)])
    assert np.all((np.abs(read) <= 1e-5 * port.scale)[finite & (inside == 0)])

    port, limits = call.outputs, np.iinfo(call.outputs.dtype)
    codes = np.random.default_rng(0).integers(limits.min, limits.max, (60, len(port.scale)), endpoint=True)
    codes[:2] = [[limits.min], [limits.max]]
    holds_zero = (port.low <= 0) & (port.high >= 0) & (port.scale > 0)
    codes[2, holds_zero] = np.rint(-port.offset[holds_zero] / port.scale[holds_zero])
    decoded = host.raw("decode", codes.astype(port.dtype)).outputs
    np.testing.assert_array_equal(decoded, exact.raw("decode", codes.astype(port.dtype)).outputs)
    size = np.maximum(np.abs(codes), 2**10) * port.scale + np.abs(port.offset)
    assert np.all(np.abs(decoded - (codes * port.scale + port.offset)) <= 2.0**-22 * size)
    assert not decoded[2, holds_zero].any()


def test_a_tie_rounds_alike_in_c_and_in_numpy():
    lowered = lowered_for([(-32767, 32767)], "int16", "generic")
    ties = np.arange(-4, 4, dtype=np.float32)[:, None] + np.float32(0.5)
    values = np.vstack([ties, np.nextafter(ties, np.float32(9)), np.nextafter(ties, np.float32(-9))])
    np.testing.assert_array_equal(on_host(lowered).raw("encode", values).outputs, np.rint(values))


@needs("arm-none-eabi-gcc")
@pytest.mark.parametrize(("target", "most"), [("cortex-m4f", 25), ("cortex-m0plus", 140)])
def test_modelled_cycles_for_each_signal(target, most):
    lowered = lowered_for(RANGES["usual"], "int16", target)
    image = Image.link(target, emit(lowered, "net"), [f"net_{name}" for name in lowered.functions])
    core, port = EmulatedRunner(lowered, "net", image, metered=True), lowered.calls["step"].inputs
    values = values_for(port)
    np.testing.assert_equal(tuple(core.raw("encode", values)), tuple(ExactRunner(lowered).raw("encode", values)))
    core.raw("decode", core.raw("encode", np.float32([0.3 * port.low + 0.7 * port.high])).outputs)
    assert sum(cost.cycles for cost in core.core.costs[-2:]) <= most * 2 * len(port.low)
