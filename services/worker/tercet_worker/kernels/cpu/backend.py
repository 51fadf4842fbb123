"""Turns operations on torch tensors into instructions, which run at once or are recorded to be replayed as one call."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tercet_worker.kernels.base import (
    Activation,
    Batch,
    CacheShape,
    Forward,
    GateActivation,
    Kernels,
    LayerCache,
    LayerNorm,
    LoraSlots,
    Matrix,
    QKNorm,
    SamplingMetadata,
)
from tercet_worker.kernels.cpu import attention, instruction, linear, sampling, target
from tercet_worker.kernels.cpu.instruction import Instruction
from tercet_worker.kernels.cpu.memory import Activations, Arena, huge_pages
from tercet_worker.kernels.cpu.team import Program, Team

_FORMATS = {
    torch.bfloat16: instruction.BFLOAT16,
    torch.float16: instruction.FLOAT16,
    torch.float32: instruction.FLOAT32,
    torch.int8: instruction.INT8,
}
_ACTIVATIONS = {
    None: instruction.NO_ACTIVATION,
    "silu": instruction.SILU,
    "gelu_tanh": instruction.GELU_TANH,
    "gelu": instruction.GELU,
    "quick_gelu": instruction.QUICK_GELU,
    "relu": instruction.RELU,
}


@dataclass
class _Recording:
    activations: Activations = field(default_factory=Activations)
    instructions: list[Instruction] = field(default_factory=list)
    # What the instructions point to. Not the tensors themselves: holding an activation would stop its buffer's reuse.
    storages: list[torch.UntypedStorage] = field(default_factory=list)


class _Replay:
    def __init__(self, team: Team, recording: _Recording, result: Tensor) -> None:
        self._team, self._program, self._result = team, Program(recording.instructions), result
        self._recording = recording  # owns the memory that the program points to

    def __call__(self, batch: Batch) -> Tensor:
        rows = batch.token_ids.shape[0]
        if rows > self._result.shape[0]:
            raise ValueError(f"a step of {rows} rows was recorded for at most {self._result.shape[0]}")
        self._team.run(self._program, rows, batch)
        return self._result[:rows]


class CpuKernels(Kernels):
    """Weights in `dtype`, activations and sums in float32, and a float16 cache."""

    name = "cpu"
    block_multiple = 16

    def __init__(self, dtype: torch.dtype, threads: int) -> None:
        self.device = torch.device("cpu")
        self.dtype, self.activation_dtype, self.cache_dtype = dtype, torch.float32, torch.float16
        self._weights = Arena()
        self._team = Team(threads)
        self._team.reserve(linear.scratch_floats())
        self._recording: _Recording | None = None

    @property
    def hardware(self) -> str:
        return target.NAME

    def close(self) -> None:
        self._team.close()

    def matrix(self, weight: Tensor, bias: Tensor | None = None, scales: Tensor | None = None) -> Matrix:
        width, dtype, depth = target.PANEL, self.dtype, weight.shape[1]
        if scales is not None:
            width, dtype = target.INT8_PANEL, torch.int8
            self._team.reserve(linear.scratch_floats(depth))
        padded = linear.pad_rows(weight.detach(), width)
        packed = self._weights.take((len(padded) // width, depth, width), dtype)
        linear.pack(padded, packed)
        bias, scales = (
            None if part is None else linear.pad_rows(part.detach().to(torch.float32, copy=True), width)
            for part in (bias, scales)
        )
        return Matrix(packed, bias, len(weight), scales)

    def gated_matrix(self, weight: Tensor, bias: Tensor | None = None, scales: Tensor | None = None) -> Matrix:
        bias, scales = (None if part is None else linear.pair_gate_and_up(part) for part in (bias, scales))
        return replace(self.matrix(linear.pair_gate_and_up(weight), bias, scales), out_features=len(weight) // 2)

    def new_cache(self, shape: CacheShape, num_blocks: int) -> list[LayerCache]:
        # A block's layers lie together, so memory is touched only as blocks come into use. The spare head at the end
        # of each keeps blocks out of each other's cache sets, and gives value tiles room to read past a narrow head.
        head = shape.head_size * shape.block_size
        layer = 2 * shape.num_kv_heads * head
        stride = shape.num_layers * layer + max(head, target.ATTENTION_WIDTH)
        blocks = huge_pages(2 * num_blocks * stride).view(torch.float16).view(num_blocks, stride)
        layers = blocks[:, : shape.num_layers * layer].unflatten(1, (shape.num_layers, 2, -1))
        capacity = num_blocks * shape.block_size
        self._team.reserve(attention.scratch_floats(shape.head_size, capacity), attention.scratch_ints(capacity))
        return [LayerCache(layers[:, index, 0], layers[:, index, 1], shape) for index in range(shape.num_layers)]

    def capture(self, forward: Forward, max_rows: int) -> Forward:
        recording = self._recording = _Recording()
        try:
            blank = torch.empty(max_rows, dtype=torch.int64)
            result = forward(Batch(blank, blank, blank, blank, blank, blank))
        finally:
            self._recording = None
        return _Replay(self._team, recording, result)

    def embed(self, table: Matrix, batch: Batch) -> Tensor:
        return self._emit(instruction.EMBED, len(batch.token_ids), table.weight.shape[1], batch, **_weights(table))

    def input_embeds(self, batch: Batch, width: int) -> Tensor:
        return self._emit(instruction.EMBED, len(batch.token_ids), width, batch)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return self._emit(instruction.NORM, len(x), x.shape[1], **_norm(x, weight, None, eps))

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        return self._add_norm(residual, _norm(x, weight, None, eps))

    def layer_norm(self, x: Tensor, norm: LayerNorm) -> Tensor:
        return self._emit(instruction.NORM, len(x), x.shape[1], **_norm(x, *norm))

    def add_layer_norm(self, x: Tensor, residual: Tensor, norm: LayerNorm) -> tuple[Tensor, Tensor]:
        return self._add_norm(residual, _norm(x, *norm))

    def _add_norm(self, residual: Tensor, operands: dict[str, Any]) -> tuple[Tensor, Tensor]:
        rows, width = operands["x"].shape
        total = self._output(rows, width)
        operands |= {"residual": _checked(residual, rows, width), "residual_stride": residual.stride(0), "total": total}
        return self._emit(instruction.NORM, rows, width, **operands), total

    def linear(self, x: Tensor, matrix: Matrix, activation: Activation | None = None) -> Tensor:
        operands = _input(x, matrix.weight.shape[1]) | _weights(matrix) | {"activation": _ACTIVATIONS[activation]}
        return self._emit(instruction.LINEAR, x.shape[0], matrix.out_features, **operands)

    def gated_linear(self, x: Tensor, matrix: Matrix, activation: GateActivation = "silu") -> Tensor:
        operands = _input(x, matrix.weight.shape[1]) | _weights(matrix) | {"activation": _ACTIVATIONS[activation]}
        return self._emit(instruction.GATED_LINEAR, x.shape[0], matrix.out_features, **operands)

    def new_lora(self, matrix: Matrix, rank: int, num_slots: int, gate: GateActivation | None = None) -> LoraSlots:
        """`up` has the matrix's own columns, padding and all, so that its result adds straight onto their sums."""
        width, panels = matrix.weight.shape[1], len(matrix.weight) * matrix.weight.shape[2] // target.PANEL
        down = self._weights.take((num_slots, -(-rank // target.PANEL), width, target.PANEL), torch.float32)
        up = self._weights.take((num_slots, panels, rank, target.PANEL), torch.float32)
        return LoraSlots(Matrix(down, None, rank), Matrix(up, None, panels * target.PANEL), num_slots, gate)

    def load_lora(self, low_rank: LoraSlots, slot: int, down: Tensor, up: Tensor) -> None:
        for weight, slots in (
            (down, low_rank.down),
            (linear.pair_gate_and_up(up) if low_rank.gate else up, low_rank.up),
        ):
            linear.pack(linear.pad_rows(weight, slots.weight.shape[1] * target.PANEL), slots.weight[slot])

    def lora_linear(self, x: Tensor, matrix: Matrix, low_rank: LoraSlots, batch: Batch) -> Tensor:
        added = x
        for slots in (low_rank.down, low_rank.up):
            operands = _input(added, slots.weight.shape[2]) | _weights(slots) | {"slot_stride": slots.weight.stride(0)}
            added = self._emit(instruction.SLOT_LINEAR, len(x), slots.out_features, batch, **operands)
        operands = _input(x, matrix.weight.shape[1]) | _weights(matrix) | {"activation": _ACTIVATIONS[low_rank.gate]}
        operands |= {"residual": added, "residual_stride": added.stride(0)}
        operation = instruction.GATED_LINEAR if low_rank.gate else instruction.LINEAR
        return self._emit(operation, len(x), matrix.out_features, batch, **operands)

    def rope_and_cache(
        self, qkv: Tensor, rotary: Tensor, cache: LayerCache, batch: Batch, norms: QKNorm | None = None
    ) -> Tensor:
        operands, size = _input(qkv) | _cache(cache), cache.shape.head_size
        width = qkv.shape[1] - 2 * cache.shape.num_kv_heads * size
        _count_query_heads(width, cache.shape)
        if turned := rotary.shape[1]:
            if turned % 2 or turned > size:
                raise ValueError(f"a rotary table of width {turned} does not fit heads of size {size}")
            operands |= {"rotary": _checked(rotary), "rotary_stride": rotary.stride(0), "rotary_width": turned}
        if norms:
            operands |= {"weight": _checked(norms.query_weight, size), "key_weight": _checked(norms.key_weight, size)}
            operands["scalar"] = norms.eps
        return self._emit(instruction.ROTATE, qkv.shape[0], width, batch, **operands)

    def attention(
        self,
        queries: Tensor,
        cache: LayerCache,
        batch: Batch,
        scale: float,
        window: int = 0,
        sinks: Tensor | None = None,
        *,
        causal: bool = True,
    ) -> Tensor:
        if window < 0:
            raise ValueError(f"a window of {window} tokens")
        operands = _input(queries) | _cache(cache) | {"scalar": scale, "window": window, "looks_ahead": not causal}
        rows, width = queries.shape
        heads = _count_query_heads(width, cache.shape)
        if sinks is not None:
            operands["weight"] = _checked(sinks, heads)
        return self._emit(instruction.ATTEND, rows, width, batch, **operands)

    def log_softmax(self, logits: Tensor) -> Tensor:
        rows, width = logits.shape
        self._team.reserve(width + target.LANES)
        return self._emit(instruction.LOG_SOFTMAX, rows, width, **_input(logits))

    def apply_token_bitmask(self, logits: Tensor, rows: list[int], bits: bytearray) -> None:
        numbers, masks = np.array(rows), np.frombuffer(bits, np.uint8).reshape(len(rows), -(-logits.shape[1] // 8))
        operands = (_checked(logits).data_ptr(), logits.stride(0), logits.shape[1], masks.ctypes.data, masks.shape[1])
        self._team.run(Program([Instruction(instruction.RESTRICT, *operands, weight=numbers.ctypes.data)]), len(rows))

    def sample(self, logits: Tensor, draws: list[SamplingMetadata]) -> Tensor:
        rows, width = logits.shape
        if len(draws) != rows:
            raise ValueError(f"{len(draws)} draws for {rows} rows")
        self._team.reserve(width + sampling.PADDING, width)
        records, tokens = np.array(draws, instruction.DRAW), torch.empty(rows, dtype=torch.int64)
        operands = _addresses(_input(logits)) | {"weight": records.ctypes.data}
        self._team.run(Program([Instruction(instruction.SAMPLE, tokens.data_ptr(), **operands)]), rows)
        return tokens

    def _output(self, rows: int, width: int) -> Tensor:
        if self._recording:
            return self._recording.activations.take(rows, width)
        return torch.empty((rows, width), dtype=torch.float32)

    def _emit(self, operation: int, rows: int, width: int, batch: Batch | None = None, /, **operands: Any) -> Tensor:
        """The operands are an instruction's fields, with tensors in place of addresses."""
        if batch and batch.positions.shape[0] != rows:
            raise ValueError(f"{rows} rows for a batch of {batch.positions.shape[0]}")
        out = self._output(rows, width)
        made = Instruction(operation, out.data_ptr(), out.stride(0), width, **_addresses(operands))
        if recording := self._recording:
            recording.instructions.append(made)
            recording.storages += [part.untyped_storage() for part in operands.values() if isinstance(part, Tensor)]
        elif rows and width:
            self._team.run(Program([made]), rows, batch)
        return out


def _addresses(operands: dict[str, Any]) -> dict[str, Any]:
    return {name: part.data_ptr() if isinstance(part, Tensor) else part for name, part in operands.items()}


def _checked(tensor: Tensor, *shape: int) -> Tensor:
    """The kernels trust their addresses, so a tensor of the wrong kind would be read out of bounds."""
    if tensor.dtype != torch.float32 or not tensor.is_cpu or (tensor.stride(-1) != 1 and tensor.shape[-1] > 1):
        raise TypeError("the cpu kernels take float32 tensors in main memory, with unbroken rows")
    if shape and tensor.shape != shape:
        raise ValueError(f"expected a tensor of shape {shape}, not {tuple(tensor.shape)}")
    return tensor


def _count_query_heads(width: int, shape: CacheShape) -> int:
    if width <= 0 or width % (shape.num_kv_heads * shape.head_size):
        raise ValueError(f"queries of width {width} do not fit {shape.num_kv_heads} heads of size {shape.head_size}")
    return width // shape.head_size


def _input(x: Tensor, width: int | None = None) -> dict[str, Any]:
    shape = x.shape
    if len(shape) != 2 or width not in (None, shape[1]):
        raise ValueError(f"expected a tensor of shape (rows, {width or 'features'}), not {tuple(shape)}")
    return {"x": _checked(x), "x_stride": x.stride(0), "x_width": shape[1]}


def _norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> dict[str, Any]:
    operands = _input(x) | {"weight": _checked(weight, x.shape[1]), "scalar": eps}
    return operands if bias is None else operands | {"bias": _checked(bias, x.shape[1])}


def _weights(matrix: Matrix) -> dict[str, Any]:
    bias, scales = (0 if part is None else _checked(part) for part in (matrix.bias, matrix.scales))
    return {"weight": matrix.weight, "weight_format": _FORMATS[matrix.weight.dtype], "bias": bias, "scales": scales}


def _cache(cache: LayerCache) -> dict[str, Any]:
    return {
        "keys": cache.keys,
        "values": cache.values,
        "block_stride": cache.keys.stride(0),
        "block_size": cache.shape.block_size,
        "num_kv_heads": cache.shape.num_kv_heads,
        "head_size": cache.shape.head_size,
    }
