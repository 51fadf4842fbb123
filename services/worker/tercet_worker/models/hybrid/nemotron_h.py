"""Nemotron-H and Nemotron 3: each layer is only one of Mamba-2, attention without rotation, an MLP or experts."""

import re
from collections.abc import Mapping
from typing import Any

from tercet_worker.layers import experts
from tercet_worker.layers.attention import Attention
from tercet_worker.layers.decoder_layer import DecoderLayer, FeedForward
from tercet_worker.layers.mlp import SquaredReluMLP
from tercet_worker.layers.recurrent.mamba import Mamba2, read_step_limits
from tercet_worker.layers.recurrent.parameters import RecurrentHeads
from tercet_worker.layers.rotary import FULL
from tercet_worker.layers.weights import WeightLoader
from tercet_worker.models.decoder import Decoder
from tercet_worker.models.hybrid.base import LINEAR, with_layer_types
from tercet_worker.models.tensor_names import PredictionNames

_LETTERS = {"M": LINEAR, "*": FULL, "-": "mlp", "E": "moe"}
_MAMBA_HEADS = {"n_groups": 8, "mamba_num_heads": 128, "ssm_state_size": 128, "mamba_head_dim": 64}
_OWN_KEYS = {"mamba_n_groups": "n_groups", "mamba_d_conv": "conv_kernel", "mamba_conv_bias": "use_conv_bias"}
_OWN_KEYS |= {"mamba_dt_limit": "time_step_limit", "num_local_experts": "n_routed_experts"}
_OWN_KEYS |= {"layer_norm_epsilon": "rms_norm_eps"}


class NemotronH(Decoder):
    defaults = {
        **_MAMBA_HEADS,
        "conv_kernel": 4,
        "use_conv_bias": True,
        "use_bias": False,
        "mlp_bias": False,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "layer_norm_epsilon": 1e-5,
        "n_routed_experts": 8,
        "moe_intermediate_size": 7688,
        "moe_shared_expert_intermediate_size": 7688,
        "num_experts_per_tok": 2,
        "n_group": 1,
        "topk_group": 1,
        "norm_topk_prob": True,
        "routed_scaling_factor": 1,
    }
    requires = {"mlp_hidden_act": "relu2", "mamba_hidden_act": "silu", "sliding_window": None}
    layer_types = tuple(_LETTERS.values())
    embedding_name, final_norm_name = "embeddings", "norm_f"

    @classmethod
    def with_defaults(cls, hf_config: Mapping[str, Any]) -> dict[str, Any]:
        config = {**cls.defaults, **hf_config, "num_hidden_layers": None}  # the types say how many there are
        config = super().with_defaults(config | {key: config[own] for own, key in _OWN_KEYS.items() if own in config})
        patterns = config.get("hybrid_override_pattern") or "ME*-", config.get("mtp_hybrid_override_pattern") or "*E"
        body, head = ([_LETTERS.get(letter, letter) for letter in str(pattern)] for pattern in patterns)
        config = with_layer_types(config, body)
        predicting = with_layer_types({"layer_types": config.get("mtp_layers_block_type")}, head)["layer_types"]
        return config | {"num_hidden_layers": len(config["layer_types"]), "mtp_layers_block_type": predicting}

    @classmethod
    def tensor_name(cls, name: str) -> str:
        """The body may be `backbone`, `model`, or all that was saved."""
        name = re.sub(r"^(backbone\.|model\.)?(?=embeddings?\.|layers\.|norm_f\.)", "model.", name)
        return name.replace(".embedding.", ".embeddings.")

    @classmethod
    def prediction_names(cls, config: Mapping[str, Any]) -> PredictionNames:
        layers = tuple(f"mtp.layers.{index}" for index in range(len(config["mtp_layers_block_type"])))
        inputs = f"{layers[0]}.enorm", f"{layers[0]}.hnorm", f"{layers[0]}.eh_proj"
        return PredictionNames(*inputs, f"{layers[-1]}.final_layernorm", layers)

    def build_layer(self, loader: WeightLoader, index: int) -> DecoderLayer:
        config, norm, mixer = self.config, self.build_norm(loader.under("norm")), loader.under("mixer")
        if (kind := [*config["layer_types"], *config["mtp_layers_block_type"]][index]) == FULL:
            return DecoderLayer(norm, Attention(mixer, self.hidden_size, self.heads, None))
        if kind != LINEAR:
            return DecoderLayer(feed_forward_norm=norm, feed_forward=self.build_feed_forward(mixer, kind))
        sizes = self.hidden_size, RecurrentHeads(*(config[key] for key in _MAMBA_HEADS)), config["conv_kernel"]
        biases = {"bias": config["use_bias"], "convolution_bias": config["use_conv_bias"]}
        return DecoderLayer(norm, Mamba2(mixer, *sizes, self.eps, step_limits=read_step_limits(config), **biases))

    def build_feed_forward(self, loader: WeightLoader, kind: str) -> FeedForward:
        config, size, bias = self.config, self.hidden_size, self.config["mlp_bias"]
        if kind == "mlp":
            return SquaredReluMLP(loader, size, config["intermediate_size"], bias=bias)
        count, latent_size = config["n_routed_experts"], config.get("moe_latent_size")
        shared_size = config["moe_shared_expert_intermediate_size"] or config["intermediate_size"]
        shared = SquaredReluMLP(loader.under("shared_experts"), size, shared_size, bias=bias)
        routed = experts.MixtureOfExperts(
            loader,
            latent_size or size,
            config["moe_intermediate_size"],
            count,
            experts.grouped_sigmoid_routing(loader, config, count),
            activation=experts.ExpertActivation("relu2"),
            router_size=size,
            shared=None if latent_size else shared,
        )
        return experts.LatentMixtureOfExperts(loader, size, routed, shared, bias=bias) if latent_size else routed
