"""Which tile suits a product. No choice here changes a result. bench/gpu_tiles.py times the others beside it."""

import math
from typing import NamedTuple

from tercet_worker.kernels.triton.linear.packing import STEP, has_warpgroups


class Tile(NamedTuple):
    rows: int
    outputs: int  # of the weight's rows, so a gate's count too
    inputs: int
    warps: int
    stages: int
    registers: int | None = None  # the most for a thread. None leaves it to the assembler
    prefetch: int = 0  # bytes of its weights, fetched while the kernel before it runs
    persistent: bool = False  # each SM has one program, which takes tile after tile


class Card(NamedTuple):
    capability: tuple[int, int]
    num_sms: int


MOST_NARROW_ROWS = 32
_PREFETCH = 64 << 10
GENERAL = Tile(64, 64, 64, 4, 4)
"""For plain weights of any shape, on any card."""
_LARGE = (
    Tile(64, 32, 128, 4, 8),
    Tile(64, 64, 128, 4, 6),
    Tile(64, 128, 64, 4, 4),
    Tile(128, 128, 64, 8, 5),
    Tile(128, 256, 64, 8, 4),
)


def narrow(card: Card, rows: int, height: int) -> Tile:
    """For a few rows and a plain weight. Its terms are never split, so the tile is narrow enough to busy every SM."""
    outputs = next((size for size in (64, 32) if height / size >= 0.9 * card.num_sms), 16)
    inputs, rows = 128 if outputs == 64 else 256, 16 if rows <= 16 else 32
    stages = (96 << 10) // (2 * inputs * (rows + outputs))  # so that the next product has room to start
    return Tile(rows, outputs, inputs, min(4, rows * outputs // 128), min(stages + 1, 6), 128, _PREFETCH)


def large(card: Card, rows: int, height: int, *, split: bool = False) -> Tile:
    """For a plain weight. A tile takes as long as its operands take to come from the L2 cache."""

    def time(tile: Tile) -> tuple[int, int]:
        waves = math.ceil(math.ceil(rows / tile.rows) * math.ceil(height / tile.outputs) / card.num_sms)
        return waves * (tile.rows + tile.outputs), waves

    return min(_LARGE[:-1] if split else _LARGE, key=time)  # splits take a second set of sums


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
