"""Every operation in plain torch, on any device: the definition that the other back ends are held to."""

import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tercet_worker.kernels.base import (
    FP8,
    FP8_MAX,
    NO_TOKEN,
    Activation,
    AttentionParams,
    Batch,
    CacheShape,
    DenseMatrix,
    Gate,
    Kernels,
    LayerCache,
    LayerNorm,
    LoraSlots,
    Matrix,
    QKNorm,
    SamplingMetadata,
)
from tercet_worker.kernels.quantized_weight import Weight, as_parts, rows_at_once, widen

_MAX_SCORES = 1 << 24
"""Attention takes a prompt's rows a few at a time, so that its memory does not grow with the square of the length."""
ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "gelu": functional.gelu,
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "relu": functional.relu,
}


class _Part(NamedTuple):
    weight: Weight  # with no `column_inputs`, since finding their order would read the device at every use
    input_columns: Tensor | None  # that order

    def rows(self, which: Tensor | slice, dtype: torch.dtype) -> Tensor:
        rows = self.weight[which]
        rows = rows if isinstance(rows, Tensor) else rows.dequantize().to(dtype)
        return rows if self.input_columns is None else rows[:, self.input_columns]


@dataclass(frozen=True)
class _QuantizedMatrix(Matrix):
    """It has a byte for each code, and is widened a few rows at a time at every use."""

    parts: tuple[_Part, ...]
    bias: Tensor | None


