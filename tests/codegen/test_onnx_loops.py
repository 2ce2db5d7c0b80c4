"""Loop and Scan, in and out, against onnxruntime."""

import numpy as np
import onnx
import pytest
from support import SHARED, UNIT, error_against_onnxruntime, samples, with_shared

import trimtab.codegen as tt
from trimtab.codegen import InputError, load_model, read_onnx, to_onnx
from trimtab.codegen.ir.interpreter import Reference
from trimtab.codegen.ir.operations import LOOP
from trimtab.codegen.onnx_io.model_file import metadata_of
from trimtab.pipeline import compile_model
from trimtab.pipeline.checks.onnxruntime_check import check_import, open_session

CONSTANTS = """
    float[2] zeros = {0, 0}, float[2, 2] w = {0.5, -0.3, 0.2, 0.7}, float[4, 2] table = {1, 2, 3, 5, 8, 13, 21, 34},
    int64 zero = {0}, int64 one = {1}, int64 two = {2}, int64 three = {3}, int64 four = {4}, int64[1] first = {0},
    int64[4] shuffled = {2, 0, 3, 1}, int64 forever = {9223372036854775807}, bool yes = {1}, bool no = {0},
    float half = {0.5}
"""


def model(text, opset=17):
    parsed = onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["": {opset}]> g (float[4, 2] x) => (float y) <{CONSTANTS}> {{ {text} }}'
    )
    parsed.graph.output[0].ClearField("type")
    return parsed


def loop(text, inputs="four, yes, zeros", outputs="last, y", condition="go = Identity(c)"):
    """A Loop whose body makes `next` from `h`, and emits it."""
    return f"""{outputs} = Loop({inputs}) <body = b (int64 i, bool c, float[] h) => (bool go, float[] next, float[] row)
        {{ {text} {condition} row = Identity(next) }}>"""


def scan(attributes):
    return f"""last, y = Scan(zeros, x, table) <num_scan_inputs = 2, {attributes},
        body = b (float[2] h, float[2] a, float[2] gain) => (float[2] next, float[2] row)
        {{ m = MatMul(h, w) next = Add(m, a) row = Mul(next, gain) }}>"""


STEP = "m = MatMul(h, w) s = Add(m, a) next = Tanh(s)"
INNER = """next = Loop({count}, yes, h) <body = inner (int64 j, bool d, float[2] g) => (bool on, float[2] new)
    {{ on = Identity(d) {index} a = Gather(x, k) m = MatMul(g, w) new = Add(m, a) }}>"""

# Each with the counts of the loops that it should become.
MODELS = {
    "indexed by its counter": (loop(f"a = Gather(x, i) {STEP}"), [4]),
    "backwards": (loop(f"k = Sub(three, i) a = Gather(x, k) {STEP}"), [4]),
    "in a shuffled order": (loop(f"k = Gather(shuffled, i) a = Gather(x, k) {STEP}"), [4]),
    "a sliding slice": (
        loop(
            "from = Unsqueeze(i, first) to = Add(from, two) p = Slice(x, from, to) "
            f"a = ReduceMax<axes = [0], keepdims = 0>(p) {STEP}",
            "three, yes, zeros",
        ),
        [3],
    ),
    "its counter as a number": (loop(f"t = Cast<to = 1>(i) p = Gather(x, one) a = Mul(p, t) {STEP}"), [4]),
    "no condition": (loop(f"a = Gather(x, i) {STEP}", 'four, "", zeros'), [4]),
    "ended by its condition": (
        loop(f"a = Gather(x, i) {STEP}", "forever, yes, zeros", condition="go = Less(i, two)"),
        [3],
    ),
    "no count": (loop(f"a = Gather(x, i) {STEP}", '"", yes, zeros', condition="go = Less(i, one)"), [2]),
    "one iteration": (loop(f"a = Gather(x, i) {STEP}", "one, yes, zeros"), []),
    "no iteration": (f"start = Gather(x, one) {loop('next = Tanh(h)', 'four, no, start', 'y, rows')}", []),
    "an update that does not vary": (loop("next = Gather(x, two)"), [4]),
    "counters and weights that it carries": (
        """n, last, kept, seen, y = Loop(forever, yes, zero, zeros, w, x) <body = b
            (int64 i, bool c, int64 k, float[2] h, float[2, 2] v, float[4, 2] z) =>
            (bool go, int64 later, float[2] next, float[2, 2] same, float[4, 2] also, float[2] row)
            { a = Gather(z, k) m = MatMul(h, v) s = Add(m, a) next = Tanh(s) row = Identity(next) same = Identity(v)
              also = Identity(z) later = Add(k, one) shape = Shape(z) length = Gather(shape, zero)
              go = Less(later, length) }>""",
        [4],
    ),
    "nested": (loop(INNER.format(count="three", index="k = Identity(j)")), [3, 4]),
    "nested, on the outer counter": (loop(INNER.format(count="three", index="k = Identity(i)")), [3, 4]),
    "nested, on both counters": (loop(INNER.format(count="two", index="k = Add(i, j)"), "three, yes, zeros"), [3]),
    "triangular": (loop(INNER.format(count="i", index="k = Identity(j)")), [2, 3]),
    "a branch on its counter": (
        loop(
            f"""early = Less(i, two) a = If(early) <then_branch = t () => (float[2] p) {{ p = Gather(x, i) }},
            else_branch = e () => (float[2] q) {{ q = Neg(h) }}> {STEP}"""
        ),
        [],
    ),
    "a growing tensor": (
        """y = Loop(four, yes, zeros) <body = b (int64 i, bool c, float[N] h) => (bool go, float[M] next)
            { go = Identity(c) a = Gather(x, i) t = Tanh(h) next = Concat<axis = 0>(t, a) }>""",
        [],
    ),
    "scattering": (
        loop("at = Unsqueeze(i, first) a = Gather(x, i) p = Sin(a) next = ScatterND(h, at, p)", "four, yes, table"),
        [],
    ),
    "scan": (scan("scan_input_axes = [0, -2]"), [4]),
    "scan backwards": (scan("scan_input_directions = [1, 0], scan_output_directions = [1]"), [4]),
    "scan into columns": (scan("scan_input_directions = [0, 1], scan_output_axes = [-1]"), [4]),
    "scan of columns": (
        """start = ReduceMax<axes = [1], keepdims = 0>(x) y = Scan(start, x) <num_scan_inputs = 1,
            scan_input_axes = [1], body = b (float[4] h, float[4] a) => (float[4] next) { next = Mul(h, a) }>""",
        [2],
    ),
}


