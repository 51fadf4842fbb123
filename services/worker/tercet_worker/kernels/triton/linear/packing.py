"""How a `QuantizedWeight` lies on the device.

A row is padded to whole steps of 128 columns. Codes of 7 or 8 bits take a byte each, in order. Narrower ones are cut
into one or two planes of 4, 2 or 1 bits, each an array of 32-bit words, in which the steps of eight rows lie together.

Four threads hold a row of a tensor core's operand, and take turns at short runs of its columns. So each has words of
its own in a step, and its 32 codes go into their low and high halves in turn. With 4 bits and runs of two, this is
also the layout of torch's int4 pack.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tercet_worker.kernels.quantized_weight import Groups, QuantizedWeight

STEP = 128
_CODES_AT_ONCE = 1 << 24
_PLANES = {1: (1, 0), 2: (2, 0), 3: (2, 1), 4: (4, 0), 5: (4, 1), 6: (4, 2), 7: (8, 0), 8: (8, 0)}
_E2M1 = tuple(sign * level for sign in (1, -1) for level in (0, 0.5, 1, 1.5, 2, 3, 4, 6))
_NUMBERS = torch.float32, torch.float16, torch.bfloat16, torch.int8, torch.uint8

Encoding = Literal["number", "fp8_e4m3", "e8m0", "low_nibble", "high_nibble"]
_AS_BYTES: dict[torch.dtype, Encoding] = {torch.float8_e4m3fn: "fp8_e4m3", torch.float8_e8m0fnu: "e8m0"}


@dataclass(frozen=True)
class Factor:
    """How to read one of a weight's `Groups`."""

    size: int  # 0 for a whole row
    per_step: int  # values to read for a step, so that each covers an equal number of columns
    encoding: Encoding
    dtype: torch.dtype
    per_row: int


@dataclass(frozen=True)
class Layout:
    """What a kernel is specialized by. Triton's cache names a kernel by its `str`, so that must show every field."""

    columns: int
    steps: int
    levels: Literal["int", "fp8_e4m3", "fp8_e5m2", "e2m1", "int8_table", "table"]
    table: tuple[float, ...]
    low_bits: int
    high_bits: int
    zero_point: int
    run: int
    card_has_fp8: bool
    weight_only: bool
    scales: Factor
    outer_scales: Factor | None = None
    zero_points: Factor | None = None
    offsets: Factor | None = None
    outer_offsets: Factor | None = None

    @property
    def description(self) -> str:
        groups = f"groups of {self.scales.size}" if self.scales.size else "rows"
        return f"{self.low_bits + self.high_bits}-bit {self.levels} weights, scaled by {groups}"


class Arrays(NamedTuple):
    """What `Layout` describes. A kernel takes them as one tuple, in this order."""

    low: Tensor  # uint8 [rows, padded columns], or int32 [rows / 8, steps, 32, bits] like the next
    high: Tensor | None
    scales: Tensor  # [rows, groups] like the rest
    outer_scales: Tensor | None
    zero_points: Tensor | None
    offsets: Tensor | None
    outer_offsets: Tensor | None


@dataclass(frozen=True)
class PackedWeight:
    layout: Layout
    arrays: Arrays
    rows: int
    column_inputs: Tensor | None
    int4pack_scales: Tensor | None = None  # only if torch's int4 product is used

    def stacks_on(self, above: "PackedWeight") -> bool:
        ours, theirs = self.column_inputs, above.column_inputs
        same_inputs = ours is theirs if ours is None or theirs is None else torch.equal(ours, theirs)
        return same_inputs and self.layout == above.layout and above.rows % 8 == 0


def has_warpgroups(capability: tuple[int, int]) -> bool:
    """Whether several warps make one product together, as on an H100 or a B200."""
    return capability[0] in (9, 10)


def pack(weight: QuantizedWeight, device: torch.device, capability: tuple[int, int]) -> PackedWeight:
    """For a card of that compute capability. Any layout gives the right answer on any card that can compile it."""
    rows, columns = weight.codes.shape
    factors, values = _pack_factors(weight, device)
    table, (low_bits, high_bits) = tuple(map(float, weight.table)), _PLANES[4 if weight.table else weight.bits]
    # The run that Triton picks. On other cards it goes by the narrowest type that the kernel loads.
    run = 2 if has_warpgroups(capability) else 8 if any(array.itemsize == 1 for array in values.values()) else 4
    zero_point = 0 if isinstance(weight.zero_point, Groups) else weight.zero_point
    steps, has_fp8 = math.ceil(columns / STEP), capability >= (8, 9)
    layout = Layout(
        columns,
        steps,
        weight.code_type,
        table,
        low_bits,
        high_bits,
        zero_point,
        run,
        has_fp8,
        weight.weight_only,
        **factors,
    )
    if table == _E2M1:
        layout = replace(layout, levels="e2m1")
    elif table and all(level in range(-128, 128) for level in table):
        layout = replace(layout, levels="int8_table")
    optional = (values.get(name) for name in Arrays._fields[3:])
    arrays = Arrays(*_pack_codes(weight.codes, layout, device), values["scales"], *optional)
    inputs = None if weight.column_inputs is None else weight.column_inputs.to(device, copy=True)
    return PackedWeight(layout, arrays, rows, inputs)


