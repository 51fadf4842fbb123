"""Mistral 3's vision encoder: Pixtral, which takes images of any shape, and a projection of merged patches."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from tercet.model.media import IMAGE, MediaSpec
from tercet.model.media_items import MediaItem
from tercet.runtime.errors import StartupError
from tercet_worker.layers.attention import Heads
from tercet_worker.layers.encoder import EncoderLayer, EncoderStack, Gated, Linear, RMSNorm, Work, activation_named
from tercet_worker.layers.weights import WeightLoader
from tercet_worker.models.multimodal.pixels import CLIP_STATISTICS, PixelEncoder, pixel_levels, rotary_frequencies


def _norm(loader: WeightLoader, name: str, size: int, eps: float = 1e-5) -> RMSNorm:
    return RMSNorm(loader.kernels, loader.copy(f"{name}.weight", size), eps)


def _layer(loader: WeightLoader, config: Mapping[str, Any]) -> EncoderLayer:
    size, inner, mlp = config["hidden_size"], config["intermediate_size"], loader.under("feed_forward")
    qkv = Linear.stack(loader.under("attention"), dict.fromkeys(("q_proj", "k_proj", "v_proj"), False), size)
    gate = Linear.load(mlp.under("gate_proj"), size, inner, activation_named(config["hidden_act"]), bias=False)
    return EncoderLayer(
        [_norm(loader, "attention_norm", size), qkv],
        [Linear.load(loader.under("attention.o_proj"), size, size, bias=False)],
        [
            _norm(loader, "ffn_norm", size),
            Gated(gate, Linear.load(mlp.under("up_proj"), size, inner, bias=False)),
            Linear.load(mlp.under("down_proj"), inner, size, bias=False),
        ],
    )


class Mistral3Encoder(PixelEncoder):
    def __init__(self, loader: WeightLoader, spec: MediaSpec, hidden_size: int) -> None:
        config, kernels, tower = spec.vision, loader.kernels, loader.under("vision_tower")
        size, patch_size, heads = config["hidden_size"], config["patch_size"], config["num_attention_heads"]
        levels = {IMAGE: pixel_levels({**CLIP_STATISTICS, **spec.processors[IMAGE]})}
        super().__init__(kernels, patch_size, spec.config.get("spatial_merge_size", 2), levels)
        if (wanted := spec.config.get("vision_feature_layer", -1)) not in (-1, config["num_hidden_layers"]):
            raise StartupError(
                f"vision_feature_layer is {wanted}, and Tercet takes only the last; choose another model."
            )
        self.max_rows = (-(-config["image_size"] // (patch_size * self.merge))) ** 2
        filters = tower.take("patch_conv.weight", size, 3, patch_size, patch_size)
        self.embedding = nn.Sequential(Linear(kernels, filters.flatten(1)), _norm(tower, "ln_pre", size))
        self.frequencies = rotary_frequencies(config, size // heads, 10000.0, kernels.device)
        layers = [_layer(tower.under(f"transformer.layers.{i}"), config) for i in range(config["num_hidden_layers"])]
        self.stack = EncoderStack(kernels, layers, Heads(heads, heads, size // heads))

        projector, bias = loader.under("multi_modal_projector"), spec.config.get("multimodal_projector_bias", False)
        text = spec.config.get("text_config") or {}
        eps = text.get("rms_norm_eps", 1e-5 if text.get("model_type") == "ministral3" else 1e-6)
        activation = activation_named(spec.config.get("projector_hidden_act", "gelu"))
        self.norm = _norm(projector, "norm", size, eps)
        self.projection = nn.Sequential(
            Linear.load(projector.under("patch_merger.merging_layer"), size * self.merge**2, size, bias=False),
            Linear.load(projector.under("linear_1"), size, hidden_size, activation, bias=bias),
            Linear.load(projector.under("linear_2"), hidden_size, hidden_size, bias=bias),
        )

    def encode(self, item: MediaItem) -> Work[Tensor]:
        patches = self.patches(item)
        line, column = self.coordinates(*patches.shape[:2])
        angles = torch.cat([line[:, None] * self.frequencies[::2], column[:, None] * self.frequencies[1::2]], dim=1)
        x = yield from self.stack.run(self.embedding(patches.view(len(line), -1)), angles)
        rows: Tensor = self.projection(self.squares(self.norm(x), patches.shape[1]).transpose(1, 2).flatten(1))
        return rows
