"""The decoder that every native family is a case of.

Where a family scales its embeddings, the residual stream is kept divided by that scale instead, so the table can serve
as the head too. A norm of the stream gives the same result once its eps is divided by the scale's square, and all that
is added to the stream comes out of a norm, whose weights take the division.
"""

import torch
from torch import Tensor, nn

from tercet_worker.config import LoraWeights
from tercet_worker.distributed.group import ParallelGroup
from tercet_worker.kernels.base import Batch, CacheShape, Kernels, LayerCache, QKNorm
from tercet_worker.layers.linear import Projection
from tercet_worker.layers.parameters import Parameters, Share, check_heads
from tercet_worker.layers.rotary import rotary_table, short_length
from tercet_worker.models.base import CausalModel, WeightSource
from tercet_worker.models.families import SLIDING, Architecture


class _Attention(nn.Module):
    def __init__(self, arch: Architecture, source: Parameters, rotary: Tensor, window: int) -> None:
        super().__init__()
        self.kernels, self.rotary, self.window, self.scale = source.kernels, rotary, window, arch.attention_scale
        q, kv = (Share.of(source.shard, heads, arch.head_size) for heads in (arch.num_heads, arch.num_kv_heads))
        modules = {"qkv_proj": [q, kv, kv]} if arch.fused else {"q_proj": [q], "k_proj": [kv], "v_proj": [kv]}
        self.qkv = Projection.rows(source, modules, arch.hidden_size, arch.qkv_bias)
        self.output = Projection.columns(source, "o_proj", arch.hidden_size, q, arch.output_bias)
        self.norms = None
        if arch.head_norms:
            query, key = (source.norm(name, arch.head_size, arch.norm_offset) for name in ("q_norm", "k_norm"))
            self.norms = QKNorm(query, key, arch.eps)

    def forward(self, x: Tensor, cache: LayerCache, batch: Batch) -> Tensor:
        kernels = self.kernels
        queries = kernels.rope_and_cache(self.qkv.forward(x, batch), self.rotary, cache, batch, self.norms)
        return self.output.forward(kernels.attention(queries, cache, batch, self.scale, self.window), batch)


class _Mlp(nn.Module):
    def __init__(self, arch: Architecture, source: Parameters) -> None:
        super().__init__()
        inner = Share.of(source.shard, arch.intermediate_size)
        modules = {"gate_up_proj": [inner, inner]} if arch.fused else {"gate_proj": [inner], "up_proj": [inner]}
        self.gate_up = Projection.rows(source, modules, arch.hidden_size, arch.mlp_bias, arch.activation)
        self.down = Projection.columns(source, "down_proj", arch.hidden_size, inner, arch.mlp_bias)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        return self.down.forward(self.gate_up.forward(x, batch), batch)


class _Layer(nn.Module):
    def __init__(self, arch: Architecture, source: Parameters, rotary: Tensor, window: int) -> None:
        super().__init__()

        def norm(name: str) -> Tensor:
            return source.norm(f"{name}_layernorm", arch.hidden_size, arch.norm_offset)

        self.kernels, self.shard = source.kernels, source.shard
        self.eps, self.stream_eps = arch.eps, arch.eps / arch.embedding_scale**2
        self.attention = _Attention(arch, source.under("self_attn"), rotary, window)
        self.mlp = _Mlp(arch, source.under("mlp"))
        self.before_attention = norm("input")
        self.before_mlp = norm("pre_feedforward" if arch.output_norms else "post_attention")
        self.after_attention = norm("post_attention") / arch.embedding_scale if arch.output_norms else None
        self.after_mlp = norm("post_feedforward") / arch.embedding_scale if arch.output_norms else None

    def forward(self, x: Tensor, residual: Tensor | None, cache: LayerCache, batch: Batch) -> tuple[Tensor, Tensor]:
        """The stream, coming and going, is `x + residual`: the next norm does the addition."""
        if residual is None:
            x, residual = self.kernels.rms_norm(x, self.before_attention, self.stream_eps), x
        else:
            x, residual = self.kernels.add_rms_norm(x, residual, self.before_attention, self.stream_eps)
        x = self._whole(self.attention(x, cache, batch), self.after_attention)
        x, residual = self.kernels.add_rms_norm(x, residual, self.before_mlp, self.stream_eps)
        return self._whole(self.mlp(x, batch), self.after_mlp), residual

    def _whole(self, part: Tensor, norm: Tensor | None) -> Tensor:
        x = self.shard.all_reduce(part)
        return x if norm is None else self.kernels.rms_norm(x, norm, self.eps)


