"""LFM2: gated short convolutions, and attention in a few layers."""

from collections.abc import Mapping
from typing import Any

from tercet_worker.layers.attention import Attention
from tercet_worker.layers.decoder_layer import DecoderLayer
from tercet_worker.layers.mlp import GatedMLP
from tercet_worker.layers.norm import RMSNorm
from tercet_worker.layers.recurrent.short_convolution import ShortConvolution
from tercet_worker.layers.rotary import FULL
from tercet_worker.layers.weights import WeightLoader
from tercet_worker.models.decoder import Decoder
from tercet_worker.models.hybrid.base import with_layer_types

_CONV = "conv"
_OWN_KEYS = {"norm_eps": "rms_norm_eps", "tie_embedding": "tie_word_embeddings", "block_ff_dim": "intermediate_size"}


class Lfm2(Decoder):
    defaults = {
        "num_key_value_heads": 8,
        "norm_eps": 1e-5,
        "rope_theta": 1e6,
        "tie_word_embeddings": True,
        "conv_bias": False,
        "conv_L_cache": 3,
        "block_auto_adjust_ff_dim": True,
        "block_ffn_dim_multiplier": 1.0,
        "block_multiple_of": 256,
    }
    requires = {}  # transformers does not read hidden_act
    layer_types = FULL, _CONV
    final_norm_name = "embedding_norm"

    @classmethod
    def with_defaults(cls, hf_config: Mapping[str, Any]) -> dict[str, Any]:
        config = {**cls.defaults, **hf_config}
        config = super().with_defaults(config | {key: config[own] for own, key in _OWN_KEYS.items() if own in config})
        attending, indices = config.get("full_attn_idxs"), range(config.get("num_hidden_layers") or 0)
        return with_layer_types(config, (FULL if attending is None or i in attending else _CONV for i in indices))

    def build_layer(self, loader: WeightLoader, index: int) -> DecoderLayer:
        attends = self.config["layer_types"][index] == FULL
        return DecoderLayer(
            self.build_norm(loader.under("operator_norm")),
            self.build_attention(loader.under("self_attn")) if attends else self.build_convolution(loader),
            self.build_norm(loader.under("ffn_norm")),
            GatedMLP(loader.under("feed_forward"), self.hidden_size, self.mlp_size(), modules=("w1", "w3", "w2")),
        )

    def build_attention(self, loader: WeightLoader) -> Attention:
        norms = [RMSNorm(loader.under(f"{part}_layernorm"), self.heads.head_size, self.eps) for part in "qk"]
        rotary = self.rotary[FULL]
        return Attention(loader, self.hidden_size, self.heads, rotary, qk_norms=norms, output_name="out_proj")

    def build_convolution(self, layer: WeightLoader) -> ShortConvolution:
        config = self.config
        return ShortConvolution(layer.under("conv"), self.hidden_size, config["conv_L_cache"], bias=config["conv_bias"])

    def mlp_size(self) -> int:
        size: int = self.config["intermediate_size"]
        if not self.config["block_auto_adjust_ff_dim"]:
            return size
        size = 2 * size // 3
        if (multiplier := self.config["block_ffn_dim_multiplier"]) is not None:
            size = int(multiplier * size)
            size += -size % self.config["block_multiple_of"]
        return size
