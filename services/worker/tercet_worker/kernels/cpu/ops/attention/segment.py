"""One head's keys and values in one segment: where they are, and the softmax of a tile of queries over them."""

import math
from typing import NamedTuple

from tercet_worker.kernels.cpu.ops.attention.paged_cache import PagedCache
from tercet_worker.kernels.cpu.ops.attention.plan import SEGMENT
from tercet_worker.kernels.cpu.ops.attention.states import SUMS, weigh_scores
from tercet_worker.kernels.cpu.simd.cached import as_halves, copy_as_halves
from tercet_worker.kernels.cpu.simd.intrinsics import Floats, Halves, Ints, ceil_div, kernel
from tercet_worker.kernels.cpu.simd.target import ATTENTION_ROWS, ATTENTION_WIDTH, LANES, STRIP
from tercet_worker.kernels.cpu.simd.tiles import KEY_SPAN, key_tile, value_tile
from tercet_worker.kernels.cpu.simd.vectors import splat, store

_STRIPS = (SEGMENT + ATTENTION_WIDTH) // STRIP  # a tile may start at the last one
_SCORES_STRIDE = (_STRIPS + 1) * STRIP  # one more avoids cache aliasing
SCORES_FLOATS, OFFSETS_INTS = ATTENTION_ROWS * _SCORES_STRIDE, 3 * _STRIPS
WIDENED_FLOATS = _STRIPS * STRIP
"""For each of a head's dimensions: room for the keys and the values in float16."""


class Place(NamedTuple):
    """Some of one segment's keys."""

    block_ids: Ints
    head: int
    start: int
    end: int


class Segment(NamedTuple):
    origin: int  # the position of its first key
    keys: Halves
    values: Halves
    key_pitch: int  # from one dimension to the next
    key_strips: Ints  # where each strip starts
    value_strips: Ints
    next_strips: Ints  # in the cache, of the segment to prefetch


class Tile(NamedTuple):
    """Up to `ATTENTION_ROWS` queries."""

    queries: Floats
    bounds: Ints  # the start and end of the keys that each sees
    height: int
    number: int  # among the tiles that pass over the segment...
    of: int  # ...which are so many


@kernel
def open_segment(cache: PagedCache, place: Place, following: Place, offsets: Ints, widened: Halves) -> Segment:
    """The hardware cannot guess where a sequence's next block lies, so the tiles prefetch what is `following`.

    FP8 is `widened` here, once for all the queries.
    """
    keys, values, ahead, size = offsets, offsets + _STRIPS, offsets + 2 * _STRIPS, cache.head_size
    _locate_strips(cache, place, keys, values)
    _locate_strips(cache, following, ahead, ahead)
    origin = place.start // SEGMENT * SEGMENT
    if as_halves(cache.keys):
        return Segment(origin, as_halves(cache.keys), as_halves(cache.values), cache.block_size, keys, values, ahead)
    widened_values = widened + _STRIPS * STRIP * size
    for strip in range((place.start - origin) // STRIP, ceil_div(place.end - origin, STRIP)):
        key, value, own = cache.keys + keys[strip], cache.values + values[strip], strip * STRIP * size
        for i in range(size):
            copy_as_halves(widened + (own + i * STRIP), key + i * cache.block_size)
            copy_as_halves(widened_values + (own + i * STRIP), value + i * STRIP)
    for strip in range(_STRIPS):
        keys[strip] = strip * STRIP * size
    return Segment(origin, widened, widened_values, STRIP, keys, keys, ahead)


@kernel
def _locate_strips(cache: PagedCache, place: Place, keys: Ints, values: Ints) -> None:
    """Strips outside the place may have no block, so they stand for the nearest one within it."""
    first, last = place.start % SEGMENT // STRIP, (place.end - 1) % SEGMENT // STRIP
    block, offset = divmod(place.start // STRIP * STRIP, cache.block_size)
    for strip in range(_STRIPS):
        start = place.block_ids[block] * cache.block_stride + place.head * cache.head_size * cache.block_size
        keys[strip] = start + offset
        values[strip] = start + offset * cache.head_size
        if first <= strip < last:
            block, offset = (block + 1, 0) if offset + STRIP == cache.block_size else (block, offset + STRIP)


@kernel
def attend_tile(
    states: Floats, stride: int, cache: PagedCache, segment: Segment, tile: Tile, scale: float, scores: Floats
) -> None:
    """A query that sees none of the segment gets no sound state."""
    start, end = SEGMENT, 0
    for query in range(tile.height):
        low, high = _visible(segment, tile, query)
        if low < high:
            start, end = min(start, low), max(end, high)
    if not end:
        return
    aligned = start // STRIP * STRIP  # so that a token's lane is the same in every tile
    _score(scores, cache, segment, tile, aligned, end)
    for query in range(tile.height):
        weights, (low, high) = scores + query * _SCORES_STRIDE, _visible(segment, tile, query)
        high = max(min(high, end), aligned)
        # Tokens before the window and after this one weigh exactly nothing, which leaves the sums as decode finds them.
        for i in range(aligned, min(low, high)):
            weights[i] = -math.inf
        weigh_scores(states + query * stride, weights + aligned, high - aligned, scale)
        for i in range(ceil_div(high, LANES) * LANES, end, LANES):
            store(weights + i, splat(0.0))
    _sum_values(states + SUMS, stride, scores, cache, segment, tile, start, end)


@kernel
def _visible(segment: Segment, tile: Tile, query: int) -> tuple[int, int]:
    start, end = tile.bounds[2 * query] - segment.origin, tile.bounds[2 * query + 1] - segment.origin
    return max(start, 0), min(end, SEGMENT)


@kernel
def _prefetch_share(tile: Tile) -> tuple[int, int, bool]:
    """The first few tiles each prefetch a share, so that memory is read at an even pace: which, of how many, if any."""
    shares = 4 if tile.of >= 4 else 2 if tile.of >= 2 else 1
    return tile.number & (shares - 1), shares, tile.number < shares


@kernel
def _score(scores: Floats, cache: PagedCache, segment: Segment, tile: Tile, start: int, end: int) -> None:
    (share, shares, prefetches), size = _prefetch_share(tile), cache.head_size
    ahead, pace = cache.keys + share * (KEY_SPAN * size // shares), KEY_SPAN // shares * prefetches
    keys, pitch, height = segment.keys, segment.key_pitch, tile.height
    for key in range(start, end, ATTENTION_WIDTH):
        own, following = segment.key_strips + key // STRIP, segment.next_strips + key // STRIP
        key_tile(scores + key, _SCORES_STRIDE, tile.queries, height, size, keys, own, pitch, ahead, following, pace)


@kernel
def _sum_values(
    sums: Floats, stride: int, weights: Floats, cache: PagedCache, segment: Segment, tile: Tile, start: int, end: int
) -> None:
    (share, shares, prefetches), size = _prefetch_share(tile), cache.head_size
    passes = ceil_div(size, ATTENTION_WIDTH)
    for index in range(passes):
        value_tile(
            sums + index * ATTENTION_WIDTH,
            stride,
            weights,
            _SCORES_STRIDE,
            tile.height,
            start,
            end,
            segment.values + index * ATTENTION_WIDTH,
            segment.value_strips,
            size,
            cache.values,
            segment.next_strips,
            (share * passes + index) * ceil_div(end, STRIP),
            shares * passes,
            ceil_div(size, shares * passes) * prefetches,
        )
