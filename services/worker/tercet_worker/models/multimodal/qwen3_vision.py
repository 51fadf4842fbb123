"""The vision encoder of Qwen3-VL and Qwen3.5, which takes images of any shape, and a video's frames two at a time."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from tercet.model.media import IMAGE, MAX_QWEN_ROWS, MediaSpec
from tercet.model.media_items import MediaItem
from tercet_worker.layers.attention import Heads
from tercet_worker.layers.encoder import EncoderLayer, EncoderStack, LayerNorm, Linear, Work, activation_named
from tercet_worker.layers.weights import WeightLoader
from tercet_worker.models.multimodal.pixels import CLIP_STATISTICS, PixelEncoder, pixel_levels, rotary_frequencies

_EPS = 1e-6


def deepstack_layers(spec: MediaSpec) -> list[int]:
    """Those whose results go to the decoder's first layers. Qwen3.5 has none, whatever its file says."""
    return spec.vision["deepstack_visual_indexes"] if spec.config["model_type"].startswith("qwen3_vl") else []


def _layer(loader: WeightLoader, config: Mapping[str, Any]) -> EncoderLayer:
    size, inner = config["hidden_size"], config["intermediate_size"]
    return EncoderLayer(
        [LayerNorm(loader.under("norm1"), size, _EPS), Linear.load(loader.under("attn.qkv"), size, 3 * size)],
        [Linear.load(loader.under("attn.proj"), size, size)],
        [
            LayerNorm(loader.under("norm2"), size, _EPS),
            Linear.load(loader.under("mlp.linear_fc1"), size, inner, activation_named(config["hidden_act"])),
            Linear.load(loader.under("mlp.linear_fc2"), inner, size),
        ],
    )


class _Merger(nn.Module):
    def __init__(self, loader: WeightLoader, normalized: int, size: int, hidden_size: int) -> None:
        super().__init__()
        self._normalized, self.norm = normalized, LayerNorm(loader.under("norm"), normalized, _EPS)
        self.up = Linear.load(loader.under("linear_fc1"), size, size, "gelu")
        self.down = Linear.load(loader.under("linear_fc2"), size, hidden_size)

    def forward(self, squares: Tensor) -> Tensor:
        return self.down.forward(self.up(self.norm(squares.view(-1, self._normalized)).view(len(squares), -1)))


class Qwen3VisionEncoder(PixelEncoder):
    max_rows = MAX_QWEN_ROWS

    def __init__(self, loader: WeightLoader, spec: MediaSpec, hidden_size: int) -> None:
        config, kernels, tower = spec.vision, loader.kernels, loader.under("visual")
        size, patch_size, heads = config["hidden_size"], config["patch_size"], config["num_heads"]
        levels = {
            kind: pixel_levels({**(CLIP_STATISTICS if kind == IMAGE else {}), **processor})
            for kind, processor in spec.processors.items()
        }
        super().__init__(kernels, patch_size, config["spatial_merge_size"], levels)
        self.max_frames, side = config["temporal_patch_size"], math.isqrt(config["num_position_embeddings"])
        filters = tower.take("patch_embed.proj.weight", size, 3, self.max_frames, patch_size, patch_size)
        self.embedding = Linear(kernels, filters.flatten(1), tower.take("patch_embed.proj.bias", size))
        self.positions = tower.copy("pos_embed.weight", side**2, size).view(1, side, side, size).permute(0, 3, 1, 2)
        self.frequencies = rotary_frequencies(config, size // heads // 2, 10000.0, kernels.device)
        layers = [_layer(tower.under(f"blocks.{index}"), config) for index in range(config["depth"])]
        self.stack = EncoderStack(kernels, layers, Heads(heads, heads, size // heads))
        merged, taps = size * self.merge**2, deepstack_layers(spec)
        self.merger = _Merger(tower.under("merger"), size, merged, hidden_size)
        mergers = {
            layer: _Merger(tower.under(f"deepstack_merger_list.{index}"), merged, merged, hidden_size)
            for index, layer in enumerate(taps)
        }
        self._taps, self.deepstack = sorted(taps), nn.ModuleList(mergers[layer] for layer in sorted(taps))

    def encode(self, item: MediaItem) -> Work[Tensor]:
        patches = self.patches(item)
        lines, columns = patches.shape[:2]
        x = self.embedding(patches.expand(-1, -1, -1, self.max_frames, -1, -1).reshape(lines * columns, -1))
        del patches
        positions = functional.interpolate(self.positions, (lines, columns), mode="bilinear", align_corners=True)
        x += positions[0].flatten(1).T
        del positions
        angles = torch.cat([axis[:, None] * self.frequencies for axis in self.coordinates(lines, columns)], dim=1)
        features, first = [], 0
        for layer, merger in zip(self._taps, self.deepstack, strict=True):
            x = yield from self.stack.run(x, angles, slice(first, first := layer + 1))
            features.append(merger(self.squares(x, columns)))
        x = yield from self.stack.run(x, angles, slice(first, None))
        return torch.cat([self.merger(self.squares(x, columns)), *features], dim=1)
