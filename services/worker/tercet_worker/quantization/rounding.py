"""What `--quantization int8` and `int4` share: a matrix is rounded a few rows at a time, in groups along each row."""

import functools
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from tercet.runtime import resources
from tercet_worker.kernels.quantized_weight import rows_at_once

_MAX_THREADS = 4  # more would mostly wait for the interpreter's lock


@functools.cache
def _threads(process_id: int) -> ThreadPoolExecutor:
    """Kept, since experts are thousands of small matrices. A forked process has none of its parent's threads."""
    return ThreadPoolExecutor(min(resources.cores(), _MAX_THREADS))


def round_groups(
    weight: Tensor, device: torch.device, size: int, round_some: Callable[[Tensor], Sequence[Tensor]]
) -> list[Tensor]:
    """The uint8 codes of `weight`, and then `[rows, groups]` of each other result of `round_some`.

    That takes float32 `[rows, groups, size]`, which it may overwrite. It returns their codes, and then some numbers
    for each group. They must be the same to the bit on any device and for any number of rows.
    """
    columns, codes = weight.shape[1], torch.empty(weight.shape, dtype=torch.uint8, device=device)

    def round_rows(rows: Tensor, out: Tensor) -> list[Tensor]:
        wide = rows.to(device).to(torch.float32, copy=True)
        if missing := -columns % size:  # a repeated value does not widen the last group's range
            wide = torch.cat([wide, wide[:, -1:].expand(-1, missing)], dim=1)
        rounded, *numbers = round_some(wide.unflatten(1, (-1, size)))
        out.copy_(rounded.int().flatten(1)[:, :columns])  # a CPU is slower at making bytes straight from floats
        return numbers

    height = rows_at_once(columns, device)
    each = _threads(os.getpid()).map if device.type == "cpu" and len(weight) > height else map
    results = list(each(round_rows, weight.split(height), codes.split(height)))
    return [codes, *(torch.cat(parts).flatten(1) for parts in zip(*results, strict=True))]
