import torch

from tercet_worker.kernels.base import Batch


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
