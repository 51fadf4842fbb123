"""Raw pointers, atomics and C calls for Numba kernels, and the decorators that define kernels and primitives."""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar, cast

from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.core.typing.templates import infer_global, make_concrete_template
from numba.extending import lower_builtin

# These name what a value is inside a kernel, where Numba does the type checking.
Floats: TypeAlias = Any
Ints: TypeAlias = Any
Record: TypeAlias = Any
# And these, what it is while a primitive emits its code.
Builder: TypeAlias = Any
Value: TypeAlias = Any

INT, FLOAT, VOID = types.int64, types.float32, types.void
FLOATS, HALVES, INTS = types.CPointer(FLOAT), types.CPointer(types.uint16), types.CPointer(INT)
I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))

# No reference counting and no division checks. Never fastmath: it would let LLVM reorder sums.
OPTIONS = {"nogil": True, "_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}

_Function = TypeVar("_Function", bound=Callable[..., Any])


def kernel(function: _Function) -> _Function:
    """Compile a function that only other kernels call."""
    dispatcher = njit(no_cpython_wrapper=True, **OPTIONS)(function)
    # Numba would compile it, and all that it calls, anew for each constant that an argument holds or starts out as.
    template = dispatcher.get_call_template
    dispatcher.get_call_template = lambda arguments, named: template(tuple(map(types.unliteral, arguments)), named)
    return cast(_Function, dispatcher)


def primitive(
    result: Any, *parameters: Any, implements: Callable[..., Any] | None = None
) -> Callable[[Callable[..., Value]], Callable[..., Any]]:
    """Make a function that emits LLVM code callable from kernels, which leave out its first argument, the builder."""

    def register(emit: Callable[..., Value]) -> Callable[..., Any]:
        def handle(*_: Any) -> Any:
            raise TypeError(f"{emit.__name__} can be called from kernels only")

        def lower(context: Any, builder: Builder, _: Any, arguments: tuple[Value, ...]) -> Value:
            value = emit(builder, *arguments)
            return context.get_dummy_value() if result is VOID else value

        key = implements or handle
        infer_global(key, types.Function(make_concrete_template(emit.__name__, key, [result(*parameters)])))
        lower_builtin(key, *parameters)(lower)
        return handle

    return register


def call(builder: Builder, name: str, result: Any, *arguments: Value) -> Value:
    """Emit a call to an LLVM intrinsic or a C function."""
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def emit_prefetch(builder: Builder, pointer: Value, *, keep: bool = True) -> None:
    """Into the L2 cache; or, for what is read only once, past it."""
    read, locality, data = I32(0), I32(2 if keep else 0), I32(1)
    call(builder, "llvm.prefetch.p0", ir.VoidType(), builder.bitcast(pointer, I8.as_pointer()), read, locality, data)


def _pointer_to(kind: Any, element: Any) -> Callable[[int], Any]:
    """Define `pointer + count` for one kind of pointer, and return the function that makes one from an address."""
    primitive(kind, kind, INT, implements=operator.add)(lambda builder, pointer, count: builder.gep(pointer, [count]))
    return primitive(kind, INT)(lambda builder, address: builder.inttoptr(address, element.as_pointer()))


floats_at = _pointer_to(FLOATS, ir.FloatType())
halves_at = _pointer_to(HALVES, I16)
ints_at = _pointer_to(INTS, I64)
bytes_at = _pointer_to(types.CPointer(types.uint8), I8)
signed_bytes_at = _pointer_to(types.CPointer(types.int8), I8)


@primitive(INT, FLOATS)
def address_of(builder: Builder, pointer: Value) -> Value:
    return builder.ptrtoint(pointer, I64)


def record_reader(kind: Any) -> Callable[[int], Record]:
    """Return the primitive that views an address as a record of this kind."""
    memory = ir.ArrayType(I8, kind.size).as_pointer()
    return primitive(kind, INT)(lambda builder, address: builder.inttoptr(address, memory))


@primitive(INT, INTS)
def atomic_load(builder: Builder, pointer: Value) -> Value:
    return builder.load_atomic(pointer, "seq_cst", 8)


@primitive(INT, INTS, INT)
def atomic_add(builder: Builder, pointer: Value, amount: Value) -> Value:
    """Return the value from before."""
    return builder.atomic_rmw("add", pointer, amount, "seq_cst")


@primitive(INT, INTS, INT)
def atomic_swap(builder: Builder, pointer: Value, value: Value) -> Value:
    return builder.atomic_rmw("xchg", pointer, value, "seq_cst")


@primitive(INT, INT)
def clock_ns(builder: Builder, clock: Value) -> Value:
    time = cgutils.alloca_once(builder, I64, 2)
    call(builder, "clock_gettime", I32, builder.trunc(clock, I32), time)
    seconds, nanoseconds = builder.load(time), builder.load(builder.gep(time, [I64(1)]))
    return builder.add(builder.mul(seconds, I64(10**9)), nanoseconds)


@primitive(VOID, INT)
def sleep_us(builder: Builder, duration: Value) -> None:
    call(builder, "usleep", I32, builder.trunc(duration, I32))


def _one_byte(name: str) -> Callable[[int], int]:
    def emit(builder: Builder, descriptor: Value) -> Value:
        byte = cgutils.alloca_once_value(builder, I8(0))
        return call(builder, name, I64, builder.trunc(descriptor, I32), byte, I64(1))

    return primitive(INT, INT)(emit)


read_byte, write_byte = _one_byte("read"), _one_byte("write")


@kernel
def ceil_div(count: int, size: int) -> int:
    return (count + size - 1) // size
