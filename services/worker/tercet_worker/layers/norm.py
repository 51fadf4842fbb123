"""Normalization. The kernels can add the residual stream to a norm's input in the same pass."""

from torch import Tensor, nn

from tercet_worker.kernels.base import LayerNorm
from tercet_worker.kernels.operations.elementwise import ElementwiseOperations
from tercet_worker.layers.weights import WeightLoader


class RMSNorm(nn.Module):
    """It multiplies by `(weight + offset) / divisor`."""

    def __init__(self, loader: WeightLoader, size: int, eps: float, offset: float = 0.0, divisor: float = 1.0) -> None:
        super().__init__()
        self.kernels, self.eps = loader.kernels, float(eps)
        self.weight = (loader.copy("weight", size) + offset) / divisor

    def forward(self, x: Tensor, residual: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The norm of `x`, or of `x + residual`, and what was normalized."""
        return self.kernels.rms_norm(x, self.weight, self.eps, residual)


class NoNorm(nn.Module):
    """In a norm's place, for a layer that reads the residual stream as it is."""

    def __init__(self, loader: WeightLoader) -> None:
        super().__init__()
        self.elementwise = loader.kernels.operations(ElementwiseOperations)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> tuple[Tensor, Tensor]:
        total = x if residual is None else self.elementwise.add(x, residual)
        return total, total


def load_layer_norm(loader: WeightLoader, size: int, eps: float) -> LayerNorm:
    weight, bias = ("gamma", "beta") if loader.has("gamma") else ("weight", "bias")  # the first are TensorFlow's names
    return LayerNorm(loader.copy(weight, size), loader.copy(bias, size), eps)
