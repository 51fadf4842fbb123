"""Granite 4: Mamba-2 or attention in each layer, and an MLP that may have experts beside it."""

from collections.abc import Mapping
from typing import Any

from tercet_worker.layers.attention import Attention
from tercet_worker.layers.decoder_layer import DecoderLayer, FeedForward
from tercet_worker.layers.mlp import GatedMLP
from tercet_worker.layers.recurrent.mamba import Mamba2, read_step_limits
from tercet_worker.layers.recurrent.parameters import RecurrentHeads
from tercet_worker.layers.rotary import FULL
from tercet_worker.layers.weights import WeightLoader
from tercet_worker.models.hybrid.base import LINEAR, with_layer_types
from tercet_worker.models.moe.granitemoe import GraniteMoe


class GraniteMoeHybrid(GraniteMoe):
    defaults = GraniteMoe.defaults | {
        "shared_intermediate_size": 1024,
        "mamba_n_heads": 128,
        "mamba_n_groups": 1,
        "mamba_d_state": 256,
        "mamba_d_head": "auto",
        "mamba_d_conv": 4,
        "mamba_expand": 2,
        "mamba_conv_bias": True,
        "mamba_proj_bias": False,
    }
    layer_types = FULL, LINEAR

    @classmethod
    def with_defaults(cls, hf_config: Mapping[str, Any]) -> dict[str, Any]:
        config = super().with_defaults(hf_config)
        return with_layer_types(config, [LINEAR] * (config.get("num_hidden_layers") or 0))

    def build_layer(self, loader: WeightLoader, index: int) -> DecoderLayer:
        return DecoderLayer(
            self.build_norm(loader.under("input_layernorm")),
            self.build_mixer(loader, self.config["layer_types"][index]),
            self.build_norm(loader.under("post_attention_layernorm")),
            self.build_feed_forward(loader),
        )

    def build_mixer(self, loader: WeightLoader, kind: str) -> Attention | Mamba2:
        config = self.config
        if kind == FULL:
            rotates = config.get("position_embedding_type") == "rope"
            return self.build_attention(loader.under("self_attn"), self.rotary[FULL] if rotates else None)
        if (head_size := config["mamba_d_head"]) == "auto":
            head_size = config["mamba_expand"] * self.hidden_size // (config["mamba_n_heads"] or 1)
        return Mamba2(
            loader.under("mamba"),
            self.hidden_size,
            RecurrentHeads(config["mamba_n_groups"], config["mamba_n_heads"], config["mamba_d_state"], head_size),
            config["mamba_d_conv"],
            self.eps,
            step_limits=read_step_limits(config),
            bias=config["mamba_proj_bias"],
            convolution_bias=config["mamba_conv_bias"],
        )

    def build_feed_forward(self, loader: WeightLoader) -> FeedForward:
        size, modules = self.config["shared_intermediate_size"], ("input_linear", "output_linear")
        shared = GatedMLP(loader.under("shared_mlp"), self.hidden_size, size, modules=modules)
        return self.build_experts(loader, shared) if self.config["num_local_experts"] else shared
