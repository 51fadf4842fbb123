"""Mixtral: Mistral with experts in place of its MLP."""

from tercet_worker.layers.attention import Attention
from tercet_worker.layers.decoder_layer import DecoderLayer
from tercet_worker.layers.experts import MixtureOfExperts, Routing
from tercet_worker.layers.rotary import FULL, SLIDING
from tercet_worker.layers.weights import WeightLoader
from tercet_worker.models.decoder import Decoder


class Mixtral(Decoder):
    defaults = {
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
    }

    @classmethod
    def tensor_name(cls, name: str) -> str:
        return name.replace(".block_sparse_moe.", ".mlp.")

    def build_layer(self, loader: WeightLoader, index: int) -> DecoderLayer:
        count, mlp = self.config.get("num_experts", self.config["num_local_experts"]), loader.under("mlp")
        routing = self.build_routing(mlp, count)
        return DecoderLayer(
            self.build_norm(loader.under("input_layernorm")),
            self.build_attention(loader.under("self_attn")),
            self.build_norm(loader.under("post_attention_layernorm")),
            MixtureOfExperts(mlp, self.hidden_size, self.config["intermediate_size"], count, routing),
        )

    def build_attention(self, loader: WeightLoader) -> Attention:
        return Attention(loader, self.hidden_size, self.heads, self.rotary[FULL], window=self.window(SLIDING))

    def build_routing(self, loader: WeightLoader, num_experts: int) -> Routing:
        return Routing(self.config["num_experts_per_tok"])
