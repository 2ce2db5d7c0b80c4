import hashlib
import io
import re

import pytest
from elftools.elf.elffile import ELFFile
from support import UNIT, mlp

from trimtab.pipeline import compile_model
from trimtab.runtime.toolchain.compilers import cross_compiler


@pytest.mark.parametrize("target", ["cortex-m0plus", "cortex-m4f", "rv32imac"])
def test_the_layers_share_out_the_step_as_their_sizes_do(target):
    report = compile_model(mlp([4, 40, 40, 1], "Relu"), ranges=UNIT, target=target, precision="int16").report
    layers = {layer["name"]: layer for layer in report["layers"]}
    cycles = report["costs"]["cycles"]["step"]
    assert sum(layer["cycles"] for layer in layers.values()) == pytest.approx(cycles, rel=0.03)
    assert layers["fc2"]["cycles"] > 2 * layers["fc1"]["cycles"] > 2 * layers["fc3"]["cycles"] > 0
    assert 1 < layers["fc2"]["constants"] / layers["fc1"]["constants"] / 4 < 2
    assert 0 < layers["fc1"]["ram"] <= 2 * 40


@pytest.mark.parametrize("precision", ["int16", "float32"])
def test_every_table_of_the_c_is_counted_once(precision):
    build = compile_model(mlp([3, 5, 2]), ranges=UNIT, precision=precision, learn="ekf")
    symbols = ELFFile(io.BytesIO(build.link(cross_compiler("cortex-m4f").with_flags("-O0")).elf))
    objects = [s for s in symbols.get_section_by_name(".symtab").iter_symbols() if s["st_info"]["type"] == "STT_OBJECT"]
    layers = {layer["name"]: layer["constants"] for layer in build.report["layers"]}
    assert build.report["costs"]["constants"] == sum(layers.values()) == sum(s["st_size"] for s in objects)
    assert layers["fc1"] >= 4 * 20 and layers["fc2"] >= 4 * 12  # the factory weights


def test_the_page_stands_alone_and_gives_the_verdict_first(tmp_path):
    report = compile_model(mlp([3, 8, 2]), tmp_path, ranges=UNIT).report
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert not re.search(r"\b(src|href)=|url\(|<script|<link", page)
    order = ["Passed.", "<h2>Signals", "<svg", "<h2>Cycles and memory", "<h3>Proved", "<h3>Measured"]
    assert sorted(order, key=page.index) == order
    assert hashlib.sha256((tmp_path / "model.c").read_bytes()).hexdigest() in page
    for shares in report["measured"]["plots"].values():
        assert max(shares) == pytest.approx(report["measured"]["error"], rel=0.01)
