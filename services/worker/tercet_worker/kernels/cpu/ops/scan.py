"""The gated delta rule and Mamba-2's scan, and the gated norm that follows them.

A head's state lies in tiles of `[key_size, LANES]`: a lane is a column of values, so no sum crosses lanes. A tile runs
through a few tokens at a time, and stays in the first cache meanwhile. It is read from where the last token left it
and written to the slot that wants it, or else to scratch memory, so a state is never copied.
"""

import math
from typing import NamedTuple

from tercet_worker.kernels.base import NO_STATE
from tercet_worker.kernels.cpu.operation import Rows, Scratch, Step, num_row_tasks, operation, row_at, task_rows
from tercet_worker.kernels.cpu.ops.convolution import SILU, States, prefetch, sequence_run
from tercet_worker.kernels.cpu.simd.activations import activate
from tercet_worker.kernels.cpu.simd.intrinsics import Floats, kernel
from tercet_worker.kernels.cpu.simd.reductions import rms_normalize
from tercet_worker.kernels.cpu.simd.target import LANES
from tercet_worker.kernels.cpu.simd.vectors import (
    Vector,
    accumulate_squares,
    exp,
    fma,
    lane_sum,
    load,
    load_first,
    maximum,
    splat,
    store,
    store_first,
    zero_sums,
)

_TOKENS = 16
_ATANH = tuple(2 / power for power in range(15, 0, -2))
"""The series of `2 * atanh(z) / z` in `z * z`, from its last term."""


def scratch_floats(state_shape: tuple[int, ...]) -> int:
    _, height, width = state_shape
    return height * width + _TOKENS * (2 * height + 2 * LANES)


@operation
class Scan(NamedTuple):
    out: Rows
    queries: Rows
    keys: Rows
    values: Rows
    steps: Rows
    betas: Rows  # null but for the delta rule
    skip: Floats  # null for the delta rule
    rates: Floats
    step_bias: Floats
    least_step: float
    most_step: float
    l2_eps: float
    heads_per_key: int
    key_size: int
    value_size: int
    height: int  # those two sizes in whole vectors, as a slot has them
    width: int
    states: States

    def num_tasks(self, step: Step) -> int:
        return step.num_sequences * self.steps.width

    def run(self, step: Step, task: int, scratch: Scratch) -> None:
        head, height, size, stride = task // step.num_sequences, self.height, self.value_size, self.states.stride
        start, first, end, slots = sequence_run(self.states, step, task % step.num_sequences)
        kept, spare = self.states.data + head * height * self.width, scratch.floats
        tokens, token_size = spare + height * self.width, 2 * height + 2 * LANES
        if start == NO_STATE and first < end:
            for i in range(0, height * self.width, LANES):
                store(spare + i, splat(0.0))
        for begin in range(first, end, _TOKENS):
            stop = min(begin + _TOKENS, end)
            for row in range(begin, stop):
                _prepare(self, tokens + (row - begin) * token_size, row, head)
            for column in range(0, size, LANES):
                source = (spare if start == NO_STATE else kept + start * stride) + column * height
                for row in range(begin, stop):
                    target = (spare if slots[row] == NO_STATE else kept + slots[row] * stride) + column * height
                    value = load_first(row_at(self.values, row) + head * size + column, size - column, 0.0)
                    token = tokens + (row - begin) * token_size
                    if row + _TOKENS < end:
                        _prefetch(self, row + _TOKENS, head, column)
                    result = _advance(target, source, token, height, value, bool(self.betas.data))
                    if self.skip:
                        result = fma(value, splat(self.skip[head]), result)
                    store_first(row_at(self.out, row) + head * size + column, size - column, result)
                    source = target
            start = slots[stop - 1]


@kernel
def _key_column(op: Scan, head: int) -> int:
    return head // op.heads_per_key * op.key_size


@kernel
def _prefetch(op: Scan, row: int, head: int, column: int) -> None:
    """One tile's share of what a later token needs."""
    prefetch(row_at(op.values, row) + head * op.value_size + column)
    prefetch(row_at(op.out, row) + head * op.value_size + column)
    prefetch(row_at(op.steps, row) + head)
    if op.betas.data:
        prefetch(row_at(op.betas, row) + head)
    first = _key_column(op, head)
    while column < op.key_size:
        prefetch(row_at(op.keys, row) + first + column)
        prefetch(row_at(op.queries, row) + first + column)
        column += op.width


