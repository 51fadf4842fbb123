"""Gemma 4's vision encoder, which takes images of any shape."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from tercet.model.media import GEMMA4_ROWS, IMAGE, MediaSpec
from tercet.model.media_items import MediaItem
from tercet_worker.kernels.base import Activation, QKNorm
from tercet_worker.kernels.reference import ACTIVATIONS
from tercet_worker.layers.attention import Heads
from tercet_worker.layers.encoder import EncoderLayer, EncoderStack, Gated, Linear, RMSNorm, Work, activation_named
from tercet_worker.layers.weights import WeightLoader
from tercet_worker.models.multimodal.pixels import PixelEncoder, pixel_levels, rotary_frequencies


class _ClippedLinear(nn.Module):
    """The small models were trained with bounds on each product's inputs and outputs."""

    def __init__(self, loader: WeightLoader, weight: Tensor, activation: Activation | None) -> None:
        super().__init__()
        self.linear, self._activation = Linear(loader.kernels, weight), activation
        self.inputs, self.outputs = (
            [loader.copy(f"{side}_{end}", dtype=loader.kernels.activation_dtype) for end in ("min", "max")]
            for side in ("input", "output")
        )

    def forward(self, x: Tensor) -> Tensor:
        x = self.linear(x.clamp(*self.inputs)).clamp_(*self.outputs)
        return ACTIVATIONS[self._activation](x) if self._activation else x


class _SideBySide(nn.ModuleList):
    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([part(x) for part in self], dim=1)


def _layer(loader: WeightLoader, config: Mapping[str, Any], heads: Heads) -> EncoderLayer:
    kernels, size, inner, eps = (
        loader.kernels,
        config["hidden_size"],
        config["intermediate_size"],
        config["rms_norm_eps"],
    )
    queries, keys = heads.num_heads * heads.head_size, heads.num_kv_heads * heads.head_size

    def paired(weight: Tensor) -> Tensor:
        """The model rotates each half of a head on its own. In this order, one rotation of the whole does both."""
        return weight.reshape(-1, 2, 2, heads.head_size // 4, *weight.shape[1:]).transpose(1, 2).flatten(0, 3)

    def linear(name: str, inputs: int, outputs: int, activation: Activation | None = None) -> nn.Module:
        weight = loader.take(f"{name}.linear.weight", outputs, inputs)
        weight = paired(weight) if name.endswith(("q_proj", "k_proj")) else weight
        if config.get("use_clipped_linears"):
            return _ClippedLinear(loader.under(name), weight, activation)
        return Linear(kernels, weight, activation=activation)

    def norm(name: str) -> RMSNorm:
        return RMSNorm(kernels, loader.copy(f"{name}_layernorm.weight", size), eps)

    value_norm = RMSNorm(kernels, torch.ones(heads.head_size, device=kernels.device), eps)
    values = nn.Sequential(linear("self_attn.v_proj", size, keys), value_norm)
    qkv = _SideBySide([linear("self_attn.q_proj", size, queries), linear("self_attn.k_proj", size, keys), values])
    gate = linear("mlp.gate_proj", size, inner, activation_named(config["hidden_activation"]))
    mlp = Gated(gate, linear("mlp.up_proj", size, inner)), linear("mlp.down_proj", inner, size)
    query_norm, key_norm = (paired(loader.copy(f"self_attn.{part}_norm.weight", heads.head_size)) for part in "qk")
    return EncoderLayer(
        [norm("input"), qkv],
        [linear("self_attn.o_proj", queries, size), norm("post_attention")],
        [norm("pre_feedforward"), *mlp, norm("post_feedforward")],
        QKNorm(query_norm, key_norm, float(eps)),
    )


def load_embedder(loader: WeightLoader, size: int, hidden_size: int, eps: float) -> nn.Module:
    """What follows the vision encoder, and the audio encoder too."""
    norm = RMSNorm(loader.kernels, torch.ones(size, device=loader.kernels.device), eps)
    return nn.Sequential(norm, Linear.load(loader.under("embedding_projection"), size, hidden_size, bias=False))


class Gemma4VisionEncoder(PixelEncoder):
    max_rows = GEMMA4_ROWS[-1]

    def __init__(self, loader: WeightLoader, spec: MediaSpec, hidden_size: int) -> None:
        config, kernels, tower = spec.vision, loader.kernels, loader.under("vision_tower")
        size, patch_size, dtype = config["hidden_size"], config["patch_size"], kernels.activation_dtype
        levels = pixel_levels({"do_normalize": False, "image_mean": 0.0, "image_std": 1.0, **spec.processors[IMAGE]})
        super().__init__(kernels, patch_size, config["pooling_kernel_size"], {IMAGE: 2 * levels - 1})
        heads = Heads(config["num_attention_heads"], config["num_key_value_heads"], config["head_dim"])
        filters = tower.take("patch_embedder.input_proj.weight", size, 3 * patch_size**2)
        self.embedding = Linear(kernels, filters.unflatten(1, (-1, 3)).transpose(1, 2).flatten(1))
        table = "patch_embedder.position_embedding_table"
        self.positions = tower.copy(table, 2, config["position_embedding_size"], size, dtype=dtype)
        self.max_rows = min(self.max_rows, (config["position_embedding_size"] // self.merge) ** 2)
        self.frequencies = rotary_frequencies(config, heads.head_size // 2, 100.0, kernels.device)
        layers = [_layer(tower.under(f"encoder.layers.{i}"), config, heads) for i in range(config["num_hidden_layers"])]
        self.stack = EncoderStack(kernels, layers, heads, scale=1.0)
        self.standard = [tower.copy(f"std_{part}", size) for part in ("bias", "scale") if config.get("standardize")]
        self.embedder = load_embedder(loader.under("embed_vision"), size, hidden_size, config["rms_norm_eps"])

    def count_rows(self, height: int, width: int) -> int:
        fits = max(height, width) <= self.patch_size * self.positions.shape[1]
        return super().count_rows(height, width) if fits else 0

    def encode(self, item: MediaItem) -> Work[Tensor]:
        patches = self.patches(item)
        line, column = self.coordinates(*patches.shape[:2])
        x = self.embedding(patches.view(len(line), -1)) + (self.positions[0, column] + self.positions[1, line])
        x = yield from self.stack.run(
            x, torch.cat([axis[:, None] * self.frequencies for axis in (column, line)], dim=1)
        )
        pooled = self.squares(x, patches.shape[1]).float().mean(1) * x.shape[1] ** 0.5
        if self.standard:
            pooled = (pooled - self.standard[0]) * self.standard[1]
        rows: Tensor = self.embedder(pooled.to(x.dtype))
        return rows
