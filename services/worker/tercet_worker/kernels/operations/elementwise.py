"""Small operations on each row alone, for what lies between a layer's larger ones. Their arithmetic is float32."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from tercet_worker.kernels.base import Batch, Operations
from tercet_worker.kernels.reference import ACTIVATIONS, rotary_rows

Factor = Literal["sigmoid", "gelu_tanh", "relu"]
"""What `multiply` can make of its second argument first."""


class Columns(NamedTuple):
    """Some of the features of activations, which a layer may not slice."""

    x: Tensor
    first: int
    width: int

    @property
    def values(self) -> Tensor:
        return self.x[:, self.first : self.first + self.width]


class Normalized(NamedTuple):
    """The RMS norm of each run of `len(weight)` columns."""

    columns: Columns
    weight: Tensor  # float32
    eps: float


def columns_of(x: Tensor | Columns | Normalized) -> Columns:
    """Checked, since kernels trust their pointers."""
    columns = Columns(x, 0, x.shape[1]) if isinstance(x, Tensor) else x if isinstance(x, Columns) else x.columns
    if not 0 <= columns.first <= columns.x.shape[1] - columns.width:
        raise ValueError(f"{columns.width} columns from {columns.first} on, of {columns.x.shape[1]}")
    if isinstance(x, Normalized) and columns.width % len(x.weight):
        raise ValueError(f"runs of {len(x.weight)} do not fit {columns.width} columns")
    return columns


class ElementwiseOperations(Operations):
    def add(self, x: Tensor, other: Tensor | None = None, scale: float = 1.0) -> Tensor:
        """`(x + other) * scale`"""
        return ((x.float() if other is None else x.float() + other) * scale).to(x.dtype)

    def multiply(self, x: Tensor | Columns, other: Tensor | Columns, activation: Factor) -> Tensor:
        """`x * activation(other)`. `other` is as wide as `x`, or one column. `(x, x, "relu")` is the squared ReLU."""
        values, function = columns_of(x).values, torch.sigmoid if activation == "sigmoid" else ACTIVATIONS[activation]
        return (values * function(columns_of(other).values.float())).to(values.dtype)

    def join(self, parts: Sequence[Columns | Normalized]) -> Tensor:
        """Side by side."""
        return torch.cat([_joined_values(part) for part in parts], dim=1)

    def scale_by_position(self, x: Tensor, factors: Tensor, batch: Batch) -> Tensor:
        """`factors` is float32, with one for each position."""
        return (x * factors[batch.positions, None]).to(x.dtype)

    def rotate(self, x: Tensor, rotary: Tensor, batch: Batch) -> Tensor:
        """As `Kernels.rope_and_cache` does to queries. Heads are as wide as `rotary`."""
        cos, sin = rotary[rotary_rows(batch), None].chunk(2, dim=-1)
        low, high = x.unflatten(1, (-1, rotary.shape[1])).chunk(2, dim=-1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1).flatten(1).to(x.dtype)

    def sample_results(self) -> dict[str, Tensor]:
        generator, kernels = torch.Generator().manual_seed(0), self.kernels

        def random(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
            return torch.randn(shape, generator=generator).to(kernels.device, dtype)

        x, other = (random(5, 120, dtype=kernels.activation_dtype) for _ in range(2))
        positions = torch.tensor([3, 0, 8, 8, 1], device=kernels.device)
        batch = Batch(positions, positions, positions, positions, positions, positions)
        some = Columns(other, 7, 72)
        return {
            "add": self.add(x, other, 0.3),
            "scale": self.add(x, scale=-2.0),
            "sigmoid": self.multiply(Columns(x, 48, 72), some, "sigmoid"),
            "one_factor": self.multiply(x, Columns(other, 3, 1), "sigmoid"),
            "gelu_tanh": self.multiply(x, other, "gelu_tanh"),
            "relu": self.multiply(x, x, "relu"),
            "join": self.join(
                [Columns(x, 1, 19), Normalized(some, random(24), 0.1), Normalized(some, random(72), 0.1)]
            ),
            "scale_by_position": self.scale_by_position(x, random(9), batch),
            "rotate": self.rotate(x, random(9, 40), batch),
        }


def _joined_values(part: Columns | Normalized) -> Tensor:
    values = columns_of(part).values
    if isinstance(part, Columns):
        return values
    runs = values.float().unflatten(1, (-1, len(part.weight)))
    normalized: Tensor = part.weight * (runs * torch.rsqrt(runs.square().mean(-1, keepdim=True) + part.eps))
    return normalized.flatten(1).to(values.dtype)
