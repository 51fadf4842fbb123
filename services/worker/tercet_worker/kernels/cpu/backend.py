"""Makes operations from torch tensors. They run at once, or are recorded to be replayed in one native call."""

from collections.abc import Callable, Sequence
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
    LatentCache,
    LayerCache,
    LayerNorm,
    LoraSlots,
    Matrix,
    QKNorm,
    SamplingMetadata,
)
from tercet_worker.kernels.cpu import matrices
from tercet_worker.kernels.cpu.matrices import QuantizedMatrix, StackedMatrix, parts_of
from tercet_worker.kernels.cpu.memory import ActivationPool, Arena, huge_pages
from tercet_worker.kernels.cpu.operation import Operation, Rows, checked, for_cache
from tercet_worker.kernels.cpu.operations import OVERRIDES
from tercet_worker.kernels.cpu.ops import linear, quantized, sampling
from tercet_worker.kernels.cpu.ops.attention import attend
from tercet_worker.kernels.cpu.ops.attention.paged_cache import PagedCache
from tercet_worker.kernels.cpu.ops.attention.workspace import Workspace
from tercet_worker.kernels.cpu.ops.embedding import Embed, InputEmbeds
from tercet_worker.kernels.cpu.ops.linear import ApplyGate, Epilogue, Linear, LoraMatmul, PackedMatrix
from tercet_worker.kernels.cpu.ops.logits import ApplyTokenBitmask, LogSoftmax
from tercet_worker.kernels.cpu.ops.norm import Norm
from tercet_worker.kernels.cpu.ops.quantized import QuantizedEmbed, QuantizedLinear, RoundRows
from tercet_worker.kernels.cpu.ops.rope import RopeAndCache
from tercet_worker.kernels.cpu.program import Program, prepare
from tercet_worker.kernels.cpu.quantized.packing import Part
from tercet_worker.kernels.cpu.simd import target
from tercet_worker.kernels.cpu.simd.activations import ACTIVATIONS
from tercet_worker.kernels.cpu.thread_pool import ThreadPool
from tercet_worker.kernels.quantized_weight import Weight, as_parts


class _Recording(NamedTuple):
    program: Program
    activations: ActivationPool


