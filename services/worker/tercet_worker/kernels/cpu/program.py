"""A list of operations in memory: Python writes it, and kernels dispatch on it.

An operation takes one 64-bit word for its opcode, one for its length in words, and one for each argument.
"""

import importlib
import pkgutil
import struct
from array import array
from collections.abc import Iterator
from typing import Any

from numba import extending, types
from numba.core import cgutils
from torch import Tensor, UntypedStorage

from tercet_worker.kernels.cpu import ops
from tercet_worker.kernels.cpu.operation import REGISTRY, Operation
from tercet_worker.kernels.cpu.simd.intrinsics import (
    I64,
    Builder,
    Value,
    emit_cases,
    emit_load_words,
    kernel,
    numba_type,
    word_format,
)

for _module in pkgutil.iter_modules(ops.__path__, f"{ops.__name__}."):
    importlib.import_module(_module.name)

# Sorted, since opcodes are part of the cached machine code and must not depend on the order of imports.
_OPERATIONS = sorted(REGISTRY, key=lambda cls: (cls.__module__, cls.__name__))
_LAYOUTS = {cls: (code, struct.Struct("qq" + word_format(numba_type(cls)))) for code, cls in enumerate(_OPERATIONS)}
LENGTH_WORD, _FIRST_ARGUMENT = 1, 2


class Program:
    """Operations to run in order. It keeps the memory that they point to alive."""

    def __init__(self, *operations: Operation) -> None:
        self.length = 0
        self.words = array("q")
        # Not the tensors themselves: holding an activation would stop its buffer's reuse.
        self._storages: list[UntypedStorage] = []
        for operation in operations:
            self.append(operation)

    def append(self, operation: Operation) -> None:
        opcode, layout = _LAYOUTS[type(operation)]
        self.words.frombytes(layout.pack(opcode, layout.size // 8, *self._flatten(operation)))
        self.length += 1

    def _flatten(self, arguments: Any) -> Iterator[float]:
        for value in arguments:
            if isinstance(value, tuple):
                yield from self._flatten(value)
            elif isinstance(value, Tensor):
                self._storages.append(value.untyped_storage())
                yield value.data_ptr()
            else:
                yield 0 if value is None else value


def _emit_dispatch(method: str, context: Any, builder: Builder, signature: Any, values: tuple[Value, ...]) -> Value:
    """Switch on the opcode at `values[0]`, and call that operation's method with the other values."""
    words, *others = values
    result = cgutils.alloca_once(builder, context.get_value_type(signature.return_type))
    for opcode in emit_cases(builder, builder.load(words), range(len(_OPERATIONS))):
        cls = _OPERATIONS[opcode]
        dispatcher = kernel(getattr(cls, method))  # its Numba type refers to it only weakly
        function, kind = types.Dispatcher(dispatcher), numba_type(cls)
        call = function.get_call_type(context.typing_context, (kind, *signature.args[1:]), {})
        arguments = emit_load_words(builder, builder.gep(words, [I64(_FIRST_ARGUMENT)]), kind)
        builder.store(context.get_function(function, call)(builder, (arguments, *others)), result)
    return builder.load(result)


@extending.intrinsic  # type: ignore[untyped-decorator]
def num_tasks(typing_context: Any, words: Any, step: Any) -> Any:
    return types.int64(words, step), lambda *lowering: _emit_dispatch("num_tasks", *lowering)


@extending.intrinsic  # type: ignore[untyped-decorator]
def run_task(typing_context: Any, words: Any, step: Any, task: Any, scratch: Any) -> Any:
    return types.void(words, step, task, scratch), lambda *lowering: _emit_dispatch("run", *lowering)
