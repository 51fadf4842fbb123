"""SigLIP, which takes squares of one size, with the projections of Idefics3 and of Gemma 3."""

import math
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tercet.model.media import MediaSpec
from tercet.model.media_items import MediaItem
from tercet_worker.layers.attention import Heads
from tercet_worker.layers.encoder import EncoderLayer, EncoderStack, LayerNorm, Linear, RMSNorm, Work, activation_named
from tercet_worker.layers.weights import WeightLoader
from tercet_worker.models.multimodal.pixels import PixelEncoder, pixel_levels


def _layer(loader: WeightLoader, config: Mapping[str, Any]) -> EncoderLayer:
    size, inner, eps = config["hidden_size"], config["intermediate_size"], config["layer_norm_eps"]
    qkv = Linear.stack(loader.under("self_attn"), dict.fromkeys(("q_proj", "k_proj", "v_proj"), True), size)
    return EncoderLayer(
        [LayerNorm(loader.under("layer_norm1"), size, eps), qkv],
        [Linear.load(loader.under("self_attn.out_proj"), size, size)],
        [
            LayerNorm(loader.under("layer_norm2"), size, eps),
            Linear.load(loader.under("mlp.fc1"), size, inner, activation_named(config["hidden_act"])),
            Linear.load(loader.under("mlp.fc2"), inner, size),
        ],
    )


class _Siglip(PixelEncoder):
    def __init__(self, tower: WeightLoader, spec: MediaSpec, merge: int) -> None:
        config, kernels = spec.vision, tower.kernels
        size, patch_size, heads = config["hidden_size"], config["patch_size"], config["num_attention_heads"]
        levels = {kind: pixel_levels(processor) for kind, processor in spec.processors.items()}
        super().__init__(kernels, patch_size, merge, levels)
        self.image_size, self.side = config["image_size"], config["image_size"] // patch_size
        self.max_rows = (self.side // merge) ** 2
        filters = tower.take("embeddings.patch_embedding.weight", size, 3, patch_size, patch_size)
        self.embedding = Linear(kernels, filters.flatten(1), tower.take("embeddings.patch_embedding.bias", size))
        table = "embeddings.position_embedding.weight"
        self.positions = tower.copy(table, self.side**2, size, dtype=kernels.activation_dtype)
        layers = [_layer(tower.under(f"encoder.layers.{i}"), config) for i in range(config["num_hidden_layers"])]
        self.stack = EncoderStack(kernels, layers, Heads(heads, heads, size // heads))
        self.final_norm = LayerNorm(tower.under("post_layernorm"), size, config["layer_norm_eps"])

    def count_rows(self, height: int, width: int) -> int:
        return self.max_rows if height == width == self.image_size else 0

    def largest_item(self, kind: str, max_rows: int) -> MediaItem:
        return MediaItem(kind, {"pixels": np.zeros((1, self.image_size, self.image_size, 3), np.uint8)}, self.max_rows)

    def encode(self, item: MediaItem) -> Work[Tensor]:
        x = yield from self.stack.run(self.embedding(self.patches(item).view(self.side**2, -1)) + self.positions)
        return self.project(self.squares(self.final_norm(x), self.side))

    @abstractmethod
    def project(self, squares: Tensor) -> Tensor: ...


class Idefics3Encoder(_Siglip):
    def __init__(self, loader: WeightLoader, spec: MediaSpec, hidden_size: int) -> None:
        super().__init__(loader.under("vision_model"), spec, spec.config.get("scale_factor", 2))
        self.positions = self.positions[_position_ids(self.side).to(self.positions.device)]
        inputs, connector = spec.vision["hidden_size"] * self.merge**2, "connector.modality_projection.proj"
        self.projection = Linear.load(loader.under(connector), inputs, hidden_size, bias=False)

    def project(self, squares: Tensor) -> Tensor:
        return self.projection.forward(squares.flatten(1))


def _position_ids(side: int) -> Tensor:
    """Each patch's entry in the table. The model finds it from a float32 fraction, whose rounding shifts some."""
    places = torch.bucketize(
        torch.arange(side) * (1 / torch.tensor(side)), torch.arange(1 / side, 1, 1 / side), right=True
    )
    return (places[:, None] * side + places).flatten()


class Gemma3Encoder(_Siglip):
    def __init__(self, loader: WeightLoader, spec: MediaSpec, hidden_size: int) -> None:
        config, projector = spec.vision, loader.under("multi_modal_projector")
        rows_per_side = math.isqrt(spec.config.get("mm_tokens_per_image", 256))
        super().__init__(
            loader.under("vision_tower"), spec, config["image_size"] // config["patch_size"] // rows_per_side
        )
        size = config["hidden_size"]
        self.norm = RMSNorm(self.kernels, 1 + projector.copy("mm_soft_emb_norm.weight", size), config["layer_norm_eps"])
        self.projection = Linear(self.kernels, projector.take("mm_input_projection_weight", size, hidden_size).T)
        head = f"{loader.prefix}vision_tower.head."  # SigLIP's own, for comparing images with texts
        loader.weights.discard(*(name for name in loader.weights.names if name.startswith(head)))

    def project(self, squares: Tensor) -> Tensor:
        return self.projection.forward(self.norm(squares.mean(1)))
