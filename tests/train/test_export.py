import json

import numpy as np
import onnx
import torch
from onnx.reference import ReferenceEvaluator

from trimtab.train.export import export_onnx


def test_export_is_one_quiet_file_that_computes_the_same(tmp_path, capfd):
    network = torch.nn.Sequential(torch.nn.Linear(3, 400), torch.nn.Tanh(), torch.nn.Linear(400, 2))
    x = torch.randn(1, 3)
    path = export_onnx(network, x, tmp_path / "net.onnx", input_names=["x"], output_names=["y"], metadata={"a": 1})

    assert list(tmp_path.iterdir()) == [path]
    assert tuple(capfd.readouterr()) == ("", "")
    assert network.training
    assert b"site-packages" not in path.read_bytes()
    model = onnx.load(path)
    assert {entry.key: json.loads(entry.value) for entry in model.metadata_props} == {"trimtab": {"a": 1}}
    (y,) = ReferenceEvaluator(model).run(["y"], {"x": x.numpy()})
    np.testing.assert_allclose(y, network(x).detach(), atol=1e-5)
