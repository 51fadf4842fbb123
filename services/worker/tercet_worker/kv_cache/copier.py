"""Copies blocks between the cache and the main memory that a worker's processes share.

There a block has a neutral layout, which is the same for every back end and however the model is split. Each kind of
layer has its tensors one after the other, as `[layers, ...]` in the order of `Kernels.neutral_views`. A convolution's
state is `[taps, channels]`, and a recurrence's `[heads, key_size, value_size]`. Each rank copies its own part.
"""

import contextlib
import math
import mmap
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cached_property
from itertools import starmap
from typing import NamedTuple

import torch
from torch import Tensor

from tercet_worker.distributed.ring import Ring
from tercet_worker.kernels.base import Cache, Kernels, StateCache
from tercet_worker.kernels.operations.recurrent import RecurrentOperations
from tercet_worker.kv_cache.spec import BlockLayout, FullAttentionSpec, KVCacheSpec, Shards, StateSpec

_ALIGNMENT = 64
_MAX_GATHERED_BYTES = 512 << 20
"""On the device, in the memory that --gpu-memory-utilization leaves."""

Move = tuple[int, int, int]
"""A group, one of its blocks, and where that lies in the shared memory."""


class _Field(NamedTuple):
    """One tensor of one kind of layer, for all ranks together."""

    group: int
    kind: str
    number: int  # among the layer's tensors
    dtype: str
    shape: tuple[int, ...]


class _Own(NamedTuple):
    """This rank's part of a field."""

    field: _Field
    blocks: Tensor  # [blocks, layers, ...]
    axis: int  # of the field's shape, along which ranks split it
    shards: Shards


class _Piece(NamedTuple):
    blocks: Tensor  # [blocks, layers, ...], in the cache
    offset: int  # of its first layer, in a neutral block
    shape: tuple[int, ...]  # of its layers there
    axis: int
    start: int

    def in_memory(self, memory: Tensor, block_offset: int) -> Tensor:
        start, size = block_offset + self.offset, math.prod(self.shape) * self.blocks.itemsize
        layers: Tensor = memory[start : start + size].view(self.blocks.dtype).view(self.shape)
        return layers.narrow(self.axis, self.start, self.blocks.shape[1 + self.axis]).view(self.blocks.shape[1:])


