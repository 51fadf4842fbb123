"""What `--quantization int8` and `int4` share: a matrix is rounded a few rows at a time, in groups along each row."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

_CPU_VALUES, _GPU_VALUES = 1 << 16, 1 << 24
"""So many at a time: on a CPU they stay in its cache, and a GPU holds no float32 copy of a whole matrix."""


def round_groups(
    weight: Tensor, device: torch.device, size: int, round_some: Callable[[Tensor], Sequence[Tensor]]
) -> list[Tensor]:
    """The uint8 codes of `weight`, and then `[rows, groups]` of each other result of `round_some`.

    That takes float32 `[rows, groups, size]`, which it may overwrite. It returns their codes, and then some numbers
    for each group. A group's results must depend on its own values alone, to the bit, so that every rank has the same.
    """
    rows, columns = weight.shape
    height, results = max(1, (_CPU_VALUES if device.type == "cpu" else _GPU_VALUES) // columns), []
    for first in range(0, rows, height):
        wide = weight[first : first + height].to(device).to(torch.float32, copy=True)
        if missing := -columns % size:  # a repeated value does not widen the last group's range
            wide = torch.cat([wide, wide[:, -1:].expand(-1, missing)], dim=1)
        codes, *numbers = round_some(wide.unflatten(1, (-1, size)))
        if not results:
            results = [wide.new_empty(rows, columns, dtype=torch.uint8)]
            results += [part.new_empty(rows, part.shape[1]) for part in numbers]
        # By way of int32, which is several times faster on a CPU.
        for result, part in zip(results, (codes.int().flatten(1)[:, :columns], *numbers), strict=True):
            result[first : first + height] = part.flatten(1)
    return results
