"""Latent attention and its indexer. The caches and the heads' matrices are laid out as in the reference."""

from typing import TYPE_CHECKING, Any

import torch
import triton
from torch import Tensor

from tercet_worker.kernels.base import FP8, Batch, LatentCache, LayerNorm
from tercet_worker.kernels.operations.latent import HeadMatrices, LatentNorms, LatentOperations, Rotation
from tercet_worker.kernels.reference import rotary_rows
from tercet_worker.kernels.triton.kv_cache import for_reading, for_writing
from tercet_worker.kernels.triton.operations.latent import attention, indexer, projections

if TYPE_CHECKING:
    from tercet_worker.kernels.triton.backend import TritonKernels

_QUERIES = 16
"""In a tile of attention, for prefill and decode alike. More would spill registers."""
_MAX_PARTS, _PROGRAMS_PER_ROW = 64, 128
_PARTS_BYTES = 256 << 20
"""Decode steps whose parts would need more have enough rows to fill a GPU without sharing out their keys."""
_SCORES_BYTES = 128 << 20
"""The indexer takes as many rows at a time as have room here for a score of every position in the context."""


def _block(least: int) -> int:
    return max(16, 1 << (least - 1).bit_length())


def _paging(blocks: Tensor) -> dict[str, int]:
    return {"PAGE": blocks.shape[1], "PAGE_STRIDE": blocks.stride(0)}


def _turning(rotation: Rotation) -> dict[str, int]:
    return {"ROTARY": rotation.width, "INTERLEAVED": rotation.interleaved}


def _sequences(batch: Batch) -> tuple[Any, ...]:
    arrays = batch.positions, batch.row_starts, batch.block_starts, batch.block_ids
    return *arrays, batch.num_decodes, len(batch.row_starts) - 1


