"""Qwen3's mixtures of experts. Some layers may keep a dense MLP."""

from tercet_worker.layers.decoder_layer import DecoderLayer, FeedForward
from tercet_worker.layers.experts import MixtureOfExperts, Routing
from tercet_worker.layers.mlp import GatedMLP
from tercet_worker.layers.rotary import FULL, SLIDING
from tercet_worker.layers.weights import WeightLoader
from tercet_worker.models.dense.qwen3 import Qwen3


class Qwen3Moe(Qwen3):
    defaults = {
        "num_key_value_heads": 4,
        "sliding_window": 4096,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "decoder_sparse_step": 1,
    }

    def build_layer(self, loader: WeightLoader, index: int) -> DecoderLayer:
        slides = self.config.get("use_sliding_window") and self.config["sliding_window"]
        return DecoderLayer(
            self.build_norm(loader.under("input_layernorm")),
            self.build_attention(loader.under("self_attn"), SLIDING if slides else FULL),
            self.build_norm(loader.under("post_attention_layernorm")),
            self.build_feed_forward(loader.under("mlp"), index),
        )

    def build_feed_forward(self, loader: WeightLoader, index: int) -> FeedForward:
        config = self.config
        count = config.get("num_local_experts", config["num_experts"])
        if not count or index in (config.get("mlp_only_layers") or ()) or (index + 1) % config["decoder_sparse_step"]:
            return GatedMLP(loader, self.hidden_size, config["intermediate_size"])
        routing = Routing(config["num_experts_per_tok"], renormalize=bool(config.get("norm_topk_prob")))
        return MixtureOfExperts(loader, self.hidden_size, config["moe_intermediate_size"], count, routing)
