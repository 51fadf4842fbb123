"""Attention over the paged cache."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from tercet.runtime.errors import StartupError
from tercet_worker.distributed.group import Partition
from tercet_worker.kernels.base import AttentionParams, Batch, LayerCache, QKNorm
from tercet_worker.kernels.operations.elementwise import Columns, ElementwiseOperations, Normalized, columns_of
from tercet_worker.kv_cache.spec import FullAttentionSpec, SlidingWindowSpec
from tercet_worker.layers.cache_scales import load_cache_scales
from tercet_worker.layers.linear import ColumnParallelLinear, Outputs, ReplicatedLinear, RowParallelLinear, Selection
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
        rotary: Tensor | None,  # it may be narrower than a head
        *,
        input_size: int | None = None,  # if it is not `hidden_size`
        window: int = 0,
        sees_ahead: bool = False,  # an image's rows see each other
        scale: float | None = None,
        qkv_bias: bool = False,
        output_bias: bool = False,
        qk_norms: Sequence[RMSNorm] = (),  # of each query head and of each key head
        joint_norms: Sequence[RMSNorm] = (),  # of all the query heads together, and of all the key heads
        value_norm_eps: float | None = None,  # each value head is normalized, with no weights
        query_scales: Tensor | None = None,  # float32, one for each position
        sinks: bool = False,  # the checkpoint has `sinks`: see `AttentionParams`
        gated: bool = False,  # each head of q_proj is a query and a gate, whose sigmoid multiplies the head's result
        fused: bool = False,  # the checkpoint has one qkv_proj
        keys_as_values: bool = False,  # it has no v_proj
        output_name: str = "o_proj",
    ) -> None:
        super().__init__()
        heads.check_divisible(loader.group.size)
        self.kernels, self.group, size = loader.kernels, loader.group, heads.head_size
        self.rotary = torch.empty(0, 0, device=self.kernels.device) if rotary is None else rotary
        q, kv = (loader.group.partition(count, size) for count in (heads.num_heads, heads.num_kv_heads))
        own_sinks = loader.copy("sinks", heads.num_heads)[q.start // size : q.stop // size].clone() if sinks else None
        scale, cache_scales = size**-0.5 if scale is None else scale, load_cache_scales(loader, heads.num_kv_heads)
        self.params = AttentionParams(scale, window, own_sinks, sees_ahead=sees_ahead, cache_scales=cache_scales)

        values: Outputs = {} if keys_as_values else {"v_proj": [kv]}
        separate: Outputs = {"q_proj": _gates_then_queries(q, size) if gated else [q], "k_proj": [kv], **values}
        self.qkv_proj = ColumnParallelLinear(
            loader, {"qkv_proj": [q, kv, kv]} if fused else separate, input_size or hidden_size, qkv_bias
        )
        self.o_proj = RowParallelLinear(loader, output_name, q, hidden_size, output_bias)
        self.qk_norm = QKNorm(qk_norms[0].weight, qk_norms[1].weight, qk_norms[0].eps) if qk_norms else None
        shape, shards = ((kv.stop - kv.start) // size, size), self.group.shards(self.group.partition(heads[1]))
        self.cache_spec = (
            SlidingWindowSpec(*shape, window, shards=shards) if window else FullAttentionSpec(*shape, shards=shards)
        )

        self._query_width, self._key_width = q.stop - q.start, kv.stop - kv.start
        self._gated, self._keys_as_values, self._query_scales = gated, keys_as_values, query_scales
        self._joint_norms = [
            (norm.weight[part.start : part.stop].repeat(self.group.size), norm.eps)
            for norm, part in zip(joint_norms, (q, kv), strict=False)
        ]
        self._value_norm = None
        if value_norm_eps is not None:
            self._value_norm = torch.ones(size, device=self.kernels.device), float(value_norm_eps)
        self._rearranges = bool(gated or keys_as_values or joint_norms or self._value_norm)
        if self._rearranges or query_scales is not None:
            self.elementwise = self.kernels.operations(ElementwiseOperations)

    def forward(self, x: Tensor, cache: LayerCache, batch: Batch) -> Tensor:
        projected = self.qkv_proj.forward(x, batch)
        x = self._rotate_and_cache(projected, cache, batch)
        if self._query_scales is not None:
            x = self.elementwise.scale_by_position(x, self._query_scales, batch)
        x = self.kernels.attention(x, cache, batch, self.params)
        if self._gated:
            x = self.elementwise.multiply(x, Columns(projected, 0, self._query_width), "sigmoid")
        return self.o_proj.forward(x, batch)

    def write_cache(self, x: Tensor, cache: LayerCache, batch: Batch) -> Tensor:
        """For rows whose own result is not needed. Returns the queries."""
        return self._rotate_and_cache(self.qkv_proj.forward(x, batch), cache, batch)

    def _rotate_and_cache(self, projected: Tensor, cache: LayerCache, batch: Batch) -> Tensor:
        qkv = self._rearrange(projected) if self._rearranges else projected
        return self.kernels.rope_and_cache(qkv, self.rotary, cache, batch, self.qk_norm, self.params.cache_scales)

    def _rearrange(self, projected: Tensor) -> Tensor:
        """Into the queries, keys and values that `rope_and_cache` takes."""
        q, kv = self._query_width, self._key_width
        first = q if self._gated else 0
        parts: list[Columns | Normalized] = [Columns(projected, first, q + kv)]
        if self._joint_norms:
            both = Columns(projected, first, q), Columns(projected, first + q, kv)
            parts = [self._normalize_jointly(own, *norm) for own, norm in zip(both, self._joint_norms, strict=True)]
        values = Columns(projected, first + q + (0 if self._keys_as_values else kv), kv)
        return self.elementwise.join([*parts, Normalized(values, *self._value_norm) if self._value_norm else values])

    def _normalize_jointly(self, own: Columns, weight: Tensor, eps: float) -> Columns | Normalized:
        """Where ranks hold the same key head, every head is gathered equally often, which leaves the mean as it is."""
        if self.group.size == 1:
            return Normalized(own, weight, eps)
        normalized, _ = self.kernels.rms_norm(self.group.all_gather(own.values), weight, eps)
        return Columns(normalized, self.group.rank * own.width, own.width)


def _gates_then_queries(queries: Partition, head_size: int) -> Selection:
    rows = torch.arange(2 * queries.start, 2 * queries.stop).view(-1, 2, head_size)
    return Selection(2 * queries.total, rows.flip(1).transpose(0, 1).flatten())


class SharedCacheAttention(nn.Module):
    """Its queries attend to the keys and values of an earlier layer. It turns whole heads."""

    cache_spec = None

    def __init__(
        self, loader: WeightLoader, hidden_size: int, heads: Heads, source: Attention, query_norm: RMSNorm, bias: bool
    ) -> None:
        super().__init__()
        self.kernels, self.elementwise = loader.kernels, loader.kernels.operations(ElementwiseOperations)
        self.rotary, self.params, self.query_norm = source.rotary, source.params, query_norm
        assert self.rotary.shape[1] == heads.head_size
        queries = loader.group.partition(heads.num_heads, heads.head_size)
        self.q_proj = ColumnParallelLinear(loader, {"q_proj": [queries]}, hidden_size, bias)
        self.o_proj = RowParallelLinear(loader, "o_proj", queries, hidden_size, bias)

    def forward(self, x: Tensor, cache: LayerCache, batch: Batch) -> Tensor:
        x = self.q_proj.forward(x, batch)
        x = self.elementwise.join([Normalized(columns_of(x), self.query_norm.weight, self.query_norm.eps)])
        x = self.elementwise.rotate(x, self.rotary, batch)
        return self.o_proj.forward(self.kernels.attention(x, cache, batch, self.params), batch)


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
