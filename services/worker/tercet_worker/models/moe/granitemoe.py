"""Granite with experts in place of its MLP."""

from tercet_worker.layers.decoder_layer import FeedForward
from tercet_worker.layers.experts import MixtureOfExperts, Routing
from tercet_worker.layers.mlp import MLP
from tercet_worker.layers.weights import WeightLoader
from tercet_worker.models.dense.granite import Granite


class GraniteMoe(Granite):
    defaults = Granite.defaults | {"num_local_experts": 8, "num_experts_per_tok": 2}

    def build_feed_forward(self, loader: WeightLoader) -> FeedForward:
        return self.build_experts(loader)

    def build_experts(self, loader: WeightLoader, shared: MLP | None = None) -> MixtureOfExperts:
        """`loader` holds the whole layer's tensors."""
        config = self.config
        sizes = self.hidden_size, config["intermediate_size"], config["num_local_experts"]
        routing = Routing(config["num_experts_per_tok"])
        return MixtureOfExperts(loader.under("block_sparse_moe"), *sizes, routing, router="router", shared=shared)
