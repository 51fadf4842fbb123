"""Dense feed-forward layers."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from torch import Tensor, nn

from tercet_worker.kernels.base import Activation, Batch, Gate
from tercet_worker.kernels.operations.elementwise import ElementwiseOperations
from tercet_worker.layers.linear import ColumnParallelLinear, ReplicatedLinear, RowParallelLinear
from tercet_worker.layers.weights import WeightLoader

_USUAL_MODULES = "gate_proj", "up_proj", "down_proj"


class MLP(nn.Module, ABC):
    """The ranks split the intermediate features."""

    down_proj: RowParallelLinear

    @abstractmethod
    def intermediate(self, x: Tensor, batch: Batch) -> Tensor: ...

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        return self.down_proj.forward(self.intermediate(x, batch), batch)

    def partial(self, x: Tensor, batch: Batch) -> Tensor:
        """This rank's term of `forward`."""
        return self.down_proj.partial(self.intermediate(x, batch), batch)


class GatedMLP(MLP):
    """`down(activation(gate(x)) * up(x))`"""

    def __init__(
        self,
        loader: WeightLoader,
        hidden_size: int,
        intermediate_size: int,
        activation: Gate = "silu",
        *,
        bias: bool = False,
        modules: Sequence[str] = _USUAL_MODULES,  # gate, up and down. If there are two, the first is gate and up
    ) -> None:
        super().__init__()
        *inputs, down = _USUAL_MODULES if loader.has("gate_proj.weight") else modules
        part = loader.group.partition(intermediate_size)
        outputs = dict.fromkeys(inputs, [part] * (2 // len(inputs)))
        self.gate_up_proj = ColumnParallelLinear(loader, outputs, hidden_size, bias, activation)
        self.down_proj = RowParallelLinear(loader, down, part, hidden_size, bias)

    def intermediate(self, x: Tensor, batch: Batch) -> Tensor:
        return self.gate_up_proj.forward(x, batch)


class SquaredReluMLP(MLP):
    """`down(relu(up(x)) ** 2)`"""

    def __init__(self, loader: WeightLoader, hidden_size: int, intermediate_size: int, *, bias: bool = False) -> None:
        super().__init__()
        part, self.elementwise = (
            loader.group.partition(intermediate_size),
            loader.kernels.operations(ElementwiseOperations),
        )
        self.up_proj = ColumnParallelLinear(loader, {"up_proj": [part]}, hidden_size, bias)
        self.down_proj = RowParallelLinear(loader, "down_proj", part, hidden_size, bias)

    def intermediate(self, x: Tensor, batch: Batch) -> Tensor:
        return self.elementwise.multiply(up := self.up_proj.forward(x, batch), up, "relu")


class EncoderMLP(nn.Module):
    """`down(activation(up(x)))`"""

    def __init__(
        self, loader: WeightLoader, up: str, down: str, size: int, intermediate_size: int, activation: Activation
    ) -> None:
        super().__init__()
        self.up_proj = ReplicatedLinear(loader, [up], size, intermediate_size)
        self.down_proj = ReplicatedLinear(loader, [down], intermediate_size, size)
        self.activation = activation

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj.forward(self.up_proj.forward(x, self.activation))