class TritonLatentOperations(LatentOperations):
    graphable = True
    kernels: "TritonKernels"

    def cache_latents(
        self,
        x: Tensor,
        norms: LatentNorms,
        rotation: Rotation,
        cache: LatentCache,
        batch: Batch,
        cache_scale: float = 1.0,
    ) -> Tensor:
        query_size, size = len(norms.query_weight), len(norms.latent_weight)
        out = x.new_empty(len(x), query_size)
        self.kernels.launch(
            *(projections.cache_latents, (len(x),), out, for_writing(cache.latents), x.contiguous(), *norms),
            *(rotation.table, rotary_rows(batch), batch.of_group(cache.group).slots, cache_scale),
            QUERY=query_size,
            SIZE=size,
            BLOCK_QUERY=_block(query_size),
            BLOCK_SIZE=_block(size),
            BLOCK_ROTARY=_block(rotation.width),
            **_turning(rotation),
            **_paging(cache.latents),
        )
        return out

    def absorb(self, queries: Tensor, matrices: HeadMatrices, rotation: Rotation, batch: Batch) -> Tensor:
        return self._multiply_heads(queries, matrices, rotation.table, rotary_rows(batch), **_turning(rotation))

    def expand(self, x: Tensor, matrices: HeadMatrices) -> Tensor:
        return self._multiply_heads(x, matrices, None, None, ROTARY=0, INTERLEAVED=False)

    def _multiply_heads(self, x: Tensor, matrices: HeadMatrices, *angles: Tensor | None, **turning: int) -> Tensor:
        rows, (heads, outputs, inputs), rotary = len(x), matrices.weight.shape, turning["ROTARY"]
        out, grid = x.new_empty(rows, heads * (outputs + rotary)), (triton.cdiv(outputs, 64), heads, -(-rows // 64))
        self.kernels.launch(
            *(projections.multiply_heads, grid, out, x.contiguous(), matrices.weight, *angles, rows),
            HEADS=heads,
            OUTPUTS=outputs,
            INPUTS=inputs,
            BLOCK=64,
            BLOCK_ROTARY=_block(rotary),
            **turning,
        )
        return out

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
        queries, batch, width = queries.contiguous(), batch.of_group(cache.group), cache.latents.shape[2]
        rows, heads, decodes = len(queries), queries.shape[1] // width, batch.num_decodes
        out, latents = queries.new_empty(rows, heads * size), for_reading(cache.latents, self.kernels.products.card)
        # 64 take 164 KiB of shared memory, and decoding so many from FP8 would spill registers.
        keys = 64 if self.kernels.products.card.capability == (9, 0) and cache.latents.dtype != FP8 else 32
        top_k, row_tiles = 0 if chosen is None else chosen.shape[1], triton.cdiv(heads, _QUERIES)
        # The number of parts fixes the order of the sums, so it depends on the model alone.
        segments = triton.cdiv(top_k, attention.SEGMENT.value) or _MAX_PARTS
        num_parts = min(triton.cdiv(_PROGRAMS_PER_ROW, row_tiles), segments, _MAX_PARTS)
        shape = {"HEADS": heads, "SIZE": size, "TOP_K": top_k, "PARTS": num_parts, "BLOCK_SIZE": _block(size)}
        shape["enable_fp_fusion"] = False  # a fused multiply-add rounds once, so the compiler must not choose where

        def run(grid: tuple[int, int], first_row: int, by_row: bool, *parts: Tensor | None) -> None:
            self.kernels.launch(
                *(attention.latent_attention, grid, out, *parts, queries, latents, chosen),
                *(*_sequences(batch), first_row, scale * cache_scale, cache_scale),
                ROTARY=width - size,
                BY_ROW=by_row,
                BLOCK_ROTARY=_block(width - size),
                BLOCK_QUERIES=_QUERIES,
                BLOCK_KEYS=keys,
                num_warps=8,
                num_stages=2,
                **shape,
                **_paging(cache.latents),
            )

        if rows > decodes and top_k:
            run(((rows - decodes) * row_tiles, 1), decodes, True, None, None)
        elif rows > decodes:
            tiles = triton.cdiv((rows - decodes) * heads, _QUERIES) + len(batch.row_starts) - 1 - decodes
            run((tiles, 1), decodes, False, None, None)
        if decodes and num_parts > 1 and 4 * decodes * heads * num_parts * size <= _PARTS_BYTES:
            sums, masses = (out.new_empty(decodes * heads * num_parts, n, dtype=torch.float32) for n in (size, 2))
            splits = min(num_parts, triton.cdiv(2 * self.kernels.num_sms, decodes * row_tiles))
            run((decodes * row_tiles, splits), 0, True, sums, masses)
            arguments = out, sums, masses, batch.positions, cache_scale
            self.kernels.launch(attention.merge_parts, (decodes * heads,), *arguments, **shape)
        elif decodes:
            run((decodes * row_tiles, 1), 0, True, None, None)
        return out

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
        queries, x, batch, launch = (
            queries.contiguous(),
            x.contiguous(),
            batch.of_group(cache.group),
            self.kernels.launch,
        )
        rows, size, context = len(x), len(norm.weight), triton.cdiv(len(rotation.table), 16) * 16
        heads, angles = x.shape[1] - size, (rotation.table, rotary_rows(batch))
        keys = for_reading(cache.index_keys, self.kernels.products.card)
        shape = {"HEADS": heads, "SIZE": size, "BLOCK_SIZE": _block(size)}
        shape |= _turning(rotation) | _paging(cache.index_keys)
        launch(indexer.cache_index_keys, (rows,), for_writing(keys), x, *norm, *angles, batch.slots, **shape)

        height = min(rows, max(1, _SCORES_BYTES // (4 * context)))
        chosen, scores = x.new_empty(rows, top_k, dtype=torch.int32), x.new_empty(height, context, dtype=torch.int32)
        for first in range(0, rows, height):
            count = min(height, rows - first)
            splits = min(triton.cdiv(4 * self.kernels.num_sms, count), triton.cdiv(context, 256))
            launch(
                *(indexer.score_keys, (count, splits), scores, queries, x, keys, *angles),
                *(*_sequences(batch), first, context),
                TOP_K=top_k,
                BLOCK_HEADS=_block(heads),
                BLOCK_KEYS=64,
                **shape,
            )
            options = {"TOP_K": top_k, "BLOCK": min(_block(context), 8192), "num_warps": 16}
            launch(indexer.select_keys, (count,), chosen, scores, batch.positions, first, context, **options)
        return chosen
