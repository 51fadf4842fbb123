"""Gemma 4: wider heads in the full layers, last layers that share earlier ones' caches, and a cap on the logits."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from tercet.model.config import ModelConfig
from tercet_worker.kernels.base import Batch, Cache
from tercet_worker.layers.attention import Attention, Heads, SharedCacheAttention
from tercet_worker.layers.gemma4 import Gemma4Layer, PerLayerInputs
from tercet_worker.layers.norm import RMSNorm
from tercet_worker.layers.rotary import FULL
from tercet_worker.layers.weights import WeightLoader
from tercet_worker.models.decoder import Decoder
from tercet_worker.models.dense import gemma4_config


class Gemma4(Decoder):
    defaults, default_rope = gemma4_config.DEFAULTS, gemma4_config.ROPE
    requires = {"hidden_activation": "gelu_pytorch_tanh"}
    features = "final_logit_softcapping", "use_bidirectional_attention", "per_layer_config"

    @classmethod
    def with_defaults(cls, hf_config: Mapping[str, Any]) -> dict[str, Any]:
        return gemma4_config.complete(super().with_defaults(hf_config))

    @classmethod
    def supports(cls, hf_config: Mapping[str, Any]) -> bool:
        return super().supports(hf_config) and gemma4_config.is_regular(cls.with_defaults(hf_config))

    def __init__(self, model: ModelConfig, loader: WeightLoader) -> None:
        config = self.with_defaults(model.hf_config)
        self.embedding_multiplier = self.embedding_scale = config["hidden_size"] ** 0.5
        self.takes_embeds = not config["hidden_size_per_layer_input"]
        self._sources, self._latest = gemma4_config.cache_sources(config), dict[str, Attention]()
        super().__init__(model, loader)
        self.per_layer_inputs = None if self.takes_embeds else PerLayerInputs(loader.under(self.body), config)

    def cache_source(self, index: int) -> int:
        return self._sources[index]

    def can_start_stage(self, index: int) -> bool:
        return self.takes_embeds and min(self._sources[index:]) >= index

    def build_layer(self, loader: WeightLoader, index: int) -> Gemma4Layer:
        shares = self._sources[index] != index
        attention = self.build_attention(loader.under("self_attn"), self.config["layer_types"][index], shares)
        return Gemma4Layer(loader, self.config, index, attention, wide=shares and self.config["use_double_wide_mlp"])

    def build_attention(self, loader: WeightLoader, kind: str, shares: bool) -> Attention | SharedCacheAttention:
        config, heads, bias = self.config, self.heads, self.config["attention_bias"]
        if kind == FULL:
            heads = Heads(heads.num_heads, config["num_global_key_value_heads"], config["global_head_dim"])
        query_norm = RMSNorm(loader.under("q_norm"), heads.head_size, self.eps)
        if shares:  # published checkpoints hold tensors that such a layer never reads
            unread = [f"{name}.{part}" for name in ("k_proj", "v_proj", "k_norm") for part in ("weight", "bias")]
            loader.weights.discard(*(loader.prefix + name for name in unread))
            return SharedCacheAttention(loader, self.hidden_size, heads, self._latest[kind], query_norm, bias)
        self._latest[kind] = Attention(
            loader,
            self.hidden_size,
            heads,
            self.rotary.for_heads(kind, heads.head_size),
            window=self.window(kind),
            sees_ahead=kind != FULL,
            scale=1.0,
            qkv_bias=bias,
            output_bias=bias,
            qk_norms=[query_norm, RMSNorm(loader.under("k_norm"), heads.head_size, self.eps)],
            value_norm_eps=self.eps,
            keys_as_values=kind == FULL and config["attention_k_eq_v"],
        )
        return self._latest[kind]

    def streams(self, batch: Batch, cache: list[Cache]) -> Iterator[tuple[Tensor, Tensor | None]]:
        x = self.embed(batch)
        inputs = self.per_layer_inputs.forward(x, batch) if self.per_layer_inputs else None
        for layer, layer_cache in zip(self.layers, self.layer_caches(cache), strict=True):
            assert isinstance(layer, Gemma4Layer)
            yield x, None
            x, residual = layer.forward(x, None, layer_cache, batch)
            assert residual is not None
            x = layer.finish(x, residual, inputs, batch)
        yield x, None

    def finish_logits(self, logits: Tensor) -> Tensor:
        cap = self.config.get("final_logit_softcapping")
        return logits.div_(cap).tanh_().mul_(cap) if cap else logits
