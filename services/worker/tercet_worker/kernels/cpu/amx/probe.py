"""Runs a tile routine once in a process of its own, since an instruction that faults would end the worker.

That process runs this file as a script, and imports so little that it takes a fraction of a second.
"""

import ctypes
import mmap
import os
import pickle
import resource
import signal
import subprocess
import sys
from collections.abc import Sequence

from llvmlite import binding

ROUTINE = "multiply"
_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA = 158, 0x1023, 18
_BUFFER_BYTES = 1 << 20
_TIMEOUT_S = 60


def request_tiles() -> str | None:
    """Ask Linux on x86-64 for the tile registers, for all of this process's threads. Returns any reason to refuse."""
    arguments = map(ctypes.c_long, (_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA))
    return os.strerror(ctypes.get_errno()) if ctypes.CDLL(None, use_errno=True).syscall(*arguments) else None


def run(code: bytes, arguments: Sequence[int | None]) -> None:
    """Raise an error unless an object file's `ROUTINE` returns. None stands for the address of some zeros."""
    job = pickle.dumps((code, tuple(arguments)))
    done = subprocess.run([sys.executable, __file__], input=job, capture_output=True, timeout=_TIMEOUT_S, check=False)
    if done.returncode:
        cause = signal.strsignal(-done.returncode) if done.returncode < 0 else done.stderr.decode(errors="replace")
        raise ChildProcessError(cause)


def _main() -> None:
    code, arguments = pickle.load(sys.stdin.buffer)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    request_tiles()  # if it is refused, the routine faults
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    machine = binding.Target.from_default_triple().create_target_machine()
    engine = binding.create_mcjit_compiler(binding.parse_assembly(""), machine)
    engine.add_object_file(binding.ObjectFileRef.from_data(code))
    engine.finalize_object()
    zeros = ctypes.c_char.from_buffer(mmap.mmap(-1, _BUFFER_BYTES))
    routine = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(arguments))(engine.get_function_address(ROUTINE))
    routine(*(ctypes.addressof(zeros) if value is None else value for value in arguments))


if __name__ == "__main__":
    _main()
