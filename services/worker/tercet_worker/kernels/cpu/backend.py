"""Makes operations from torch tensors. They run at once, or are recorded to be replayed in one native call."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tercet_worker.kernels.base import (
    Activation,
    AttentionParams,
    Batch,
    CacheShape,
    DenseMatrix,
    Forward,
    Gate,
    Kernels,
    LayerCache,
    LayerNorm,
    LoraSlots,
    Matrix,
    QKNorm,
    SamplingMetadata,
)
from tercet_worker.kernels.cpu.memory import ActivationPool, Arena, huge_pages
from tercet_worker.kernels.cpu.operation import Rows, checked
from tercet_worker.kernels.cpu.ops import attention, linear, sampling
from tercet_worker.kernels.cpu.ops.attention import Attention, PagedCache
from tercet_worker.kernels.cpu.ops.embedding import Embed, InputEmbeds
from tercet_worker.kernels.cpu.ops.linear import Linear, LoraMatmul, PackedMatrix
from tercet_worker.kernels.cpu.ops.logits import ApplyTokenBitmask, LogSoftmax
from tercet_worker.kernels.cpu.ops.norm import Norm
from tercet_worker.kernels.cpu.ops.rope import RopeAndCache
from tercet_worker.kernels.cpu.program import Program
from tercet_worker.kernels.cpu.simd import target
from tercet_worker.kernels.cpu.simd.activations import ACTIVATIONS
from tercet_worker.kernels.cpu.thread_pool import ThreadPool
from tercet_worker.kernels.quantized_weight import Weight, widen


class _Recording(NamedTuple):
    program: Program
    activations: ActivationPool


class CpuKernels(Kernels):
    """Weights in `dtype`, activations and sums in float32, and a float16 cache."""

    name = "cpu"
    block_multiple = 16
    hardware = target.NAME

    def __init__(self, dtype: torch.dtype, threads: int) -> None:
        self.device = torch.device("cpu")
        self.dtype, self.activation_dtype, self.cache_dtype = dtype, torch.float32, torch.float16
        self._weights = Arena()
        self._pool = ThreadPool(threads)
        self._pool.reserve(linear.scratch_floats())
        self._recording: _Recording | None = None

    def close(self) -> None:
        self._pool.close()

    def matrix(
        self, weights: Weight | Sequence[Weight], bias: Tensor | None = None, gate: Gate | None = None
    ) -> Matrix:
        weight = widen(weights, self.dtype)
        width, dtype, depth = target.PANEL, self.dtype, weight.shape[1]

        def arranged(part: Tensor) -> Tensor:
            return linear.pad_rows(linear.pair_gate_and_up(part.detach()) if gate else part.detach(), width)

        padded = arranged(weight)
        packed = self._weights.allocate((len(padded) // width, depth, width), dtype)
        linear.pack(padded, packed)
        bias = None if bias is None else arranged(bias).to(torch.float32, copy=True)
        return DenseMatrix(depth, len(weight) // 2 if gate else len(weight), gate, packed, bias)

    def new_cache(self, shape: CacheShape, num_blocks: int) -> list[LayerCache]:
        # A block's layers lie together, so memory is touched only as blocks come into use. The spare head at the end
        # of each keeps blocks out of each other's cache sets, and gives value tiles room to read past a narrow head.
        head = shape.head_size * shape.block_size
        layer = 2 * shape.num_kv_heads * head
        stride = shape.num_layers * layer + max(head, target.ATTENTION_WIDTH)
        blocks = huge_pages(2 * num_blocks * stride).view(torch.float16).view(num_blocks, stride)
        layers = blocks[:, : shape.num_layers * layer].unflatten(1, (shape.num_layers, 2, -1))
        self._pool.reserve(*attention.scratch_sizes(shape.head_size, num_blocks * shape.block_size))
        return [LayerCache(layers[:, index, 0], layers[:, index, 1], shape) for index in range(shape.num_layers)]

    def capture(self, forward: Forward, max_rows: int) -> Forward:
        program = Program()
        self._recording = _Recording(program, ActivationPool())
        try:
            blank = torch.empty(max_rows, dtype=torch.int64)
            result = forward(Batch(blank, blank, blank, blank, blank, blank))
        finally:
            self._recording = None

        def replay(batch: Batch) -> Tensor:
            rows = batch.token_ids.shape[0]
            if rows > result.shape[0]:
                raise ValueError(f"a step of {rows} rows was recorded for at most {result.shape[0]}")
            self._pool.run(program, rows, batch)
            return result[:rows]

        return replay

    def embed(self, table: Matrix, batch: Batch) -> Tensor:
        out = self._output(len(batch.token_ids), table.in_features)
        return self._submit(Embed(out, PackedMatrix.of(table)), batch)

    def input_embeds(self, batch: Batch, width: int) -> Tensor:
        return self._submit(InputEmbeds(self._output(len(batch.token_ids), width)), batch)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None) -> tuple[Tensor, Tensor]:
        return self._norm(x, residual, weight, None, eps)

    def layer_norm(self, x: Tensor, norm: LayerNorm, residual: Tensor | None = None) -> tuple[Tensor, Tensor]:
        return self._norm(x, residual, *norm)

    def _norm(
        self, x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float
    ) -> tuple[Tensor, Tensor]:
        rows, width = x.shape
        norm = Norm(self._output(rows, width), Rows.of(x), checked(weight, width), checked(bias, width), eps)
        if residual is None:
            return self._submit(norm), x
        norm = norm._replace(residual=Rows.of(checked(residual, rows, width)), total=self._output(rows, width))
        return self._submit(norm), norm.total.data

    def linear(self, x: Tensor, matrix: Matrix, activation: Activation | None = None) -> Tensor:
        return self._submit(self._linear(x, matrix, activation))

    def _linear(self, x: Tensor, matrix: Matrix, activation: Activation | None = None) -> Linear:
        out, inputs = self._output(x.shape[0], matrix.out_features), Rows.of(x, matrix.in_features)
        code = ACTIVATIONS.index(matrix.gate or activation)
        return Linear(out, inputs, PackedMatrix.of(matrix), code, matrix.gate is not None)

    def new_lora(self, matrix: Matrix, rank: int, num_slots: int) -> LoraSlots:
        """`lora_b` has the matrix's own columns, padding and all, so that its result adds straight onto their sums."""
        assert isinstance(matrix, DenseMatrix)
        width, panels = matrix.weight.shape[1], len(matrix.weight) * matrix.weight.shape[2] // target.PANEL
        lora_a = self._weights.allocate((num_slots, -(-rank // target.PANEL), width, target.PANEL), torch.float32)
        lora_b = self._weights.allocate((num_slots, panels, rank, target.PANEL), torch.float32)
        gated = matrix.gate is not None
        down, up = DenseMatrix(width, rank, None, lora_a), DenseMatrix(rank, panels * target.PANEL, None, lora_b)
        return LoraSlots(down, up, num_slots, gated)

    def load_lora(self, lora: LoraSlots, slot: int, lora_a: Tensor, lora_b: Tensor) -> None:
        lora_b = linear.pair_gate_and_up(lora_b) if lora.gated else lora_b
        for weight, slots in ((lora_a, lora.lora_a), (lora_b, lora.lora_b)):
            linear.pack(linear.pad_rows(weight, slots.weight.shape[1] * target.PANEL), slots.weight[slot])

    def lora_linear(self, x: Tensor, matrix: Matrix, lora: LoraSlots, batch: Batch) -> Tensor:
        added = Rows.of(x, lora.lora_a.weight.shape[2])
        for slots in (lora.lora_a, lora.lora_b):
            product = LoraMatmul(self._output(len(x), slots.out_features), added, slots.weight, slots.weight.stride(0))
            self._submit(product, batch)
            added = product.out
        return self._submit(self._linear(x, matrix)._replace(lora_output=added), batch)

    def rope_and_cache(
        self, qkv: Tensor, rotary: Tensor, cache: LayerCache, batch: Batch, norms: QKNorm | None = None
    ) -> Tensor:
        inputs, size, rotary_width = Rows.of(qkv), cache.shape.head_size, rotary.shape[1]
        width = inputs.width - 2 * cache.shape.num_kv_heads * size
        _count_query_heads(width, cache.shape)
        if rotary_width % 2 or rotary_width > size:
            raise ValueError(f"a rotary table of width {rotary_width} does not fit heads of size {size}")
        table = Rows.of(rotary) if rotary_width else Rows()
        qk_norm = (checked(norms.query_weight, size), checked(norms.key_weight, size), norms.eps) if norms else ()
        out = self._output(len(qkv), width)
        return self._submit(RopeAndCache(out, inputs, table, PagedCache.of(cache), *qk_norm), batch)

    def attention(self, queries: Tensor, cache: LayerCache, batch: Batch, params: AttentionParams) -> Tensor:
        scale, window, sinks, causal = params
        if window < 0:
            raise ValueError(f"a window of {window} tokens")
        inputs = Rows.of(queries)
        sinks, out = checked(sinks, _count_query_heads(inputs.width, cache.shape)), self._output(*queries.shape)
        return self._submit(Attention(out, inputs, PagedCache.of(cache), scale, window, sinks, causal), batch)

    def log_softmax(self, logits: Tensor) -> Tensor:
        rows, width = logits.shape
        self._pool.reserve(width + target.LANES)
        return self._submit(LogSoftmax(self._output(rows, width), Rows.of(logits)))

    def apply_token_bitmask(self, logits: Tensor, rows: list[int], bitmask: bytearray) -> None:
        indices = np.array(rows, np.int64)
        masks = np.frombuffer(bitmask, np.uint8).reshape(len(rows), -(-logits.shape[1] // 8))
        self._pool.run(Program(ApplyTokenBitmask(Rows.of(logits), indices.ctypes.data, masks.ctypes.data)), len(rows))

    def sample(self, logits: Tensor, metadata: list[SamplingMetadata]) -> Tensor:
        rows, width = logits.shape
        if len(metadata) != rows:
            raise ValueError(f"sampling metadata for {len(metadata)} of {rows} rows")
        self._pool.reserve(width + sampling.PADDING, width)
        records, token_ids = np.array(metadata, sampling.METADATA), torch.empty(rows, dtype=torch.int64)
        self._pool.run(Program(sampling.Sample(token_ids, Rows.of(logits), records.ctypes.data)), rows)
        return token_ids

    def _output(self, rows: int, width: int) -> Rows:
        """Memory for an operation's result. A recorded step reuses it once the model has dropped the tensor."""
        if self._recording:
            out = self._recording.activations.allocate(rows, width)
        else:
            out = torch.empty((rows, width), dtype=torch.float32)
        return Rows(out, out.stride(0), width)

    def _submit(self, operation: Any, batch: Batch | None = None) -> Tensor:
        """Run or record an operation, and return its `out`. One that reads the step's arrays needs the `batch`."""
        out: Tensor = operation.out.data
        rows, width = out.shape
        if batch and batch.positions.shape[0] != rows:
            raise ValueError(f"{rows} rows for a batch of {batch.positions.shape[0]}")
        if self._recording:
            self._recording.program.append(operation)
        elif rows and width:
            self._pool.run(Program(operation), rows, batch)
        return out


def _count_query_heads(width: int, shape: CacheShape) -> int:
    if width <= 0 or width % (shape.num_kv_heads * shape.head_size):
        raise ValueError(f"queries of width {width} do not fit {shape.num_kv_heads} heads of size {shape.head_size}")
    return width // shape.head_size
