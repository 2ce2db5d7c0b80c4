import hashlib
import re

import pytest
from support import UNIT, mlp

from trimtab.pipeline import compile_model


@pytest.mark.parametrize("target", ["cortex-m0plus", "cortex-m4f", "rv32imac"])
def test_the_layers_share_out_the_step_as_their_sizes_do(target):
    report = compile_model(mlp([4, 40, 40, 1], "Relu"), ranges=UNIT, target=target, precision="int16").report
    layers = {layer["name"]: layer for layer in report["layers"]}
    cycles = report["costs"]["cycles"]["step"]
    assert sum(layer["cycles"] for layer in layers.values()) == pytest.approx(cycles, rel=0.03)
    assert layers["fc2"]["cycles"] > 2 * layers["fc1"]["cycles"] > 2 * layers["fc3"]["cycles"] > 0
    assert 1 < layers["fc2"]["constants"] / layers["fc1"]["constants"] / 4 < 2
    assert 0 < layers["fc1"]["ram"] <= 2 * 40


def test_the_page_stands_alone_and_gives_the_verdict_first(tmp_path):
    report = compile_model(mlp([3, 8, 2]), tmp_path, ranges=UNIT).report
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert not re.search(r"\b(src|href)=|url\(|<script|<link", page)
    order = ["Passed.", "<h2>Signals", "<svg", "<h2>Cycles and memory", "<h3>Proved", "<h3>Measured"]
    assert sorted(order, key=page.index) == order
    assert hashlib.sha256((tmp_path / "model.c").read_bytes()).hexdigest() in page
    for shares in report["measured"]["plots"].values():
        assert max(shares) == pytest.approx(report["measured"]["error"], rel=0.01)
