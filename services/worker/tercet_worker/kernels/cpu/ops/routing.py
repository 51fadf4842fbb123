"""Which experts each token goes to, and the way there and back. A pair is a token with one of its experts."""

import math
from typing import NamedTuple

from tercet_worker.kernels.cpu.operation import Rows, Scratch, Step, num_row_tasks, operation, row_at, task_rows
from tercet_worker.kernels.cpu.simd.intrinsics import Floats, Ints, ceil_div, kernel
from tercet_worker.kernels.cpu.simd.reductions import exponentiate, row_max
from tercet_worker.kernels.cpu.simd.target import LANES
from tercet_worker.kernels.cpu.simd.vectors import (
    exp,
    fma,
    load,
    load_first,
    maximum,
    splat,
    store,
    store_first,
    to_single,
)

_ELSEWHERE = -1
_SUM_COLUMNS = 512


class Plan(NamedTuple):
    """A step's pairs in order of expert. Each expert's are cut into bands of equal height."""

    num_bands: Ints  # one value
    bands: Ints  # for each: its expert, its first place and its height
    sources: Ints  # the row of the pair in each place
    places: Ints  # [rows, top_k], or `_ELSEWHERE` for an expert that another rank holds
    top_k: int
    num_experts: int
    band_rows: int


def route_scratch_floats(num_experts: int) -> int:
    return 4 * (num_experts + LANES)


@operation
class Route(NamedTuple):
    out: Rows  # the weights
    expert_ids: Rows
    logits: Rows
    softmax: bool
    renormalize: bool
    scales: Floats
    choice_bias: Floats
    num_groups: int
    top_groups: int

    def num_tasks(self, step: Step) -> int:
        return num_row_tasks(step)

    def run(self, step: Step, task: int, scratch: Scratch) -> None:
        count, top_k, scores = self.logits.width, self.out.width, scratch.floats
        choice = scores + (count + LANES)
        for row in task_rows(step, task):
            _score(scores, row_at(self.logits, row), count, self.softmax)
            for expert in range(count):
                choice[expert] = scores[expert] + self.choice_bias[expert] if self.choice_bias else scores[expert]
            if self.top_groups < self.num_groups:
                _drop_groups(choice, count, self.num_groups, self.top_groups, choice + count)
            weights, expert_ids, total = row_at(self.out, row), row_at(self.expert_ids, row), to_single(0.0)
            for rank in range(top_k):
                expert = _take_best(choice, count)
                expert_ids[rank], weights[rank] = expert, scores[expert]
                total += scores[expert]
            for rank in range(top_k):
                if self.renormalize:
                    weights[rank] /= total + to_single(1e-20)
                if self.scales:
                    weights[rank] *= self.scales[int(expert_ids[rank])]


@operation
class GroupByExpert(NamedTuple):
    out: Rows  # the plan's memory
    expert_ids: Rows
    first_expert: int
    plan: Plan

    def num_tasks(self, step: Step) -> int:
        return 1

    def run(self, step: Step, task: int, scratch: Scratch) -> None:
        """A counting sort, with an int of scratch for each expert."""
        plan, counts = self.plan, scratch.ints
        for expert in range(plan.num_experts):
            counts[expert] = 0
        for row in range(step.num_rows):
            for rank in range(plan.top_k):
                expert = int(row_at(self.expert_ids, row)[rank]) - self.first_expert
                held = 0 <= expert < plan.num_experts
                plan.places[row * plan.top_k + rank] = expert if held else _ELSEWHERE
                if held:
                    counts[expert] += 1
        place = num_bands = 0
        for expert in range(plan.num_experts):
            count, bands = counts[expert], ceil_div(counts[expert], plan.band_rows)
            counts[expert] = place
            for index in range(bands):
                band, height = plan.bands + 3 * (num_bands + index), (count + index) // bands
                band[0], band[1], band[2] = expert, place, height
                place += height
            num_bands += bands
        plan.num_bands[0] = num_bands
        for row in range(step.num_rows):
            for pair in range(row * plan.top_k, (row + 1) * plan.top_k):
                expert = plan.places[pair]
                if expert != _ELSEWHERE:
                    plan.places[pair], plan.sources[counts[expert]] = counts[expert], row
                    counts[expert] += 1


@operation
class SumExperts(NamedTuple):
    out: Rows
    results: Rows  # by place
    weights: Rows
    added: Rows
    plan: Plan

    def num_tasks(self, step: Step) -> int:
        return step.num_rows * ceil_div(self.out.width, _SUM_COLUMNS)

    def run(self, step: Step, task: int, scratch: Scratch) -> None:
        """Some of one row's columns."""
        width, top_k = self.out.width, self.plan.top_k
        row, start = task // ceil_div(width, _SUM_COLUMNS), task % ceil_div(width, _SUM_COLUMNS) * _SUM_COLUMNS
        places, weights = self.plan.places + row * top_k, row_at(self.weights, row)
        for i in range(start, min(start + _SUM_COLUMNS, width), LANES):
            total = splat(0.0)
            for rank in range(top_k):
                if places[rank] != _ELSEWHERE:
                    result = load_first(row_at(self.results, places[rank]) + i, width - i, 0.0)
                    total = fma(result, splat(weights[rank]), total)
            if self.added.data:
                total = total + load_first(row_at(self.added, row) + i, width - i, 0.0)
            store_first(row_at(self.out, row) + i, width - i, total)


@kernel
def most_bands(plan: Plan, step: Step) -> int:
    """`num_tasks` cannot read the true number: a late thread may call it when that memory holds something else."""
    pairs = step.num_rows * plan.top_k
    return min(pairs, plan.num_experts + pairs // plan.band_rows)


@kernel
def band_at(plan: Plan, index: int) -> tuple[int, int, int]:
    band = plan.bands + 3 * index
    return band[0], band[1], band[2]


@kernel
def _score(scores: Floats, logits: Floats, count: int, softmax: bool) -> None:
    if softmax:
        total = splat(exponentiate(scores, logits, count, row_max(logits, count), 1.0))
        for i in range(0, count, LANES):
            store(scores + i, load(scores + i) / total)
    else:
        for i in range(0, count, LANES):
            x, zero = load_first(logits + i, count - i, 0.0), splat(0.0)
            above, below = exp(zero - maximum(zero, x)), exp(zero - maximum(zero, zero - x))  # neither can saturate
            store(scores + i, below / (above + below))


@kernel
def _take_best(values: Floats, count: int) -> int:
    """The index of the first maximum, which becomes a NaN and so is not taken again. Among NaNs alone, the last."""
    best, index = row_max(values, count), 0
    while index < count - 1 and values[index] != best:
        index += 1
    values[index] = math.nan
    return index


@kernel
def _drop_groups(choice: Floats, count: int, num_groups: int, top_groups: int, totals: Floats) -> None:
    size = count // num_groups
    for group in range(num_groups):
        members = choice + group * size
        best = row_max(members, size)
        index = _take_best(members, size)
        totals[group] = best + row_max(members, size)
        members[index] = best
    for _ in range(top_groups):
        _take_best(totals, num_groups)
    for group in range(num_groups):
        if not math.isnan(totals[group]):
            for expert in range(group * size, (group + 1) * size):
                choice[expert] = -math.inf