def loop_counts(program):
    return sorted(node.data.count for node in program.step.nodes if node.operation is LOOP)


@pytest.mark.parametrize("name", MODELS)
def test_a_fixed_count_is_read_as_onnxruntime_runs_it(name):
    text, counts = MODELS[name]
    program = read_onnx(source := model(text), ranges=UNIT)
    oracle, run = open_session(source)
    points = samples(*program.step.box, 5)
    expected = np.array([run({"x": point.reshape(4, 2)})["y"] for point in points])
    assert oracle == "onnxruntime"
    assert next(iter(program.step.outputs)).shape == expected.shape[1:]
    np.testing.assert_allclose(Reference(program).call("step", points), expected.reshape(5, -1), atol=2e-5)
    assert loop_counts(program) == counts


@pytest.mark.parametrize("name", ["backwards", "nested, on the outer counter", "an update that does not vary"])
def test_a_loop_compiles(name):
    source = model(MODELS[name][0])
    assert error_against_onnxruntime(compile_model(source, ranges=UNIT), source, count=50) < 0.001


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            loop(f"a = Gather(x, i) {STEP}", condition="top = ReduceMax<keepdims = 0>(next) go = Less(top, half)"),
            "depends on the model's inputs",
        ),
        (loop(f"a = Gather(x, one) {STEP}", "forever, yes, zeros"), "limit of 100 iterations"),
        (loop(f"a = Gather(x, one) {STEP}", '"", "", zeros'), "limit of 100 iterations"),
        (loop(f"k = Add(i, one) a = Gather(x, k) {STEP}"), "Gather"),
        (loop("a = Gather(x, i) next = Det(a)"), "not supported"),
    ],
)
def test_a_loop_that_cannot_be_bounded_is_refused(text, message, monkeypatch):
    monkeypatch.setattr("trimtab.codegen.onnx_io.loops.MAX_ITERATIONS", 100)
    with pytest.raises(InputError, match=message):
        read_onnx(model(text), ranges=UNIT)


def nested_program(count):
    x = tt.input("x", (count, 2), low=-1, high=1)
    memory = tt.state("memory", 2, low=-1, high=1)

    def outer(turn, carried):
        def inner(step, h):
            return [tt.tanh(h[0] @ [[0.5, -0.3], [0.2, 0.7]] + turn.rows(x) * step.rows([1.0, 0.5, -2.0]))], h

        (last,), (rows,) = tt.loop(3, inner, carried)
        return [last], [rows[1] + tt.sin(memory)]

    (last,), (rows,) = tt.loop(count, outer, [memory])
    return tt.program([x], {"y": rows}, {memory: last})


def test_an_export_keeps_its_loops_and_reads_back():
    program = nested_program(40)
    exported = to_onnx(program)
    onnx.checker.check_model(exported, full_check=True)
    assert len(exported.graph.node) == len(to_onnx(nested_program(4)).graph.node)
    entries = metadata_of(exported)["entries"]
    assert check_import(program, exported, entries)["against"] == "onnxruntime"
    copy = read_onnx(exported)
    assert loop_counts(copy) == [3, 40]
    assert check_import(copy, exported, entries)["error"] < 1e-5


@with_shared
@pytest.mark.slow
def test_recurrent_layers_from_keras_stay_loops():
    source = load_model(SHARED / "models/keras_gru_loop_water.onnx")
    program = read_onnx(source, ranges={"input": {"low": 0, "high": 1}})
    point = samples(*program.step.box, 2)[1:]
    expected = open_session(source)[1]({"input": point.reshape(1, 120, 5)})["output"]
    np.testing.assert_allclose(Reference(program).call("step", point), expected.reshape(1, -1), atol=1e-4)
    assert loop_counts(program) == [30, 120, 120, 120, 120]  # two are large products, made a row at a time
