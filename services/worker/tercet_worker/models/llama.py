"""The Llama architecture."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

from tercet.errors import StartupError
from tercet_worker.kernels.base import Batch, CacheShape, Kernels, LayerCache
from tercet_worker.models.base import CausalModel
from tercet_worker.models.rotary import rotary_table
from tercet_worker.models.weights import Weights


@dataclass(frozen=True)
class _Shape:
    hidden_size: int
    intermediate_size: int
    num_heads: int
    num_kv_heads: int
    head_size: int
    eps: float
    attention_bias: bool
    mlp_bias: bool

    @classmethod
    def read(cls, config: Mapping[str, Any]) -> Self:
        if (activation := config.get("hidden_act", "silu")) != "silu":
            raise StartupError(f"The activation {activation!r} is not supported; choose a model that uses silu.")
        heads = config["num_attention_heads"]
        return cls(
            hidden_size=config["hidden_size"],
            intermediate_size=config["intermediate_size"],
            num_heads=heads,
            num_kv_heads=config.get("num_key_value_heads") or heads,
            head_size=config.get("head_dim") or config["hidden_size"] // heads,
            eps=config.get("rms_norm_eps", 1e-6),
            attention_bias=config.get("attention_bias", False),
            mlp_bias=config.get("mlp_bias", False),
        )


def _norm_weight(kernels: Kernels, weights: Weights, name: str, size: int) -> Tensor:
    return weights.take(f"{name}.weight", size).to(kernels.device, kernels.activation_dtype, copy=True)


class _Layer(nn.Module):
    def __init__(self, kernels: Kernels, weights: Weights, prefix: str, shape: _Shape) -> None:
        super().__init__()

        def stacked(width: int, has_bias: bool, module: str, **heights: int) -> tuple[Tensor, Tensor | None]:
            """Projections of one input, as one matrix."""
            parts = [(f"{prefix}.{module}.{name}", height) for name, height in heights.items()]
            weight = torch.cat([weights.take(f"{name}.weight", height, width) for name, height in parts])
            return weight, torch.cat(
                [weights.take(f"{name}.bias", height) for name, height in parts]
            ) if has_bias else None

        hidden, inner = shape.hidden_size, shape.intermediate_size
        q, kv = shape.num_heads * shape.head_size, shape.num_kv_heads * shape.head_size
        self.kernels, self.eps, self.scale = kernels, shape.eps, shape.head_size**-0.5
        self.attention_norm = _norm_weight(kernels, weights, f"{prefix}.input_layernorm", hidden)
        self.qkv = kernels.matrix(*stacked(hidden, shape.attention_bias, "self_attn", q_proj=q, k_proj=kv, v_proj=kv))
        self.output = kernels.matrix(*stacked(q, shape.attention_bias, "self_attn", o_proj=hidden))
        self.mlp_norm = _norm_weight(kernels, weights, f"{prefix}.post_attention_layernorm", hidden)
        self.gate_up = kernels.gated_matrix(*stacked(hidden, shape.mlp_bias, "mlp", gate_proj=inner, up_proj=inner))
        self.down = kernels.matrix(*stacked(inner, shape.mlp_bias, "mlp", down_proj=hidden))

    def forward(self, x: Tensor, rotary: Tensor, cache: LayerCache, batch: Batch) -> Tensor:
        kernels = self.kernels
        qkv = kernels.linear(kernels.norm(x, self.attention_norm, self.eps), self.qkv)
        queries = kernels.rotate_and_cache(qkv, rotary, cache, batch)
        x = kernels.linear(kernels.attention(queries, cache, batch, self.scale), self.output, residual=x)
        gated = kernels.gated_linear(kernels.norm(x, self.mlp_norm, self.eps), self.gate_up)
        return kernels.linear(gated, self.down, residual=x)


class Llama(CausalModel):
    def __init__(self, config: Mapping[str, Any], weights: Weights, kernels: Kernels, context_len: int) -> None:
        super().__init__()
        self.kernels, self.vocab_size, self.hidden_size = kernels, config["vocab_size"], config["hidden_size"]
        self._shape = shape = _Shape.read(config)
        self.rotary = rotary_table(config, shape.head_size, context_len).to(kernels.device)
        self.embedding = kernels.matrix(weights.take("model.embed_tokens.weight", self.vocab_size, shape.hidden_size))
        if config.get("tie_word_embeddings", False):
            self.head = self.embedding
            weights.discard("lm_head.weight")
        else:
            self.head = kernels.matrix(weights.take("lm_head.weight", self.vocab_size, shape.hidden_size))
        self.layers = nn.ModuleList(
            _Layer(kernels, weights, f"model.layers.{index}", shape) for index in range(config["num_hidden_layers"])
        )
        self.norm = _norm_weight(kernels, weights, "model.norm", shape.hidden_size)
        weights.discard("rotary_emb.inv_freq")  # old checkpoints store what the configuration implies

    def cache_shape(self, block_size: int) -> CacheShape:
        return CacheShape(len(self.layers), self._shape.num_kv_heads, self._shape.head_size, block_size)

    def forward(self, batch: Batch, cache: list[LayerCache]) -> Tensor:
        x = self.kernels.embed(self.embedding, batch)
        for layer, layer_cache in zip(self.layers, cache, strict=True):
            x = layer(x, self.rotary, layer_cache, batch)
        return self.kernels.norm(x, self.norm, self._shape.eps)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.kernels.linear(hidden, self.head).float()