class CpuKernels(Kernels):
    """Weights in `dtype`, activations and sums in float32, and a float16 or FP8 cache."""

    name = "cpu"
    block_multiple = target.STRIP
    hardware = target.NAME
    overrides = OVERRIDES

    def __init__(self, dtype: torch.dtype, threads: int) -> None:
        self.device = torch.device("cpu")
        self.dtype, self.activation_dtype, self.plain_cache_dtype = dtype, torch.float32, torch.float16
        self._weights = Arena()
        self._threads, self._pool = threads, ThreadPool(threads)
        self._attention = Workspace(threads)
        self.reserve(linear.SCRATCH_FLOATS)
        self._recording: _Recording | None = None

    def expect_weights(self, size: int) -> None:
        self._weights.expect(size)

    def close(self) -> None:
        self._pool.close()

    def matrix(
        self, weights: Weight | Sequence[Weight], bias: Tensor | None = None, gate: Gate | None = None
    ) -> Matrix:
        return self._stack(as_parts(weights), bias, gate, self.dtype, self._pack)

    def compact_matrix(self, weights: Weight | Sequence[Weight], bias: Tensor | None = None) -> Matrix:
        """Products are float32 whatever the weights are stored in, and a decode step's time goes to reading them."""
        parts = as_parts(weights)
        if self.dtype == torch.float32 and all(isinstance(one, Tensor) and one.half().eq(one).all() for one in parts):
            return self.plain_matrix(parts, bias, torch.float16)
        return self.matrix(parts, bias)

    def plain_matrix(self, weights: Weight | Sequence[Weight], bias: Tensor | None, dtype: torch.dtype) -> Matrix:
        """As `matrix`, but what is not quantized is a `DenseMatrix` in `dtype`, whatever a subclass prefers."""

        def pack(run: Tensor | list[Part], depth: int, bias: Tensor | None, gate: Gate | None) -> Matrix:
            packer = CpuKernels if isinstance(run, Tensor) else type(self)
            return packer._pack(self, run, depth, bias, gate)

        return self._stack(as_parts(weights), bias, None, dtype, pack)

    def _stack(
        self,
        parts: list[Weight],
        bias: Tensor | None,
        gate: Gate | None,
        dtype: torch.dtype,
        pack: Callable[[Tensor | list[Part], int, Tensor | None, Gate | None], Matrix],
    ) -> Matrix:
        rows, depth = sum(part.shape[0] for part in parts), parts[0].shape[1]
        if any(part.shape[1] != depth for part in parts):
            raise ValueError(f"parts of shapes {[tuple(part.shape) for part in parts]} cannot be stacked")
        bias = None if bias is None else checked(bias.detach().to(torch.float32, copy=True), rows)
        runs = matrices.fuse(parts, dtype)
        if len(runs) == 1:
            return pack(runs[0], depth, bias, gate)
        heights = [len(run) if isinstance(run, Tensor) else sum(len(part.codes) for part in run) for run in runs]
        biases = [None] * len(runs) if bias is None else bias.split(heights)
        packed = tuple(pack(run, depth, own, None) for run, own in zip(runs, biases, strict=True))
        if gate:
            prepare(ApplyGate)
        return StackedMatrix(depth, rows // 2 if gate else rows, gate, packed)

    def _pack(self, run: Tensor | list[Part], depth: int, bias: Tensor | None, gate: Gate | None) -> Matrix:
        """Warming up does not reach every matrix (a vision tower's, say), so this prepares their operations."""
        if isinstance(run, Tensor):
            prepare(Linear)
            return matrices.pack_dense(self._weights, run, bias, gate)
        prepare(RoundRows)
        prepare(QuantizedLinear)
        matrix = matrices.pack_quantized(self._weights, run, depth, bias, gate)
        slab = matrix.layout.unpacked().unit_bytes * matrix.layout.slab // matrix.layout.unit
        self.reserve(quantized.scratch_floats(matrix.panels.columns, slab))
        return matrix

    def new_cache_memory(self, num_bytes: int) -> Tensor:
        return huge_pages(num_bytes + 2 * target.ATTENTION_WIDTH)[:num_bytes]  # value tiles read past a narrow head

    def new_cache(
        self, shape: CacheShape, num_blocks: int, memory: Tensor | None = None, *, plain: bool = False
    ) -> list[LayerCache]:
        head = shape.head_size * shape.block_size
        width = shape.num_layers * 2 * shape.num_kv_heads * head
        if memory is None:
            # A block's layers lie together, so memory is touched only as blocks come into use. The spare head at the
            # end of each keeps blocks out of each other's cache sets.
            stride = width + max(head, target.ATTENTION_WIDTH)
            dtype = self.plain_cache_dtype if plain else self.cache_dtype
            memory = self.new_cache_memory(dtype.itemsize * num_blocks * stride).view(dtype).view(num_blocks, stride)
        layers = memory[:, :width].unflatten(1, (shape.num_layers, 2, -1))
        return [LayerCache(layers[:, index, 0], layers[:, index, 1], shape) for index in range(shape.num_layers)]

    def neutral_views(self, cache: LayerCache | LatentCache) -> list[Tensor]:
        if isinstance(cache, LayerCache):
            size, slots = cache.shape.head_size, cache.shape.block_size
            return [cache.keys.unflatten(1, (-1, size, slots)), cache.values.unflatten(1, (-1, slots, size))]
        keys = cache.index_keys
        return [cache.latents] if keys is None else [cache.latents, keys.view(keys.mT.shape)]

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

    def embed(self, table: Matrix, batch: Batch, stand_in: int = -1) -> Tensor:
        out = self.output(len(batch.token_ids), table.in_features)
        for first, part in parts_of(table):
            self.submit(self._embed(out, first, part, stand_in), batch)
        return out.data  # type: ignore[no-any-return]

    def _embed(self, out: Rows, first_token: int, table: Matrix, stand_in: int) -> Operation:
        if isinstance(table, QuantizedMatrix):
            return QuantizedEmbed(out, stand_in, first_token, table.out_features, table.panels, table.row_scales)
        assert isinstance(table, DenseMatrix)
        return Embed(out, stand_in, first_token, table.out_features, PackedMatrix.of(table.weight))

    def input_embeds(self, batch: Batch, width: int) -> Tensor:
        return self.submit(InputEmbeds(self.output(len(batch.token_ids), width)), batch)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None) -> tuple[Tensor, Tensor]:
        return self._norm(x, residual, weight, None, eps)

    def layer_norm(self, x: Tensor, norm: LayerNorm, residual: Tensor | None = None) -> tuple[Tensor, Tensor]:
        return self._norm(x, residual, *norm)

    def _norm(
        self, x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float
    ) -> tuple[Tensor, Tensor]:
        rows, width = x.shape
        norm = Norm(self.output(rows, width), Rows.of(x), checked(weight, width), checked(bias, width), eps)
        if residual is None:
            return self.submit(norm), x
        norm = norm._replace(residual=Rows.of(checked(residual, rows, width)), total=self.output(rows, width))
        return self.submit(norm), norm.total.data

    def linear(self, x: Tensor, matrix: Matrix, activation: Activation | None = None) -> Tensor:
        return self._linear(x, matrix, activation, Rows(), None)

    def _linear(
        self, x: Tensor, matrix: Matrix, activation: Activation | None, lora_output: Rows, batch: Batch | None
    ) -> Tensor:
        inputs, code = Rows.of(x, matrix.in_features), ACTIVATIONS.index(matrix.gate or activation)
        out = self.output(len(x), matrix.out_features)
        if not isinstance(matrix, StackedMatrix):
            epilogue = Epilogue(None, lora_output, None, code, matrix.gate is not None)
            return self._multiply(out, inputs, matrix, epilogue, batch)
        stacked = self.output(len(x), 2 * out.width) if matrix.gate else out
        for first, part in parts_of(matrix):
            added, own = (rows.columns(first, part.out_features) for rows in (lora_output, stacked))
            self._multiply(own, inputs, part, Epilogue(None, added, None, 0 if matrix.gate else code, False), batch)
        return self.submit(ApplyGate(out, stacked, code)) if matrix.gate else out.data

    def _multiply(self, out: Rows, x: Rows, matrix: Matrix, epilogue: Epilogue, batch: Batch | None) -> Tensor:
        """The epilogue is still without the matrix's own scales and bias."""
        if isinstance(matrix, DenseMatrix):
            epilogue = epilogue._replace(bias=matrix.bias)
            streams = linear.choose_streams(len(matrix.weight), self._threads)
            return self.submit(Linear(out, x, PackedMatrix.of(matrix.weight), epilogue, streams), batch)
        assert isinstance(matrix, QuantizedMatrix)
        rounded = self.output(*quantized.rounded_shape(matrix.panels, len(out.data)))
        self.submit(RoundRows(rounded, x, matrix.panels), rows=len(out.data))
        epilogue = epilogue._replace(scales=matrix.row_scales, bias=matrix.bias)
        return self.submit(QuantizedLinear(out, rounded.data, matrix.panels, epilogue), batch)

    def new_lora(self, matrix: Matrix, rank: int, num_slots: int) -> LoraSlots:
        """`lora_b` has the matrix's own columns, padding and all, so that its result adds straight onto their sums."""
        prepare(LoraMatmul)
        width, panels = matrix.in_features, -(-matrices.padded_rows(matrix) // target.PANEL)
        lora_a = self._weights.allocate((num_slots, -(-rank // target.PANEL), width, target.PANEL), torch.float32)
        lora_b = self._weights.allocate((num_slots, panels, rank, target.PANEL), torch.float32)
        paired = matrix.gate is not None and not isinstance(matrix, StackedMatrix)
        down, up = DenseMatrix(width, rank, None, lora_a), DenseMatrix(rank, panels * target.PANEL, None, lora_b)
        return LoraSlots(down, up, num_slots, paired)

    def load_lora(self, lora: LoraSlots, slot: int, lora_a: Tensor, lora_b: Tensor) -> None:
        lora_b = linear.pair_gate_and_up(lora_b) if lora.gated else lora_b
        for weight, slots in ((lora_a, lora.lora_a), (lora_b, lora.lora_b)):
            linear.pack(linear.pad_rows(weight, slots.weight.shape[1] * target.PANEL), slots.weight[slot])

    def lora_linear(self, x: Tensor, matrix: Matrix, lora: LoraSlots, batch: Batch) -> Tensor:
        added = Rows.of(x, lora.lora_a.weight.shape[2])
        for slots in (lora.lora_a, lora.lora_b):
            product = LoraMatmul(self.output(len(x), slots.out_features), added, slots.weight, slots.weight.stride(0))
            self.submit(product, batch)
            added = product.out
        return self._linear(x, matrix, None, added, batch)

    def rope_and_cache(
        self,
        qkv: Tensor,
        rotary: Tensor,
        cache: LayerCache,
        batch: Batch,
        norms: QKNorm | None = None,
        cache_scales: Tensor | None = None,
    ) -> Tensor:
        inputs, size, rotary_width = Rows.of(qkv), cache.shape.head_size, rotary.shape[1]
        width = inputs.width - 2 * cache.shape.num_kv_heads * size
        _count_query_heads(width, cache.shape)
        if rotary_width % 2 or rotary_width > size:
            raise ValueError(f"a rotary table of width {rotary_width} does not fit heads of size {size}")
        table = Rows.of(rotary) if rotary_width else Rows()
        qk_norm = (checked(norms.query_weight, size), checked(norms.key_weight, size), norms.eps) if norms else ()
        self.reserve(size)
        out, paged = self.output(len(qkv), width), PagedCache.of(cache, cache_scales)
        return self.submit(for_cache(RopeAndCache, cache.keys)(out, inputs, table, paged, *qk_norm), batch)

    def attention(self, queries: Tensor, cache: LayerCache, batch: Batch, params: AttentionParams) -> Tensor:
        if params.window < 0:
            raise ValueError(f"a window of {params.window} tokens")
        inputs, out = Rows.of(queries), self.output(*queries.shape)
        checked(params.sinks, _count_query_heads(inputs.width, cache.shape))
        planning, context = self._attention.prepare(out, cache, params)
        self.reserve(*attend.scratch_sizes(context))
        attention = for_cache(attend.Attention, cache.keys)(context, inputs)
        merging = for_cache(attend.MergeSegments, cache.keys)(context)
        return self._submit_all(out.data, (planning, attention, merging), batch)

    def log_softmax(self, logits: Tensor) -> Tensor:
        rows, width = logits.shape
        self.reserve(width + target.LANES)
        return self.submit(LogSoftmax(self.output(rows, width), Rows.of(logits)))

    def apply_token_bitmask(self, logits: Tensor, rows: list[int], bitmask: bytearray) -> None:
        indices = np.array(rows, np.int64)
        masks = np.frombuffer(bitmask, np.uint8).reshape(len(rows), -(-logits.shape[1] // 8))
        self._pool.run(Program(ApplyTokenBitmask(Rows.of(logits), indices.ctypes.data, masks.ctypes.data)), len(rows))

    def sample(self, logits: Tensor, metadata: list[SamplingMetadata]) -> Tensor:
        rows, width = logits.shape
        if len(metadata) != rows:
            raise ValueError(f"sampling metadata for {len(metadata)} of {rows} rows")
        self.reserve(width + sampling.PADDING, width)
        records, token_ids = np.array(metadata, sampling.METADATA), torch.empty(rows, dtype=torch.int64)
        self._pool.run(Program(sampling.Sample(token_ids, Rows.of(logits), records.ctypes.data)), rows)
        return token_ids

    def reserve(self, floats: int, ints: int = 0) -> None:
        """Give each thread's `Scratch` at least this much, from now on."""
        self._pool.reserve(floats, ints)

    def output(self, rows: int, width: int) -> Rows:
        """Memory for an operation's result. A recorded step reuses it once the model has dropped the tensor."""
        if self._recording:
            out = self._recording.activations.allocate(rows, width)
        else:
            out = torch.empty((rows, width), dtype=torch.float32)
        return Rows(out, out.stride(0), width)

    def submit(self, operation: Any, batch: Batch | None = None, *, rows: int | None = None) -> Tensor:
        """Run or record an operation, and return its `out`. One that reads the step's arrays needs the `batch`.

        `rows` is the step's number of rows, where `out` has another.
        """
        return self._submit_all(operation.out.data, (operation,), batch, rows)

    def _submit_all(
        self, out: Tensor, operations: Sequence[Operation], batch: Batch | None, rows: int | None = None
    ) -> Tensor:
        height, width = out.shape
        rows = height if rows is None else rows
        if batch and batch.positions.shape[0] != rows:
            raise ValueError(f"{rows} rows for a batch of {batch.positions.shape[0]}")
        if self._recording:
            for operation in operations:
                self._recording.program.append(operation)
        elif rows and width:
            self._pool.run(Program(*operations), rows, batch)
        return out


def _count_query_heads(width: int, shape: CacheShape) -> int:
    if width <= 0 or width % (shape.num_kv_heads * shape.head_size):
        raise ValueError(f"queries of width {width} do not fit {shape.num_kv_heads} heads of size {shape.head_size}")
    return width // shape.head_size
