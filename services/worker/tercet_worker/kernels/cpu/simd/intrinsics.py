"""Raw pointers, atomics and C calls for Numba kernels, and the decorators that define kernels and intrinsics."""

import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Annotated, Any, TypeAlias, TypeVar, cast

from llvmlite import ir
from numba import njit, types
from numba.core import cgutils, datamodel
from numba.core.typing.templates import infer_global, make_concrete_template
from numba.extending import lower_builtin

from tercet_worker.kernels.cpu.simd.lowering import LoweringPipeline

INT, FLOAT, VOID = types.int64, types.float32, types.void
FLOATS, HALVES, INTS, BYTES = (types.CPointer(kind) for kind in (FLOAT, types.uint16, INT, types.uint8))
I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))

# What a value is inside a kernel, where Numba does the type checking. A pointer is false if it is null.
Floats: TypeAlias = Annotated[Any, FLOATS]
Halves: TypeAlias = Annotated[Any, HALVES]
Ints: TypeAlias = Annotated[Any, INTS]
Bytes: TypeAlias = Annotated[Any, BYTES]
Address: TypeAlias = Annotated[Any, INT]  # of elements whose type is known only at run time
Cached: TypeAlias = Annotated[Any, "cached"]  # `Halves`, or `Bytes` in an operation that `for_cache` has made for FP8
# And what it is while an intrinsic emits its code.
Builder: TypeAlias = Any
Value: TypeAlias = Any

# No reference counting and no division checks. Never fastmath: it would let LLVM reorder sums.
_OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True, "no_cpython_wrapper": True}

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Tuple = TypeVar("_Tuple")


def kernel(function: _Function) -> _Function:
    """Compile a function that only other kernels call."""
    dispatcher = njit(pipeline_class=LoweringPipeline, **_OPTIONS)(function)
    # Numba would compile it, and all that it calls, anew for each constant that an argument holds or starts out as.
    template = dispatcher.get_call_template
    dispatcher.get_call_template = lambda arguments, named: template(tuple(map(types.unliteral, arguments)), named)
    return cast(_Function, dispatcher)


def intrinsic(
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


def emit_cases(builder: Builder, value: Value, options: Iterable[int]) -> Iterator[int]:
    """Emit the loop's body once for each option, behind a switch on `value`."""
    end = builder.append_basic_block("end")
    switch = builder.switch(value, end)
    for option in options:
        block = builder.append_basic_block(f"case{option}")
        switch.add_case(I64(option), block)
        builder.position_at_end(block)
        yield option
        builder.branch(end)
    builder.position_at_end(end)


def _pointer_to(kind: Any, element: Any) -> Callable[[int], Any]:
    """Define `pointer + count` and `bool(pointer)` for one kind, and return the cast from an address to it."""
    intrinsic(kind, kind, INT, implements=operator.add)(lambda builder, pointer, count: builder.gep(pointer, [count]))
    intrinsic(types.boolean, kind, implements=bool)(cgutils.is_not_null)
    return intrinsic(kind, INT)(lambda builder, address: builder.inttoptr(address, element.as_pointer()))


floats_at = _pointer_to(FLOATS, ir.FloatType())
halves_at = _pointer_to(HALVES, I16)
ints_at = _pointer_to(INTS, I64)
_pointer_to(BYTES, I8)


address_of, address_of_ints = (
    intrinsic(INT, kind)(lambda builder, pointer: builder.ptrtoint(pointer, I64)) for kind in (FLOATS, INTS)
)


def caller(arguments: int, result: Any = VOID) -> Callable[..., Any]:
    """Return the intrinsic that calls the function at an address, with so many int64 arguments. It may return `INT`."""
    kind = ir.FunctionType(ir.VoidType() if result is VOID else I64, [I64] * arguments).as_pointer()
    return intrinsic(result, *[INT] * (1 + arguments))(
        lambda builder, address, *values: builder.call(builder.inttoptr(address, kind), values)
    )


def numba_type(annotation: Any, cached: Any = HALVES) -> Any:
    """Of an int, a float, a bool, one of the pointers above, or a `NamedTuple` of such fields."""
    if hasattr(annotation, "__metadata__"):
        return cached if annotation is Cached else annotation.__metadata__[0]
    if issubclass(annotation, tuple):
        cached = getattr(annotation, "cached", cached)
        fields = [numba_type(field, cached) for field in annotation.__annotations__.values()]
        return types.NamedTuple(fields, annotation)
    return {int: INT, float: types.float64, bool: types.boolean}[annotation]


def word_format(kind: Any) -> str:
    """How `struct` lays out a value for `emit_load_words`: a letter for each 64-bit word."""
    if isinstance(kind, types.NamedTuple):
        return "".join(map(word_format, kind))
    return "d" if kind == types.float64 else "q"


def emit_load_words(builder: Builder, words: Value, kind: Any) -> Value:
    if isinstance(kind, types.NamedTuple):
        fields = []
        for field in kind:
            fields.append(emit_load_words(builder, words, field))
            words = builder.gep(words, [I64(len(word_format(field)))])
        return cgutils.make_anonymous_struct(builder, fields)
    if kind == types.boolean:
        return cgutils.is_not_null(builder, builder.load(words))
    return builder.load(builder.bitcast(words, datamodel.default_manager[kind].get_value_type().as_pointer()))


def tuple_reader(cls: type[_Tuple]) -> Callable[[Ints], _Tuple]:
    """Return the intrinsic that loads this `NamedTuple` from words."""
    kind = numba_type(cls)
    return intrinsic(kind, INTS)(lambda builder, words: emit_load_words(builder, words, kind))


@intrinsic(INT, INTS)
def atomic_load(builder: Builder, pointer: Value) -> Value:
    return builder.load_atomic(pointer, "seq_cst", 8)


@intrinsic(INT, INTS, INT)
def atomic_add(builder: Builder, pointer: Value, amount: Value) -> Value:
    """Return the value from before."""
    return builder.atomic_rmw("add", pointer, amount, "seq_cst")


@intrinsic(INT, INTS, INT)
def atomic_swap(builder: Builder, pointer: Value, value: Value) -> Value:
    return builder.atomic_rmw("xchg", pointer, value, "seq_cst")


@intrinsic(INT, INT)
def clock_ns(builder: Builder, clock: Value) -> Value:
    time = cgutils.alloca_once(builder, I64, 2)
    call(builder, "clock_gettime", I32, builder.trunc(clock, I32), time)
    seconds, nanoseconds = builder.load(time), builder.load(builder.gep(time, [I64(1)]))
    return builder.add(builder.mul(seconds, I64(10**9)), nanoseconds)


@intrinsic(VOID, INT)
def sleep_us(builder: Builder, duration: Value) -> None:
    call(builder, "usleep", I32, builder.trunc(duration, I32))


def _one_byte(name: str) -> Callable[[int], int]:
    def emit(builder: Builder, descriptor: Value) -> Value:
        byte = cgutils.alloca_once_value(builder, I8(0))
        return call(builder, name, I64, builder.trunc(descriptor, I32), byte, I64(1))

    return intrinsic(INT, INT)(emit)


read_byte, write_byte = _one_byte("read"), _one_byte("write")


@kernel
def ceil_div(count: int, size: int) -> int:
    return (count + size - 1) // size
