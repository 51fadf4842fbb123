"""Whisper's encoder, and Qwen2-Audio's, which pools its rows in pairs and leaves out those of the padding."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from tercet.model.media import MediaSpec
from tercet.model.media_items import MediaItem
from tercet_worker.layers.attention import Heads
from tercet_worker.layers.encoder import EncoderLayer, EncoderStack, LayerNorm, Linear, Work, activation_named
from tercet_worker.layers.weights import WeightLoader
from tercet_worker.models.media import MediaEncoder

EPS = 1e-5
QKV_BIASES = {"q_proj": True, "k_proj": False, "v_proj": True}


def _layer(loader: WeightLoader, config: Mapping[str, Any]) -> EncoderLayer:
    size, inner = config["d_model"], config["encoder_ffn_dim"]
    return EncoderLayer(
        [
            LayerNorm(loader.under("self_attn_layer_norm"), size, EPS),
            Linear.stack(loader.under("self_attn"), QKV_BIASES, size),
        ],
        [Linear.load(loader.under("self_attn.out_proj"), size, size)],
        [
            LayerNorm(loader.under("final_layer_norm"), size, EPS),
            Linear.load(loader.under("fc1"), size, inner, activation_named(config["activation_function"])),
            Linear.load(loader.under("fc2"), inner, size),
        ],
    )


class _Convolution(nn.Module):
    """Over three frames, as a product."""

    def __init__(self, loader: WeightLoader, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        filters = loader.take("weight", outputs, inputs, 3).transpose(1, 2).flatten(1)
        self.linear, self._stride = Linear(loader.kernels, filters, loader.take("bias", outputs), "gelu"), stride

    def forward(self, x: Tensor) -> Tensor:
        padded, width = functional.pad(x, (0, 0, 1, 1)).flatten(), x.shape[1]
        return self.linear.forward(padded.unfold(0, 3 * width, self._stride * width).contiguous())


class WhisperEncoder(MediaEncoder):
    """An item is `features`, the float32 `[frames, bins]` of a whole window. Two frames make a row."""

    def __init__(self, tower: WeightLoader, config: Mapping[str, Any]) -> None:
        super().__init__()
        size, heads, self.kernels = config["d_model"], config["encoder_attention_heads"], tower.kernels
        self.max_rows, self._shape = (
            config["max_source_positions"],
            (2 * config["max_source_positions"], config["num_mel_bins"]),
        )
        self.convolutions = nn.Sequential(
            _Convolution(tower.under("conv1"), config["num_mel_bins"], size, 1),
            _Convolution(tower.under("conv2"), size, size, 2),
        )
        self.positions = tower.copy("embed_positions.weight", self.max_rows, size, dtype=self.kernels.activation_dtype)
        layers = [_layer(tower.under(f"layers.{index}"), config) for index in range(config["encoder_layers"])]
        self.stack = EncoderStack(self.kernels, layers, Heads(heads, heads, size // heads))
        self.final_norm = LayerNorm(tower.under("layer_norm"), size, EPS)

    def takes(self, item: MediaItem) -> bool:
        return self._has_a_window(item) and item.num_rows == self.max_rows

    def encode(self, item: MediaItem) -> Work[Tensor]:
        return self.final_norm.forward((yield from self.stack.run(self._embed(item))))

    def largest_item(self, kind: str, max_rows: int) -> MediaItem:
        return MediaItem(kind, {"features": np.zeros(self._shape, np.float32)}, self.max_rows)

    def _has_a_window(self, item: MediaItem) -> bool:
        return "features" in item.tensors and item.tensors["features"].shape == self._shape

    def _embed(self, item: MediaItem) -> Tensor:
        features = self.kernels.upload(torch.tensor(item.tensors["features"])).to(self.kernels.activation_dtype)
        x: Tensor = self.convolutions(features)
        return x.add_(self.positions)


class Qwen2AudioEncoder(WhisperEncoder):
    """An item also has `length`, the number of frames before the padding."""

    def __init__(self, loader: WeightLoader, spec: MediaSpec, hidden_size: int) -> None:
        super().__init__(loader.under("audio_tower"), spec.audio)
        self.projection = Linear.load(loader.under("multi_modal_projector.linear"), spec.audio["d_model"], hidden_size)

    def takes(self, item: MediaItem) -> bool:
        has_length = "length" in item.tensors and item.tensors["length"].shape == (1,)
        return (
            has_length
            and self._has_a_window(item)
            and 0 < item.num_rows == self._length(item) // 2 <= self.max_rows // 2
        )

    def encode(self, item: MediaItem) -> Work[Tensor]:
        x = yield from self.stack.run(self._embed(item)[: self._length(item)])
        pairs = x[: 2 * item.num_rows].unflatten(0, (-1, 2))
        return self.projection.forward(self.final_norm((pairs[:, 0] + pairs[:, 1]) / 2))

    def largest_item(self, kind: str, max_rows: int) -> MediaItem:
        rows, item = min(self.max_rows // 2, max_rows), super().largest_item(kind, max_rows)
        return item._replace(tensors={**item.tensors, "length": np.array([4 * rows])}, num_rows=rows)

    @staticmethod
    def _length(item: MediaItem) -> int:
        """In rows, before they are pooled."""
        return (int(item.tensors["length"][0]) + 1) // 2
