"""LFM2's mixer: a convolution over the last few tokens, between two gates."""

from torch import Tensor, nn

from tercet_worker.kernels.base import Batch, StateCache
from tercet_worker.kernels.operations.recurrent import RecurrentOperations
from tercet_worker.kv_cache.spec import StateSpec
from tercet_worker.layers.linear import ColumnParallelLinear, RowParallelLinear
from tercet_worker.layers.recurrent.parameters import load_convolution
from tercet_worker.layers.weights import WeightLoader


class ShortConvolution(nn.Module):
    """The ranks split the channels."""

    def __init__(self, loader: WeightLoader, hidden_size: int, width: int, *, bias: bool = False) -> None:
        super().__init__()
        self.operations, channels = loader.kernels.operations(RecurrentOperations), loader.group.partition(hidden_size)
        self.in_proj = ColumnParallelLinear(loader, {"in_proj": [channels] * 3}, hidden_size, bias)
        self.convolution = load_convolution(loader.under("conv"), [channels], width, bias)
        self.out_proj = RowParallelLinear(loader, "out_proj", channels, hidden_size, bias)
        self.cache_spec = StateSpec((self.convolution.state_shape,), (loader.group.shards(channels),))

    def forward(self, x: Tensor, cache: StateCache, batch: Batch) -> Tensor:
        x = self.operations.gated_convolve(self.in_proj.forward(x, batch), self.convolution, cache, batch)
        return self.out_proj.forward(x, batch)
