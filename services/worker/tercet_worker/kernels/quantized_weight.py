"""The one form that every quantized format is read into, and that every back end packs from."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Literal, NamedTuple, Self

import torch
from torch import Tensor

CodeType = Literal["int", "table", "fp8_e4m3", "fp8_e5m2"]
FP8_DTYPES = {"fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}
_CPU_VALUES, _GPU_VALUES = 1 << 18, 1 << 24


class Groups(NamedTuple):
    """A number for each `size` adjacent columns of each row. One for a whole row has the row's length as its size."""

    values: Tensor  # [rows, ceil(columns / size)], in the file's own dtype, so that a back end can keep it as small
    size: int

    def expand(self, columns: int) -> Tensor:
        """float32 `[rows, columns]`"""
        return self.values.float().repeat_interleave(self.size, dim=1)[:, :columns]


@dataclass(frozen=True)
class QuantizedWeight:
    """A matrix whose values are `(level(code) - zero_point) * product(scales) - product(offsets)`.

    A code's level is the code itself, its entry in `table`, or the FP8 number that has its bits. A product has one
    factor, or two where a format quantizes its scales too: the finer groups' first.

    It lives only from a reader to a back end, one tensor at a time, so each code has a byte to itself.
    """

    codes: Tensor  # uint8 [rows, columns], each below 2 ** bits
    bits: int
    scales: tuple[Groups, ...]
    code_type: CodeType = "int"
    table: tuple[float, ...] = ()  # sixteen levels
    zero_point: int | Groups = 0  # of "int" codes alone; uint8, in the groups of `scales[0]`
    offsets: tuple[Groups, ...] = ()  # of "int" codes alone, in the groups of `scales`
    column_inputs: Tensor | None = None
    """int64 `[columns]`: the input feature that each column multiplies, or -1 for none. Every feature has one column.
    GPTQ's act-order gives one, and so does a rank's part that starts within a group. None takes them in order."""
    weight_only: bool = False
    """Of FP8 codes whose checkpoint leaves activations unrounded, so that a GPU must not round them to FP8."""

    @property
    def shape(self) -> tuple[int, int]:
        """`(out_features, in_features)`"""
        rows, columns = self.codes.shape
        return rows, columns if self.column_inputs is None else int(self.column_inputs.max()) + 1

    def map_groups(self, change: Callable[[Groups], Groups]) -> Self:
        """With each of its scales, zero points and offsets changed."""
        return replace(
            self,
            scales=tuple(map(change, self.scales)),
            zero_point=change(self.zero_point) if isinstance(self.zero_point, Groups) else self.zero_point,
            offsets=tuple(map(change, self.offsets)),
        )

    def map_tensors(self, change: Callable[[Tensor], Tensor]) -> Self:
        inputs = None if self.column_inputs is None else change(self.column_inputs)
        changed = self.map_groups(lambda groups: Groups(change(groups.values), groups.size))
        return replace(changed, codes=change(self.codes), column_inputs=inputs)

    def __getitem__(self, rows: slice | Tensor) -> Self:
        return replace(self.map_groups(lambda groups: Groups(groups.values[rows], groups.size)), codes=self.codes[rows])

    def dequantize(self) -> Tensor:
        """float32 `[out_features, in_features]`: the definition that back ends are held to."""
        columns = self.codes.shape[1]
        if self.code_type == "int":
            zero = self.zero_point
            values = self.codes.float() - (zero.expand(columns) if isinstance(zero, Groups) else zero)
        elif self.code_type == "table":
            values = _levels(self.table, self.codes.device)[self.codes.int()]
        else:
            values = self.codes.view(FP8_DTYPES[self.code_type]).float()
        values *= _product(self.scales, columns)
        if self.offsets:
            values -= _product(self.offsets, columns)
        if self.column_inputs is None:
            return values
        return values[:, self.column_inputs.argsort()[columns - self.shape[1] :]]


@cache
def _levels(table: tuple[float, ...], device: torch.device) -> Tensor:
    """Kept, since a CUDA graph can hold no copy from the host."""
    return torch.tensor(table, dtype=torch.float32, device=device)


def _product(factors: tuple[Groups, ...], columns: int) -> Tensor:
    first, *rest = (groups.expand(columns) for groups in factors)
    return first * rest[0] if rest else first


Weight = Tensor | QuantizedWeight


def as_parts(weights: Weight | Sequence[Weight]) -> list[Weight]:
    return [weights] if isinstance(weights, Tensor | QuantizedWeight) else list(weights)


def rows_at_once(columns: int, device: torch.device) -> int:
    """How many rows to hold in float32: on a CPU they stay in its cache, and a GPU has no copy of a whole matrix."""
    return max(1, (_CPU_VALUES if device.type == "cpu" else _GPU_VALUES) // columns)


def widen(weights: Weight | Sequence[Weight], dtype: torch.dtype) -> Tensor:
    """The parts as one plain tensor, which may share a lone part's memory."""
    if len(parts := as_parts(weights)) > 1:
        return torch.cat([widen(part, dtype) for part in parts])
    if isinstance(weight := parts[0], Tensor):
        return weight.to(dtype)
    out = weight.codes.new_empty(weight.shape, dtype=dtype)
    height = rows_at_once(out.shape[1], out.device)
    for first in range(0, len(out), height):
        out[first : first + height] = weight[first : first + height].dequantize()
    return out
