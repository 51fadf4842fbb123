"""DeepSeek V3 and R1, and Kimi K2: latent attention, and experts after a few dense layers."""

from collections.abc import Mapping
from typing import Any, ClassVar

from tercet_worker.layers.decoder_layer import DecoderLayer
from tercet_worker.layers.latent_attention import LatentAttention, Rotation
from tercet_worker.layers.mlp import GatedMLP
from tercet_worker.layers.rotary import FULL
from tercet_worker.layers.weights import WeightLoader
from tercet_worker.models.decoder import Decoder
from tercet_worker.models.latent.settings import attention_scale, for_each_layer, latent_sizes, whole_number
from tercet_worker.models.moe.glm4_moe import deepseek_experts
from tercet_worker.models.tensor_names import PredictionNames


class DeepseekV3(Decoder):
    defaults = {
        "q_lora_rank": 1536,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "first_k_dense_replace": 3,
        "moe_intermediate_size": 2048,
        "n_routed_experts": 256,
        "n_shared_experts": 1,
        "num_experts_per_tok": 8,
        "n_group": 8,
        "topk_group": 4,
        "norm_topk_prob": True,
        "routed_scaling_factor": 2.5,
        "num_nextn_predict_layers": 1,
    }
    # The last three are read by DeepSeek's own code alone.
    requires = {"hidden_act": "silu", "scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}
    layer_types: ClassVar[tuple[str, ...]] = (FULL,)

    @classmethod
    def with_defaults(cls, hf_config: Mapping[str, Any]) -> dict[str, Any]:
        """All heads share one key, and the rotary table is as wide as its part that turns."""
        config = super().with_defaults(hf_config)
        return config | {"num_key_value_heads": 1, "head_dim": whole_number(config, "qk_rope_head_dim", 2)}

    @classmethod
    def prediction_names(cls, config: Mapping[str, Any]) -> PredictionNames:
        return PredictionNames.after_last_layer(config)

    def build_layer(self, loader: WeightLoader, index: int) -> DecoderLayer:
        config, mlp, dense = self.config, loader.under("mlp"), self.is_dense(index)
        return DecoderLayer(
            self.build_norm(loader.under("input_layernorm")),
            self.build_attention(loader.under("self_attn"), index),
            self.build_norm(loader.under("post_attention_layernorm")),
            GatedMLP(mlp, self.hidden_size, config["intermediate_size"]) if dense else deepseek_experts(mlp, config),
        )

    def is_dense(self, index: int) -> bool:
        if self.config.get("mlp_layer_types") is None or index >= self.config["num_hidden_layers"]:
            return index < whole_number(self.config, "first_k_dense_replace", 0)
        return for_each_layer(self.config, "mlp_layer_types", ("dense", "sparse"))[index] == "dense"

    def build_attention(self, loader: WeightLoader, index: int, **sparse: Any) -> LatentAttention:
        config, bias = self.config, bool(self.config.get("attention_bias"))
        rotation = Rotation(self.rotary[FULL], bool(config.get("rope_interleave", True)))
        return LatentAttention(loader, latent_sizes(config), rotation, attention_scale(config), bias=bias, **sparse)
