"""Chooses and orders a weight's columns, for act-order and for row-parallel layers, without changing any value."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from tercet.runtime.errors import StartupError
from tercet_worker.kernels.quantized_weight import Groups, QuantizedWeight, Weight
from tercet_worker.quantization.base import CHECK_CONFIG, unsupported

_GROUP_SIZES = 128, 64, 32  # those that every back end is fast on


def take_inputs(weight: Weight, start: int, stop: int) -> Weight:
    """As `weight[:, start:stop]`."""
    if (start, stop) == (0, weight.shape[1]):
        return weight
    if isinstance(weight, Tensor):
        return weight[:, start:stop]
    if (inputs := weight.column_inputs) is not None:
        columns = ((start <= inputs) & (inputs < stop)).nonzero()[:, 0]
        return _regroup(weight, columns, inputs[columns] - start, columns // weight.scales[0].size)
    width = weight.codes.shape[1]
    first = start - start % max((size for _, size in weight.scales if size < width), default=1)

    def cut(groups: Groups) -> Groups:
        values, size = groups
        return (
            Groups(values, stop - first) if size >= width else Groups(values[:, first // size : -(-stop // size)], size)
        )

    inputs = torch.arange(first - start, stop - start, device=weight.codes.device).clamp(min=-1)
    codes = weight.codes[:, first:stop]
    return replace(weight.map_groups(cut), codes=codes, column_inputs=inputs if first < start else None)


def transpose(weight: QuantizedWeight, name: str) -> QuantizedWeight:
    """Of FP8 codes from a stack that has its inputs first. Rows that share their scales become a group of columns."""
    (rows, columns), [(scales, width)] = weight.shape, weight.scales
    raw = scales.view(torch.uint8)  # FP8 has no comparison
    changes = (raw[1:] != raw[:-1]).any(1).nonzero()[:, 0] + 1
    height = math.gcd(*changes.tolist()) or rows
    if height == 1 < rows:  # each code would need a scale of its own
        raise unsupported(f"FP8 with a scale for each input (such as {name})")
    if (
        width < columns and height % width == 0
    ):  # neighbouring blocks of a square grid may have the same scales by chance
        height = width
    by_row = scales[::height].T[torch.arange(columns) // width]
    return replace(weight, codes=weight.codes.T, scales=(Groups(by_row.contiguous(), height),))


def with_group_index(weight: QuantizedWeight, index: Tensor, name: str) -> QuantizedWeight:
    """The tensor `name` gives each column's group. With act-order, a group's columns are scattered along the row."""
    (scales, size), index = weight.scales[0], index.long()
    if torch.equal(index, torch.arange(len(index)) // size):
        return weight
    group_ids, columns = index.sort(stable=True)
    if (wrong := int(group_ids[0] if group_ids[0] < 0 else group_ids[-1])) not in range(scales.shape[1]):
        raise StartupError(f"{name} names group {wrong}, but there are {scales.shape[1]}; {CHECK_CONFIG}.")
    return _regroup(weight, columns, columns, group_ids)


def _regroup(weight: QuantizedWeight, columns: Tensor, inputs: Tensor, group_ids: Tensor) -> QuantizedWeight:
    """Only these `columns`, which multiply these `inputs`, and have the scales of these of the finest groups.

    The ids must ascend. Groups of one size are made from those of any: each of the old becomes as many as it needs,
    and the last of them is filled with columns that multiply nothing. The size is the one that takes least memory.
    """
    finest = weight.scales[0].size
    ids, counts = group_ids.unique_consecutive(return_counts=True)
    scale_bits = sum(8 * values.itemsize for values, _ in (*weight.scales, *weight.offsets))

    def total_bits(size: int) -> int:
        return int((-(-counts // size)).sum()) * (size * weight.bits + scale_bits)

    size = min((finest, *_GROUP_SIZES), key=total_bits)
    repeats = -(-counts // size)
    padding = repeats * size - counts
    places = torch.arange(len(columns), device=ids.device) + (padding.cumsum(0) - padding).repeat_interleave(counts)
    sources, column_inputs = (ids.new_full((int(repeats.sum()) * size,), value) for value in (0, -1))
    sources[places], column_inputs[places] = columns, inputs
    old_starts = ids.repeat_interleave(repeats) * finest
    weight = weight.map_groups(lambda groups: Groups(groups.values[:, old_starts // groups.size], size))
    return replace(
        weight, codes=weight.codes.gather(1, sources.expand(len(weight.codes), -1)), column_inputs=column_inputs
    )
