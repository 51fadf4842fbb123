"""Cuts one rank's part out of each tensor as it is read, so that no rank ever holds the whole model."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional

from tercet.runtime.errors import StartupError
from tercet_worker.distributed.group import ParallelGroup
from tercet_worker.kernels.base import Kernels, Matrix
from tercet_worker.models.base import WeightSource
from tercet_worker.quantization.int8 import quantize


class Share(NamedTuple):
    """This rank has `start` to `stop` of `total` features."""

    start: int
    stop: int
    total: int

    @classmethod
    def of(cls, shard: ParallelGroup, count: int, unit: int = 1) -> Self:
        """Of `count` groups of `unit` features. With fewer groups than ranks, neighbours hold the same one."""
        first = count * shard.rank // shard.size
        last = max(count * (shard.rank + 1) // shard.size, first + 1)
        return cls(first * unit, last * unit, count * unit)


def check_heads(shard: ParallelGroup, num_heads: int, num_kv_heads: int) -> None:
    def divides(size: int) -> bool:
        return num_heads % size == 0 and (num_kv_heads % size == 0 or size % num_kv_heads == 0)

    if not divides(shard.size):
        sizes = ", ".join(str(size) for size in range(1, num_heads + 1) if divides(size))
        raise StartupError(
            f"The model's {num_heads} heads and {num_kv_heads} key-value heads do not divide among {shard.size} ranks; "
            f"set --tensor-parallel-size to one of: {sizes}."
        )


@dataclass(frozen=True)
class Parameters:
    """The tensors whose names start with `prefix`. Every rank takes every tensor, so all get one fingerprint."""

    weights: WeightSource
    kernels: Kernels
    shard: ParallelGroup
    prefix: str
    int8: bool = False

    def under(self, module: str) -> Self:
        return replace(self, prefix=f"{self.prefix}{module}.")

    def take(self, name: str, *shape: int) -> Tensor:
        return self.weights.take(self.prefix + name, *shape)

    def norm(self, module: str, size: int, offset: float) -> Tensor:
        return self.take(f"{module}.weight", size).to(self.kernels.device, torch.float32) + offset

    def matrix(
        self, weight: Tensor, bias: Tensor | None = None, *, gated: bool = False, columns: slice = slice(None)
    ) -> Matrix:
        pack = self.kernels.gated_matrix if gated else self.kernels.matrix
        if not self.int8:
            return pack(weight[:, columns].contiguous(), bias)
        values, scales = quantize(weight, self.kernels.device, columns)
        return pack(values, bias, scales)

    def rows(self, modules: dict[str, list[Share]], width: int, has_bias: bool) -> tuple[Tensor, Tensor | None]:
        """Projections of one input, stacked. A module with several shares stores that many projections end to end."""

        def stack(part: str, *rest: int) -> Tensor:
            pieces = []
            for module, shares in modules.items():
                heights = [share.total for share in shares]
                wholes = self.take(f"{module}.{part}", sum(heights), *rest).split(heights)
                pieces += [whole[share.start : share.stop] for whole, share in zip(wholes, shares, strict=True)]
            return torch.cat(pieces)

        return stack("weight", width), stack("bias") if has_bias else None

    def columns(self, module: str, height: int, share: Share, has_bias: bool) -> Matrix:
        """A projection whose results are to be summed over the ranks, so only one of them adds the bias."""
        weight = self.take(f"{module}.weight", height, share.total)
        bias = self.take(f"{module}.bias", height) if has_bias else None
        return self.matrix(weight, bias if self.shard.rank == 0 else None, columns=slice(share.start, share.stop))

    def vocabulary_rows(self, table: Tensor) -> Matrix:
        """`ParallelGroup.all_gather` needs equal parts, so zeros follow the end of the vocabulary."""
        height = -(-len(table) // self.shard.size)
        own = table[self.shard.rank * height :][:height]
        return self.matrix(own if len(own) == height else functional.pad(own, (0, 0, 0, height - len(own))))
