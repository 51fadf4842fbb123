"""Granite: Llama with multipliers of the embeddings, of attention's scores, of each layer's results and of the logits.

Here the residual stream is kept divided by the layers' multiplier, so that their results join it as they are. A norm of
the stream gives the same result once its eps is divided by that multiplier's square.
"""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from tercet.model.config import ModelConfig
from tercet_worker.layers.attention import Attention
from tercet_worker.layers.decoder_layer import DecoderLayer, FeedForward
from tercet_worker.layers.mlp import GatedMLP
from tercet_worker.layers.norm import RMSNorm
from tercet_worker.layers.rotary import FULL
from tercet_worker.layers.weights import WeightLoader
from tercet_worker.models.decoder import Decoder


class Granite(Decoder):
    defaults = dict.fromkeys(
        ("embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling"), 1
    )

    @classmethod
    def supports(cls, hf_config: Mapping[str, Any]) -> bool:
        return super().supports(hf_config) and cls.with_defaults(hf_config)["residual_multiplier"] > 0

    def __init__(self, model: ModelConfig, loader: WeightLoader) -> None:
        config = self.with_defaults(model.hf_config)
        self.stream_scale = float(config["residual_multiplier"])
        self.embedding_multiplier = config["embedding_multiplier"] / self.stream_scale
        super().__init__(model, loader)

    def build_norm(self, loader: WeightLoader) -> RMSNorm:
        return RMSNorm(loader, self.hidden_size, self.eps / self.config["residual_multiplier"] ** 2)

    def build_layer(self, loader: WeightLoader, index: int) -> DecoderLayer:
        return DecoderLayer(
            self.build_norm(loader.under("input_layernorm")),
            self.build_attention(loader.under("self_attn"), self.rotary[FULL]),
            self.build_norm(loader.under("post_attention_layernorm")),
            self.build_feed_forward(loader),
        )

    def build_attention(self, loader: WeightLoader, rotary: Tensor | None) -> Attention:
        bias, scale = self.config.get("attention_bias", False), float(self.config["attention_multiplier"])
        return Attention(loader, self.hidden_size, self.heads, rotary, scale=scale, qkv_bias=bias, output_bias=bias)

    def build_feed_forward(self, loader: WeightLoader) -> FeedForward:
        """`loader` holds the whole layer's tensors."""
        size, bias = self.config["intermediate_size"], self.config.get("mlp_bias", False)
        return GatedMLP(loader.under("mlp"), self.hidden_size, size, bias=bias)

    def finish_logits(self, logits: Tensor) -> Tensor:
        return logits.div_(self.config["logits_scaling"])
