"""Turns operations on torch tensors into instructions, which run at once or are recorded to be replayed as one call."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tercet_worker.kernels.base import Batch, CacheShape, Draw, Forward, Kernels, LayerCache, Matrix
from tercet_worker.kernels.cpu import attention, instruction, linear, sampling, target
from tercet_worker.kernels.cpu.instruction import Instruction
from tercet_worker.kernels.cpu.memory import Activations, Arena, huge_pages
from tercet_worker.kernels.cpu.team import Program, Team

_FORMATS = {
    torch.bfloat16: instruction.BFLOAT16,
    torch.float16: instruction.FLOAT16,
    torch.float32: instruction.FLOAT32,
}


@dataclass
class _Recording:
    activations: Activations = field(default_factory=Activations)
    instructions: list[Instruction] = field(default_factory=list)


class _Replay:
    def __init__(self, team: Team, recording: _Recording, result: Tensor, forward: Forward) -> None:
        self._team, self._program, self._result = team, Program(recording.instructions), result
        self._owners = (recording, forward)  # of the memory that the program points to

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
        self._team.reserve(linear.SCRATCH_FLOATS)
        self._recording: _Recording | None = None

    @property
    def hardware(self) -> str:
        return target.NAME

    def close(self) -> None:
        self._team.close()

    def matrix(self, weight: Tensor, bias: Tensor | None = None) -> Matrix:
        padded = linear.pad_rows(weight, target.PANEL)
        packed = self._weights.take((len(padded) // target.PANEL, weight.shape[1], target.PANEL), self.dtype)
        linear.pack(padded, packed)
        if bias is not None:
            bias = linear.pad_rows(bias.to(torch.float32, copy=True), target.PANEL)
        return Matrix(packed, bias, len(weight))

    def gated_matrix(self, weight: Tensor, bias: Tensor | None = None) -> Matrix:
        paired = self.matrix(linear.pair_gate_and_up(weight), None if bias is None else linear.pair_gate_and_up(bias))
        return Matrix(paired.weight, paired.bias, len(weight) // 2)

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
            result = forward(Batch(*(torch.empty(max_rows, dtype=torch.int64) for _ in Batch._fields)))
        finally:
            self._recording = None
        return _Replay(self._team, recording, result, forward)

    def embed(self, table: Matrix, batch: Batch) -> Tensor:
        return self._emit(instruction.EMBED, len(batch.token_ids), table.weight.shape[1], batch, **_weights(table))

    def norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return self._emit(instruction.NORM, x.shape[0], x.shape[1], **_input(x), weight=_address(weight), scalar=eps)

    def linear(self, x: Tensor, matrix: Matrix, residual: Tensor | None = None) -> Tensor:
        operands = _input(x) | _weights(matrix)
        if residual is not None:
            operands |= {"residual": _address(residual), "residual_stride": residual.stride(0)}
        return self._emit(instruction.LINEAR, x.shape[0], matrix.out_features, **operands)

    def gated_linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        return self._emit(instruction.GATED_LINEAR, x.shape[0], matrix.out_features, **_input(x), **_weights(matrix))

    def rotate_and_cache(self, qkv: Tensor, rotary: Tensor, cache: LayerCache, batch: Batch) -> Tensor:
        width = qkv.shape[1] - 2 * cache.shape.num_kv_heads * cache.shape.head_size
        operands = _input(qkv) | _cache(cache)
        return self._emit(instruction.ROTATE, qkv.shape[0], width, batch, **operands, weight=_address(rotary))

    def attention(self, queries: Tensor, cache: LayerCache, batch: Batch, scale: float) -> Tensor:
        rows, width = queries.shape
        return self._emit(instruction.ATTEND, rows, width, batch, **_input(queries), **_cache(cache), scalar=scale)

    def log_softmax(self, logits: Tensor) -> Tensor:
        rows, width = logits.shape
        self._team.reserve(width + target.LANES)
        return self._emit(instruction.LOG_SOFTMAX, rows, width, **_input(logits))

    def restrict(self, logits: Tensor, rows: list[int], bits: bytearray) -> None:
        numbers, masks = np.array(rows), np.frombuffer(bits, np.uint8).reshape(len(rows), -(-logits.shape[1] // 8))
        operands = (_address(logits), logits.stride(0), logits.shape[1], masks.ctypes.data, masks.shape[1])
        self._team.run(Program([Instruction(instruction.RESTRICT, *operands, weight=numbers.ctypes.data)]), len(rows))

    def sample(self, logits: Tensor, draws: list[Draw]) -> list[int]:
        rows, width = logits.shape
        if len(draws) != rows:
            raise ValueError(f"{len(draws)} draws for {rows} rows")
        self._team.reserve(width + sampling.PADDING, width)
        records, tokens = np.array(draws, instruction.DRAW), torch.empty(rows, dtype=torch.int64)
        choose = Instruction(instruction.SAMPLE, tokens.data_ptr(), **_input(logits), weight=records.ctypes.data)
        self._team.run(Program([choose]), rows)
        return tokens.tolist()

    def _emit(self, operation: int, rows: int, width: int, batch: Batch | None = None, /, **operands: Any) -> Tensor:
        recording = self._recording
        out = recording.activations.take(rows, width) if recording else torch.empty((rows, width), dtype=torch.float32)
        made = Instruction(operation, out.data_ptr(), out.stride(0), width, **operands)
        if recording:
            recording.instructions.append(made)
        elif rows:
            self._team.run(Program([made]), rows, batch)
        return out


def _address(tensor: Tensor) -> int:
    if tensor.dtype != torch.float32 or tensor.stride(-1) != 1:
        raise TypeError("the cpu kernels take float32 tensors with unbroken rows")
    return tensor.data_ptr()


def _input(x: Tensor) -> dict[str, Any]:
    return {"x": _address(x), "x_stride": x.stride(0), "x_width": x.shape[1]}


def _weights(matrix: Matrix) -> dict[str, Any]:
    bias = 0 if matrix.bias is None else _address(matrix.bias)
    return {"weight": matrix.weight.data_ptr(), "weight_format": _FORMATS[matrix.weight.dtype], "bias": bias}


def _cache(cache: LayerCache) -> dict[str, Any]:
    return {
        "keys": cache.keys.data_ptr(),
        "values": cache.values.data_ptr(),
        "block_stride": cache.keys.stride(0),
        "block_size": cache.shape.block_size,
        "num_kv_heads": cache.shape.num_kv_heads,
        "head_size": cache.shape.head_size,
    }
