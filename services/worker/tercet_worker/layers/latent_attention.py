"""Multi-head latent attention, and the indexer with which a token attends to only some of those before it."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from tercet_worker.distributed.group import SINGLE_RANK
from tercet_worker.kernels.base import Batch, LatentCache
from tercet_worker.kernels.operations.latent import LatentNorms, LatentOperations, Rotation
from tercet_worker.kernels.quantized_weight import widen
from tercet_worker.kv_cache.spec import LatentSpec
from tercet_worker.layers.attention import Heads
from tercet_worker.layers.cache_scales import load_latent_scale
from tercet_worker.layers.linear import ColumnParallelLinear, RowParallelLinear, UnsplitLinear
from tercet_worker.layers.norm import load_layer_norm
from tercet_worker.layers.weights import WeightLoader

__all__ = ["ChosenKeys", "Indexer", "LatentAttention", "LatentSizes", "Rotation"]
_EPS = 1e-6
"""Of the norms within these layers, which transformers does not take from the configuration."""


class LatentSizes(NamedTuple):
    """Under config.json's names."""

    hidden_size: int
    num_attention_heads: int
    q_lora_rank: int  # 0 if the queries are not compressed
    kv_lora_rank: int
    qk_nope_head_dim: int
    qk_rope_head_dim: int
    v_head_dim: int


@dataclass
class ChosenKeys:
    """What the last indexer chose in this step. A model's layers share one, so only one choice takes up memory."""

    positions: Tensor | None = None


class Indexer(nn.Module):
    """Every rank holds all of it, so all choose alike. It is small, and --quantization leaves it unrounded."""

    def __init__(
        self, loader: WeightLoader, sizes: LatentSizes, num_heads: int, head_size: int, top_k: int, rotation: Rotation
    ) -> None:
        super().__init__()
        self.operations, self.rotation = loader.kernels.operations(LatentOperations), rotation
        self.head_size, self.top_k = head_size, min(top_k, len(rotation.table))
        loader, whole = replace(loader, rounding=None), SINGLE_RANK.partition
        self.query_proj = UnsplitLinear(loader, "wq_b", sizes.q_lora_rank, num_heads * head_size)
        outputs = {"wk": [whole(head_size)], "weights_proj": [whole(num_heads)]}
        self.key_proj = ColumnParallelLinear(loader, outputs, sizes.hidden_size, bias=False)
        self.key_norm = load_layer_norm(loader.under("k_norm"), head_size, _EPS)

    def forward(self, x: Tensor, compressed_queries: Tensor, cache: LatentCache, batch: Batch) -> Tensor:
        """The models scale the scores by constants, which would change no choice."""
        queries, keys = self.query_proj.forward(compressed_queries, batch), self.key_proj.forward(x, batch)
        return self.operations.choose_keys(queries, keys, self.key_norm, self.rotation, cache, batch, self.top_k)


class LatentAttention(nn.Module):
    """The ranks split the heads, and each caches all the latents.

    `kv_b_proj` is never applied as it is saved, but as two matrices for each head, of which one is transposed. So it is
    held in the model's dtype even if the rest is quantized, and takes no adapter.
    """

    def __init__(
        self,
        loader: WeightLoader,
        sizes: LatentSizes,
        rotation: Rotation,
        scale: float,
        *,
        bias: bool = False,
        indexer: Indexer | None = None,
        chosen: ChosenKeys | None = None,  # with no indexer of its own, it sees the keys that an earlier one left here
    ) -> None:
        super().__init__()
        hidden_size, heads, query_size, self.size, plain, rotary, value_size = sizes
        Heads(heads, heads, value_size).check_divisible(loader.group.size)
        self.operations, self.rotation, self.scale = loader.kernels.operations(LatentOperations), rotation, scale
        self.indexer, self.chosen, self.cache_scale = indexer, chosen or ChosenKeys(), load_latent_scale(loader)
        self.cache_spec = LatentSpec(self.size + rotary, indexer.head_size if indexer else 0)

        split, whole = loader.group.partition, SINGLE_RANK.partition
        outputs = {"q_a_proj": [whole(query_size)]} if query_size else {}
        outputs["kv_a_proj_with_mqa"] = [whole(self.size + rotary)]
        self.down_proj = ColumnParallelLinear(loader, outputs, hidden_size, bias)
        outputs = {"q_b_proj" if query_size else "q_proj": [split(heads, plain + rotary)]}
        self.query_proj = ColumnParallelLinear(loader, outputs, query_size or hidden_size, bias=False)
        self.o_proj = RowParallelLinear(loader, "o_proj", split(heads, value_size), hidden_size, bias)

        latent_weight = loader.copy("kv_a_layernorm.weight", self.size)
        query_weight = loader.copy("q_a_layernorm.weight", query_size) if query_size else latent_weight[:0]
        self.norms, self.compresses_queries = LatentNorms(query_weight, latent_weight, _EPS), bool(query_size)
        weight = replace(loader, rounding=None).take_weight("kv_b_proj.weight", heads * (plain + value_size), self.size)
        start, stop, _ = split(heads, plain + value_size)
        key_up, value_up = (
            widen(weight[start:stop], torch.float32).unflatten(0, (-1, plain + value_size)).tensor_split([plain], 1)
        )
        self.key_up, self.value_up = self.operations.head_matrices(key_up.mT), self.operations.head_matrices(value_up)

    def write_cache(self, x: Tensor, cache: LatentCache, batch: Batch) -> Tensor:
        """All that rows need whose own result is not needed. Returns the compressed queries."""
        down = self.down_proj.forward(x, batch)
        compressed = self.operations.cache_latents(down, self.norms, self.rotation, cache, batch, self.cache_scale)
        if self.indexer:
            self.chosen.positions = self.indexer.forward(x, compressed, cache, batch)
        return compressed

    def forward(self, x: Tensor, cache: LatentCache, batch: Batch) -> Tensor:
        operations, rotation, compressed = self.operations, self.rotation, self.write_cache(x, cache, batch)
        x = self.query_proj.forward(compressed if self.compresses_queries else x, batch)
        x = operations.absorb(x, self.key_up, rotation, batch)
        x = operations.attend(x, cache, batch, self.scale, self.size, self.chosen.positions, self.cache_scale)
        return self.o_proj.forward(operations.expand(x, self.value_up), batch)
