"""Latent attention and its indexer."""

import torch
from torch import Tensor

from tercet_worker.kernels.base import FP8, Batch, Kernels, LatentCache, LayerNorm
from tercet_worker.kernels.cpu.operation import Rows, checked, for_cache
from tercet_worker.kernels.cpu.operations.base import CpuOperations
from tercet_worker.kernels.cpu.ops import linear
from tercet_worker.kernels.cpu.ops.latent import attention, indexer
from tercet_worker.kernels.cpu.ops.latent.attention import (
    FEW_ROWS,
    PARTS,
    Attend,
    Blocks,
    CacheLatents,
    Context,
    MergeParts,
    MultiplyHeads,
    Turning,
)
from tercet_worker.kernels.cpu.ops.latent.indexer import CacheIndexKeys, ChooseKeys, ScoreKeys, Scoring
from tercet_worker.kernels.cpu.simd.target import ATTENTION_WIDTH, LANES, PANEL
from tercet_worker.kernels.operations.latent import HeadMatrices, LatentNorms, LatentOperations, Rotation


class CpuLatentOperations(CpuOperations, LatentOperations):
    def __init__(self, kernels: Kernels) -> None:
        super().__init__(kernels)
        self._shared = torch.empty(0)

    def _shared_floats(self, count: int) -> Tensor:
        """For what passes between two adjacent operations in a step of `FEW_ROWS`. All layers use the same memory."""
        if len(self._shared) < count:
            self._shared = torch.empty(count, dtype=torch.float32)
        return self._shared[:count]

    def head_matrices(self, weight: Tensor) -> HeadMatrices:
        heads, outputs, inputs = weight.shape
        padded = torch.nn.functional.pad(weight.to(self.kernels.dtype), (0, 0, 0, -outputs % PANEL)).flatten(0, 1)
        linear.pack(padded, packed := padded.new_empty(len(padded) // PANEL, inputs, PANEL))
        return HeadMatrices(inputs, outputs, None, heads, packed)

    def cache_latents(
        self,
        x: Tensor,
        norms: LatentNorms,
        rotation: Rotation,
        cache: LatentCache,
        batch: Batch,
        cache_scale: float = 1.0,
    ) -> Tensor:
        blocks, query_size = _blocks(cache.latents, cache.group, cache_scale), len(norms.query_weight)
        query_weight = checked(norms.query_weight) if query_size else None
        weights = query_weight, checked(norms.latent_weight, blocks.width - rotation.width), norms.eps
        out = self.kernels.output(len(x), query_size or 1)  # an operation with no output would not run
        self.kernels.reserve(blocks.width)
        inputs = Rows.of(x, query_size + blocks.width)
        operation = for_cache(CacheLatents, blocks.data)(out, inputs, *weights, _turning(rotation), blocks)
        queries = self.kernels.submit(operation, batch)
        return queries if query_size else queries[:, :0]

    def absorb(self, queries: Tensor, matrices: HeadMatrices, rotation: Rotation, batch: Batch) -> Tensor:
        return self._multiply_heads(queries, matrices, _turning(rotation), batch)

    def expand(self, x: Tensor, matrices: HeadMatrices) -> Tensor:
        return self._multiply_heads(x, matrices, Turning(), None)

    def _multiply_heads(self, x: Tensor, matrices: HeadMatrices, turning: Turning, batch: Batch | None) -> Tensor:
        heads, rotary = matrices.num_heads, turning.table.width
        inputs = Rows.of(x, heads * (matrices.in_features + rotary))
        out, packed = self.kernels.output(len(x), heads * (matrices.out_features + rotary)), matrices.weight
        return self.kernels.submit(MultiplyHeads(out, inputs, *linear.PackedMatrix.of(packed), heads, turning), batch)

    def attend(
        self,
        queries: Tensor,
        cache: LatentCache,
        batch: Batch,
        scale: float,
        size: int,
        chosen: Tensor | None = None,
        cache_scale: float = 1.0,
    ) -> Tensor:
        blocks = _blocks(cache.latents, cache.group, cache_scale)
        heads, state = queries.shape[1] // blocks.width, attention.state_floats(size)
        parts = self._shared_floats(FEW_ROWS * -(-heads // PANEL) * PARTS * state)
        context = Context(blocks, Rows() if chosen is None else Rows.of(chosen), heads, size, scale, state, parts)
        self.kernels.reserve(attention.scratch_floats(blocks.width, size), attention.SCRATCH_INTS)
        out = self.kernels.output(len(queries), heads * size)
        self.kernels.submit(for_cache(Attend, blocks.data)(out, Rows.of(queries, heads * blocks.width), context), batch)
        return self.kernels.submit(for_cache(MergeParts, blocks.data)(out, context), batch)

    def choose_keys(
        self,
        queries: Tensor,
        x: Tensor,
        norm: LayerNorm,
        rotation: Rotation,
        cache: LatentCache,
        batch: Batch,
        top_k: int,
    ) -> Tensor:
        assert cache.index_keys is not None
        kernels, blocks = self.kernels, _blocks(cache.index_keys, cache.group)
        size, context = blocks.width, -(-len(rotation.table) // ATTENTION_WIDTH) * ATTENTION_WIDTH
        if rotation.width > size:
            raise ValueError(f"a rotary table of width {rotation.width} does not fit keys of size {size}")
        kernels.reserve(indexer.scratch_floats(context), indexer.SCRATCH_INTS)
        keys, weights = Rows.of(kernels.layer_norm(x[:, :size], norm)[0]), Rows.of(x[:, size:])
        rotated, out = kernels.output(*queries.shape), kernels.output(len(x), top_k)
        inputs = Rows.of(queries, weights.width * size)
        kernels.submit(for_cache(CacheIndexKeys, blocks.data)(rotated, inputs, keys, _turning(rotation), blocks), batch)
        scoring = Scoring(rotated, weights, blocks, Rows(self._shared_floats(FEW_ROWS * context), context, context))
        kernels.submit(for_cache(ScoreKeys, blocks.data)(out, scoring), batch)
        return kernels.submit(for_cache(ChooseKeys, blocks.data)(out, scoring), batch)


def _blocks(tensor: Tensor, group: int, scale: float = 1.0) -> Blocks:
    if tensor.dtype not in (torch.float16, FP8) or not tensor[0].is_contiguous() or tensor.shape[1] % LANES:
        raise TypeError("the cpu kernels take a float16 or FP8 cache with unbroken blocks of whole vectors")
    return Blocks(tensor, tensor.stride(0), tensor.shape[1], tensor.shape[2], group, scale)


def _turning(rotation: Rotation) -> Turning:
    return Turning(Rows.of(rotation.table), rotation.interleaved)
