"""`step` and `learn` at the same time: in an interrupt, and on two cores."""

import re
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import pytest
from support import STRICT, needs

import trimtab.codegen as tt
from trimtab.blocks import Momentum
from trimtab.blocks.learning.base import learning_entry
from trimtab.codegen import Program
from trimtab.pipeline import compile_model
from trimtab.runtime import cross_compiler, host_compiler
from trimtab.runtime.emulation.core import RAM, STACK_TOP

FIRST, SECOND, TARGET = [0.7, -0.4], [-0.6, 0.9], [0.5]
STACK, OUTER, INNER = 1024, RAM, RAM + 1024  # the places of the arguments of the two calls


@cache
def built(target, **options):
    """A model with memory whose every `learn` moves the weights. Like an MPC, its `step` also reads them directly."""
    u, last = tt.input("u", 2, low=-1, high=1), tt.state("last", 2, low=-1, high=1)
    model = tt.program([u], {"y": tt.concatenate([u, last]) @ np.array([[0.3], [-0.2], [0.4], [0.1]])}, {last: u})
    step, (layer,) = tt.make_adaptive(model, tt.calibrate(model))
    learn = learning_entry(step, [layer], Momentum(), guard=None)
    ((signal, predicted),) = tt.outputs_of(step).items()
    step = tt.entry([u], {signal: predicted + 0.1 * tt.sum(layer.weights)}, {last: u})
    return compile_model(Program({"step": step, "learn": learn}), target=target, **options)


def started(runner):
    """The codes of the two inputs and of the target, with the first input in the model's memory."""
    first, second = runner.raw("encode", [FIRST, SECOND]).outputs
    runner.raw("step", first)
    return first, second, runner.raw("encode_target", TARGET).outputs[0]


class Interrupted:
    """An emulated core that counts instructions in every call, since it retranslates all the code on a change."""

    def __init__(self, target):
        self.device = built(target).emulated()
        self.first, self.second, self.wanted = started(self.device)
        self.core = self.device.core
        self.core.machine.ctl_flush_tb()

    def _start(self, place, function, *arguments):
        for k, codes in enumerate(arguments):
            self.core.write(place + 256 * k, codes.tobytes())
        self.core.start(f"model_{function}", self.device.STATE, place, place + 256)

    def call(self, function, *arguments):
        self._start(INNER, function, *arguments)
        assert not self.core.advance(100_000)

    def output(self, place):
        return self.core.read(place + 256, self.device.lowered.functions["step"].parameters[1].nbytes)

    def at_each_instruction(self, call, interruptions):
        """For each place where the interruptions can come, stands at the end of the call that they interrupted."""
        core, size = self.core, self.device.lowered.state_layout().itemsize
        regions = [(OUTER, 512), (self.device.STATE, size), (STACK_TOP - STACK, STACK)]
        self._start(OUTER, *call)
        while core.advance(1):
            registers, memory = core.machine.context_save(), [(start, core.read(start, n)) for start, n in regions]
            for interruption in interruptions:
                self.call(*interruption)
            core.machine.context_restore(registers)
            core.write(*memory[-1])
            assert not core.advance(100_000)
            yield
            core.machine.context_restore(registers)
            for start, data in memory:
                core.write(start, data)


def learned(runner):
    return b"".join(values.tobytes() for name, values in runner.state().items() if name.startswith("weights"))


TARGETS = ["cortex-m0plus", *(pytest.param(name, marks=pytest.mark.slow) for name in ("cortex-m4f", "rv32imac"))]


def in_turn(target, order):
    """The output of the one step among these calls, and what has been learned at their end."""
    host = built(target).host()
    first, second, wanted = started(host)
    results = {name: host.raw(name, *((second,) if name == "step" else (first, wanted))) for name in order}
    return results["step"].outputs.tobytes(), learned(host)


