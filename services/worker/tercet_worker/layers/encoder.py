"""The layers of an image or audio encoder, in which every row of an item sees all the others.

They are never recorded, so they may use torch between the kernels. Every rank holds all of them.
"""

from collections.abc import Generator, Sequence
from typing import TypeVar

import torch
from torch import Tensor, nn

from tercet.runtime.errors import StartupError
from tercet_worker.kernels.base import Activation, AttentionParams, Batch, CacheShape, Kernels, LayerCache, QKNorm
from tercet_worker.kernels.quantized_weight import Weight
from tercet_worker.layers.attention import Heads
from tercet_worker.layers.norm import load_layer_norm
from tercet_worker.layers.weights import WeightLoader

_Result = TypeVar("_Result")
Work = Generator[int, None, _Result]
"""A computation that can pause. It yields what it has done since the last pause, in rows times layers."""

_ACTIVATIONS: dict[str, Activation] = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "quick_gelu": "quick_gelu",
    "relu": "relu",
    "silu": "silu",
}
_BLOCK_SIZE = 32
_CPU_BAND_ROWS, _GPU_BAND_ROWS = 2048, 16384
_KEYS_PER_LAYER = 8192
"""Attending to about this many keys costs a row as much as the rest of a layer does."""


def activation_named(name: str) -> Activation:
    if name not in _ACTIVATIONS:
        raise StartupError(f"Tercet has no encoder with the activation {name}; choose another model.")
    return _ACTIVATIONS[name]


class Linear(nn.Module):
    def __init__(
        self,
        kernels: Kernels,
        weights: Weight | Sequence[Weight],
        bias: Tensor | None = None,
        activation: Activation | None = None,
    ) -> None:
        super().__init__()
        self.kernels, self.matrix, self.activation = kernels, kernels.compact_matrix(weights, bias), activation

    @classmethod
    def load(
        cls, loader: WeightLoader, inputs: int, outputs: int, activation: Activation | None = None, *, bias: bool = True
    ) -> "Linear":
        weight = loader.take_weight("weight", outputs, inputs)
        return cls(loader.kernels, weight, loader.take("bias", outputs) if bias else None, activation)

    @classmethod
    def stack(cls, loader: WeightLoader, has_bias: dict[str, bool], size: int) -> "Linear":
        """Square modules that read the same input."""
        weights = [loader.take_weight(f"{name}.weight", size, size) for name in has_bias]
        biases = [loader.copy(f"{name}.bias", size) if has else None for name, has in has_bias.items()]
        zeros = torch.zeros(size, device=loader.kernels.device)
        bias = torch.cat([zeros if one is None else one for one in biases]) if any(has_bias.values()) else None
        return cls(loader.kernels, weights, bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.kernels.linear(x, self.matrix, self.activation)


class LayerNorm(nn.Module):
    def __init__(self, loader: WeightLoader, size: int, eps: float) -> None:
        super().__init__()
        self.kernels, self.norm = loader.kernels, load_layer_norm(loader, size, eps)

    def forward(self, x: Tensor) -> Tensor:
        return self.kernels.layer_norm(x, self.norm)[0]


class RMSNorm(nn.Module):
    """Of each run of `len(weight)` features."""

    def __init__(self, kernels: Kernels, weight: Tensor, eps: float) -> None:
        super().__init__()
        self.kernels, self.weight, self.eps = kernels, weight, float(eps)

    def forward(self, x: Tensor) -> Tensor:
        return self.kernels.rms_norm(x.reshape(-1, len(self.weight)), self.weight, self.eps)[0].view(x.shape)


class Gated(nn.Module):
    def __init__(self, gate: nn.Module, up: nn.Module) -> None:
        super().__init__()
        self.gate, self.up = gate, up

    def forward(self, x: Tensor) -> Tensor:
        product: Tensor = self.gate(x) * self.up(x)
        return product


class EncoderLayer(nn.Module):
    """`x += output(attention(qkv(x)))`, and then `x += mlp(x)`. Each of the three includes its norms."""

    def __init__(
        self,
        qkv: Sequence[nn.Module],
        output: Sequence[nn.Module],
        mlp: Sequence[nn.Module],
        qk_norm: QKNorm | None = None,
    ) -> None:
        super().__init__()
        self.qkv, self.output, self.mlp = (nn.Sequential(*parts) for parts in (qkv, output, mlp))
        self.qk_norm = qk_norm


class EncoderStack(nn.Module):
    """It goes through a layer in bands of rows, so that no item is too large to pause often, whatever its shape."""

    def __init__(
        self, kernels: Kernels, layers: Sequence[EncoderLayer], heads: Heads, scale: float | None = None
    ) -> None:
        super().__init__()
        self.kernels, self.layers = kernels, nn.ModuleList(layers)
        self._shape = CacheShape(1, heads.num_kv_heads, heads.head_size, _BLOCK_SIZE)
        self._params = AttentionParams(heads.head_size**-0.5 if scale is None else scale, causal=False)
        self._band_rows = _CPU_BAND_ROWS if kernels.device.type == "cpu" else _GPU_BAND_ROWS

    def run(self, x: Tensor, angles: Tensor | None = None, layers: slice = slice(None)) -> Work[Tensor]:
        """`x` is overwritten. `angles` is float32 `[rows, head_size / 2]`, for heads that are rotated."""
        kernels, rows = self.kernels, len(x)
        rotary = x.new_empty(rows, 0, dtype=torch.float32) if angles is None else _rotary_table(angles)
        bands = [range(first, min(first + self._band_rows, rows)) for first in range(0, rows, self._band_rows)]
        batches = [self._batch(band, rows) for band in bands]
        [cache] = kernels.new_cache(self._shape, len(batches[0].block_ids), plain=True)
        for layer in list(self.layers)[layers]:
            assert isinstance(layer, EncoderLayer)
            yield from self._run_layer(layer, x.split(self._band_rows), batches, rotary, cache)
        return x

    def _run_layer(
        self, layer: EncoderLayer, bands: Sequence[Tensor], batches: list[Batch], rotary: Tensor, cache: LayerCache
    ) -> Work[None]:
        queries = []
        for x, batch in zip(bands, batches, strict=True):
            queries.append(self.kernels.rope_and_cache(layer.qkv(x), rotary, cache, batch, layer.qk_norm))
            yield len(x) // 4
        for x, batch in zip(bands, batches, strict=True):
            x += layer.output(self.kernels.attention(queries.pop(0), cache, batch, self._params))
            x += layer.mlp(x)
            yield len(x) * 3 // 4 + len(x) * len(rotary) // _KEYS_PER_LAYER

    def _batch(self, band: range, rows: int) -> Batch:
        """Each row has the position of the item's last, and so sees them all."""
        device, num_blocks = self.kernels.device, -(-rows // _BLOCK_SIZE)
        own, blocks = torch.arange(band.start, band.stop, device=device), torch.arange(num_blocks, device=device)
        row_starts, block_starts = (torch.tensor([0, end], device=device) for end in (len(band), num_blocks))
        last = torch.full_like(own, rows - 1)
        return Batch(own, last, own, row_starts, block_starts, blocks, max_query_len=len(band), rotary_rows=own)


def _rotary_table(angles: Tensor) -> Tensor:
    exact = angles.double()
    return torch.cat([exact.cos(), exact.sin()], dim=1).float()