class BlockCopier:
    """Copies are ordered with the steps on the device, so a block may be given out again as soon as a call returns."""

    @torch.inference_mode()
    def __init__(
        self,
        kernels: Kernels,
        specs: Sequence[KVCacheSpec],
        caches: Sequence[Cache],
        memory_fd: int,
        ring: Ring | None = None,
        stage: int = 0,
    ) -> None:
        """All the stages of a pipeline make theirs at the same time."""
        self._kernels, self._memory_fd, self._thread = kernels, memory_fd, ThreadPoolExecutor(1)
        self._side_stream = torch.Stream(kernels.device) if kernels.device.type == "cuda" else None
        self._downloads = deque[tuple[Future[None], int]]()  # each with its size
        self.defers = self._side_stream is not None
        """An export is then gathered on the device, and a thread brings it to main memory beside the next step."""
        layers: dict[KVCacheSpec, list[Cache]] = {}
        for spec, cache in zip(specs, caches, strict=True):
            layers.setdefault(spec, []).append(cache)
        parts = [part for spec, own in layers.items() for part in _own_parts(kernels, spec, own)]
        counts = [(part.field, part.blocks.shape[1]) for part in parts]
        is_padded = any(isinstance(spec, StateSpec) and spec.is_padded for spec in specs)
        stages = ring.gather((counts, is_padded)) if ring else [(counts, is_padded)]
        totals, earlier = Counter[_Field](), Counter[_Field]()
        for index, (theirs, _) in enumerate(stages):
            for (group, kind, number, dtype, shape), count in theirs:
                totals[field := _Field(group, kind, number, dtype, tuple(shape))] += count
                earlier[field] += count if index < stage else 0
        sizes, offsets = [0] * (1 + max(field.group for field in totals)), {}
        for field, count in totals.items():
            layer_bytes = math.prod(field.shape) * getattr(torch, field.dtype).itemsize
            offsets[field] = sizes[field.group] + earlier[field] * layer_bytes
            sizes[field.group] += -(-count * layer_bytes // _ALIGNMENT) * _ALIGNMENT
        description = repr([(*field, count) for field, count in totals.items()])
        self.layout = BlockLayout(tuple(sizes), description, not any(padded for _, padded in stages))
        self._pieces: list[list[_Piece]] = [[] for _ in sizes]
        for part in parts:
            self._pieces[part.field.group] += _pieces(part, offsets[part.field])

    @cached_property
    def _memory(self) -> Tensor:
        """It gets its size once the layout is known."""
        return torch.frombuffer(mmap.mmap(self._memory_fd, 0), dtype=torch.uint8)

    def copy(self, moves: Sequence[Move], *, out: bool) -> Future[None]:
        """Out of the cache, or into it. Once the result is done, the shared memory may be used."""
        return self._copy(moves, self._memory, out=out)

    def survives_a_round_trip(self) -> bool:
        """Whether blocks come out as they went in. Nothing may be cached."""
        generator = torch.Generator().manual_seed(0)
        for group, size in enumerate(self.layout.block_bytes):
            sent = torch.randint(1, 64, (size,), dtype=torch.uint8, generator=generator)
            self._copy([(group, 0, 0)], sent, out=False).result()
            self._copy([(group, 0, 0)], back := torch.zeros_like(sent), out=True).result()
            pairs = ([piece.in_memory(one, 0).float() for one in (sent, back)] for piece in self._pieces[group])
            if not all(starmap(torch.equal, pairs)):
                return False
        return True

    @torch.inference_mode()
    def _copy(self, moves: Sequence[Move], memory: Tensor, *, out: bool) -> Future[None]:
        done = Future[None]()
        pairs = [
            (piece.blocks[block], piece.in_memory(memory, offset))
            for group, block, offset in moves
            for piece in self._pieces[group]
        ]
        if out and self.defers:
            self._make_room(size := sum(own.nbytes for own, _ in pairs))
            try:
                gathered = [(own.clone(memory_format=torch.contiguous_format), shared) for own, shared in pairs]
            except torch.OutOfMemoryError as error:
                done.set_exception(error.with_traceback(None))
                return done
            ready = torch.cuda.current_stream().record_event() if self._side_stream else None
            self._downloads.append((done := self._thread.submit(self._download, gathered, ready), size))
            return done
        for own, shared in pairs:
            shared.copy_(own) if out else own.copy_(self._kernels.upload(shared))
        done.set_result(None)
        return done

    def _make_room(self, size: int) -> None:
        while self._downloads and (
            self._downloads[0][0].done() or size + sum(own for _, own in self._downloads) > _MAX_GATHERED_BYTES
        ):
            wait([self._downloads.popleft()[0]])

    @torch.inference_mode()
    def _download(self, gathered: list[tuple[Tensor, Tensor]], ready: torch.cuda.Event | None) -> None:
        if ready:
            ready.synchronize()
        with self._side_stream or contextlib.nullcontext():  # so that it waits for no later step
            for own, shared in gathered:
                shared.copy_(own)


def _own_parts(kernels: Kernels, spec: KVCacheSpec, caches: list[Cache]) -> Iterator[_Own]:
    """Layers of one spec lie evenly apart, so one view takes them all."""
    first, second = (_views(kernels, cache) for cache in (caches[0], caches[min(1, len(caches) - 1)]))
    kind = f"{type(spec).__name__} {getattr(spec, 'window', 0)} {len(first)}"
    splits: list[tuple[int, Shards]] = [(0, ())] * len(first)
    if isinstance(spec, FullAttentionSpec):
        splits = [(0, spec.shards)] * 2
    elif isinstance(spec, StateSpec):
        splits = list(zip((1, 0), spec.shards, strict=False))
    shapes = []
    for view, (axis, shards) in zip(first, splits, strict=False):
        shapes.append(shape := list(view.shape[1:] if view.ndim < 5 else view.flatten(3).shape[1:]))
        shape[axis] = sum(total for _, _, total in shards) or shape[axis]
    for number, (view, following, (axis, shards)) in enumerate(zip(first, second, splits, strict=False)):
        field = _Field(
            caches[0].group, f"{kind} {shapes}", number, str(view.dtype).removeprefix("torch."), tuple(shapes[number])
        )
        strides = view.stride(0), following.storage_offset() - view.storage_offset(), *view.stride()[1:]
        yield _Own(field, view.as_strided((len(view), len(caches), *view.shape[1:]), strides), axis, shards)


def _views(kernels: Kernels, cache: Cache) -> list[Tensor]:
    if not isinstance(cache, StateCache):
        return kernels.neutral_views(cache)
    if len(cache.states) == 1 or not (columns := kernels.operations(RecurrentOperations).tile_columns):
        return list(cache.states)
    convolution, recurrence = cache.states
    return [convolution, recurrence.view(*recurrence.shape[:2], -1, recurrence.shape[2], columns).transpose(2, 3)]


def _pieces(part: _Own, offset: int) -> Iterator[_Piece]:
    field, blocks, axis, shards = part
    own, whole, length = 0, 0, field.shape[axis]
    for start, stop, total in shards or [(0, length, length)]:
        piece = blocks.narrow(2 + axis, own, stop - start)
        yield _Piece(piece, offset, (blocks.shape[1], *field.shape), 1 + axis, whole + start)
        own, whole = own + stop - start, whole + total
