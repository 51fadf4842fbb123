"""Qwen3-Next: the layers of Qwen3.5's mixtures of experts, with projections stored fused. Some may keep a dense MLP."""

from tercet_worker.layers.decoder_layer import FeedForward
from tercet_worker.layers.mlp import GatedMLP
from tercet_worker.layers.weights import WeightLoader
from tercet_worker.models.hybrid.qwen3_5_moe import Qwen35Moe


class Qwen3Next(Qwen35Moe):
    defaults = Qwen35Moe.defaults | {
        "num_experts": 512,
        "num_experts_per_tok": 10,
        "norm_topk_prob": True,
        "decoder_sparse_step": 1,
    }
    interleaved = True

    def build_feed_forward(self, loader: WeightLoader, index: int) -> FeedForward:
        config = self.config
        dense = index in (config.get("mlp_only_layers") or ()) or not config["num_experts"]
        if dense or (index + 1) % config["decoder_sparse_step"]:
            return GatedMLP(loader, self.hidden_size, config["intermediate_size"])
        return self.build_experts(loader, renormalize=bool(config["norm_topk_prob"]))
