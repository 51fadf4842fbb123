"""Attention over the paged cache."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from tercet.runtime.errors import StartupError
from tercet_worker.kernels.base import AttentionParams, Batch, LayerCache, QKNorm
from tercet_worker.kv_cache.spec import FullAttentionSpec
from tercet_worker.layers.linear import ColumnParallelLinear, ReplicatedLinear, RowParallelLinear
from tercet_worker.layers.norm import RMSNorm
from tercet_worker.layers.weights import WeightLoader


class Heads(NamedTuple):
    """Of all the ranks together."""

    num_heads: int
    num_kv_heads: int
    head_size: int

    def check_divisible(self, num_ranks: int) -> None:
        heads, kv_heads, _ = self
        sizes = [n for n in range(1, heads + 1) if heads % n == 0 and (kv_heads % n == 0 or n % kv_heads == 0)]
        if num_ranks not in sizes:
            raise StartupError(
                f"The model's {heads} heads and {kv_heads} key-value heads do not divide among {num_ranks} ranks; "
                f"set --tensor-parallel-size to one of: {', '.join(map(str, sizes))}."
            )


class Attention(nn.Module):
    """Causal attention with grouped queries and rotary positions. The ranks split the heads."""

    def __init__(
        self,
        loader: WeightLoader,
        hidden_size: int,
        heads: Heads,
        rotary: Tensor,
        *,
        window: int = 0,
        scale: float | None = None,
        qkv_bias: bool = False,
        output_bias: bool = False,
        qk_norms: Sequence[RMSNorm] = (),  # of each query head and of each key head
        fused: bool = False,  # the checkpoint has one qkv_proj
    ) -> None:
        super().__init__()
        heads.check_divisible(loader.group.size)
        self.kernels, self.rotary, self.window = loader.kernels, rotary, window
        self.params = AttentionParams(heads.head_size**-0.5 if scale is None else scale, window)
        q, kv = (loader.group.partition(count, heads.head_size) for count in (heads.num_heads, heads.num_kv_heads))
        outputs = {"qkv_proj": [q, kv, kv]} if fused else {"q_proj": [q], "k_proj": [kv], "v_proj": [kv]}
        self.qkv_proj = ColumnParallelLinear(loader, outputs, hidden_size, qkv_bias)
        self.o_proj = RowParallelLinear(loader, "o_proj", q, hidden_size, output_bias)
        self.qk_norm = QKNorm(qk_norms[0].weight, qk_norms[1].weight, qk_norms[0].eps) if qk_norms else None
        self.cache_spec = FullAttentionSpec((kv.stop - kv.start) // heads.head_size, heads.head_size)

    def forward(self, x: Tensor, cache: LayerCache, batch: Batch) -> Tensor:
        queries = self.kernels.rope_and_cache(self.qkv_proj.forward(x, batch), self.rotary, cache, batch, self.qk_norm)
        return self.o_proj.forward(self.kernels.attention(queries, cache, batch, self.params), batch)


class EncoderAttention(nn.Module):
    """Every token sees its whole sequence, which must be in one step. So all layers can use one layer's cache."""

    def __init__(
        self, loader: WeightLoader, qkv: Sequence[str], output: str, size: int, num_heads: int, max_len: int
    ) -> None:
        super().__init__()
        self.kernels, self.params = loader.kernels, AttentionParams((size // num_heads) ** -0.5, causal=False)
        self.qkv_proj = ReplicatedLinear(loader, qkv, size, size)
        self.o_proj = ReplicatedLinear(loader, [output], size, size)
        self.no_rotary = torch.empty(max_len, 0, device=loader.kernels.device)
        self.cache_spec = FullAttentionSpec(num_heads, size // num_heads)

    def forward(self, x: Tensor, cache: LayerCache, batch: Batch) -> Tensor:
        queries = self.kernels.rope_and_cache(self.qkv_proj.forward(x), self.no_rotary, cache, batch)
        return self.o_proj.forward(self.kernels.attention(queries, cache, batch, self.params))
