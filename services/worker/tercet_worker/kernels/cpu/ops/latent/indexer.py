"""The indexer of sparse attention. A block holds its keys as `[size, block_size]`, so keys lie along the lanes.

A step of a few rows shares out each row's scores, and keeps them for `ChooseKeys`. In a larger one a task does both.
"""

import math
from typing import NamedTuple

from tercet_worker.kernels.cpu.operation import Rows, Scratch, Step, num_row_tasks, operation, row_at, task_rows
from tercet_worker.kernels.cpu.ops.latent.attention import FEW_ROWS, PARTS, Blocks, Turning, first_block, rotate
from tercet_worker.kernels.cpu.simd.cached import write_cached
from tercet_worker.kernels.cpu.simd.intrinsics import Floats, kernel
from tercet_worker.kernels.cpu.simd.target import ATTENTION_ROWS, ATTENTION_WIDTH, LANES, STRIP
from tercet_worker.kernels.cpu.simd.tiles import key_tile
from tercet_worker.kernels.cpu.simd.vectors import float_from_bits, fma, load, maximum, splat, store

_STRIPS = ATTENTION_WIDTH // STRIP
SCRATCH_INTS = 2 * _STRIPS
_INFINITY_BITS, _SIGN_BIT = 0x7F800000, 0x80000000


def scratch_floats(scores_width: int) -> int:
    return scores_width + ATTENTION_ROWS * ATTENTION_WIDTH


@operation
class CacheIndexKeys(NamedTuple):
    out: Rows  # the queries, rotated
    queries: Rows
    keys: Rows  # normalized, and rotated where they are
    turning: Turning
    cache: Blocks

    def num_tasks(self, step: Step) -> int:
        return num_row_tasks(step)

    def run(self, step: Step, task: int, scratch: Scratch) -> None:
        cache = self.cache
        for row in task_rows(step, task):
            key = row_at(self.keys, row)
            rotate(key, key, self.turning, step, row)
            slot = step.slots[cache.group * step.num_rows + row]
            target = cache.data + (slot // cache.block_size * cache.stride + slot % cache.block_size)
            for i in range(cache.width):
                write_cached(target + i * cache.block_size, key[i], cache.scale)
            out, queries = row_at(self.out, row), row_at(self.queries, row)
            for i in range(self.out.width):
                out[i] = queries[i]
            for start in range(0, self.out.width, cache.width):
                rotate(out + start, out + start, self.turning, step, row)


class Scoring(NamedTuple):
    queries: Rows
    weights: Rows
    cache: Blocks
    scores: Rows  # of a step of `FEW_ROWS`. It is as wide as the context, in whole tiles


@operation
class ScoreKeys(NamedTuple):
    out: Rows  # that of `ChooseKeys`, which this leaves alone
    scoring: Scoring

    def num_tasks(self, step: Step) -> int:
        return step.num_rows * PARTS if step.num_rows <= FEW_ROWS else 0

    def run(self, step: Step, task: int, scratch: Scratch) -> None:
        part, row = divmod(task, step.num_rows)
        if step.positions[row] >= self.out.width:
            _score(self.scoring, row_at(self.scoring.scores, row), step, row, part, PARTS, scratch)


@operation
class ChooseKeys(NamedTuple):
    out: Rows  # positions, as floats
    scoring: Scoring

    def num_tasks(self, step: Step) -> int:
        return step.num_rows

    def run(self, step: Step, task: int, scratch: Scratch) -> None:
        out, length, top_k = row_at(self.out, task), step.positions[task] + 1, self.out.width
        if length <= top_k:
            for position in range(length):
                out[position] = position
        elif step.num_rows <= FEW_ROWS:
            _select(out, row_at(self.scoring.scores, task), length, top_k)
        else:
            scores = scratch.floats + ATTENTION_ROWS * ATTENTION_WIDTH
            _score(self.scoring, scores, step, task, 0, 1, scratch)
            _select(out, scores, length, top_k)


@kernel
def _score(scoring: Scoring, scores: Floats, step: Step, row: int, part: int, parts: int, scratch: Scratch) -> None:
    """One tile of keys in every `parts`. A NaN becomes the lowest score, so that all scores compare.

    The keys' `read_scale` is left out, since it would change no choice.
    """
    cache, size, length = scoring.cache, scoring.cache.width, step.positions[row] + 1
    table, products, offsets = step.block_ids + first_block(step, cache.group, row), scratch.floats, scratch.ints
    queries, weights, heads = row_at(scoring.queries, row), row_at(scoring.weights, row), scoring.weights.width
    for start in range(part * ATTENTION_WIDTH, length, parts * ATTENTION_WIDTH):
        for index in range(2 * _STRIPS):  # this tile's strips, and the next one's to prefetch
            tile, strip = divmod(index, _STRIPS)
            place = min(start + tile * parts * ATTENTION_WIDTH + strip * STRIP, (length - 1) // STRIP * STRIP)
            offsets[index] = table[place // cache.block_size] * cache.stride + place % cache.block_size
        for i in range(start, start + ATTENTION_WIDTH, LANES):
            store(scores + i, splat(0.0))
        for head in range(0, heads, ATTENTION_ROWS):
            rows = min(ATTENTION_ROWS, heads - head)
            own, keys, pitch = queries + head * size, cache.data, cache.block_size
            key_tile(products, ATTENTION_WIDTH, own, rows, size, keys, offsets, pitch, keys, offsets + _STRIPS, pitch)
            for i in range(0, ATTENTION_WIDTH, LANES):
                total = load(scores + start + i)
                for index in range(rows):
                    positive = maximum(load(products + index * ATTENTION_WIDTH + i), splat(0.0))
                    total = fma(positive, splat(weights[head + index]), total)
                store(scores + start + i, maximum(total, splat(-math.inf)))


@kernel
def _select(out: Floats, scores: Floats, length: int, top_k: int) -> None:
    """Bisects the floats, numbered in order, for the lowest score to keep."""
    low, high, reaching, above = -_INFINITY_BITS, _INFINITY_BITS + 1, length, 0  # so many reach `low`, and `high`
    while high - low > 1 and reaching > top_k:
        middle, count = (low + high) // 2, 0
        floor = _numbered_float(middle)
        for i in range(length):
            count += scores[i] >= floor
        if count >= top_k:
            low, reaching = middle, count
        else:
            high, above = middle, count
    floor, ties_left, listed = _numbered_float(low), top_k - above, 0
    for position in range(length):
        if scores[position] > floor or (scores[position] == floor and ties_left > 0):
            ties_left -= scores[position] == floor
            out[listed] = position
            listed += 1


@kernel
def _numbered_float(number: int) -> float:
    return float_from_bits(number if number >= 0 else _SIGN_BIT - number)  # type: ignore[no-any-return]
