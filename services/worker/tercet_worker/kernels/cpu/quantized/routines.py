"""Compiles the routines for one layout, keeps them between starts, and loads them."""

import functools
from collections.abc import Callable

from llvmlite import binding, ir

from tercet_worker.kernels.cpu import numba_cache
from tercet_worker.kernels.cpu.machine_code import Processor, Routines
from tercet_worker.kernels.cpu.quantized import packing, panel, rounding, tiles
from tercet_worker.kernels.cpu.quantized.layout import Layout
from tercet_worker.kernels.cpu.simd import target
from tercet_worker.kernels.cpu.simd.intrinsics import I64

Emitters = dict[str, tuple[Callable[..., None], int]]
"""By name: what emits a function's body, and how many int64 arguments the function has."""
EMITTERS: Emitters = {
    "pack_codes": (packing.emit_pack_codes, 3),
    "round_row": (rounding.emit_round_row, 5),
    "read_row": (panel.emit_read_row, 4),
    "unpack": (panel.emit_unpack, 3),
    "multiply_packed": (tiles.emit_multiply_packed, len(tiles.Operands._fields)),
    "multiply_unpacked": (tiles.emit_multiply_unpacked, len(tiles.Operands._fields)),
}
# No pass may unroll or vectorize: the generators have done so, as far as the registers allow.
_PASSES = (
    "sroa",
    "instruction_combine",
    "simplify_cfg",
    "loop_rotate",
    "sccp",
    "new_gvn",
    "simplify_cfg",
    "instruction_combine",
)


def compile_object(processor: Processor, layout: Layout, emitters: Emitters = EMITTERS) -> bytes:
    """Each emitter takes a builder, the processor, the layout and its function's arguments."""

    def bound(emit: Callable[..., None]) -> Callable[..., None]:
        return lambda builder, *arguments: emit(builder, processor, layout, *arguments)

    return compile_functions(processor, {name: (bound(emit), count) for name, (emit, count) in emitters.items()})


def compile_functions(processor: Processor, emitters: Emitters) -> bytes:
    """Each emitter takes a builder and its function's arguments."""
    source = ir.Module()
    source.triple = processor.triple
    for name, (emit, arguments) in emitters.items():
        function = ir.Function(source, ir.FunctionType(ir.VoidType(), [I64] * arguments), name)
        function.attributes.add("nounwind")
        builder = ir.IRBuilder(function.append_basic_block())
        emit(builder, *function.args)
        builder.ret_void()
    machine, module = processor.machine(), binding.parse_assembly(str(source))
    module.data_layout = str(machine.target_data)
    module.verify()
    passes = binding.create_new_module_pass_manager()
    for name in _PASSES:
        getattr(passes, f"add_{name}_pass")()
    passes.run(module, binding.create_pass_builder(machine, binding.create_pipeline_tuning_options()))
    return bytes(machine.emit_object(module))


@functools.cache
def load(processor: Processor, layout: Layout) -> Routines:
    path = numba_cache.path_for(f"quantized-{target.NAME}", numba_cache.sources_of(__name__), (processor, layout))
    what = f"the cpu kernels for {layout.bits}-bit weights in groups of {layout.group}"
    return numba_cache.read_or_build(path, what, lambda: compile_object(processor, layout), Routines)
