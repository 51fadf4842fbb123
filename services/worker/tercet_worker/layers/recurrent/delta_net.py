"""The gated delta net of Qwen3-Next and Qwen3.5."""

import torch
from torch import Tensor, nn

from tercet_worker.distributed.group import Partition
from tercet_worker.kernels.base import Batch, StateCache
from tercet_worker.kernels.operations.recurrent import GatedNorm, RecurrentOperations
from tercet_worker.layers.linear import ColumnParallelLinear, Outputs, RowParallelLinear, Selection
from tercet_worker.layers.recurrent.parameters import RecurrentHeads, load_convolution, load_recurrence, state_spec
from tercet_worker.layers.weights import WeightLoader


class GatedDeltaNet(nn.Module):
    """One product gives the queries, keys, values, gates, betas and steps. The ranks split the heads."""

    def __init__(
        self,
        loader: WeightLoader,
        hidden_size: int,
        heads: RecurrentHeads,
        convolution_width: int,
        eps: float,
        *,
        interleaved: bool = False,  # the checkpoint has in_proj_qkvz and in_proj_ba, each key head's rows together
    ) -> None:
        super().__init__()
        self.operations = loader.kernels.operations(RecurrentOperations)
        keys, values, own = heads.partitions(loader.group)
        qkv = [keys, keys, values]
        outputs: Outputs = {"in_proj_qkv": qkv, "in_proj_z": [values], "in_proj_b": [own], "in_proj_a": [own]}
        if interleaved:
            fused = {"in_proj_qkvz": [*qkv, values], "in_proj_ba": [own, own]}
            outputs = {module: _deinterleave(parts, heads.num_key_heads) for module, parts in fused.items()}
        self.in_proj = ColumnParallelLinear(loader, outputs, hidden_size, bias=False)
        self.convolution = load_convolution(loader.under("conv1d"), qkv, convolution_width, bias=False)
        self.recurrence = load_recurrence(loader, heads)
        weight = loader.copy("norm.weight", heads.value_size).repeat(self.recurrence.num_heads)
        self.norm = GatedNorm(weight, heads.value_size, float(eps), gate_first=False)
        self.out_proj = RowParallelLinear(loader, "out_proj", values, hidden_size, bias=False)
        self.cache_spec = state_spec(loader.group, self.convolution, qkv, self.recurrence)

    def forward(self, x: Tensor, cache: StateCache, batch: Batch) -> Tensor:
        projected = self.in_proj.forward(x, batch)
        qkv = self.operations.convolve(projected, 0, self.convolution, cache, batch)
        x = self.operations.delta_rule(qkv, projected, self.recurrence, cache, batch)
        x = self.operations.gated_norm(x, projected, len(self.convolution.bias), self.norm)
        return self.out_proj.forward(x, batch)


def _deinterleave(parts: list[Partition], num_key_heads: int) -> Selection:
    total = sum(part.total for part in parts)
    pieces = torch.arange(total).view(num_key_heads, -1).split([part.total // num_key_heads for part in parts], dim=1)
    own = [piece.flatten()[part.start : part.stop] for piece, part in zip(pieces, parts, strict=True)]
    return Selection(total, torch.cat(own))
