"""GLM-4.5 and its successors: DeepSeek's experts after a few dense layers, and attention with partial rotation."""

from collections.abc import Mapping
from typing import Any

from tercet_worker.layers.attention import Attention
from tercet_worker.layers.decoder_layer import DecoderLayer
from tercet_worker.layers.experts import MixtureOfExperts, grouped_sigmoid_routing
from tercet_worker.layers.mlp import GatedMLP
from tercet_worker.layers.norm import RMSNorm
from tercet_worker.layers.rotary import FULL
from tercet_worker.layers.weights import WeightLoader
from tercet_worker.models.decoder import Decoder
from tercet_worker.models.tensor_names import PredictionNames


class Glm4Moe(Decoder):
    defaults = {
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "partial_rotary_factor": 0.5,
        "first_k_dense_replace": 1,
        "moe_intermediate_size": 1408,
        "n_routed_experts": 128,
        "n_shared_experts": 1,
        "num_experts_per_tok": 8,
        "n_group": 1,
        "topk_group": 1,
        "norm_topk_prob": True,
        "routed_scaling_factor": 1.0,
        "num_nextn_predict_layers": 1,
    }
    partial_rotary = True

    @classmethod
    def prediction_names(cls, config: Mapping[str, Any]) -> PredictionNames:
        return PredictionNames.after_last_layer(config)

    def build_layer(self, loader: WeightLoader, index: int) -> DecoderLayer:
        config, mlp = self.config, loader.under("mlp")
        dense = index < config["first_k_dense_replace"]
        return DecoderLayer(
            self.build_norm(loader.under("input_layernorm")),
            self.build_attention(loader.under("self_attn")),
            self.build_norm(loader.under("post_attention_layernorm")),
            GatedMLP(mlp, self.hidden_size, config["intermediate_size"]) if dense else deepseek_experts(mlp, config),
        )

    def build_attention(self, loader: WeightLoader) -> Attention:
        names = ("q_norm", "k_norm") if self.config.get("use_qk_norm") else ()
        norms = [RMSNorm(loader.under(name), self.heads.head_size, self.eps) for name in names]
        bias = self.config.get("attention_bias", False)
        return Attention(loader, self.hidden_size, self.heads, self.rotary[FULL], qkv_bias=bias, qk_norms=norms)


def deepseek_experts(loader: WeightLoader, config: Mapping[str, Any]) -> MixtureOfExperts:
    """`loader` holds a layer's `mlp`, and `config` has the family's defaults."""
    hidden_size, size = config["hidden_size"], config["moe_intermediate_size"]
    count, shared = config.get("num_local_experts", config["n_routed_experts"]), None
    if num_shared := config["n_shared_experts"]:
        shared = GatedMLP(loader.under("shared_experts"), hidden_size, num_shared * size)
    else:  # transformers saves empty ones
        loader.weights.discard(*(f"{loader.prefix}shared_experts.{m}_proj.weight" for m in ("gate", "up", "down")))
    routing = grouped_sigmoid_routing(loader, config, count)
    return MixtureOfExperts(loader, hidden_size, size, count, routing, shared=shared)
