import numpy as np
import pytest

from trimtab.codegen import InputError
from trimtab.runtime import F16Longitudinal
from trimtab.runtime.plants.f16 import jsbsim
from trimtab.runtime.plants.f16.jsbsim import JsbsimF16, has_jsbsim


@pytest.mark.skipif(not has_jsbsim(), reason="needs jsbsim")
def test_it_holds_its_trim_and_pulls_up_much_as_our_model_does(capfd):
    theirs, ours = JsbsimF16(), F16Longitudinal()
    start = theirs.truth
    np.testing.assert_allclose(start[[0, 3, 5, 6, 7]], [3.404, *ours.truth[[3, 5, 6, 7]]], rtol=0.01)
    for _ in range(50):
        theirs.step(start[2])
    np.testing.assert_allclose(theirs.truth[:3], start[:3], atol=0.05)
    for aircraft in theirs, ours:
        command = aircraft.truth[2] - 2
        for _ in range(15):
            aircraft.step(command)
    assert theirs.truth[1] == pytest.approx(ours.truth[1], rel=0.3)
    assert capfd.readouterr().out == ""


def test_its_absence_is_explained(monkeypatch):
    monkeypatch.setattr(jsbsim, "has_jsbsim", lambda: False)
    with pytest.raises(InputError, match="pip install jsbsim"):
        JsbsimF16()
