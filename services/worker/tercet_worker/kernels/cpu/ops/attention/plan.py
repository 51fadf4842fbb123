"""Deals a step's attention into work items: some rows, and a range of keys that they all find in one block table.

A sequence with many rows has an item for every few of them, over all their keys. One with few rows is split into an
item for each segment, and joins the item of any other sequence that has the same blocks there. The plan changes no bit.
"""

from typing import NamedTuple

from tercet_worker.kernels.cpu.operation import Scratch, Step, operation
from tercet_worker.kernels.cpu.simd.intrinsics import Ints, ceil_div, kernel, tuple_reader

SEGMENT = 256
"""Keys in a segment. One head's keys and values stay in the L2 cache while an item's queries pass over them."""
ITEM_ROWS = 24
TABLE_SLOTS = 4096


class Mask(NamedTuple):
    """As in `AttentionParams`."""

    window: int
    causal: bool
    sees_ahead: bool
    num_keys: int
    first_key: int


class RowPlan(NamedTuple):
    start: int  # of the keys that it sees
    end: int
    first_state: int  # where the states of its segments go, or `NOT_SPLIT`


class WorkItem(NamedTuple):
    """Its rows' numbers follow it in memory."""

    num_rows: int
    table: int  # where its block table starts in `block_ids`
    start: int
    end: int
    is_shareable: bool  # each of its rows is split, and sees the whole of one segment


NOT_SPLIT = -1
ROW_WORDS, ITEM_WORDS = len(RowPlan._fields), len(WorkItem._fields) + ITEM_ROWS
NUM_ITEMS, NUM_SPLIT_ROWS = range(2)
_HEADER_WORDS, _row_at, _item_at = len(WorkItem._fields), tuple_reader(RowPlan), tuple_reader(WorkItem)


class Plan(NamedTuple):
    counts: Ints  # each layer has its own, since a thread that is late may read them during a later layer
    rows: Ints
    split_rows: Ints
    items: Ints
    by_block: Ints  # a hash table of shareable items. It is never cleared, so each hit is checked


@kernel
def row_plan(plan: Plan, row: int) -> RowPlan:
    return _row_at(plan.rows + row * ROW_WORDS)


@kernel
def work_item(plan: Plan, index: int) -> WorkItem:
    return _item_at(plan.items + index * ITEM_WORDS)


@kernel
def item_rows(plan: Plan, index: int) -> Ints:
    return plan.items + (index * ITEM_WORDS + _HEADER_WORDS)


@kernel
def segments(start: int, end: int) -> range:
    return range(start // SEGMENT, ceil_div(end, SEGMENT))


@operation
class PlanAttention(NamedTuple):
    plan: Plan
    mask: Mask
    group: int
    block_size: int
    few_rows: int  # a sequence with more has enough items without being split
    max_states: int  # a sequence whose states no longer fit is not split either

    def num_tasks(self, step: Step) -> int:
        return 1

    def run(self, step: Step, task: int, scratch: Scratch) -> None:
        plan, num_states = self.plan, 0
        plan.counts[NUM_ITEMS] = plan.counts[NUM_SPLIT_ROWS] = 0
        for sequence in range(step.num_sequences):
            first, last = step.row_starts[sequence], step.row_starts[sequence + 1]
            table = step.block_starts[self.group * (step.num_sequences + 1) + sequence]
            needed = _mask_rows(plan, self.mask, step, first, last)
            is_split = last - first <= self.few_rows and last - first < needed <= self.max_states - num_states
            if is_split:
                num_states = _split_rows(plan, first, last, num_states)
            for row in range(first, last, ITEM_ROWS):
                _add_items(self, step, table, row, min(row + ITEM_ROWS, last), is_split)


@kernel
def _mask_rows(plan: Plan, mask: Mask, step: Step, first: int, last: int) -> int:
    """For one sequence's rows. Returns how many segments they see, all told."""
    horizons, count = step.horizons if mask.sees_ahead and step.horizons else step.positions, 0
    for row in range(first, last):
        position, words = step.positions[row], plan.rows + row * ROW_WORDS
        start = max(position + 1 - mask.window, 0) if mask.window else mask.first_key * (position >= mask.first_key)
        end = max(horizons[row], 0 if mask.causal else step.positions[last - 1]) + 1
        end = min(end, mask.num_keys) if mask.num_keys else end
        words[0], words[1], words[2] = start, end, NOT_SPLIT
        count += ceil_div(end, SEGMENT) - start // SEGMENT
    return count


@kernel
def _split_rows(plan: Plan, first: int, last: int, num_states: int) -> int:
    for row in range(first, last):
        start, end, _ = row_plan(plan, row)
        plan.rows[row * ROW_WORDS + 2] = num_states
        num_states += ceil_div(end, SEGMENT) - start // SEGMENT
        plan.split_rows[plan.counts[NUM_SPLIT_ROWS]] = row
        plan.counts[NUM_SPLIT_ROWS] += 1
    return num_states


@kernel
def _add_items(op: PlanAttention, step: Step, table: int, first: int, last: int, is_split: bool) -> None:
    plan = op.plan
    start, end, _ = row_plan(plan, first)
    common_start, common_end = start, end
    for row in range(first + 1, last):
        own = row_plan(plan, row)
        start, common_start = min(start, own.start), max(common_start, own.start)
        end, common_end = max(end, own.end), min(common_end, own.end)
    if not is_split:
        _add_rows(plan, _new_item(plan, WorkItem(0, table, start, end, False)), first, last)
        return
    for segment in segments(start, end):
        low, high = segment * SEGMENT, (segment + 1) * SEGMENT
        item = WorkItem(0, table, max(start, low), min(end, high), common_start <= low and high <= common_end)
        index = _shared_item(op, step, item, last - first) if item.is_shareable else _new_item(plan, item)
        _add_rows(plan, index, first, last)


@kernel
def _shared_item(op: PlanAttention, step: Step, item: WorkItem, num_rows: int) -> int:
    """An item that reads the same keys and has room for so many rows, or else a new one."""
    plan, blocks = op.plan, step.block_ids + item.table
    first_block, end_block = item.start // op.block_size, ceil_div(item.end, op.block_size)
    slot = plan.by_block + (blocks[first_block] + item.start // SEGMENT) % TABLE_SLOTS
    if slot[0] < plan.counts[NUM_ITEMS]:
        found = work_item(plan, slot[0])
        fits = found.is_shareable and found.start == item.start and found.num_rows + num_rows <= ITEM_ROWS
        for block in range(first_block, end_block):
            fits = fits and step.block_ids[found.table + block] == blocks[block]
        if fits:
            return slot[0]  # type: ignore[no-any-return]
    slot[0] = index = _new_item(plan, item)
    return index


@kernel
def _new_item(plan: Plan, item: WorkItem) -> int:
    index: int = plan.counts[NUM_ITEMS]
    words, plan.counts[NUM_ITEMS] = plan.items + index * ITEM_WORDS, index + 1
    words[0], words[1], words[2], words[3], words[4] = item
    return index


@kernel
def _add_rows(plan: Plan, index: int, first: int, last: int) -> None:
    rows = item_rows(plan, index) + work_item(plan, index).num_rows
    for row in range(first, last):
        rows[row - first] = row
    plan.items[index * ITEM_WORDS] += last - first
