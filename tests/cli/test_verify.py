"""The equivalence gate can fail, and says why."""

import json
import re
import shutil
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest
from support import COMPILE, UNIT, mlp, needs

import trimtab.codegen as tt
from trimtab.pipeline import Budget, assert_verified, build_firmware, compile_model, gate


def edit(pattern, replacement, path="out/m.c"):
    edited, count = re.subn(pattern, replacement, Path(path).read_text(), count=1)
    Path(path).write_text(edited)
    assert count == 1


@pytest.mark.parametrize(
    ("pattern", "replacement", "message"),
    [
        (r"(fc2_weights\[\d+\].* = \{\n.*\n +)(-?\d+)", lambda m: f"{m[1]}{int(m[2]) // 2 + 999}", r"of step .* 'y\["),
        (r">> (\d+)\]", lambda m: f">> {int(m[1]) + 1}]", r"call \d+ of step gives -?\d+ for 'y\[\d\]'"),
        (r"return flags;", "return flags", "does not build"),
        (r"return flags;", "return *(volatile m_status *)8;", "host .* crashes(.|\n)*emulated .* faults"),
    ],
)
def test_a_changed_weight_shift_or_statement_fails(trimtab, pattern, replacement, message):
    trimtab(*COMPILE)
    edit(pattern, replacement)
    code, printed = trimtab("verify", "out", "--junit", "result.xml")
    assert code == 1 and re.search(message, printed)
    suite = ElementTree.parse("result.xml").find("testsuite")
    assert int(suite.get("failures")) == len(suite.findall("testcase/failure")) >= 2


def test_added_comments_pass_with_only_the_folder(trimtab, tmp_path):
    trimtab(*COMPILE)
    edit("#include <float.h>", "/* reviewed: w[2] = {1, 2} */\n#include <float.h>")
    edit(r"(fc2_weights\[\d+\].* = \{\n)", r"\1 // 7, 8 }\n")
    for name in "m.onnx", "r.json":
        (tmp_path / name).unlink()
    assert trimtab("verify", shutil.move("out", "else where"), "--junit", "result.xml")[0] == 0
    assert ElementTree.parse("result.xml").find("testsuite").get("failures") == "0"


def test_another_models_file_fails(trimtab):
    trimtab(*COMPILE)
    onnx.save(mlp([3, 8, 2], seed=1), "m.onnx")
    trimtab(*COMPILE[:3], "other", *COMPILE[4:])
    shutil.copy("other/m.c", "out")
    assert trimtab("verify", "out")[0] == 1


def test_a_constant_that_no_input_reaches_is_checked_too(trimtab):
    x = tt.input("x", low=0, high=1)
    compile_model(tt.program([x], {"y": x + tt.row(np.arange(5.0), x > 0.5)}), "out", name="m")
    edit(r"(\[5\].* = \{\n *0, 1, 2, 3, )4", r"\g<1>5")
    code, printed = trimtab("verify", "out")
    assert code == 1 and "[4] is 5, not 4" in printed and "differs" not in printed


def test_a_wrong_state_is_named_at_the_step_where_it_goes_wrong(trimtab):
    x, count = tt.input("x", low=0, high=1), tt.state("ticks", low=0, high=1000)
    compile_model(tt.program([x], {"y": 2 * x}, {count: count + 1}), "out", name="m")
    edit(r"(m_status m_step\(.*\n\{\n)", r"\1if (state->state_0[0] == 3) { state->state_0[0] = 9; }\n")
    code, printed = trimtab("verify", "out")
    assert code == 1 and re.search("call [345] of step leaves 10 in element 0 of the state 'ticks', not 4", printed)


def test_recorded_inputs_find_what_random_ones_miss(trimtab, tmp_path):
    trimtab(*COMPILE)
    edit(r"(m_status m_step\(.*\n\{\n)", r"\1if (in[0] == 8192 && in[1] == -8192) { return 64u; }\n")
    (tmp_path / "log.csv").write_text("time;a;b;c\n0;0,1;0,2;0\n1;0,25;-0,25;0,5\n2;0;0;0\n")
    assert trimtab("verify", "out")[0] == 0
    code, printed = trimtab("verify", "out", "--data", "log.csv")
    assert code == 1 and "call 1 of step" in printed


def test_each_budget_holds_to_the_unit(trimtab, tmp_path):
    trimtab(*COMPILE)
    costs = json.loads((tmp_path / "out/report.json").read_text())["costs"]
    used = {kind: costs[kind] for kind in ("flash", "ram", "stack")} | {"cycles": costs["cycles"]["step"]}
    assert trimtab("verify", "out", *(f"--max-{kind}={n}" for kind, n in used.items()))[0] == 0
    code, printed = trimtab("verify", "out", *(f"--max-{kind}={n - 1}" for kind, n in used.items()))
    assert code == 1 and printed.count("over its budget") == 4
    assert_verified("out", budget=Budget(cycles=used["cycles"]))
    with pytest.raises(AssertionError, match="over its budget"):
        assert_verified("out", budget=Budget(cycles=used["cycles"]), cross_cflags="-O0")


@needs("clang", "ld.lld", "arm-none-eabi-gcc")
def test_the_users_compilers_and_flags_are_the_ones_checked(trimtab):
    trimtab(*COMPILE)
    edit("#include <float.h>", "#ifdef BROKEN\n#error as asked\n#endif\n#include <float.h>")
    code, printed = trimtab("verify", "out", "--cc=clang", "--cross-cc=arm-none-eabi-gcc", "--cross-cflags=-Os -flto")
    assert code == 0 and "(clang" in printed and "-Os -flto" in printed
    assert trimtab("verify", "out", "--cross-cc=clang --target=arm-none-eabi", "--max-ram=1K")[0] == 0
    for option, place in ("--cflags", "on the host"), ("--cross-cflags", "on an emulated"):
        code, printed = trimtab("verify", "out", f"{option}=-O1 -DBROKEN")
        assert code == 1 and printed.startswith(f"error: {place}") and printed.count("does not build") == 1


@needs("qemu-system-arm")
def test_a_board_gets_the_same_checks_and_its_own_count_of_cycles(trimtab, monkeypatch):
    monkeypatch.setattr(gate, "RANDOM_SCRIPTS", 0)  # an emulated serial port is slow
    compile_model(mlp([1, 1]), "out", ranges=UNIT, target="cortex-m0plus", name="m")
    with build_firmware("out", serve=True).serving() as port:
        code, printed = trimtab("verify", "out", "--port", port, "--max-cycles=5000")
        assert code == 0 and f"calls on the board on '{port}'" in printed and "cycles on the board" in printed
        compile_model(mlp([1, 1], seed=1), "out", ranges=UNIT, target="cortex-m0plus", name="m")
        code, printed = trimtab("verify", "out", "--port", port)
        assert code == 1 and "runs build" in printed


def test_what_cannot_be_checked_is_refused(trimtab, tmp_path):
    compile_model(mlp([3, 2]), "out", ranges=UNIT, target="generic")
    options = ["--max-cycles=9", "--max-cycles=learn=9", "--max-cycles=many", "--max-flash=9", "--max-ram=-1"]
    options += [
        "--cc=absent",
        "--cflags='",
        "--cross-cflags=-O1",
        "--data=absent.csv",
        "--port=absent",
        "--junit=out/model.c",
    ]
    assert [option for option in options if trimtab("verify", "out", option)[0] != 2] == []
