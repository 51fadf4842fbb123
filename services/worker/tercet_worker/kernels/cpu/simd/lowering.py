"""Has Numba stop at LLVM code.

It would optimize each kernel and turn it into machine code, and do both again within every kernel that calls it. Only
whole operations are ever run, and `compiler` does that work once for each.
"""

from typing import Any

from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler


class _Library(JITCodeLibrary):  # type: ignore[misc]
    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


def _no_executable(*_: Any) -> Any:
    """Numba knows a compiled function by its entry point, which must be a built-in function unlike any other."""
    return object().__sizeof__


class LoweringPipeline(Compiler):  # type: ignore[misc]
    def __init__(self, typing_context: Any, target_context: Any, _: Any, *arguments: Any) -> None:
        library = _Library(target_context.codegen(), "kernel")
        super().__init__(typing_context, target_context.subtarget(get_executable=_no_executable), library, *arguments)
