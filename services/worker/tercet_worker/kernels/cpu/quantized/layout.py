"""How a quantized matrix lies in memory.

A matrix is a run of panels, each of `PANEL` outputs, which a tile reads as one unbroken stream:

    panel   its blocks, in column order
    block   a value of each coarse field for each output; then its units
    unit    its chunks; then each fine field, as [groups, PANEL]
    chunk   each plane of the codes' bits, as lines
    line    [PANEL, 4] bytes. In a plane of `w` bits, a byte has room for the codes of `8 / w` steps
    step    the four adjacent columns that one dot product takes

FP8 has one column to a step, so its lines are [PANEL] bytes.
"""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import torch

from tercet_worker.kernels.cpu.simd import target
from tercet_worker.kernels.quantized_weight import CodeType

FieldName = Literal["scale", "offset", "zero_point", "scale_and_offset"]  # the last has four bits of each
Fields = tuple[tuple[FieldName, torch.dtype], ...]
PANEL = target.QUANTIZED_PANEL
COARSE_GROUP = 256


class Plane(NamedTuple):
    """Some of each code's bits."""

    shift: int
    width: int
    start: int  # in bytes, within a chunk


@dataclass(frozen=True)
class Layout:
    bits: int
    group: int  # the columns that share a fine field's value, and an activation scale
    code_type: CodeType | Literal["float32"]
    zero: int = 0  # what is taken from a level
    table: tuple[int, ...] = ()  # levels from 0 to 255
    fine: Fields = ()
    coarse: Fields = ()  # these multiply the fine fields of the same name
    level_limit: int = 255  # no level is larger

    @property
    def integer(self) -> bool:
        return self.code_type in ("int", "table")

    @property
    def has_scales(self) -> bool:
        return any(name in ("scale", "scale_and_offset") for name, _ in self.fine)

    @property
    def has_offsets(self) -> bool:
        return any(name != "scale" for name, _ in self.fine)

    @property
    def step(self) -> int:
        return 4 if self.integer else 1

    @property
    def chunk(self) -> int:
        return 32 if self.integer else 4

    @property
    def unit(self) -> int:
        return max(self.group, self.chunk)

    @property
    def block(self) -> int:
        return COARSE_GROUP if self.coarse else self.unit

    @property
    def slab(self) -> int:
        """The columns to unpack at once, which then stay in the L1 cache."""
        return max(self.block, 64 * self.step)

    @property
    def planes(self) -> list[Plane]:
        widths = [width for width in (8, 4, 2, 1) if self.bits & width]
        shifts = [sum(widths[:index]) for index in range(len(widths))]
        return [Plane(at, width, self.chunk * PANEL * at // 8) for at, width in zip(shifts, widths, strict=True)]

    @property
    def chunk_bytes(self) -> int:
        return self.chunk * PANEL * self.bits // 8

    @property
    def header_bytes(self) -> int:
        return sum(PANEL * dtype.itemsize for _, dtype in self.coarse)

    @property
    def code_bytes(self) -> int:
        """Of a unit."""
        return self.unit // self.chunk * self.chunk_bytes

    @property
    def unit_bytes(self) -> int:
        return self.code_bytes + sum(self.unit // self.group * PANEL * dtype.itemsize for _, dtype in self.fine)

    @property
    def block_bytes(self) -> int:
        return self.header_bytes + self.block // self.unit * self.unit_bytes

    @property
    def activation_bytes(self) -> int:
        """Of one group of one row, as `rounding` writes it, without its statistics."""
        return self.group * 4 // self.step

    def field_start(self, name: FieldName, *, coarse: bool = False) -> int:
        """In bytes: of a fine field within its unit, or of a coarse one within its block."""
        fields, count = (self.coarse, PANEL) if coarse else (self.fine, self.unit // self.group * PANEL)
        before = fields[: list(dict(fields)).index(name)]
        return (0 if coarse else self.code_bytes) + sum(count * dtype.itemsize for _, dtype in before)

    def unpacked(self) -> "Layout":
        """The same values with nothing left to work out: whole levels, and float32 scales and offsets."""
        scales: Fields = (("scale", torch.float32),) * self.has_scales
        offsets: Fields = (("offset", torch.float32),) * self.has_offsets
        plain = replace(self, table=(), fine=scales + offsets, coarse=())
        return replace(plain, bits=8, code_type="int") if self.integer else replace(plain, bits=32, code_type="float32")
