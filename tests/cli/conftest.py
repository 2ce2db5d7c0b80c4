import json
import sys

import onnx
import pytest
from support import UNIT, mlp

from trimtab.cli import main


@pytest.fixture
def trimtab(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    onnx.save(mlp([3, 8, 2]), "m.onnx")
    (tmp_path / "r.json").write_text(json.dumps(UNIT))

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["trimtab", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, "".join(capsys.readouterr())

    return run
