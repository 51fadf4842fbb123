"""Where layers get their tensors."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Protocol, Self, runtime_checkable

import torch
from torch import Tensor

from tercet.runtime.errors import StartupError
from tercet_worker.distributed.group import SINGLE_RANK, ParallelGroup
from tercet_worker.kernels.base import Kernels
from tercet_worker.kernels.quantized_weight import Weight
from tercet_worker.quantization.registry import ROUNDINGS


class WeightSource(Protocol):
    @property
    def names(self) -> Collection[str]:
        """A live view of the tensors that are neither taken nor discarded. Random weights list none, and have any."""

    def take(self, name: str, *shape: int) -> Tensor:
        """The whole tensor, on any device. It may be a view of a file, to be sliced, copied and dropped."""

    def take_weight(self, name: str, rows: int, columns: int) -> Weight:
        """As `take`, but a quantized matrix is not widened."""

    def discard(self, *suffixes: str) -> None:
        """Tensors whose names end in one of these are not needed. Any other that is never taken is an error."""


@runtime_checkable
class Checkpoint(WeightSource, Protocol):
    """Weights that come from files."""

    @property
    def has_cache_scales(self) -> bool:
        """That are not taken."""

    def read(self, name: str) -> Tensor:
        """As `take`, for a caller that checks the shape itself."""

    def holds(self, name: str) -> bool:
        """Even if it is a tensor that need not be taken, which `names` leaves out."""

    def shape_of(self, name: str) -> tuple[int, ...]:
        """As `read` would give it."""

    def take_stack(self, name: str, count: int, rows: int, columns: int, transposed: bool) -> Iterator[Weight]:
        """As `WeightLoader.take_stack`."""

    def rename(self, new_name: Callable[[str], str | None]) -> None:
        """None discards a tensor."""

    def are_equal(self, first: str, second: str) -> bool:
        """Takes neither."""


@dataclass(frozen=True)
class WeightLoader:
    """One module's tensors, and where they go. Every rank takes every tensor, so that all get one fingerprint."""

    weights: WeightSource
    kernels: Kernels
    group: ParallelGroup = SINGLE_RANK
    rounding: str | None = None  # one of `ROUNDINGS`
    prefix: str = ""
    widened: bool = False  # even matrices that are quantized on disk
    expert_parallel: bool = False  # each rank holds some of the experts whole, and not a part of every one

    def under(self, module: str) -> Self:
        return replace(self, prefix=f"{self.prefix}{module}.")

    def for_head(self) -> Self:
        """For a matrix that gives logits. It is the one that suffers most from four bits."""
        return replace(self, rounding=self.rounding and "int8")

    def has(self, name: str) -> bool:
        return self.prefix + name in self.weights.names

    def take(self, name: str, *shape: int) -> Tensor:
        return self.weights.take(self.prefix + name, *shape)

    def take_weight(self, name: str, rows: int, columns: int) -> Weight:
        """Rounded if --quantization asks. That is done before any rank takes its part, so all have the same weights."""
        return self.rounded(self.take_unrounded(name, rows, columns))

    def take_unrounded(self, name: str, rows: int, columns: int) -> Weight:
        return (self.weights.take if self.widened else self.weights.take_weight)(self.prefix + name, rows, columns)

    def take_stack(self, name: str, count: int, rows: int, columns: int, transposed: bool) -> Iterator[Weight]:
        """The unrounded `[rows, columns]` matrices of a tensor that has the two swapped if it is `transposed`."""
        if isinstance(self.weights, Checkpoint) and not self.widened:
            return self.weights.take_stack(self.prefix + name, count, rows, columns, transposed)
        stack = self.take(name, count, columns, rows).mT if transposed else self.take(name, count, rows, columns)
        return iter(stack.unbind())

    def rounded(self, weight: Weight) -> Weight:
        if self.rounding and isinstance(weight, Tensor):
            return ROUNDINGS[self.rounding](weight, self.kernels.device)
        return weight

    def copy(self, name: str, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """A tensor to keep, on the device."""
        return self.take(name, *shape).to(self.kernels.device, dtype, copy=True)


def missing_tensor(name: str) -> StartupError:
    return StartupError(f"The checkpoint lacks {name}; check that its config.json belongs to its weights.")


def unused_tensor(name: str) -> StartupError:
    return StartupError(f"The model has no use for {name}; check that config.json belongs to it.")


def wrong_shape(name: str, found: Sequence[int], expected: Sequence[int]) -> StartupError:
    return StartupError(f"{name} is {list(found)}, but config.json makes it {list(expected)}; mend one of them.")
