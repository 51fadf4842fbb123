"""Small parts of LLVM code that the generators share. An address is an int64 that counts bytes."""

import functools
from collections.abc import Iterator
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from tercet_worker.kernels.cpu.simd.intrinsics import I8, I32, I64, Builder, Value
from tercet_worker.kernels.cpu.simd.target import LANES

F32 = ir.FloatType()
BYTE_LANES = ir.VectorType(I8, 4 * LANES)


@functools.cache  # llvmlite is slow to make and to print one
def filled(kind: Any, value: float) -> Value:
    return kind([value] * kind.count)


def at(builder: Builder, address: Value, *terms: int | Value | tuple[int | Value, int | Value]) -> Value:
    """The address plus each term, where a pair stands for its product."""
    for term in terms:
        first, *second = (
            I64(one) if isinstance(one, int) else one for one in (term if type(term) is tuple else [term])
        )
        address = builder.add(address, builder.mul(first, *second) if second else first)
    return address


def load(builder: Builder, address: Value, kind: Any, offset: int = 0) -> Value:
    return builder.load(_pointer(builder, address, kind, offset), align=1)


def load_constant(builder: Builder, address: Value, kind: Any, offset: int = 0) -> Value:
    """Of memory that the function never writes, so that a store between two such loads does not force the second."""
    value = load(builder, address, kind, offset)
    value.set_metadata("invariant.load", builder.module.add_metadata([]))
    return value


def store(builder: Builder, address: Value, value: Value, offset: int = 0) -> None:
    builder.store(value, _pointer(builder, address, value.type, offset), align=1)


def _pointer(builder: Builder, address: Value, kind: Any, offset: int) -> Value:
    start = builder.inttoptr(address, I8.as_pointer())
    return builder.bitcast(builder.gep(start, [I64(offset)]) if offset else start, kind.as_pointer())


def repeat(builder: Builder, count: int | Value) -> Iterator[Value]:
    """Emit the loop's body once, to run `count` times, and yield its index."""
    with cgutils.for_range(builder, I64(count) if isinstance(count, int) else count) as loop:
        yield loop.index


def pick_lanes(builder: Builder, vector: Value, lanes: range) -> Value:
    return builder.shuffle_vector(vector, vector, ir.VectorType(I32, len(lanes))(list(lanes)))
