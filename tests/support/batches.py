import torch

from tercet_worker.kernels.base import NO_STATE, Batch, StateCache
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
    caches = allocate_kv_cache(model.kernels, model.cache_specs, block_size, num_blocks)
    if not any(isinstance(cache, StateCache) for cache in caches):
        return batch, caches
    rows = batch.row_starts.diff()
    starts = len(batch.block_ids) + 2 * torch.arange(len(rows) + 1, device=rows.device)
    return batch._replace(
        slots=torch.cat([batch.slots, torch.full_like(batch.slots, NO_STATE)]),
        block_starts=torch.cat([batch.block_starts, starts]),
        block_ids=torch.cat([batch.block_ids, torch.stack([torch.full_like(rows, NO_STATE), rows], 1).flatten()]),
    ), caches