class ReferenceKernels(Kernels):
    name = "reference"

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = self.activation_dtype = self.plain_cache_dtype = dtype
        on_a_gpu = device.type == "cuda"
        self.hardware = torch.cuda.get_device_name(device) if on_a_gpu else torch.backends.cpu.get_cpu_capability()

    def matrix(
        self, weights: Weight | Sequence[Weight], bias: Tensor | None = None, gate: Gate | None = None
    ) -> Matrix:
        parts = as_parts(weights)
        height = sum(part.shape[0] for part in parts)
        sizes = parts[0].shape[1], height // 2 if gate else height
        bias = None if bias is None else self._copy(bias, self.dtype)
        if all(isinstance(part, Tensor) for part in parts):
            return DenseMatrix(*sizes, gate, self._copy(widen(parts, self.dtype)), bias)
        return _QuantizedMatrix(*sizes, gate, tuple(map(self._part, parts)), bias)

    def _copy(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        return tensor.to(self.device, dtype, copy=True).contiguous()

    def _part(self, weight: Weight) -> _Part:
        if isinstance(weight, Tensor):
            return _Part(self._copy(weight, self.dtype), None)
        inputs = weight.column_inputs
        order = None if inputs is None else self._copy(inputs.argsort()[-weight.shape[1] :])
        return _Part(replace(weight, column_inputs=None).map_tensors(self._copy), order)

    def _rows(self, matrix: Matrix, token_ids: Tensor) -> Tensor:
        """Some of the weights, in `dtype`."""
        if isinstance(matrix, DenseMatrix):
            return matrix.weight[token_ids]
        assert isinstance(matrix, _QuantizedMatrix)
        out = token_ids.new_zeros((), dtype=self.dtype)
        for part in matrix.parts:
            height = part.weight.shape[0]
            out = torch.where(token_ids[:, None] >= 0, part.rows(token_ids.clamp(0, height - 1), self.dtype), out)
            token_ids = token_ids - height
        return out

    def new_cache(
        self, shape: CacheShape, num_blocks: int, memory: Tensor | None = None, *, plain: bool = False
    ) -> list[LayerCache]:
        size = (shape.num_layers, 2, shape.block_size, shape.num_kv_heads, shape.head_size)
        if memory is None:
            dtype = self.plain_cache_dtype if plain else self.cache_dtype
            layers = torch.empty((*size[:2], num_blocks, *size[2:]), dtype=dtype, device=self.device)
        else:
            layers = memory[:, : math.prod(size)].unflatten(1, size).movedim(0, 2)
        return [LayerCache(keys, values, shape) for keys, values in layers]

    def embed(self, table: Matrix, batch: Batch, stand_in: int = -1) -> Tensor:
        x = self._rows(table, torch.where(batch.token_ids < 0, max(0, stand_in), batch.token_ids))
        if batch.embeds is None or stand_in >= 0:
            return x
        embeds = batch.embeds[(-1 - batch.token_ids).clamp(min=0)].to(x.dtype)
        return torch.where(batch.token_ids[:, None] < 0, embeds, x)

    def input_embeds(self, batch: Batch, width: int) -> Tensor:
        assert batch.embeds is not None
        return batch.embeds.to(self.activation_dtype)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None) -> tuple[Tensor, Tensor]:
        total = x if residual is None else x + residual
        return _rms_norm(total.float(), weight, eps).to(total.dtype), total

    def layer_norm(self, x: Tensor, norm: LayerNorm, residual: Tensor | None = None) -> tuple[Tensor, Tensor]:
        total = x if residual is None else x + residual
        return functional.layer_norm(total.float(), total.shape[1:], *norm).to(total.dtype), total

    def linear(self, x: Tensor, matrix: Matrix, activation: Activation | None = None) -> Tensor:
        out = self._matmul(x, matrix)
        if matrix.gate:
            return self._act_and_mul(out, matrix.gate)
        return ACTIVATIONS[activation](out) if activation else out

    def _matmul(self, x: Tensor, matrix: Matrix) -> Tensor:
        if isinstance(matrix, DenseMatrix):
            return functional.linear(x, matrix.weight, matrix.bias)
        assert isinstance(matrix, _QuantizedMatrix)
        height = rows_at_once(matrix.in_features, self.device)
        products = [
            functional.linear(x, part.rows(slice(first, first + height), self.dtype))
            for part in matrix.parts
            for first in range(0, part.weight.shape[0], height)
        ]
        out = torch.cat(products, dim=1)
        return out if matrix.bias is None else out.add_(matrix.bias)

    def _act_and_mul(self, gate_up: Tensor, activation: Gate) -> Tensor:
        gate, up = gate_up.chunk(2, dim=-1)
        return ACTIVATIONS[activation](gate) * up

    def new_lora(self, matrix: Matrix, rank: int, num_slots: int) -> LoraSlots:
        def zeros(rows: int, columns: int) -> DenseMatrix:
            return DenseMatrix(columns, rows, None, torch.zeros(rows, columns, dtype=self.dtype, device=self.device))

        height, ranks = matrix.out_features * (2 if matrix.gate else 1), num_slots * rank
        return LoraSlots(zeros(ranks, matrix.in_features), zeros(height, ranks), num_slots, bool(matrix.gate))

    def load_lora(self, lora: LoraSlots, slot: int, lora_a: Tensor, lora_b: Tensor) -> None:
        lora.lora_a.weight.chunk(lora.num_slots)[slot].copy_(lora_a)
        lora.lora_b.weight.chunk(lora.num_slots, dim=1)[slot].copy_(lora_b)

    def lora_linear(self, x: Tensor, matrix: Matrix, lora: LoraSlots, batch: Batch) -> Tensor:
        """Two dense products over all the slots, with the others' terms zeroed between them, so that no shape depends
        on the batch and a graph can hold it."""
        out = self._matmul(x, matrix)
        if batch.adapter_slots is not None:
            own = batch.adapter_slots[:, None] == torch.arange(lora.num_slots, device=self.device)
            inner = self._matmul(x, lora.lora_a).unflatten(1, (lora.num_slots, -1))
            out += self._matmul(torch.where(own[:, :, None], inner, 0).flatten(1), lora.lora_b)
        return self._act_and_mul(out, matrix.gate) if matrix.gate else out

    def rope_and_cache(
        self,
        qkv: Tensor,
        rotary: Tensor,
        cache: LayerCache,
        batch: Batch,
        norms: QKNorm | None = None,
        cache_scales: Tensor | None = None,
    ) -> Tensor:
        kv_heads, half = cache.shape.num_kv_heads, rotary.shape[1] // 2
        heads = qkv.unflatten(1, (-1, cache.shape.head_size))  # [rows, query + key + value heads, head_size]
        qk = heads[:, :-kv_heads].float()
        if norms:
            queries = _rms_norm(qk[:, :-kv_heads], norms.query_weight, norms.eps)
            qk = torch.cat([queries, _rms_norm(qk[:, -kv_heads:], norms.key_weight, norms.eps)], dim=1)
        if half:
            cos, sin = rotary[rotary_rows(batch), None].chunk(2, dim=-1)
            low, high, rest = qk.tensor_split([half, 2 * half], dim=-1)
            qk = torch.cat([low * cos - high * sin, high * cos + low * sin, rest], dim=-1)
        slots = batch.of_group(cache.group).slots
        places = slots // cache.shape.block_size, slots % cache.shape.block_size
        key_scales, value_scales = (1.0, 1.0) if cache_scales is None else cache_scales[:, :, None]
        cache.keys[places] = to_cache(qk[:, -kv_heads:], cache.keys.dtype, key_scales)
        cache.values[places] = to_cache(heads[:, -kv_heads:], cache.values.dtype, value_scales)
        return torch.flatten(qk[:, :-kv_heads].to(qkv.dtype), 1)

    def attention(self, queries: Tensor, cache: LayerCache, batch: Batch, params: AttentionParams) -> Tensor:
        scale, window, sinks, causal = params[:4]
        horizons = batch.horizons if params.sees_ahead and batch.horizons is not None else batch.positions
        heads = queries.unflatten(1, (-1, cache.shape.head_size))
        out: Tensor = torch.empty_like(heads)
        positions, block_starts = batch.positions.tolist(), batch.of_group(cache.group).block_starts.tolist()
        for sequence, (start, end) in enumerate(pairwise(batch.row_starts.tolist())):
            length = min(positions[end - 1] + 1, params.num_keys or sys.maxsize)
            blocks = batch.block_ids[block_starts[sequence] : block_starts[sequence + 1]]
            keys, values = (part[blocks].flatten(0, 1)[:length] for part in (cache.keys, cache.values))
            if keys.dtype == FP8:
                scales = (1.0, 1.0) if params.cache_scales is None else params.cache_scales[:, :, None]
                keys, values = ((keys.float() * scales[0]).to(out.dtype), (values.float() * scales[1]).to(out.dtype))
            if window and causal:  # what has left the window may be NaN, which no mask would hide
                gone = max(0, positions[start] + 1 - window)
                keys[:gone] = values[:gone] = 0
            if sinks is not None:  # a key and a value of zeros, whose score comes from the mask
                keys, values = (functional.pad(part, (0, 0, 0, 0, 0, 1)) for part in (keys, values))
            chunk_rows = max(1, _MAX_SCORES // (length * heads.shape[1]))
            for first in range(start, end, chunk_rows):
                rows = slice(first, min(first + chunk_rows, end))
                own, others = batch.positions[rows, None], torch.arange(length, device=self.device)
                oldest = own + 1 - window if window else torch.where(own < params.first_key, 0, params.first_key)
                mask = (others <= horizons[rows, None]) & (others >= oldest) | (not causal)
                if sinks is not None:
                    added = torch.where(mask, 0.0, -torch.inf).expand(len(sinks), -1, -1)
                    sink_scores = sinks[:, None, None].expand(-1, len(own), 1)
                    mask = torch.cat([added, sink_scores], dim=2).to(queries.dtype)
                q, k, v = (part.transpose(0, 1)[None] for part in (heads[rows], keys, values))
                attended = functional.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True)
                out[rows] = attended[0].transpose(0, 1)
        return out.flatten(1)

    def log_softmax(self, logits: Tensor) -> Tensor:
        return logits.log_softmax(-1)

    def apply_token_bitmask(self, logits: Tensor, rows: list[int], bitmask: bytearray) -> None:
        packed = torch.frombuffer(bitmask, dtype=torch.uint8).view(len(rows), -1, 1).to(self.device)
        allowed = (packed >> torch.arange(8, dtype=torch.uint8, device=self.device) & 1).flatten(1)
        logits[rows] = logits[rows].masked_fill(allowed[:, : logits.shape[1]] == 0, -torch.inf)

    def sample(self, logits: Tensor, metadata: list[SamplingMetadata]) -> Tensor:
        token_ids = [_sample_row(row, params) for row, params in zip(logits, metadata, strict=True)]
        return self.upload(torch.tensor(token_ids))


