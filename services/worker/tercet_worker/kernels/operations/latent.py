"""Multi-head latent attention in its absorbed form, and the indexer that makes it sparse.

The cache holds one vector for a token: its latent, and then a rotated key that all heads share. A head's keys and
values are linear in the latent, so they are never made: `absorb` takes the queries to the latent's space, `attend`
averages latents, and `expand` takes the averages to values.

In an FP8 cache that vector has one `cache_scale`, and an indexer's key has a scale of 1. Any other cache's must be 1.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tercet_worker.kernels.base import Batch, LatentCache, LayerNorm, Matrix, Operations
from tercet_worker.kernels.reference import rotary_rows, to_cache

_MAX_SCORES = 1 << 24
"""A prompt's rows are taken a few at a time, so that memory does not grow with the square of its length."""


class Rotation(NamedTuple):
    table: Tensor  # float32 [at least the context, width]: the cosines, then the sines
    interleaved: bool  # value 2i is paired with 2i + 1, rather than i with i + width / 2

    @property
    def width(self) -> int:
        return self.table.shape[1]


class LatentNorms(NamedTuple):
    """RMS norms, with float32 weights."""

    query_weight: Tensor  # empty if the queries are not compressed
    latent_weight: Tensor
    eps: float


@dataclass(frozen=True)
class HeadMatrices(Matrix):
    """A matrix for each head, in a layout that only the back end that made it knows. The sizes are of one."""

    num_heads: int
    weight: Tensor


class LatentOperations(Operations):
    def head_matrices(self, weight: Tensor) -> HeadMatrices:
        """Copy `[heads, out_features, in_features]`."""
        own = weight.to(self.kernels.device, self.kernels.dtype, copy=True).contiguous()
        return HeadMatrices(own.shape[2], own.shape[1], None, len(own), own)

    def cache_latents(
        self,
        x: Tensor,
        norms: LatentNorms,
        rotation: Rotation,
        cache: LatentCache,
        batch: Batch,
        cache_scale: float = 1.0,
    ) -> Tensor:
        """A row is a compressed query, a latent and a key. Returns the first, normalized, and caches the other two."""
        query, latent, key = x.float().split([len(norms.query_weight), len(norms.latent_weight), rotation.width], 1)
        query, latent = (
            functional.rms_norm(part, weight.shape, weight, norms.eps)
            for part, weight in ((query, norms.query_weight), (latent, norms.latent_weight))
        )
        vectors = torch.cat([latent, _rotate(key, rotation, batch)], 1)
        _write(cache.latents, vectors, batch.of_group(cache.group), cache_scale)
        return query.to(x.dtype)

    def absorb(self, queries: Tensor, matrices: HeadMatrices, rotation: Rotation, batch: Batch) -> Tensor:
        """Multiply the start of each head by its matrix, and rotate the rest."""
        plain, rest = queries.unflatten(1, (matrices.num_heads, -1)).split([matrices.in_features, rotation.width], 2)
        absorbed = torch.einsum("rhi,hoi->rho", plain, matrices.weight)
        return torch.cat([absorbed, _rotate(rest, rotation, batch).to(queries.dtype)], 2).flatten(1)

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
        """Each head's average of the latents, which have `size` values. The cache must hold this step's already.

        A row sees the keys that `choose_keys` has `chosen` for it, or else its own and all before.
        """
        heads = queries.unflatten(1, (-1, cache.latents.shape[2]))
        out: Tensor = heads.new_empty(*heads.shape[:2], size)
        for rows, keys, visible in _contexts(cache.latents, batch.of_group(cache.group), heads.shape[1]):
            if chosen is not None:  # entries that mean nothing are -1, and fall in an extra first column
                marks = visible.new_zeros(len(visible), len(keys) + 1)
                visible = marks.scatter_(1, chosen[rows] + 1, True)[:, 1:]
            scores = (scale * cache_scale * heads[rows].float() @ keys.T).masked_fill_(~visible[:, None], -torch.inf)
            out[rows] = scores.softmax(2) @ keys[:, :size] * cache_scale
        return out.flatten(1)

    def expand(self, x: Tensor, matrices: HeadMatrices) -> Tensor:
        """Multiply each head by its matrix."""
        return torch.einsum("rhi,hoi->rho", x.unflatten(1, (matrices.num_heads, -1)), matrices.weight).flatten(1)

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
        """`[rows, top_k]`: the positions of each row's best keys, in order. Ties go to the earlier position.

        A row of `x` is a key, which is normalized and cached, and then a weight for each head of `queries`. The start
        of the key and of each head is rotated. A key's score is the sum of `weight * relu(head @ key)`. A row with
        fewer keys than `top_k` has them all, and its other entries mean nothing. The dtype is the back end's choice.
        """
        assert cache.index_keys is not None
        size, batch = len(norm.weight), batch.of_group(cache.group)
        key, weights = x.float().tensor_split([size], 1)
        _write(cache.index_keys, _rotate(functional.layer_norm(key, (size,), *norm), rotation, batch), batch)
        heads = _rotate(queries.unflatten(1, (-1, size)), rotation, batch)
        chosen = batch.positions.new_full((len(x), top_k), -1)
        for rows, keys, visible in _contexts(cache.index_keys, batch, heads.shape[1]):
            scores = (weights[rows, :, None] * (heads[rows] @ keys.T).relu_()).sum(1).masked_fill_(~visible, -torch.inf)
            best = scores.sort(dim=1, descending=True, stable=True).indices[:, :top_k].sort().values
            chosen[rows, : best.shape[1]] = best.where(visible.gather(1, best), -1)
        return chosen

    def sample_results(self) -> dict[str, Tensor]:
        """A prompt and then a token, at the widths of the published models."""
        kernels, generator = self.kernels, torch.Generator().manual_seed(0)
        length, heads, size, rotary, block_size = 288, 4, 512, 64, 16
        cache_scale = 0.03 if kernels.has_fp8_cache else 1.0

        def random(*shape: int, dtype: torch.dtype = kernels.activation_dtype) -> Tensor:
            return torch.randn(shape, generator=generator).bfloat16().to(kernels.device, dtype)

        def blocks(width: int) -> Tensor:
            return torch.zeros(
                length // block_size, block_size, width, dtype=kernels.cache_dtype, device=kernels.device
            )

        rotation = Rotation(random(length, rotary, dtype=torch.float32).tanh(), interleaved=True)
        norms = LatentNorms(random(128, dtype=torch.float32), random(size, dtype=torch.float32), 1e-6)
        key_norm = LayerNorm(random(128, dtype=torch.float32), random(128, dtype=torch.float32), 1e-6)
        key_up, value_up = (self.head_matrices(random(heads, *shape) / 16) for shape in ((size, 128), (128, size)))
        cache, results = LatentCache(blocks(size + rotary), blocks(128)), dict[str, Tensor]()
        for step, start, end in (("prefill", 0, length - 1), ("decode", length - 1, length)):
            rows, positions = end - start, torch.arange(start, end)
            arrays = *[positions] * 3, [0, rows], [0, len(cache.latents)], range(len(cache.latents))
            ids, positions, slots, *tables = (torch.as_tensor(array, device=kernels.device) for array in arrays)
            batch = Batch(ids, positions, slots, tables[0], tables[1], tables[2], None, int(rows == 1), rows)
            x = random(rows, 128 + size + rotary)
            compressed = self.cache_latents(x, norms, rotation, cache, batch, cache_scale)
            queries = self.absorb(random(rows, heads * (128 + rotary)), key_up, rotation, batch)
            attended = self.attend(queries, cache, batch, 0.05, size, None, cache_scale)
            chosen = self.choose_keys(random(rows, 32 * 128), random(rows, 160), key_norm, rotation, cache, batch, 16)
            results |= {
                f"cache_latents in {step}": compressed,
                f"absorb in {step}": queries,
                f"attend and expand in {step}": self.expand(attended, value_up),
                # Some rows have keys that nearly tie, which rounding may swap. With this seed the last has none.
                f"choose_keys in {step}": chosen[-1].float(),
                f"sparse attend in {step}": self.attend(queries, cache, batch, 0.05, size, chosen, cache_scale)[-1],
            }
        return results


