"""Finds a `QuantizedWeight`'s layout, and packs it."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from llvmlite import ir
from torch import Tensor
from torch.nn import functional

from tercet_worker.kernels.cpu.machine_code import Processor
from tercet_worker.kernels.cpu.quantized.emit import at, load, repeat, store
from tercet_worker.kernels.cpu.quantized.layout import COARSE_GROUP, PANEL, FieldName, Layout
from tercet_worker.kernels.cpu.quantized.panel import E4M3_GAIN, byte_mask, each_unit
from tercet_worker.kernels.cpu.simd.intrinsics import I64, Builder, Value
from tercet_worker.kernels.quantized_weight import Groups, QuantizedWeight

_LARGEST_GROUP = 128
"""Activations are rounded in the weights' own groups, but in none larger than this."""
_FIELD_DTYPES = {
    *(torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e8m0fnu),
    *(torch.uint8, torch.int8),
}
_SAME_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32}  # torch cannot index every dtype


class Part(NamedTuple):
    """A weight whose columns fill whole blocks, with a value of each field for each of its layout's groups."""

    layout: Layout
    codes: Tensor
    fields: list[Tensor]  # the bits of the layout's fine fields, then of its coarse ones
    row_scales: Tensor  # float32 [rows], which multiply the finished sums
    column_inputs: Tensor | None

    def matches(self, other: "Part") -> bool:
        """Whether the two can share a panel and its rounded activations."""
        mine, theirs = self.column_inputs, other.column_inputs
        same_inputs = mine is theirs if mine is None or theirs is None else torch.equal(mine, theirs)
        return same_inputs and self.layout == other.layout


def describe(weight: QuantizedWeight) -> Part | None:
    """None if no layout can hold it."""
    rows, columns = weight.codes.shape
    scales, row_scales = list(weight.scales), torch.ones(rows)
    if not weight.offsets and scales[-1].size >= columns:
        row_scales = scales.pop().values[:, 0].float()
    factors: dict[FieldName, Sequence[Groups]] = {"scale": scales, "offset": weight.offsets}
    fine = {name: levels[0] for name, levels in factors.items() if levels}
    coarse = {name: levels[1] for name, levels in factors.items() if len(levels) > 1}
    if isinstance(weight.zero_point, Groups):
        fine["zero_point"] = weight.zero_point
    if weight.bits == 2 and weight.offsets and _fit_nibbles(scale := fine["scale"], offset := fine["offset"]):
        del fine["scale"], fine["offset"]
        fine["scale_and_offset"] = Groups(scale.values | offset.values << 4, scale.size)

    sizes = [groups.size for groups in fine.values() if groups.size < columns]
    group = math.gcd(_LARGEST_GROUP, *sizes) if sizes else max(32, math.gcd(_LARGEST_GROUP, columns))
    levels = _integer_levels(weight)
    if group < 4 or not levels or any(size % COARSE_GROUP and size < columns for _, size in coarse.values()):
        return None
    table, zero, gain = levels
    fields = [{name: _readable(groups) for name, groups in kind.items()} for kind in (fine, coarse)]
    dtypes = (tuple((name, groups.values.dtype) for name, groups in kind.items()) for kind in fields)
    limit = max(table, default=(1 << weight.bits) - 1)
    layout = Layout(weight.bits, group, weight.code_type, zero, table, next(dtypes), next(dtypes), limit)

    codes, inputs, padding = weight.codes, weight.column_inputs, -columns % layout.block
    if padding:
        inputs = functional.pad(torch.arange(columns) if inputs is None else inputs, (0, padding), value=-1)
    if padding or codes.stride(1) != 1:
        codes = functional.pad(codes, (0, padding)).contiguous()
    values = [
        _regroup(groups, size, columns + padding)
        for kind, size in zip(fields, (group, COARSE_GROUP), strict=True)
        for groups in kind.values()
    ]
    return Part(layout, codes, values, row_scales * gain, inputs)


