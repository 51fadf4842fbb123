"""Qwen3.5 with experts in place of its MLP, and a shared one that has a gate of its own."""

from tercet_worker.layers.decoder_layer import FeedForward
from tercet_worker.layers.experts import MixtureOfExperts, Routing
from tercet_worker.layers.mlp import GatedMLP
from tercet_worker.layers.weights import WeightLoader
from tercet_worker.models.hybrid.qwen3_5 import Qwen35


class Qwen35Moe(Qwen35):
    defaults = Qwen35.defaults | {
        "num_key_value_heads": 2,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
    }

    def build_feed_forward(self, loader: WeightLoader, index: int) -> FeedForward:
        return self.build_experts(loader, renormalize=True)

    def build_experts(self, loader: WeightLoader, renormalize: bool) -> MixtureOfExperts:
        config = self.config
        shared = GatedMLP(loader.under("shared_expert"), self.hidden_size, config["shared_expert_intermediate_size"])
        sizes = self.hidden_size, config["moe_intermediate_size"], config["num_experts"]
        routing = Routing(config["num_experts_per_tok"], renormalize=renormalize)
        return MixtureOfExperts(loader, *sizes, routing, shared=shared, shared_gate="shared_expert_gate")
