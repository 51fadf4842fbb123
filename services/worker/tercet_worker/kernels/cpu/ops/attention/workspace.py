"""The memory for a plan and for the states of split rows. All layers share it, and only what a step uses is touched."""

import torch

from tercet_worker.kernels.base import AttentionParams, LayerCache
from tercet_worker.kernels.cpu.operation import Rows
from tercet_worker.kernels.cpu.ops.attention.attend import Context
from tercet_worker.kernels.cpu.ops.attention.paged_cache import PagedCache
from tercet_worker.kernels.cpu.ops.attention.plan import (
    ITEM_ROWS,
    ITEM_WORDS,
    ROW_WORDS,
    TABLE_SLOTS,
    Mask,
    Plan,
    PlanAttention,
)
from tercet_worker.kernels.cpu.ops.attention.states import state_floats

_STATE_FLOATS, _MAX_STATES = 16 << 20, 1 << 14
"""With 32 heads of 128, that is enough for the rows of a step to see 900,000 tokens in all."""
_TASKS_PER_THREAD = 4


class Workspace:
    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._states = torch.empty(_STATE_FLOATS, dtype=torch.float32)
        self._by_block = torch.zeros(TABLE_SLOTS, dtype=torch.int64)
        self._grow(0)

    def _grow(self, rows: int) -> None:
        """Operations that were recorded earlier keep the memory that they have."""
        sizes = rows * ROW_WORDS, rows, (rows + _MAX_STATES) * ITEM_WORDS
        self._max_rows, self._lists = rows, torch.empty(sum(sizes), dtype=torch.int64).split(sizes)

    def prepare(self, out: Rows, cache: LayerCache, params: AttentionParams) -> tuple[PlanAttention, Context]:
        if len(out.data) > self._max_rows:
            self._grow(2 * len(out.data))
        shape, paged = cache.shape, PagedCache.of(cache, params.cache_scales)
        heads, floats = out.width // shape.head_size, state_floats(shape.head_size)
        rows, split_rows, items = self._lists
        plan = Plan(torch.empty(2, dtype=torch.int64), rows, split_rows, items, self._by_block)
        mask = Mask(params.window, params.causal, params.sees_ahead, params.num_keys, params.first_key)
        few_rows = ITEM_ROWS * max(1, _TASKS_PER_THREAD * self._threads // shape.num_kv_heads)
        max_states = min(_MAX_STATES, _STATE_FLOATS // (heads * floats))
        planning = PlanAttention(plan, mask, cache.group, shape.block_size, few_rows, max_states)
        group = heads // shape.num_kv_heads
        return planning, Context(out, paged, group, params.scale, params.sinks, plan, self._states, floats)
