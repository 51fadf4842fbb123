"""Compiles kernels into an object file of their own, keeps it between starts, and loads it.

Each operation is such a file, so a model pays only for those that it uses, and a start that finds them all in the cache
never sets up Numba's compiler.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from llvmlite import binding, ir
from numba import config, types
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target

from tercet_worker.kernels.cpu import numba_cache
from tercet_worker.kernels.cpu.machine_code import Routines, host
from tercet_worker.kernels.cpu.simd import target
from tercet_worker.kernels.cpu.simd.intrinsics import I64, Builder, Value, emit_load_words, kernel, numba_type

Entries = Mapping[str, tuple[Callable[..., Any], Sequence[Any]]]
"""By name: a Python function, and its parameters' types."""


def load(name: str, module: str, entries: Entries) -> Routines:
    """The functions of one `module`, callable from C. Each takes int64s: an int, or the address of a tuple's words."""
    path = numba_cache.path_for(f"{name}-{target.NAME}", numba_cache.sources_of(module, __name__), host())
    return numba_cache.read_or_build(path, f"the cpu kernel {name}", lambda: _compile(entries), Routines)


@global_compiler_lock  # type: ignore[untyped-decorator]
def _compile(entries: Entries) -> bytes:
    context, machine = cpu_target.target_context, host().machine(config.OPT)
    source, libraries = context.create_module("entries"), []
    for name, (function, parameters) in entries.items():
        dispatcher, kinds = kernel(function), tuple(map(numba_type, parameters))
        dispatcher.compile(kinds)  # type: ignore[attr-defined]
        compiled = dispatcher.overloads[kinds]  # type: ignore[attr-defined]
        entry = ir.Function(source, ir.FunctionType(I64, [I64] * len(kinds)), name)
        builder = ir.IRBuilder(entry.append_basic_block())
        arguments = [_emit_argument(builder, *pair) for pair in zip(entry.args, kinds, strict=True)]
        _, result = context.call_internal_no_propagate(builder, compiled.fndesc, compiled.signature, arguments)
        returns = compiled.signature.return_type
        builder.ret(I64(0) if returns == types.void else context.cast(builder, result, returns, types.int64))
        libraries.append(compiled.library)
    module = binding.parse_assembly(str(source))
    for library in libraries:
        module.link_in(library._get_module_for_linking(), preserve=True)
    for symbol in module.functions:
        if not symbol.is_declaration and symbol.name not in entries:
            symbol.linkage = "internal"
    options = binding.create_pipeline_tuning_options(speed_level=config.OPT)
    options.loop_vectorization, options.slp_vectorization = True, False
    passes = binding.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    return bytes(machine.emit_object(module))


def _emit_argument(builder: Builder, word: Value, kind: Any) -> Value:
    return word if kind == types.int64 else emit_load_words(builder, builder.inttoptr(word, I64.as_pointer()), kind)
