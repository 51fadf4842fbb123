"""gpt-oss: attention has sinks, and a window in every other layer. Experts have biases and a clamped activation."""

from collections.abc import Mapping
from typing import Any

from tercet_worker.layers.attention import Attention
from tercet_worker.layers.decoder_layer import DecoderLayer
from tercet_worker.layers.experts import ExpertActivation, MixtureOfExperts, Routing
from tercet_worker.layers.weights import WeightLoader
from tercet_worker.models.decoder import Decoder

_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


class GptOss(Decoder):
    defaults = {
        "num_key_value_heads": 8,
        "head_dim": 64,
        "sliding_window": 128,
        "attention_bias": True,
        "rms_norm_eps": 1e-5,
        "rope_theta": 150000.0,
        "num_local_experts": 128,
        "num_experts_per_tok": 4,
        "swiglu_alpha": 1.702,
        "swiglu_limit": 7.0,
    }
    requires = {}  # transformers does not read hidden_act

    @classmethod
    def with_defaults(cls, hf_config: Mapping[str, Any]) -> dict[str, Any]:
        config = super().with_defaults(hf_config)
        if config.get("rope_parameters") is None and not config.get("rope_scaling"):
            config["rope_parameters"] = _YARN
        return config

    def build_layer(self, loader: WeightLoader, index: int) -> DecoderLayer:
        return DecoderLayer(
            self.build_norm(loader.under("input_layernorm")),
            self.build_attention(loader.under("self_attn"), self.layer_type(index, slides=index % 2 == 0)),
            self.build_norm(loader.under("post_attention_layernorm")),
            self.build_experts(loader.under("mlp")),
        )

    def build_attention(self, loader: WeightLoader, kind: str) -> Attention:
        bias, rotary, window = self.config["attention_bias"], self.rotary[kind], self.window(kind)
        return Attention(
            loader, self.hidden_size, self.heads, rotary, window=window, qkv_bias=bias, output_bias=bias, sinks=True
        )

    def build_experts(self, loader: WeightLoader) -> MixtureOfExperts:
        config = self.config
        return MixtureOfExperts(
            loader,
            self.hidden_size,
            config["intermediate_size"],
            config.get("num_experts", config["num_local_experts"]),
            Routing(config["num_experts_per_tok"]),
            activation=ExpertActivation("clamped_swiglu", float(config["swiglu_alpha"]), float(config["swiglu_limit"])),
            router="router",
            bias=True,
            interleaved=True,
        )
