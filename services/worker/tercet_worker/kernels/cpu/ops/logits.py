"""Operations on rows of logits. A row is as long as the vocabulary, so each is a task of its own."""

import math
from typing import NamedTuple

from tercet_worker.kernels.cpu.operation import Rows, Scratch, Step, operation, row_at
from tercet_worker.kernels.cpu.simd.intrinsics import Bytes, Ints, ceil_div
from tercet_worker.kernels.cpu.simd.reductions import exponentiate, row_max
from tercet_worker.kernels.cpu.simd.target import LANES
from tercet_worker.kernels.cpu.simd.vectors import load_first, splat, store_first, where_bits


@operation
class LogSoftmax(NamedTuple):
    out: Rows
    logits: Rows

    def num_tasks(self, step: Step) -> int:
        return step.num_rows

    def run(self, step: Step, task: int, scratch: Scratch) -> None:
        x, out, width = row_at(self.logits, task), row_at(self.out, task), self.logits.width
        shift = row_max(x, width)
        log_total = splat(math.log(exponentiate(scratch.floats, x, width, shift, 1.0)))
        for i in range(0, width, LANES):
            store_first(out + i, width - i, load_first(x + i, width - i, 0.0) - splat(shift) - log_total)


@operation
class ApplyTokenBitmask(NamedTuple):
    logits: Rows  # changed in place
    row_indices: Ints  # the row of the logits that each mask is for
    bitmask: Bytes

    def num_tasks(self, step: Step) -> int:
        return step.num_rows

    def run(self, step: Step, task: int, scratch: Scratch) -> None:
        width, forbidden = self.logits.width, splat(-math.inf)
        logits, mask = row_at(self.logits, self.row_indices[task]), self.bitmask + task * ceil_div(width, 8)
        for first in range(0, width, LANES):
            count, bits = width - first, int(mask[first // 8]) >> first % 8
            if LANES > 8 and count > 8:
                bits |= int(mask[first // 8 + 1]) << 8
            store_first(logits + first, count, where_bits(bits, load_first(logits + first, count, 0.0), forbidden))
