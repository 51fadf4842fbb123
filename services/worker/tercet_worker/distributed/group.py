"""One rank's place among those that share a model. The default process group must exist if there are several."""

from dataclasses import dataclass

import torch
from torch import Tensor, distributed


@dataclass(frozen=True)
class ParallelGroup:
    rank: int
    size: int

    def all_reduce(self, x: Tensor) -> Tensor:
        """Of every rank's `x`. It may be overwritten."""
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