def _rotate(x: Tensor, rotation: Rotation, batch: Batch) -> Tensor:
    """The start of each row, or of each of its heads, in float32."""
    cos, sin = rotation.table[rotary_rows(batch)].view(len(x), *[1] * (x.dim() - 2), -1).chunk(2, -1)
    turning, rest = x.float().tensor_split([rotation.width], -1)
    axis = -1 if rotation.interleaved else -2
    low, high = turning.unflatten(-1, (-1, 2) if rotation.interleaved else (2, -1)).unbind(axis)
    return torch.cat([torch.stack([low * cos - high * sin, high * cos + low * sin], axis).flatten(-2), rest], -1)


def _write(blocks: Tensor, vectors: Tensor, batch: Batch, scale: float = 1.0) -> None:
    blocks[batch.slots // blocks.shape[1], batch.slots % blocks.shape[1]] = to_cache(vectors, blocks.dtype, scale)


def _contexts(blocks: Tensor, batch: Batch, heads: int) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """A few rows of one sequence, its cached vectors in float32, and which of them each row can see."""
    positions, block_starts = batch.positions.tolist(), batch.block_starts.tolist()
    for (start, end), first_block in zip(pairwise(batch.row_starts.tolist()), block_starts, strict=False):
        length = positions[end - 1] + 1
        table = batch.block_ids[first_block : first_block - -length // blocks.shape[1]]
        keys, height = blocks[table].flatten(0, 1)[:length].float(), max(1, _MAX_SCORES // (length * heads))
        for first in range(start, end, height):
            rows = slice(first, min(first + height, end))
            yield rows, keys, torch.arange(length, device=keys.device) <= batch.positions[rows, None]