def to_cache(x: Tensor, dtype: torch.dtype, scale: Tensor | float = 1.0) -> Tensor:
    """Only FP8 has a scale. torch's own cast to it makes a NaN of what is too large."""
    return ((x.float() / scale).nan_to_num().clamp(-FP8_MAX, FP8_MAX) if dtype == FP8 else x).to(dtype)


def rotary_rows(batch: Batch) -> Tensor:
    return batch.positions if batch.rotary_rows is None else batch.rotary_rows


def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return weight * (x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps))


def _sample_row(logits: Tensor, params: SamplingMetadata) -> int:
    highest = logits.max()
    if not highest.isfinite():
        return NO_TOKEN
    if params.temperature == 0:
        return int(logits.argmax())
    weights = ((logits - highest).double() / params.temperature).exp()  # the likeliest token weighs 1
    weights[weights < params.min_p] = 0
    if 0 < params.top_k < len(weights):
        weights[weights < weights.topk(params.top_k).values[-1]] = 0
    if params.top_p < 1:
        ranked = weights.sort(descending=True).values
        mass = ranked.cumsum(0)
        weights[weights < ranked[torch.searchsorted(mass, params.top_p * mass[-1])]] = 0
    mass = weights.cumsum(0)
    return int(torch.searchsorted(mass, params.uniform * mass[-1], right=True))
