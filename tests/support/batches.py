import torch

from tercet_worker.kernels.base import NO_STATE, Batch
from tercet_worker.kv_cache.plan import plan_cache
from tercet_worker.kv_cache.tensors import allocate_kv_cache


def make_batch(spans, block_size=16, device="cpu", token_ids=None):
    """`spans` has a block table, a start and an end for each sequence."""
    positions = [position for _, start, end in spans for position in range(start, end)]
    slots = [
        table[p // block_size] * block_size + p % block_size for table, start, end in spans for p in range(start, end)
    ]
    row_starts = torch.tensor([0] + [end - start for _, start, end in spans]).cumsum(0)
    block_starts = torch.tensor([0] + [len(table) for table, _, _ in spans]).cumsum(0)
    block_ids = [block for table, _, _ in spans for block in table]
    parts = (token_ids or [0] * len(positions), positions, slots, row_starts, block_starts, block_ids)
    rows = [end - start for _, start, end in spans]
    num_decodes = next((number for number, count in enumerate(rows) if count > 1), len(rows))
    return Batch(*(torch.as_tensor(part, device=device) for part in parts), None, num_decodes, max(rows))


def shuffled_tables(lengths, block_size):
    counts = [-(-length // block_size) for length in lengths]
    return [table.tolist() for table in torch.randperm(sum(counts)).split(counts)], sum(counts)


def with_empty_caches(model, batch, block_size=16, num_blocks=16):
    """The arguments of `model.forward`, for a `make_batch` of whole prompts. It gains a part for each cache group."""
    itemsize = model.kernels.cache_dtype.itemsize
    plan = plan_cache([model.cache_specs], block_size, itemsize, block_size * num_blocks)
    caches = allocate_kv_cache(model.kernels, model.cache_specs, plan, num_blocks * len(plan.groups))
    rows, slots, block_starts, block_ids = batch.row_starts.diff(), [], [], []
    for index, group in enumerate(plan.groups):
        before, first_block = sum(map(len, block_ids)), index * num_blocks * group.blocks_per_page
        if group.holds_states:
            slots.append(torch.full_like(batch.slots, NO_STATE))
            block_starts.append(before + 2 * torch.arange(len(rows) + 1, device=rows.device))
            block_ids.append(torch.stack([torch.full_like(rows, NO_STATE), rows], 1).flatten())
        else:
            slots.append(batch.slots + first_block * block_size)
            block_starts.append(before + batch.block_starts)
            block_ids.append(batch.block_ids + first_block)
    parts = {"slots": slots, "block_starts": block_starts, "block_ids": block_ids}
    return batch._replace(**{name: torch.cat(part) for name, part in parts.items()}), caches
