"""How an operation is declared, and the types that its arguments are made of."""

import functools
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from tercet_worker.kernels.base import FP8
from tercet_worker.kernels.cpu.simd.intrinsics import (
    BYTES,
    FLOATS,
    INT,
    Builder,
    Floats,
    Ints,
    Value,
    ceil_div,
    intrinsic,
    kernel,
    numba_type,
)

_ROWS_PER_TASK = 4


class Step(NamedTuple):
    """What changes from one run of a program to the next. The arrays are the `Batch`'s, or null where it has none."""

    num_rows: int
    num_sequences: int
    token_ids: Ints
    positions: Ints
    slots: Ints
    row_starts: Ints
    block_starts: Ints
    block_ids: Ints
    embeds: Floats
    adapter_slots: Ints
    rotary_rows: Ints
    horizons: Ints


class Scratch(NamedTuple):
    """A thread's own working memory, as large as `CpuKernels.reserve` has been asked for."""

    floats: Floats
    ints: Ints


class Operation(Protocol):
    """A `NamedTuple` of arguments, with these two methods, which are compiled as kernels.

    A field is an int, a float, a bool, a pointer or another such tuple. Python fills a pointer with a tensor, or with
    None for null. Tasks run on any thread in any order, so no two may write to the same place.
    """

    def num_tasks(self, step: Step) -> int: ...

    def run(self, step: Step, task: int, scratch: Scratch) -> None: ...


REGISTRY: list[Any] = []
_Operation = TypeVar("_Operation", bound=Operation)


def operation(cls: type[_Operation]) -> type[_Operation]:
    REGISTRY.append(cls)
    return cls


def for_cache(kind: type[_Operation], blocks: Tensor) -> type[_Operation]:
    """The operation whose `Cached` pointers suit these blocks. FP8's is compiled apart, and only if it is used."""
    return _for_fp8(kind) if blocks.dtype == FP8 else kind


@functools.cache
def _for_fp8(kind: type) -> Any:
    members = {"cached": BYTES, "__module__": kind.__module__, "__annotations__": kind.__annotations__}
    return type(f"Fp8{kind.__name__}", (kind,), members)


class Rows(NamedTuple):
    """A float32 `[rows, width]` tensor. It does not say how many rows, since a recorded step runs on any number."""

    data: Floats = None
    stride: int = 0
    width: int = 0

    @classmethod
    def of(cls, x: Tensor, width: int | None = None) -> "Rows":
        shape = x.shape
        if len(shape) != 2 or width not in (None, shape[1]):
            raise ValueError(f"expected a tensor of shape (rows, {width or 'features'}), not {tuple(shape)}")
        return cls(checked(x), x.stride(0), shape[1])

    def columns(self, first: int, count: int) -> "Rows":
        return self if self.data is None else Rows(self.data[:, first : first + count], self.stride, count)


def checked(tensor: Tensor | None, *shape: int) -> Floats:
    """The kernels trust their pointers, so a tensor of the wrong kind would be read out of bounds."""
    if tensor is None:
        return None
    if tensor.dtype != torch.float32 or not tensor.is_cpu or (tensor.stride(-1) != 1 and tensor.shape[-1] > 1):
        raise TypeError("the cpu kernels take float32 tensors in main memory, with unbroken rows")
    if shape and tensor.shape != shape:
        raise ValueError(f"expected a tensor of shape {shape}, not {tuple(tensor.shape)}")
    return tensor


@intrinsic(FLOATS, numba_type(Rows), INT)
def row_at(builder: Builder, rows: Value, index: Value) -> Value:
    return builder.gep(builder.extract_value(rows, 0), [builder.mul(index, builder.extract_value(rows, 1))])


@kernel
def num_row_tasks(step: Step) -> int:
    """For an operation that does so little with each row that a task should take several."""
    return ceil_div(step.num_rows, _ROWS_PER_TASK)


@kernel
def task_rows(step: Step, task: int) -> range:
    return range(task * _ROWS_PER_TASK, min((task + 1) * _ROWS_PER_TASK, step.num_rows))
