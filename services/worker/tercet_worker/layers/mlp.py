"""Dense feed-forward layers."""

from torch import Tensor, nn

from tercet_worker.kernels.base import Activation, Batch, Gate
from tercet_worker.layers.linear import ColumnParallelLinear, ReplicatedLinear, RowParallelLinear
from tercet_worker.layers.weights import WeightLoader


class GatedMLP(nn.Module):
    """`down(activation(gate(x)) * up(x))`. The ranks split the intermediate features."""

    def __init__(
        self,
        loader: WeightLoader,
        hidden_size: int,
        intermediate_size: int,
        activation: Gate = "silu",
        *,
        bias: bool = False,
        fused: bool = False,  # the checkpoint has one gate_up_proj
    ) -> None:
        super().__init__()
        part = loader.group.partition(intermediate_size)
        outputs = {"gate_up_proj": [part, part]} if fused else {"gate_proj": [part], "up_proj": [part]}
        self.gate_up_proj = ColumnParallelLinear(loader, outputs, hidden_size, bias, activation)
        self.down_proj = RowParallelLinear(loader, "down_proj", part, hidden_size, bias)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        return self.down_proj.forward(self.gate_up_proj.forward(x, batch), batch)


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
