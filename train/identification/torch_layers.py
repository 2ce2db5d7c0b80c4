"""Small PyTorch modules made from NumPy arrays."""

import torch

from .dataset import Array


def dense(matrix: Array, bias: Array | None = None) -> torch.nn.Linear:
    """The layer `x @ matrix + bias`."""
    layer = torch.nn.Linear(len(matrix), len(matrix.T), bias=bias is not None, device="meta")
    layer.weight = torch.nn.Parameter(torch.tensor(matrix.T.copy()))
    if bias is not None:
        layer.bias = torch.nn.Parameter(torch.tensor(bias))
    return layer


class Scaling(torch.nn.Module):
    def __init__(self, centre: Array, unit: Array) -> None:
        super().__init__()
        self.centre, self.unit = torch.nn.Buffer(torch.tensor(centre)), torch.nn.Buffer(torch.tensor(unit))

    @classmethod
    def of_range(cls, limits: Array) -> "Scaling":
        """Maps the range to [-1, 1]."""
        return cls(limits.mean(axis=0), (limits[1] - limits[0]) / 2)

    def standardise(self, physical: torch.Tensor) -> torch.Tensor:
        return (physical - self.centre) / self.unit

    def physical(self, standardised: torch.Tensor) -> torch.Tensor:
        return standardised * self.unit + self.centre


class Clip(torch.nn.Module):
    def __init__(self, limits: Array) -> None:
        super().__init__()
        self.low, self.high = torch.nn.Buffer(torch.tensor(limits[0])), torch.nn.Buffer(torch.tensor(limits[1]))

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        return torch.minimum(torch.maximum(values, self.low), self.high)
