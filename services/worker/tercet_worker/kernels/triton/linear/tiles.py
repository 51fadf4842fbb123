"""Which tile suits a product. Only the number of splits changes a result. `make gpu-tune` times other tiles."""

import math
from typing import Literal, NamedTuple

from tercet_worker.kernels.triton.linear.packing import STEP, has_warpgroups

Schedule = Literal["parallel", "serial", "chained"]
"""How splits run: each in programs of its own, with a kernel to add them; in one program, with a second set of sums;
or as one launch after another, each adding to the last. All sum each split from zero, and add the splits in order."""


class Tile(NamedTuple):
    rows: int
    outputs: int  # of the weight's rows, so a gate's count too
    inputs: int
    warps: int
    stages: int
    registers: int | None = None  # the most for a thread. None leaves it to the assembler
    prefetch: int = 0  # bytes of its weights, fetched while the kernel before it runs
    persistent: bool = False  # each SM has one program, which loads its next tile while it stores the last
    copy_engine: bool = False  # it loads the operands, which must be plain
    schedule: Schedule = "parallel"


class Card(NamedTuple):
    capability: tuple[int, int]
    num_sms: int


MOST_NARROW_ROWS = 32
_PREFETCH = 64 << 10
GENERAL = Tile(64, 64, 64, 4, 4)
"""For plain weights of any shape, on any card."""
WARPGROUP = Tile(16, 64, 128, 4, 5, 128, _PREFETCH)
"""The smallest that gets the instruction of the large tiles on Hopper, in case the other one gives other bits."""
_LARGE = tuple(
    Tile(*sizes, copy_engine=True)
    for sizes in (
        (64, 32, 128, 4, 8),
        (64, 64, 128, 4, 6),
        (64, 128, 64, 4, 4),
        (128, 128, 64, 8, 5),
        (128, 256, 64, 8, 4),
    )
)
PLAIN_SPLIT_UNIT = 512
"""A plain weight's splits start at multiples of this, and so at the edge of any tile."""
_PASS_COST = 100_000
"""Of one more launch, in the numbers that an SM loads meanwhile."""


def plain_splits(card: Card, height: int, inputs: int) -> int:
    """When bits must not depend on the batch. An MLP's down projection has so few outputs that at some hundred rows
    only small tiles would fill the card, and those wait for their operands."""
    return 2 if card.capability[0] == 9 and inputs >= max(2 * height, 8192) else 1


def narrow(card: Card, rows: int, height: int) -> Tile:
    """For a few rows and a plain weight. One program adds all terms, so the tile is narrow, to busy every SM."""
    outputs = next((size for size in (64, 32) if height / size >= 0.9 * card.num_sms), 16)
    inputs, rows = 128 if outputs == 64 else 256, 16 if rows <= 16 else 32
    stages = (96 << 10) // (2 * inputs * (rows + outputs))  # so that the next product has room to start
    return Tile(
        rows, outputs, inputs, min(4, rows * outputs // 128), min(stages + 1, 6), 128, _PREFETCH, schedule="serial"
    )


def large(card: Card, rows: int, height: int, inputs: int, splits: int = 1) -> Tile:
    """For a plain weight. A tile takes as long as its operands take to come from the L2 cache."""

    def count(tile: Tile) -> int:
        return math.ceil(rows / tile.rows) * math.ceil(height / tile.outputs)

    def time(tile: Tile) -> tuple[float, int]:
        at_once = splits if tile.schedule == "parallel" else 1
        waves = math.ceil(at_once * count(tile) / card.num_sms)
        stored = {"parallel": splits, "serial": 0, "chained": splits - 1}[tile.schedule] if splits > 1 else 0
        # A float32 that is written and read again is four such numbers, and may have to come from memory.
        passes = stored and _PASS_COST + 3 * 4 * stored * rows * height / card.num_sms
        return waves * (tile.rows + tile.outputs) * inputs / at_once + passes, waves

    if splits > 1:  # the widest tile has no room for a second set of sums
        serial = (tile._replace(schedule="serial") for tile in _LARGE[:-1])
        return min(*_LARGE, *serial, _LARGE[-1]._replace(schedule="chained"), key=time)
    tile = min(_LARGE, key=time)
    return tile._replace(stages=3, persistent=True) if tile == _LARGE[-1] and count(tile) > 2 * card.num_sms else tile


def widened(splits: int) -> Tile:
    """For many rows, and a quantized weight that has been decoded into the scratch memory."""
    return (_LARGE[-2] if splits > 1 else _LARGE[-1])._replace(schedule="serial")


def general(card: Card, rows: int, height: int) -> Tile:
    """For a plain weight that the copy engine cannot load."""
    return Tile(128, 128, 64, 8, 3) if rows * height >= 128 * 128 * card.num_sms else GENERAL


def dequantizing(card: Card, rows: int) -> Tile:
    if rows <= 16:
        return Tile(16, 64, STEP, 4, 3, prefetch=_PREFETCH)
    if not has_warpgroups(card.capability):  # with more rows, several warps would each decode the same weights
        return Tile(32, 128, STEP, 4, 3)
    registers = 255 if card.capability[0] == 10 else None  # there the assembler would spill to stay under 128
    return Tile(64, 64, STEP, 4, 3, registers) if rows <= 64 else Tile(128, 128, STEP, 8, 3, registers)


def in_fp8(card: Card, rows: int, height: int) -> Tile:
    """Never fewer than 64 outputs: Hopper has FP8 arithmetic only for whole warpgroups."""
    if rows <= 16:
        stages = 8 if has_warpgroups(card.capability) and height <= 128 * card.num_sms else 5
        return Tile(16, 64, STEP, 4, stages, prefetch=2 * _PREFETCH)
    if card.capability[0] == 9 and rows * height > 64 * 64 * 2 * card.num_sms and rows > 64:
        return Tile(128, 128, STEP, 8, 4)
    return Tile(64, 64, STEP, 4, 5)


def most_expert_rows(card: Card) -> int:
    return 128 if card.capability[0] == 9 else 64


def for_experts(card: Card, rows: int, *, plain: bool, fp8: bool) -> Tile:
    """It has exactly `rows`. Several experts work at once, so even wide tiles fill the card."""
    if rows == 16:
        return Tile(16, 64, STEP, 4, 5 if plain or fp8 else 3, prefetch=_PREFETCH)
    if plain:
        return Tile(rows, 128, 64, 4 if rows == 64 else 8, 4)
    registers = 255 if card.capability[0] == 10 else None
    return Tile(64, 64, STEP, 4, 4 if fp8 else 3, registers) if rows == 64 else Tile(128, 128, STEP, 8, 3)
