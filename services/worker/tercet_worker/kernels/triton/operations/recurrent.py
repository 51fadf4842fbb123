"""Recurrent mixers on a GPU. A program keeps its part of a state in registers while it runs a sequence's rows.

Prefill and decode are the same kernels, and every row takes the same path through them, so they have the same bits.
"""

from typing import TYPE_CHECKING

import torch
import triton
import triton.language as tl
from torch import Tensor

from tercet_worker.kernels.base import Batch, StateCache
from tercet_worker.kernels.operations.recurrent import (
    L2_EPS,
    Convolution,
    GatedNorm,
    Recurrence,
    RecurrentOperations,
    ScanInputs,
)
from tercet_worker.kernels.triton.numerics import rounded

if TYPE_CHECKING:
    from tercet_worker.kernels.triton.backend import TritonKernels

_L2_EPS = tl.constexpr(L2_EPS)
_CHANNELS = 256
_LEAST_SEGMENT, _MOST_SEGMENTS = 16, 64
_COLUMNS = 8
"""Of a head's values, in one program. A warp then holds its state, so no sum waits for another warp."""
_TABLES = ["slots", "row_starts", "block_starts", "block_ids"]


class TritonRecurrentOperations(RecurrentOperations):
    graphable, tile_columns = True, _COLUMNS
    kernels: "TritonKernels"

    def _convolve(
        self, x: Tensor, gates: tuple[Tensor, Tensor] | None, convolution: Convolution, cache: StateCache, batch: Batch
    ) -> Tensor:
        """A long chunk is cut into segments. The first has a launch of its own, since it reads a slot that a later one
        may write to."""
        out, states, width = x.new_empty(x.shape), cache.states[0], x.shape[1]
        sequences, blocks = len(batch.row_starts) - 1, triton.cdiv(width, _CHANNELS)
        length = max(_LEAST_SEGMENT, triton.cdiv(batch.max_query_len, _MOST_SEGMENTS))
        segments = triton.cdiv(batch.max_query_len, length)
        for first_sequence, first_segment, count in ((0, 0, 1), (batch.num_decodes, 1, segments - 1)):
            if count > 0:
                self.kernels.launch(
                    *(convolve, (sequences - first_sequence, blocks, count), out, x, *(gates or (x, x)), *convolution),
                    *(states, states.stride(0), *_tables(batch, cache), first_sequence, first_segment, length),
                    STRIDE=x.stride(0),
                    WIDTH=width,
                    GATED=gates is not None,
                    BLOCK=_CHANNELS,
                    num_warps=2,
                )
        return out

    def _scan(self, inputs: ScanInputs, recurrence: Recurrence, cache: StateCache, batch: Batch) -> Tensor:
        queries, keys, values, steps, betas, skip = inputs
        out, states = values.new_empty(values.shape, dtype=torch.float32), cache.states[-1]
        tiles, block_keys = triton.cdiv(recurrence.value_size, _COLUMNS), triton.next_power_of_2(recurrence.key_size)
        self.kernels.launch(
            *(scan, ((len(batch.row_starts) - 1) * recurrence.num_heads * tiles,), out, queries, keys, values, steps),
            *(steps if betas is None else betas, recurrence.rates if skip is None else skip),
            *(recurrence.rates, recurrence.step_bias, *recurrence.step_limits),
            *(states, states.stride(0), *_tables(batch, cache)),
            STRIDE=values.stride(0),
            STEP_STRIDE=steps.stride(0),
            KEY_HEADS=recurrence.num_key_heads,
            HEADS=recurrence.num_heads,
            KEY_SIZE=recurrence.key_size,
            VALUE_SIZE=recurrence.value_size,
            DELTA=betas is not None,
            BLOCK_KEYS=block_keys,
            COLUMNS=_COLUMNS,
            num_warps=max(1, block_keys // 256),
        )
        return out

    def _gated_norm(self, x: Tensor, gate: Tensor, norm: GatedNorm) -> Tensor:
        out, (rows, width), block = gate.new_empty(x.shape), x.shape, triton.next_power_of_2(norm.group_size)
        groups = max(1, 1024 // block)
        self.kernels.launch(
            *(gated_norm, (rows, triton.cdiv(width, groups * norm.group_size))),
            *(out, x.contiguous(), gate, norm.weight, norm.eps),
            GATE_STRIDE=gate.stride(0),
            WIDTH=width,
            SIZE=norm.group_size,
            GATE_FIRST=norm.gate_first,
            GROUPS=groups,
            BLOCK=block,
            num_warps=min(groups * block // 256, 16),
        )
        return out


def _tables(batch: Batch, cache: StateCache) -> tuple[Tensor, ...]:
    batch = batch.of_group(cache.group)
    return batch.slots, batch.row_starts, batch.block_starts, batch.block_ids


@triton.jit
def _input(x: tl.tensor, before: tl.tensor, offsets: tl.tensor, inside: tl.tensor, GATED: tl.constexpr) -> tl.tensor:
    value = tl.load(x + offsets, inside, 0.0).to(tl.float32)
    if GATED:
        value *= tl.load(before + offsets, inside, 0.0).to(tl.float32)
    return value


@triton.jit(do_not_specialize=[*_TABLES, "first_sequence", "first_segment", "length"])
def convolve(
    out: tl.tensor, x: tl.tensor, before: tl.tensor, after: tl.tensor, weight: tl.tensor, bias: tl.tensor,
    states: tl.tensor, slot_stride: int,
    slots: tl.tensor, row_starts: tl.tensor, block_starts: tl.tensor, block_ids: tl.tensor,
    first_sequence: int, first_segment: int, length: int,
    STRIDE: tl.constexpr, WIDTH: tl.constexpr, GATED: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Some channels of one segment. `a`, `b` and `c` are the three inputs before a row's own, the oldest first."""
    sequence, skipped = first_sequence + tl.program_id(0), (first_segment + tl.program_id(2)) * length
    table, first = block_ids + tl.load(block_starts + sequence), tl.load(row_starts + sequence)
    start, own_end = tl.load(table), tl.load(row_starts + sequence + 1)
    begin, end = first + skipped, first + tl.load(table + 1)
    if begin >= tl.minimum(own_end, end):
        return
    if begin + length < own_end:  # the last segment has the draft tokens' rows too
        end = tl.minimum(begin + length, end)

    channels = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside, state = channels < WIDTH, states + channels
    if skipped > 0:
        a = _input(x, before, (begin - 3) * STRIDE + channels, inside, GATED)
        b = _input(x, before, (begin - 2) * STRIDE + channels, inside, GATED)
        c = _input(x, before, (begin - 1) * STRIDE + channels, inside, GATED)
    else:
        a = tl.load(state + start * slot_stride, inside & (start >= 0), 0.0)
        b = tl.load(state + start * slot_stride + WIDTH, inside & (start >= 0), 0.0)
        c = tl.load(state + start * slot_stride + 2 * WIDTH, inside & (start >= 0), 0.0)
    taps, biases = weight + channels, tl.load(bias + channels, inside, 0.0)
    tap_a, tap_b = tl.load(taps, inside, 0.0), tl.load(taps + WIDTH, inside, 0.0)
    tap_c, tap_d = tl.load(taps + 2 * WIDTH, inside, 0.0), tl.load(taps + 3 * WIDTH, inside, 0.0)
    tl.debug_barrier()  # every warp has read the slot before any writes to it
    for row in range(begin, end):
        d, slot = _input(x, before, row * STRIDE + channels, inside, GATED), tl.load(slots + row)
        total = tl.fma(d, tap_d, tl.fma(c, tap_c, tl.fma(b, tap_b, tl.fma(a, tap_a, biases))))
        gate = tl.load(after + row * STRIDE + channels, inside, 0.0).to(tl.float32) if GATED else tl.sigmoid(total)
        tl.store(out + row * WIDTH + channels, rounded(total * gate, out.dtype.element_ty), inside)
        a, b, c = b, c, d
        if slot >= 0:
            tl.store(state + slot * slot_stride, a, inside)
            tl.store(state + slot * slot_stride + WIDTH, b, inside)
            tl.store(state + slot * slot_stride + 2 * WIDTH, c, inside)


@triton.jit(do_not_specialize=_TABLES)
def scan(
    out: tl.tensor, queries: tl.tensor, keys: tl.tensor, values: tl.tensor, steps: tl.tensor, betas: tl.tensor,
    skip: tl.tensor, rates: tl.tensor, step_bias: tl.tensor, least_step: float, most_step: float,
    states: tl.tensor, slot_stride: int,
    slots: tl.tensor, row_starts: tl.tensor, block_starts: tl.tensor, block_ids: tl.tensor,
    STRIDE: tl.constexpr, STEP_STRIDE: tl.constexpr, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr, DELTA: tl.constexpr, BLOCK_KEYS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """A few columns of one head of one sequence. A slot is `[heads, tiles, KEY_SIZE, COLUMNS]`."""
    TILES: tl.constexpr = (VALUE_SIZE + COLUMNS - 1) // COLUMNS
    # Prompts are last in a batch and take longest, so they start first.
    sequence = (tl.num_programs(0) - 1 - tl.program_id(0)) // (HEADS * TILES)
    tile = tl.program_id(0) % (HEADS * TILES)
    table, first = block_ids + tl.load(block_starts + sequence), tl.load(row_starts + sequence)
    start, end = tl.load(table), first + tl.load(table + 1)
    if first == end:
        return

    head, dims, lanes = tile // TILES, tl.arange(0, BLOCK_KEYS), tl.arange(0, COLUMNS)
    in_key, in_value = dims < KEY_SIZE, tile % TILES * COLUMNS + lanes < VALUE_SIZE
    key_columns = head // (HEADS // KEY_HEADS) * KEY_SIZE + dims
    columns = head * VALUE_SIZE + tile % TILES * COLUMNS + lanes
    kept = states + (tile * KEY_SIZE + dims[:, None]) * COLUMNS + lanes[None, :]
    state = tl.load(kept + start * slot_stride, in_key[:, None] & (start >= 0), 0.0)
    rate, bias, skipped = tl.load(rates + head), tl.load(step_bias + head), tl.load(skip + head)

    queries, keys, values = queries + key_columns, keys + key_columns, values + columns
    next_query, next_key = tl.load(queries + first * STRIDE, in_key, 0.0), tl.load(keys + first * STRIDE, in_key, 0.0)
    next_value, next_slot = tl.load(values + first * STRIDE, in_value, 0.0), tl.load(slots + first)
    next_step, next_beta = tl.load(steps + first * STEP_STRIDE + head), tl.load(betas + first * STEP_STRIDE + head)
    for row in range(first, end):
        query, key, value = next_query.to(tl.float32), next_key.to(tl.float32), next_value.to(tl.float32)
        step, beta, slot = next_step.to(tl.float32) + bias, next_beta.to(tl.float32), next_slot
        ahead = tl.minimum(row + 1, end - 1)  # its inputs arrive while this row is computed
        next_query = tl.load(queries + ahead * STRIDE, in_key, 0.0)
        next_key = tl.load(keys + ahead * STRIDE, in_key, 0.0)
        next_value, next_slot = tl.load(values + ahead * STRIDE, in_value, 0.0), tl.load(slots + ahead)
        next_step, next_beta = tl.load(steps + ahead * STEP_STRIDE + head), tl.load(betas + ahead * STEP_STRIDE + head)

        small = tl.exp(-tl.abs(step))  # softplus, with a series where adding 1 would lose most of this
        step = tl.maximum(step, 0.0) + tl.where(small < 0.005, small - small * small / 2, tl.log(1.0 + small))
        step = tl.minimum(tl.maximum(step, least_step), most_step)
        decay = tl.exp(rate * step)
        if DELTA:
            key_scale = tl.rsqrt(tl.sum(key * key) + _L2_EPS)
            recalled = tl.sum(state * key[:, None], 0) * (decay * key_scale)
            update = (value - recalled) * (tl.sigmoid(beta) * key_scale)
        else:
            update = value * step
        state = state * decay + key[:, None] * update[None, :]
        result = tl.sum(state * query[:, None], 0)
        if DELTA:
            result *= tl.rsqrt((tl.sum(query * query) + _L2_EPS) * KEY_SIZE)
        else:
            result += value * skipped
        tl.store(out + row * HEADS * VALUE_SIZE + columns, result, in_value)
        if slot >= 0:
            tl.store(kept + slot * slot_stride, state, in_key[:, None])


@triton.jit
def gated_norm(
    out: tl.tensor, x: tl.tensor, gates: tl.tensor, weight: tl.tensor, eps: float,
    GATE_STRIDE: tl.constexpr, WIDTH: tl.constexpr, SIZE: tl.constexpr, GATE_FIRST: tl.constexpr,
    GROUPS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A few groups of one row."""
    row, dims = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)[None, :]
    columns = (tl.program_id(1) * GROUPS + tl.arange(0, GROUPS))[:, None] * SIZE + dims
    inside = (columns < WIDTH) & (dims < SIZE)
    values = tl.load(x + row * WIDTH + columns, inside, 0.0)
    gate = tl.load(gates + row * GATE_STRIDE + columns, inside, 0.0).to(tl.float32)
    gated = values * (gate * tl.sigmoid(gate))
    if GATE_FIRST:
        values = gated
    scale = tl.rsqrt(tl.sum(values * values, 1) / SIZE + eps)[:, None]
    result = gated * scale * tl.load(weight + columns, inside, 0.0)
    tl.store(out + row * WIDTH + columns, rounded(result, out.dtype.element_ty), inside)
