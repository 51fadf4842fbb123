"""Qwen3.5: gated delta nets, and attention with a gate in every fourth layer."""

from collections.abc import Mapping
from typing import Any, ClassVar

from tercet_worker.layers.attention import Attention
from tercet_worker.layers.decoder_layer import DecoderLayer, FeedForward
from tercet_worker.layers.mlp import GatedMLP
from tercet_worker.layers.norm import RMSNorm
from tercet_worker.layers.recurrent.delta_net import GatedDeltaNet
from tercet_worker.layers.recurrent.parameters import RecurrentHeads
from tercet_worker.layers.rotary import FULL
from tercet_worker.layers.weights import WeightLoader
from tercet_worker.models.decoder import Decoder
from tercet_worker.models.hybrid.base import LINEAR, with_layer_types
from tercet_worker.models.tensor_names import PredictionNames

_LINEAR_HEADS = {
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}


class Qwen35(Decoder):
    defaults: ClassVar[dict[str, Any]] = _LINEAR_HEADS | {
        "num_key_value_heads": 4,
        "head_dim": 256,
        "partial_rotary_factor": 0.25,
        "full_attention_interval": 4,
        "linear_conv_kernel_dim": 4,
    }
    requires = {"hidden_act": "silu", "attn_output_gate": True}
    layer_types = FULL, LINEAR
    partial_rotary, mrope_sections = True, (11, 11, 10)
    interleaved: ClassVar[bool] = False
    """As for `GatedDeltaNet`."""

    @classmethod
    def with_defaults(cls, hf_config: Mapping[str, Any]) -> dict[str, Any]:
        config = super().with_defaults(hf_config)
        numbers = range(1, (config.get("num_hidden_layers") or 0) + 1)
        return with_layer_types(config, (LINEAR if n % config["full_attention_interval"] else FULL for n in numbers))

    @classmethod
    def supports(cls, hf_config: Mapping[str, Any]) -> bool:
        return super().supports(hf_config) and hf_config.get("output_gate_type") in (None, "silu", "swish")

    def build_norm(self, loader: WeightLoader) -> RMSNorm:
        return RMSNorm(loader, self.hidden_size, self.eps, offset=1.0)

    @classmethod
    def prediction_names(cls, config: Mapping[str, Any]) -> PredictionNames:
        norms = "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden"
        return PredictionNames(*norms, "mtp.fc", "mtp.norm", ("mtp.layers.0",))

    def build_layer(self, loader: WeightLoader, index: int) -> DecoderLayer:
        linear = index < self.config["num_hidden_layers"] and self.config["layer_types"][index] == LINEAR
        return DecoderLayer(
            self.build_norm(loader.under("input_layernorm")),
            self.build_delta_net(loader.under("linear_attn")) if linear else self.build_attention(loader),
            self.build_norm(loader.under("post_attention_layernorm")),
            self.build_feed_forward(loader.under("mlp"), index),
        )

    def build_delta_net(self, loader: WeightLoader) -> GatedDeltaNet:
        heads = RecurrentHeads(*(self.config[key] for key in _LINEAR_HEADS))
        width = self.config["linear_conv_kernel_dim"]
        return GatedDeltaNet(loader, self.hidden_size, heads, width, self.eps, interleaved=self.interleaved)

    def build_attention(self, layer: WeightLoader) -> Attention:
        loader, bias, rotary = layer.under("self_attn"), self.config.get("attention_bias", False), self.rotary[FULL]
        norms = [RMSNorm(loader.under(f"{part}_norm"), self.heads.head_size, self.eps, offset=1.0) for part in "qk"]
        return Attention(
            loader, self.hidden_size, self.heads, rotary, qkv_bias=bias, output_bias=bias, qk_norms=norms, gated=True
        )

    def build_feed_forward(self, loader: WeightLoader, index: int) -> FeedForward:
        return GatedMLP(loader, self.hidden_size, self.config["intermediate_size"])
