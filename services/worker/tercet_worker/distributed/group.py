"""The ranks that split a stage's layers, as one of them sees it. A model that is not a pipeline is one stage.

If the worker has several ranks, torch.distributed's default group must hold them all, stage after stage.
"""

import functools
from dataclasses import KW_ONLY, dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor, distributed

from tercet_worker.distributed.ring import Ring
from tercet_worker.distributed.shared_memory import SharedMemory
from tercet_worker.distributed.stage import Stage


class Partition(NamedTuple):
    """This rank holds `start` to `stop` of `total` features."""

    start: int
    stop: int
    total: int


@dataclass(frozen=True)
class ParallelGroup:
    rank: int
    size: int
    _: KW_ONLY
    stage: Stage = field(default_factory=Stage)
    stages_per_node: int = 1
    handle: "distributed.ProcessGroup | None" = None  # of these ranks, if they are not the default group
    ring: Ring | None = None  # if there are several stages
    memory: SharedMemory | None = None  # that these ranks share, if they are on a CPU

    @property
    def local_rank(self) -> int:
        """Among all the ranks on this machine, so also the number of its GPU."""
        return self.stage.index % self.stages_per_node * self.size + self.rank

    @property
    def local_size(self) -> int:
        return self.stages_per_node * self.size

    @property
    def world_size(self) -> int:
        return self.stage.count * self.size

    def partition(self, count: int, unit: int = 1) -> Partition:
        """Of `count` units of `unit` features each. With fewer units than ranks, neighbours hold the same one."""
        first = count * self.rank // self.size
        last = max(count * (self.rank + 1) // self.size, first + 1)
        return Partition(first * unit, last * unit, count * unit)

    def shards(self, *parts: Partition) -> tuple[Partition, ...]:
        """As a cache's spec has them."""
        return parts if self.size > 1 else ()

    def all_reduce(self, x: Tensor) -> Tensor:
        """The sum of every rank's `x`, which may be overwritten."""
        if self.memory:
            self.memory.all_reduce(x := x.contiguous())
        elif self.size > 2 and x.is_cpu:
            # gloo's order of addition depends on a value's place in the tensor, and so on the batch.
            x = functools.reduce(Tensor.add_, self._gather(x))
        elif self.size > 1:
            distributed.all_reduce(x := x.contiguous(), group=self.handle)
        return x

    def all_gather(self, x: Tensor) -> Tensor:
        """Every rank's columns, side by side."""
        return x if self.size == 1 else torch.cat(self._gather(x), dim=-1)

    def _gather(self, x: Tensor) -> list[Tensor]:
        parts = [x.new_empty(x.shape) for _ in range(self.size)]
        if self.memory:
            self.memory.all_gather(parts, x.contiguous())
        else:
            distributed.all_gather(parts, x.contiguous(), group=self.handle)
        return parts

    def all_reduce_min(self, value: int, device: torch.device) -> int:
        """Over the ranks of all stages, so whether it is called may not depend on which layers a rank holds."""
        tensor = torch.tensor(value, device=device)
        if self.world_size > 1:
            distributed.all_reduce(tensor, distributed.ReduceOp.MIN)
        return int(tensor)


SINGLE_RANK = ParallelGroup(0, 1)
