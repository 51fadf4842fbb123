"""The ranks that split a model, as one of them sees it. The default process group must exist if there are several."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, distributed


class Partition(NamedTuple):
    """This rank holds `start` to `stop` of `total` features."""

    start: int
    stop: int
    total: int


@dataclass(frozen=True)
class ParallelGroup:
    rank: int
    size: int

    def partition(self, count: int, unit: int = 1) -> Partition:
        """Of `count` units of `unit` features each. With fewer units than ranks, neighbours hold the same one."""
        first = count * self.rank // self.size
        last = max(count * (self.rank + 1) // self.size, first + 1)
        return Partition(first * unit, last * unit, count * unit)

    def all_reduce(self, x: Tensor) -> Tensor:
        """The sum of every rank's `x`, which may be overwritten."""
        if self.size > 1:
            distributed.all_reduce(x := x.contiguous())
        return x

    def all_gather(self, x: Tensor) -> Tensor:
        """Every rank's columns, side by side."""
        if self.size == 1:
            return x
        parts = [torch.empty_like(x) for _ in range(self.size)]
        distributed.all_gather(parts, x.contiguous())
        return torch.cat(parts, dim=-1)

    def all_reduce_min(self, value: int, device: torch.device) -> int:
        tensor = torch.tensor(value, device=device)
        if self.size > 1:
            distributed.all_reduce(tensor, distributed.ReduceOp.MIN)
        return int(tensor)


SINGLE_RANK = ParallelGroup(0, 1)
