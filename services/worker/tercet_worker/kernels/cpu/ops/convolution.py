"""The causal convolution of recurrent mixers, with the state that it carries from step to step."""

from typing import NamedTuple

from torch import Tensor

from tercet_worker.kernels.base import NO_STATE, StateCache
from tercet_worker.kernels.cpu.operation import Rows, Scratch, Step, checked, operation, row_at
from tercet_worker.kernels.cpu.simd.activations import ACTIVATIONS, activate
from tercet_worker.kernels.cpu.simd.intrinsics import (
    FLOATS,
    VOID,
    Floats,
    Ints,
    ceil_div,
    emit_prefetch,
    intrinsic,
    kernel,
)
from tercet_worker.kernels.cpu.simd.target import LANES
from tercet_worker.kernels.cpu.simd.vectors import fma, load, load_first, splat, store, store_first

SILU = ACTIVATIONS.index("silu")
_CHANNELS = 512  # of one task
SCRATCH_FLOATS = 3 * _CHANNELS
_ROWS_AHEAD = 2

prefetch = intrinsic(VOID, FLOATS)(emit_prefetch)
"""A task takes a short piece of each row, which the processor does not foresee."""


class States(NamedTuple):
    """One of a `StateCache`'s tensors."""

    data: Floats
    stride: int
    group: int

    @classmethod
    def of(cls, cache: StateCache, index: int, shape: tuple[int, ...]) -> "States":
        states: Tensor = cache.states[index]
        if not checked(states, len(states), *shape)[:1].is_contiguous():
            raise ValueError("a slot's values must lie together")
        return cls(states, states.stride(0), cache.group)


@kernel
def sequence_run(states: States, step: Step, sequence: int) -> tuple[int, int, int, Ints]:
    """The slot that a sequence starts from, the first and the end of the rows that it runs, and every row's slot."""
    table = step.block_ids + step.block_starts[states.group * (step.num_sequences + 1) + sequence]
    first = step.row_starts[sequence]
    return table[0], first, first + table[1], step.slots + states.group * step.num_rows


@operation
class Convolve(NamedTuple):
    out: Rows
    x: Rows
    weight: Floats  # [4, channels]
    bias: Floats
    states: States  # the last three inputs, the oldest first
    before: Rows = Rows()  # a factor of the inputs...
    after: Rows = Rows()  # ...and one of the result, in place of SiLU

    def num_tasks(self, step: Step) -> int:
        return step.num_sequences * ceil_div(self.x.width, _CHANNELS)

    def run(self, step: Step, task: int, scratch: Scratch) -> None:
        width, states = self.x.width, self.states
        start, first, end, slots = sequence_run(states, step, task % step.num_sequences)
        channel = task // step.num_sequences * _CHANNELS
        count = min(_CHANNELS, width - channel)
        for age in range(3):
            for i in range(0, count, LANES):
                kept = states.data + start * states.stride + age * width + channel + i
                inputs = splat(0.0) if start == NO_STATE else load_first(kept, count - i, 0.0)
                store(scratch.floats + age * _CHANNELS + i, inputs)
        oldest, older, old = scratch.floats, scratch.floats + _CHANNELS, scratch.floats + 2 * _CHANNELS
        for row in range(first, end):
            slot, ahead = slots[row], min(row + _ROWS_AHEAD, end - 1)
            for i in range(0, count, LANES):
                column, live = channel + i, count - i
                prefetch(row_at(self.x, ahead) + column)
                prefetch(row_at(self.out, ahead) + column)
                a, b, c = load(oldest + i), load(older + i), load(old + i)
                d = load_first(row_at(self.x, row) + column, live, 0.0)
                if self.before.data:
                    prefetch(row_at(self.before, ahead) + column)
                    prefetch(row_at(self.after, ahead) + column)
                    d = d * load_first(row_at(self.before, row) + column, live, 0.0)
                store(oldest + i, d)
                taps = self.weight + column
                total = fma(a, load_first(taps, live, 0.0), load_first(self.bias + column, live, 0.0))
                total = fma(b, load_first(taps + width, live, 0.0), total)
                total = fma(c, load_first(taps + 2 * width, live, 0.0), total)
                total = fma(d, load_first(taps + 3 * width, live, 0.0), total)
                if self.after.data:
                    total = total * load_first(row_at(self.after, row) + column, live, 0.0)
                else:
                    total = activate(total, SILU)
                store_first(row_at(self.out, row) + column, live, total)
                if slot != NO_STATE:
                    kept = states.data + slot * states.stride + column
                    store_first(kept, live, b)
                    store_first(kept + width, live, c)
                    store_first(kept + 2 * width, live, d)
            oldest, older, old = older, old, oldest
