"""A small network fitted to rows of inputs and targets, such as a one-step NARX predictor."""

import numpy as np
import torch
from numpy.typing import ArrayLike

from ..codegen import InputError
from .threads import one_thread


class Regressor(torch.nn.Module):
    """One tanh layer beside a linear bypass, with its normalisation inside, so that it works in physical units."""

    def __init__(self, inputs: torch.Tensor, targets: torch.Tensor, units: int) -> None:
        super().__init__()
        varies = inputs.amax(0) > inputs.amin(0)  # the rows say nothing about a constant input, so it is ignored
        self.centre, self.scale = map(torch.nn.Buffer, (inputs.mean(0), torch.where(varies, 1 / inputs.std(0), 0)))
        self.level, self.size = map(torch.nn.Buffer, (targets.mean(0), targets.std(0).clamp_min(1e-12)))
        self.hidden = torch.nn.Linear(inputs.shape[1], units)
        self.output = torch.nn.Linear(inputs.shape[1] + units, targets.shape[1])

    def features(self, inputs: torch.Tensor) -> torch.Tensor:
        scaled = (inputs - self.centre) * self.scale
        return torch.cat([scaled, torch.tanh(self.hidden(scaled))], dim=-1)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        scaled: torch.Tensor = self.output(self.features(inputs))
        return scaled * self.size + self.level


@one_thread()
def fit_regressor(inputs: ArrayLike, targets: ArrayLike, *, units: int = 8, seed: int = 0) -> Regressor:
    """L-BFGS on the hidden layer, with the output layer solved by least squares at every evaluation."""
    x, y = (torch.as_tensor(np.asarray(rows), dtype=torch.float32) for rows in (inputs, targets))
    if x.ndim != 2 or y.ndim != 2 or not len(x) == len(y) > 1:
        raise InputError(
            f"The inputs are shaped {list(x.shape)} and the targets {list(y.shape)}. Give tables, a row a sample."
        )
    if not (x.isfinite().all() and y.isfinite().all()):
        raise InputError("The inputs or the targets hold NaN or infinity. Leave those rows out.")
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        network = Regressor(x, y, units)
    scaled = ((y - network.level) / network.size).double()
    optimiser = torch.optim.LBFGS(network.hidden.parameters(), max_iter=150, line_search_fn="strong_wolfe")

    def loss() -> torch.Tensor:
        optimiser.zero_grad()
        features = torch.nn.functional.pad(network.features(x).double(), (0, 1), value=1.0)
        ridge = 1e-7 * len(x) * torch.eye(features.shape[1])
        solution = torch.linalg.solve(features.T @ features + ridge, features.T @ scaled)
        with torch.no_grad():
            network.output.weight.copy_(solution[:-1].T)
            network.output.bias.copy_(solution[-1])
        # The logarithm weighs each output by its own error, however well the bypass alone predicts it.
        value: torch.Tensor = ((features @ solution - scaled).square().mean(0) + 1e-12).log().sum()
        value = value + 1e-3 * network.hidden.weight.square().sum()
        value.backward()  # type: ignore[no-untyped-call]
        return value

    optimiser.step(loss)  # type: ignore[no-untyped-call]
    loss()
    return network