@kernel
def _prepare(op: Scan, token: Floats, row: int, head: int) -> None:
    """A token's key and query, padded with zeros, then a vector of its decay and one of its update's strength."""
    size, height, zero, one = op.key_size, op.height, splat(0.0), splat(1.0)
    column = _key_column(op, head)
    step = _softplus(splat(row_at(op.steps, row)[head]) + splat(op.step_bias[head]))
    step = zero - maximum(splat(-op.most_step), zero - maximum(splat(op.least_step), step))
    key, query, key_scale, query_scale = row_at(op.keys, row) + column, row_at(op.queries, row) + column, 1.0, 1.0
    store(token + 2 * height, exp(step * splat(op.rates[head])))
    if op.betas.data:
        step = one / (one + exp(zero - splat(row_at(op.betas, row)[head])))
        key_scale = 1.0 / math.sqrt(_squared_length(key, size) + op.l2_eps)
        query_scale = 1.0 / math.sqrt((_squared_length(query, size) + op.l2_eps) * size)
    store(token + 2 * height + LANES, step)
    for i in range(0, height, LANES):
        store(token + i, load_first(key + i, size - i, 0.0) * splat(key_scale))
        store(token + height + i, load_first(query + i, size - i, 0.0) * splat(query_scale))


@kernel
def _squared_length(x: Floats, size: int) -> float:
    squares = zero_sums()
    for i in range(0, size, LANES):
        squares = accumulate_squares(squares, load_first(x + i, size - i, 0.0))
    return lane_sum(squares)  # type: ignore[no-any-return]


@kernel
def _softplus(x: Vector) -> Vector:
    """`max(x, 0) + log(1 + e)`, where `e = exp(-|x|)`. That logarithm is `2 * atanh(e / (2 + e))`."""
    zero = splat(0.0)
    e = exp(zero - maximum(zero - x, x))
    z, series = e / (splat(2.0) + e), zero
    for coefficient in _ATANH:
        series = fma(series, z * z, splat(coefficient))
    return fma(z, series, maximum(zero, x))


@kernel
def _advance(target: Floats, source: Floats, token: Floats, height: int, value: Vector, delta: bool) -> Vector:
    """One token of one tile. Each sum over the keys is four that run side by side."""
    key, query, decay = token, token + height, load(token + 2 * height)
    if delta:
        a = b = c = d = splat(0.0)
        for i in range(0, height, 4):
            rows = source + i * LANES
            a, b = fma(splat(key[i]), load(rows), a), fma(splat(key[i + 1]), load(rows + LANES), b)
            c = fma(splat(key[i + 2]), load(rows + 2 * LANES), c)
            d = fma(splat(key[i + 3]), load(rows + 3 * LANES), d)
        value = value - decay * ((a + b) + (c + d))
    update = value * load(token + 2 * height + LANES)
    a = b = c = d = splat(0.0)
    for i in range(0, height, 4):
        a = fma(splat(query[i]), _update_row(target, source, key, i, decay, update), a)
        b = fma(splat(query[i + 1]), _update_row(target, source, key, i + 1, decay, update), b)
        c = fma(splat(query[i + 2]), _update_row(target, source, key, i + 2, decay, update), c)
        d = fma(splat(query[i + 3]), _update_row(target, source, key, i + 3, decay, update), d)
    return (a + b) + (c + d)


@kernel
def _update_row(target: Floats, source: Floats, key: Floats, i: int, decay: Vector, update: Vector) -> Vector:
    row = fma(splat(key[i]), update, load(source + i * LANES) * decay)
    store(target + i * LANES, row)
    return row


@operation
class NormAndGate(NamedTuple):
    out: Rows
    x: Rows
    gate: Rows
    weight: Floats
    group_size: int
    eps: float
    gate_first: bool

    def num_tasks(self, step: Step) -> int:
        return num_row_tasks(step)

    def run(self, step: Step, task: int, scratch: Scratch) -> None:
        for row in task_rows(step, task):
            out, x, gate, width = row_at(self.out, row), row_at(self.x, row), row_at(self.gate, row), self.x.width
            if self.gate_first:
                _gate(out, x, gate, width)
                x = out
            for i in range(0, width, self.group_size):
                rms_normalize(out + i, x + i, self.weight + i, self.group_size, self.eps)
            if not self.gate_first:
                _gate(out, out, gate, width)


@kernel
def _gate(out: Floats, x: Floats, gate: Floats, width: int) -> None:
    for i in range(0, width, LANES):
        count = width - i
        store_first(out + i, count, load_first(x + i, count, 0.0) * activate(load_first(gate + i, count, 0.0), SILU))
