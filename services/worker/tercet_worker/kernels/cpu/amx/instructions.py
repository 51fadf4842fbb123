"""The tile instructions, and the permission to use them. A tile is named by its number, from 0 to 7."""

import contextlib
import struct
import sys
from collections.abc import Iterator, Sequence
from typing import Literal

from llvmlite import ir

from tercet_worker.kernels.cpu.amx import probe
from tercet_worker.kernels.cpu.machine_code import host
from tercet_worker.kernels.cpu.quantized.emit import at, repeat
from tercet_worker.kernels.cpu.simd.intrinsics import I8, I64, Builder, Value, call, emit_prefetch

TILE_ROWS, ROW_BYTES = 16, 64
CACHE_LINE = 64
_FEATURES = "amx-tile", "amx-int8", "amx-bf16", "avx512vnni"
_PALETTE = 1


def why_unavailable() -> str | None:
    """None if the processor has tiles, and Linux has granted them to this process."""
    if sys.platform != "linux" or not all(map(host().has, _FEATURES)):
        return "this machine has none"
    if reason := probe.request_tiles():
        return f"Linux refuses them ({reason}); they need version 5.16 or later"
    return None


def emit_instruction(builder: Builder, name: str, *operands: Value) -> None:
    call(builder, f"llvm.x86.{name}", ir.VoidType(), *operands)


@contextlib.contextmanager
def configured(builder: Builder, shapes: Sequence[tuple[int, int]]) -> Iterator[None]:
    """Give the eight tiles their rows and bytes to a row, and release them at the end.

    Each thread has tiles of its own, and other code, such as oneDNN in torch, may change them between two calls.
    """
    heights, widths = zip(*shapes, strict=True)
    data = bytearray(struct.pack("<B15x8H16x8B8x", _PALETTE, *widths, *heights))
    config = ir.GlobalVariable(builder.module, ir.ArrayType(I8, len(data)), builder.module.get_unique_name("tiles"))
    config.initializer, config.global_constant, config.linkage = config.value_type(data), True, "private"
    config.align = CACHE_LINE
    emit_instruction(builder, "ldtilecfg", builder.bitcast(config, I8.as_pointer()))
    yield
    emit_instruction(builder, "tilerelease")


def zero_tile(builder: Builder, tile: int) -> None:
    emit_instruction(builder, "tilezero", I8(tile))


def load_tile(builder: Builder, tile: int, address: Value, stride: int) -> None:
    emit_instruction(builder, "tileloadd64", I8(tile), builder.inttoptr(address, I8.as_pointer()), I64(stride))


def store_tile(builder: Builder, tile: int, address: Value, stride: int) -> None:
    emit_instruction(builder, "tilestored64", I8(tile), builder.inttoptr(address, I8.as_pointer()), I64(stride))


def add_product(builder: Builder, name: Literal["tdpbf16ps", "tdpbsud"], sums: int, x: int, weights: int) -> None:
    """`sums[m, n] += dot(x[m, k], weights[k, n])` over k, where each element is a word of two or four numbers."""
    emit_instruction(builder, name, I8(sums), I8(x), I8(weights))


def stack_bytes(builder: Builder, size: int) -> Value:
    """The address of memory for this call alone."""
    with builder.goto_entry_block():
        memory = builder.alloca(ir.ArrayType(I8, size))
    memory.align = CACHE_LINE
    return builder.ptrtoint(memory, I64)


def prefetch_lines(builder: Builder, start: Value, share: Value, count: Value) -> None:
    """Take the cache lines from `start` on in shares of `count`, and fetch one share."""
    first = at(builder, start, (builder.mul(share, count), CACHE_LINE))
    for line in repeat(builder, count):
        emit_prefetch(builder, builder.inttoptr(at(builder, first, (line, CACHE_LINE)), I8.as_pointer()))


def divide_up(builder: Builder, count: Value, size: Value) -> Value:
    return builder.udiv(at(builder, count, size, -1), size)


def each_block(builder: Builder, rows: Value) -> Iterator[tuple[Value, Value]]:
    """Emit a loop over blocks of `TILE_ROWS` rows, and yield the block's index and its height."""
    for block in repeat(builder, divide_up(builder, rows, I64(TILE_ROWS))):
        yield block, call(builder, "llvm.umin.i64", I64, at(builder, rows, (block, -TILE_ROWS)), I64(TILE_ROWS))
