import numpy as np
import torch

from trimtab.examples.f16.graybox import ShortPeriod
from trimtab.runtime.plants.f16.short_period import F16


def test_the_known_equations_are_the_aircrafts_given_its_true_coefficients():
    aircraft, state = F16(), torch.tensor([[9.0, 4.0, -6.0, 10.0]], dtype=torch.float64)
    equations = ShortPeriod(aircraft).double()
    for network, value in zip((equations.lift, equations.moment), aircraft.lift_and_moment(9, 4, -6), strict=True):
        torch.nn.init.constant_(network.curves.bypass.bias[:1], value / network.curves.size)
    rates = equations(state, torch.tensor([[-5.0]]))[0].detach()
    np.testing.assert_allclose(rates, [*aircraft.rates(9, 4, -6), 10, (1 - 2 * 0.707 * 0.03 * 10) / 0.03**2])
