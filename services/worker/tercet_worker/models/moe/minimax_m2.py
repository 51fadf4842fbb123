"""MiniMax-M2: Mixtral with a sigmoid router, norms over all heads together, and partial rotation."""

from collections.abc import Mapping
from typing import Any

from tercet_worker.layers.attention import Attention
from tercet_worker.layers.experts import Routing
from tercet_worker.layers.norm import RMSNorm
from tercet_worker.layers.rotary import FULL
from tercet_worker.layers.weights import WeightLoader
from tercet_worker.models.moe.mixtral import Mixtral


class MiniMaxM2(Mixtral):
    defaults = {
        "num_key_value_heads": 8,
        "head_dim": 128,
        "rope_theta": 5e6,
        "num_local_experts": 256,
        "num_experts_per_tok": 8,
    }
    partial_rotary = True

    @classmethod
    def with_defaults(cls, hf_config: Mapping[str, Any]) -> dict[str, Any]:
        config = super().with_defaults(hf_config)
        if config.get("rotary_dim") is not None:
            head_size = config["head_dim"] or config["hidden_size"] // config["num_attention_heads"]
            config.setdefault("partial_rotary_factor", config["rotary_dim"] / head_size)
        return config

    def build_attention(self, loader: WeightLoader) -> Attention:
        num_heads, num_kv_heads, head_size = self.heads
        counts = {"q_norm": num_heads, "k_norm": num_kv_heads}
        norms = [RMSNorm(loader.under(name), count * head_size, self.eps) for name, count in counts.items()]
        return Attention(loader, self.hidden_size, self.heads, self.rotary[FULL], joint_norms=norms)

    def build_routing(self, loader: WeightLoader, num_experts: int) -> Routing:
        bias = loader.copy("e_score_correction_bias", num_experts)
        return Routing(self.config["num_experts_per_tok"], "sigmoid", choice_bias=bias)
