"""Turns LLVM modules into object files for a processor, and loads those."""

import contextlib
import ctypes
import functools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from llvmlite import binding
from numba.core.registry import cpu_target

from tercet_worker.kernels.cpu.simd.target import LANES


class Processor(NamedTuple):
    """As LLVM names it."""

    triple: str
    name: str
    features: str

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @property
    def family(self) -> str | None:
        """The instructions that handle a whole vector of bytes, if it has any."""
        if self.triple.startswith("x86_64"):
            family, feature = ("avx2", "avx2") if LANES == 8 else ("avx512", "avx512bw")
            return family if LANES > 4 and self.has(feature) else None
        return "neon" if LANES == 4 else None

    def machine(self, optimization: int = 2) -> binding.TargetMachine:
        kind = binding.Target.from_triple(self.triple)
        return kind.create_target_machine(self.name, self.features, opt=optimization, reloc="pic", codemodel="small")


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


class Routines:
    """Loaded machine code, whose addresses are good for as long as this lives."""

    def __init__(self, code: bytes) -> None:
        # The code reaches its constants by short offsets, and only llvmlite's memory manager keeps the two together.
        machine = host().machine()
        self._engine = binding.create_mcjit_compiler(binding.parse_assembly(""), machine, use_lmm=True)
        self._engine.add_object_file(binding.ObjectFileRef.from_data(code))
        self._engine.finalize_object()

    def address(self, name: str) -> int:
        return int(self._engine.get_function_address(name))

    def function(self, name: str, arguments: int) -> Callable[..., None]:
        """It takes int64 arguments, and runs without the GIL."""
        return ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * arguments)(self.address(name))