def _fit_nibbles(scale: Groups, offset: Groups) -> bool:
    """Beside codes of two bits, a byte for each would add a fifth to the size."""
    small = all(values.dtype == torch.uint8 and values.max() < 16 for values, _ in (scale, offset))
    return small and scale.size == offset.size


def _integer_levels(weight: QuantizedWeight) -> tuple[tuple[int, ...], int, float] | None:
    """A table of bytes, a zero and a gain, such that a code stands for `(table[code] - zero) * gain`."""
    if weight.code_type != "table":
        zero = weight.zero_point if isinstance(weight.zero_point, int) else 0
        return (), zero, E4M3_GAIN if weight.code_type == "fp8_e4m3" else 1.0
    for gain in (0.5**power for power in range(8)):
        levels = [level / gain for level in weight.table]
        if all(level.is_integer() for level in levels) and max(levels) - min(levels) < 256:
            return tuple(int(level - min(levels)) for level in levels), -int(min(levels)), gain
    return None


def _readable(groups: Groups) -> Groups:
    return groups if groups.values.dtype in _FIELD_DTYPES else Groups(groups.values.float(), groups.size)


def _regroup(groups: Groups, size: int, columns: int) -> Tensor:
    """The values' bits, repeated for each `size` columns."""
    bits = groups.values.view(_SAME_SIZE[groups.values.itemsize])
    if groups.size == size and bits.shape[1] * size == columns:
        return bits
    return bits[:, (torch.arange(0, columns, size) // groups.size).clamp(max=bits.shape[1] - 1)]


def pack(parts: Sequence[Part], order: Tensor, out: Tensor, pack_codes: Callable[[int, int, int], None]) -> None:
    """Fill uint8 `[panels, blocks, block_bytes]` with the parts' rows, whose indices `order` lists."""
    layout, columns = parts[0].layout, parts[0].codes.shape[1]
    rows = torch.cat([part.codes.data_ptr() + torch.arange(len(part.codes)) * part.codes.stride(0) for part in parts])
    addresses = rows[order].view(-1, PANEL)
    for panel, sources in zip(out, addresses, strict=True):
        pack_codes(panel.data_ptr(), sources.data_ptr(), columns)

    units = out[:, :, layout.header_bytes :].unflatten(2, (-1, layout.unit_bytes))
    places = [(units[..., layout.field_start(name) :], layout.unit // layout.group) for name, _ in layout.fine]
    places += [(out[:, :, None, layout.field_start(name, coarse=True) :], 1) for name, _ in layout.coarse]
    for index, (place, groups) in enumerate(places):
        values = torch.cat([part.fields[index] for part in parts]).index_select(0, order)
        field = place[..., : groups * PANEL * values.itemsize].view(values.dtype).unflatten(3, (groups, PANEL))
        field.copy_(values.view(len(out), PANEL, *field.shape[1:4]).permute(0, 2, 3, 4, 1))


def emit_pack_codes(
    builder: Builder, processor: Processor, layout: Layout, panel: Value, row_addresses: Value, columns: Value
) -> None:
    """Write a panel's codes, from `PANEL` rows that have a byte for each."""
    word = ir.IntType(8 * layout.step)
    for output in repeat(builder, PANEL):
        row = load(builder, at(builder, row_addresses, (output, 8)), I64)
        for unit in each_unit(builder, processor, layout, panel, columns):
            for chunk in repeat(builder, layout.unit // layout.chunk):
                source = at(builder, row, (unit.number, layout.unit), (chunk, layout.chunk))
                place = at(builder, unit.chunk_address(chunk), (output, layout.step))
                steps = [load(builder, source, word, column) for column in range(0, layout.chunk, layout.step)]
                for shift, width, start in layout.planes:
                    mask, lines = word(byte_mask(width) % (1 << word.width)), [word(0)] * (len(steps) * width // 8)
                    for step, codes in enumerate(steps):
                        line, position = divmod(step * width, 8)
                        bits = builder.and_(builder.lshr(codes, word(shift)), mask)
                        lines[line] = builder.or_(lines[line], builder.shl(bits, word(position)))
                    for line, bits in enumerate(lines):
                        store(builder, place, bits, start + line * PANEL * layout.step)