@pytest.mark.parametrize("target", TARGETS)
def test_step_may_interrupt_learn_at_any_instruction(target):
    (new, learned_first), (old, stepped_first) = in_turn(target, ["learn", "step"]), in_turn(target, ["step", "learn"])
    run = Interrupted(target)
    ends = run.at_each_instruction(("learn", run.first, run.wanted), [("step", run.second)])
    outputs, weights = zip(*((run.output(INNER), learned(run.device)) for _ in ends), strict=True)
    assert len(outputs) > 0.8 * built(target).report["costs"]["instructions"]["learn"]
    assert old != new
    assert learned_first != stepped_first
    assert list(outputs) == [old] * outputs.count(old) + [new] * outputs.count(new)
    assert set(weights) == {learned_first, stepped_first}


@pytest.mark.parametrize("target", TARGETS)
def test_many_updates_may_pass_at_any_instruction_of_a_slow_step(target):
    updates = ["learn"] * 4  # more than there are banks
    (new, learned_first), (old, stepped_first) = (
        in_turn(target, order) for order in ([*updates, "step"], ["step", *updates])
    )
    run = Interrupted(target)
    ends = run.at_each_instruction(("step", run.second), [(name, run.first, run.wanted) for name in updates])
    outputs, weights = zip(*((run.output(OUTER), learned(run.device)) for _ in ends), strict=True)
    assert set(outputs) == {old, new}
    assert set(weights) == {learned_first, stepped_first}


def test_two_threads_see_only_whole_weights_and_whole_memory():
    host = built("generic").host()
    first, second, wanted = started(host)
    factory, blobs, outputs = host.save(), set(), set()
    for before in first, second:
        host.restore(factory)
        host.raw("step", before)
        host.raw("learn", first, wanted)
        blobs.add(host.save())
    for blob in factory, *blobs:
        host.restore(blob)
        outputs.update(host.raw("step", [second, first, second]).outputs[1:, 0].tolist())

    inputs, seen_outputs, seen_blobs = np.tile([first, second], (50_000, 1)), set(), set()
    with ThreadPoolExecutor(1) as other_core:
        for _ in range(40):
            stepping = other_core.submit(host.raw, "step", inputs)  # cffi releases the interpreter's lock
            while not stepping.done():
                host.restore(factory)
                host.raw("learn", first, wanted)
                seen_blobs.add(host.save())
            seen_outputs.update(np.unique(stepping.result().outputs).tolist())
    assert seen_blobs <= blobs
    assert seen_outputs <= outputs
    assert len(seen_outputs) > 2


@needs("clang", "arm-none-eabi-gcc", "riscv64-unknown-elf-gcc")
@pytest.mark.parametrize("gnu", [True, False])
@pytest.mark.parametrize(("target", "fence"), [("cortex-m0plus", "dmb"), ("rv32imac", "fence")])
def test_the_fence_is_an_instruction_and_needs_no_library(target, fence, gnu):
    with cross_compiler(target, gnu).build(built(target).sources, ["-S", "-g0"]) as path:
        assembly = path.read_text("latin-1")
    assert re.search(rf"^\s+{fence}\b", assembly, re.MULTILINE)
    assert not re.search("__sync|__atomic", assembly)


@pytest.mark.parametrize(("standard", "fence"), [("c11", "atomic_thread_fence"), ("c99", "model_unseen()")])
def test_other_compilers_get_the_fence_of_their_standard(standard, fence):
    compiler = host_compiler().with_flags(*STRICT, f"-std={standard}", "-U__GNUC__", "-U__clang__", "-ffreestanding")
    with compiler.build(built("generic").sources, ["-E"]) as path:
        assert fence in path.read_text()


def test_favouring_size_gives_up_the_second_core_and_says_so():
    builds = built("generic"), built("generic", favour_size=True)
    assert ["another core" in build.sources["model.h"] for build in builds] == [True, False]
    assert builds[1].report["costs"]["ram"] < builds[0].report["costs"]["ram"]
