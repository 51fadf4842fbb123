"""OLMo 3: norms after attention and the MLP and none before, and norms over all query heads and all key heads."""

from collections.abc import Mapping
from typing import Any

from tercet_worker.layers.attention import Attention
from tercet_worker.layers.decoder_layer import DecoderLayer
from tercet_worker.layers.mlp import GatedMLP
from tercet_worker.layers.norm import NoNorm, RMSNorm
from tercet_worker.layers.rotary import FULL, SLIDING
from tercet_worker.layers.weights import WeightLoader
from tercet_worker.models.decoder import Decoder


class Olmo3(Decoder):
    defaults = {"rms_norm_eps": 1e-5, "sliding_window": 4096, "rope_theta": 5e5}

    @classmethod
    def with_defaults(cls, hf_config: Mapping[str, Any]) -> dict[str, Any]:
        """Rotary scaling that is not stated for each type of layer is for the full ones alone."""
        config = super().with_defaults(hf_config)
        if (rope := config.get("rope_parameters")) and not rope.keys() & {FULL, SLIDING}:
            config |= {"rope_parameters": {FULL: rope}, "rope_theta": rope.get("rope_theta", config["rope_theta"])}
        return config | {"rope_local_base_freq": config["rope_theta"]}

    def build_layer(self, loader: WeightLoader, index: int) -> DecoderLayer:
        after = (self.build_norm(loader.under(f"post_{name}_layernorm")) for name in ("attention", "feedforward"))
        return DecoderLayer(
            NoNorm(loader),
            self.build_attention(loader.under("self_attn"), self.layer_type(index, slides=index % 4 != 3)),
            NoNorm(loader),
            GatedMLP(loader.under("mlp"), self.hidden_size, self.config["intermediate_size"]),
            output_norms=(next(after), next(after)),
        )

    def build_attention(self, loader: WeightLoader, kind: str) -> Attention:
        (num_heads, num_kv_heads, head_size), bias = self.heads, self.config.get("attention_bias", False)
        sizes = {"q_norm": num_heads * head_size, "k_norm": num_kv_heads * head_size}
        return Attention(
            loader,
            self.hidden_size,
            self.heads,
            self.rotary[kind],
            window=self.window(kind),
            qkv_bias=bias,
            output_bias=bias,
            joint_norms=[RMSNorm(loader.under(name), size, self.eps) for name, size in sizes.items()],
        )
