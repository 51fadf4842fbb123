"""Compiles the routines for one layout, keeps them between starts, and loads them."""

import contextlib
import ctypes
import functools
import sys
from collections.abc import Callable
from pathlib import Path

from llvmlite import binding, ir
from numba.core.registry import cpu_target

from tercet_worker.kernels.cpu import numba_cache
from tercet_worker.kernels.cpu.quantized import packing, panel, rounding, tiles
from tercet_worker.kernels.cpu.quantized.instructions import Processor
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


@functools.cache
def host() -> Processor:
    """The processor that Numba compiles for."""
    triple, name, features = cpu_target.target_context.codegen().magic_tuple()
    if not triple.startswith("x86_64") and _has_arm_dot_product():
        features = ",".join(filter(None, (features, "+dotprod")))
    return Processor(triple, name, features)


def _has_arm_dot_product() -> bool:
    """LLVM does not list it among a host's features."""
    with contextlib.suppress(OSError):
        return "asimddp" in Path("/proc/cpuinfo").read_text().split()
    return sys.platform == "darwin"


def _machine(processor: Processor) -> binding.TargetMachine:
    kind = binding.Target.from_triple(processor.triple)
    return kind.create_target_machine(processor.name, processor.features, opt=2, reloc="pic", codemodel="small")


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
    machine, module = _machine(processor), binding.parse_assembly(str(source))
    module.data_layout = str(machine.target_data)
    module.verify()
    passes = binding.create_new_module_pass_manager()
    for name in _PASSES:
        getattr(passes, f"add_{name}_pass")()
    passes.run(module, binding.create_pass_builder(machine, binding.create_pipeline_tuning_options()))
    return bytes(machine.emit_object(module))


class Routines:
    """Loaded machine code, whose addresses are good for as long as this lives."""

    def __init__(self, code: bytes) -> None:
        # The code reaches its constants by short offsets, and only llvmlite's memory manager keeps the two together.
        self._engine = binding.create_mcjit_compiler(binding.parse_assembly(""), _machine(host()), use_lmm=True)
        self._engine.add_object_file(binding.ObjectFileRef.from_data(code))
        self._engine.finalize_object()

    def address(self, name: str) -> int:
        return int(self._engine.get_function_address(name))

    def function(self, name: str, arguments: int) -> Callable[..., None]:
        return ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * arguments)(self.address(name))


@functools.cache
def load(processor: Processor, layout: Layout) -> Routines:
    here = Path(__file__).parent
    sources = [*here.glob("*.py"), *(here.parent / "simd").glob("*.py")]
    path = numba_cache.path_for(f"quantized-{target.NAME}", sources, (processor, layout))
    what = f"the cpu kernels for {layout.bits}-bit weights in groups of {layout.group}"
    return numba_cache.read_or_build(path, what, lambda: compile_object(processor, layout), Routines)