class Decoder(CausalModel):
    def __init__(
        self,
        arch: Architecture,
        weights: WeightSource,
        kernels: Kernels,
        context_len: int,
        shard: ParallelGroup,
        *,
        head: bool = True,
        int8: bool = False,
    ) -> None:
        """Without its `head` it has no logits, and is only of use to a pooler."""
        super().__init__()
        check_heads(shard, arch.num_heads, arch.num_kv_heads)
        self.arch, self.kernels, self.shard = arch, kernels, shard
        self.vocab_size, self.hidden_size = arch.vocab_size, arch.hidden_size
        self.embedding_scale = arch.embedding_scale
        self.recordable = shard.size == 1
        source = Parameters(weights, kernels, shard, "", int8)
        self._load_vocabulary(source, head)
        if (short := short_length(arch.config)) < context_len:
            self.short_rotary = range(context_len, context_len + short)
        rotary = {kind: self._rotary_table(kind, context_len) for kind in set(arch.layer_types)}
        self.windows = tuple(arch.window if kind == SLIDING else 0 for kind in arch.layer_types)
        self.layers = nn.ModuleList(
            _Layer(arch, source.under(f"{arch.body}layers.{index}"), rotary[kind], self.windows[index])
            for index, kind in enumerate(arch.layer_types)
        )
        self.norm = source.norm(f"{arch.body}norm", arch.hidden_size, arch.norm_offset)
        for suffix in arch.unused:
            weights.discard(suffix)

    def _rotary_table(self, layer_type: str, context_len: int) -> Tensor:
        """The whole context's rows, and then any for short sequences."""
        lengths = context_len, len(self.short_rotary)
        tables = [rotary_table(self.arch.config, self.arch.head_size, length, layer_type) for length in lengths]
        return torch.cat(tables).to(self.kernels.device)

    def _load_vocabulary(self, source: Parameters, head: bool) -> None:
        table = source.take(f"{self.arch.body}embed_tokens.weight", self.vocab_size, self.hidden_size)
        self.embedding = source.matrix(table)
        if not head:
            source.weights.discard("lm_head.weight")
        elif self.arch.tied_head:
            self.head = self.embedding if self.shard.size == 1 else source.vocabulary_rows(table)
            source.weights.discard("lm_head.weight")
        else:
            del table
            self.head = source.vocabulary_rows(source.take("lm_head.weight", self.vocab_size, self.hidden_size))

    def make_adapter_slots(self, count: int, rank: int) -> dict[str, tuple[int, int]]:
        return dict(shape for projection in self._projections() for shape in projection.make_slots(count, rank))

    def load_adapter(self, slot: int, adapter: LoraWeights) -> None:
        for projection in self._projections():
            projection.load(slot, adapter)

    def _projections(self) -> list[Projection]:
        return [module for module in self.layers.modules() if isinstance(module, Projection)]

    def cache_shape(self, block_size: int) -> CacheShape:
        kv_heads = max(self.arch.num_kv_heads // self.shard.size, 1)
        return CacheShape(len(self.layers), kv_heads, self.arch.head_size, block_size)

    def forward(self, batch: Batch, cache: list[LayerCache]) -> Tensor:
        x, residual = self.kernels.embed(self.embedding, batch), None
        for layer, layer_cache in zip(self.layers, cache, strict=True):
            x, residual = layer(x, residual, layer_cache, batch)
        assert residual is not None
        return self.kernels.add_rms_norm(x, residual, self.norm, self.arch.eps / self.embedding_scale**2)[0]

    def logits(self, hidden: Tensor) -> Tensor:
        return self.shard.all_gather(self.kernels.linear(hidden, self.head))[:, : self.vocab_size].float().contiguous()
