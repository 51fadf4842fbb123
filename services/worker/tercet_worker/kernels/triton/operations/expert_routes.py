"""Kernels that pick each row's experts, group the picks by expert, and add up the experts' results.

A pair is a row and one of its experts, numbered `row * top_k + place`.
"""

import triton
import triton.language as tl

from tercet_worker.kernels.triton.numerics import rounded
from tercet_worker.kernels.triton.overlap import wait_for_inputs

_LOWEST = tl.constexpr(-3e38)


@triton.jit
def _first_best(scores: tl.tensor, allowed: tl.tensor, lanes: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    best = tl.max(tl.where(allowed, scores, -float("inf")))
    return best, tl.min(tl.where(allowed & (scores == best), lanes, lanes.shape[0]))


@triton.jit
def top_experts(
    expert_ids: tl.tensor, weights: tl.tensor, logits: tl.tensor, bias: tl.tensor, choice_bias: tl.tensor,
    scales: tl.tensor, EXPERTS: tl.constexpr, PARTS: tl.constexpr, TOP_K: tl.constexpr, SOFTMAX: tl.constexpr,
    RENORMALIZE: tl.constexpr, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr, BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """One row. Its logits come in parts, to be added."""
    wait_for_inputs(OVERLAP)
    row, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    allowed, logit = lanes < EXPERTS, tl.zeros([BLOCK], tl.float32)
    for part in tl.static_range(PARTS):
        logit += tl.load(logits + (row * PARTS + part) * EXPERTS + lanes, allowed, -float("inf"))
    if bias is not None:
        logit += tl.load(bias + lanes, allowed, 0.0)
    if SOFTMAX:
        scores = tl.exp(logit - tl.max(logit))
        scores /= tl.sum(scores)
    else:
        scores = tl.sigmoid(logit)
    choice = scores
    if choice_bias is not None:
        choice += tl.load(choice_bias + lanes, allowed, 0.0)
    choice = tl.where(choice > _LOWEST, choice, _LOWEST)  # a NaN must still pick experts that exist

    if TOP_GROUPS < GROUPS:
        groups, group_scores = lanes // (EXPERTS // GROUPS), tl.zeros([BLOCK], tl.float32)
        for group in range(GROUPS):
            best, where = _first_best(choice, groups == group, lanes)
            second, _ = _first_best(choice, (groups == group) & (lanes != where), lanes)
            group_scores = tl.where(groups == group, tl.maximum(best + second, _LOWEST), group_scores)
        dropped = allowed
        for _group in range(TOP_GROUPS):
            best, where = _first_best(group_scores, dropped, lanes)
            dropped &= groups != where // (EXPERTS // GROUPS)
        choice = tl.where(dropped, -float("inf"), choice)

    places = tl.full([BLOCK], TOP_K, tl.int32)
    for place in range(TOP_K):
        _best, chosen = _first_best(choice, allowed & (places == TOP_K), lanes)
        places = tl.where(lanes == chosen, place, places)
    if RENORMALIZE:
        scores /= tl.sum(tl.where(places < TOP_K, scores, 0.0)) + 1e-20
    if scales is not None:
        scores *= tl.load(scales + lanes, allowed, 0.0)
    tl.store(expert_ids + row * TOP_K + places, lanes, places < TOP_K)
    tl.store(weights + row * TOP_K + places, scores, places < TOP_K)


@triton.jit(do_not_specialize=["pairs", "first_expert", "num_tiles"])
def group_pairs(
    order: tl.tensor, tiles: tl.tensor, expert_ids: tl.tensor, pairs: int, first_expert: int, num_tiles: int,
    BLOCK_ROWS: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """One expert. It puts its pairs in `order`, after those of lower experts, and describes its tiles of them.

    `tiles` is `[num_tiles, 3]`: an expert, a start in `order`, and how many of its pairs are left from there. An
    expert's tiles begin at its own number plus the whole tiles that the pairs before it would fill. That leaves room
    for all, so no program waits for another's count.
    """
    wait_for_inputs(OVERLAP)
    own, lanes, lower = tl.program_id(0), tl.arange(0, BLOCK), tl.zeros([BLOCK], tl.int32)
    for start in range(0, pairs, BLOCK):
        ids = tl.load(expert_ids + start + lanes, start + lanes < pairs, -1) - first_expert
        lower += ((ids >= 0) & (ids < own)).to(tl.int32)
    first = tl.sum(lower)
    end = first
    for start in range(0, pairs, BLOCK):
        is_own = tl.load(expert_ids + start + lanes, start + lanes < pairs, -1) - first_expert == own
        tl.store(order + end + tl.cumsum(is_own.to(tl.int32)) - 1, start + lanes, is_own)
        end += tl.sum(is_own.to(tl.int32))
    first_tile = first // BLOCK_ROWS + own
    end_tile = tl.where(own == tl.num_programs(0) - 1, num_tiles, end // BLOCK_ROWS + own + 1)
    for start in range(first_tile, end_tile, BLOCK):
        numbers = start + lanes
        begins = first + (numbers - first_tile) * BLOCK_ROWS
        tl.store(tiles + 3 * numbers, own, numbers < end_tile)
        tl.store(tiles + 3 * numbers + 1, begins, numbers < end_tile)
        tl.store(tiles + 3 * numbers + 2, end - begins, numbers < end_tile)


@triton.jit(do_not_specialize=["first_expert", "count"])
def sum_experts(
    out: tl.tensor, results: tl.tensor, expert_ids: tl.tensor, weights: tl.tensor, added: tl.tensor,
    first_expert: int, count: int, WIDTH: tl.constexpr, TOP_K: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """The results of another rank's experts were never written."""
    wait_for_inputs(OVERLAP)
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total, inside = tl.zeros([BLOCK], tl.float32), columns < WIDTH
    for place in tl.static_range(TOP_K):
        pair = row * TOP_K + place
        result, own = tl.load(results + pair * WIDTH + columns, inside, 0.0), tl.load(expert_ids + pair) - first_expert
        total = tl.where(
            (own >= 0) & (own < count), tl.fma(result.to(tl.float32), tl.load(weights + pair), total), total
        )
    if added is not None:
        total += tl.load(added + row * WIDTH + columns, inside, 0.0).to(tl.float32)
    tl.store(out + row * WIDTH + columns, rounded(total, out.dtype.element_ty), inside)