def stack(weights: Sequence[PackedWeight]) -> PackedWeight:
    """Each of which `stacks_on` the one before."""
    if len(weights) == 1:
        return weights[0]
    kinds = zip(*(weight.arrays for weight in weights), strict=True)
    arrays = Arrays._make(None if kind[0] is None else torch.cat(kind) for kind in kinds)
    return replace(weights[0], arrays=arrays, rows=sum(weight.rows for weight in weights))


def _pack_codes(codes: Tensor, layout: Layout, device: torch.device) -> tuple[Tensor, Tensor | None]:
    """A few rows at a time, so that little memory is needed beside the result."""
    (rows, columns), width = codes.shape, layout.steps * STEP
    height = 8 * max(1, _CODES_AT_ONCE // (8 * width))
    if layout.low_bits == 8:
        padded = torch.zeros(rows, width, dtype=torch.uint8, device=device)
        for target, source in zip(padded.split(height), codes.split(height), strict=True):
            target[:, :columns] = source
        return padded, None
    low, high = (
        torch.empty(math.ceil(rows / 8), layout.steps, 32, bits, dtype=torch.int32, device=device)
        for bits in (layout.low_bits, layout.high_bits)
    )
    for first in range(0, rows, height):
        some, places = codes[first : first + height].to(device), slice(first // 8, (first + height) // 8)
        some = functional.pad(some, (0, width - columns, 0, -len(some) % 8))
        low[places] = _plane(some & ((1 << layout.low_bits) - 1), layout.low_bits, layout.run)
        if layout.high_bits:
            high[places] = _plane(some >> layout.low_bits, layout.high_bits, layout.run)
    return low, high if layout.high_bits else None


def _plane(codes: Tensor, bits: int, run: int) -> Tensor:
    turns = codes.reshape(len(codes) // 8, 8, -1, 32 // run, 4, run)  # [eight rows, row, step, turn, thread, run]
    fields = turns.permute(0, 2, 1, 4, 3, 5).reshape(-1, 2, 8 // bits, 2)  # [word, byte of a half, place, half]
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=codes.device)[:, None]
    in_bytes = (fields << shifts).sum(2, dtype=torch.uint8).transpose(1, 2)
    return in_bytes.reshape(len(turns), -1, 32, 4 * bits).view(torch.int32)


def _pack_factors(weight: QuantizedWeight, device: torch.device) -> tuple[dict[str, Factor], dict[str, Tensor]]:
    """By their names in `Layout` and `Arrays`."""
    named = dict(zip(("scales", "outer_scales"), weight.scales, strict=False))
    named |= zip(("offsets", "outer_offsets"), weight.offsets, strict=False)
    if isinstance(weight.zero_point, Groups):
        named["zero_points"] = weight.zero_point
    factors, values = {}, {}
    for name, groups in named.items():
        factors[name], values[name] = _pack_groups(groups, weight.codes.shape[1], device)
    alike = factors["scales"] == factors.get("offsets") and factors["scales"].size
    if alike and _are_nibbles(weight.scales[0], weight.offsets[0]):  # as in Q2_K
        values["scales"] |= values.pop("offsets") << 4
        factors["scales"] = replace(factors["scales"], encoding="low_nibble")
        factors["offsets"] = replace(factors["offsets"], encoding="high_nibble")
    return factors, values


def _pack_groups(groups: Groups, columns: int, device: torch.device) -> tuple[Factor, Tensor]:
    """Padded like the codes, so that no load needs a mask."""
    values, size = groups.values, groups.size if groups.size < columns else 0
    if not size or values.dtype not in (*_NUMBERS, *_AS_BYTES):
        values = values.float()
    if (encoding := _AS_BYTES.get(values.dtype, "number")) != "number":
        values = values.view(torch.uint8)
    count = math.ceil(math.ceil(columns / STEP) * STEP / size) if size else 1
    padded = torch.zeros(len(values), count, dtype=values.dtype, device=device)
    padded[:, : values.shape[1]] = values
    return Factor(size, STEP // math.gcd(size, STEP), encoding, values.dtype, count), padded


def _are_nibbles(*factors: Groups) -> bool:
    return all(groups.values.dtype == torch.uint8 and int(groups.values.max()) < 16 for groups in factors)
