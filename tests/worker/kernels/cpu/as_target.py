"""Runs a module with another instruction set's widths and tile shapes.

The code is still compiled for this host: LLVM splits a vector that is wider than its registers.
"""

import os
import runpy
import subprocess
import sys
from unittest import mock

from numba import config

# What the machine is called, and its features.
TARGETS = {"avx2": ("x86_64", "+avx2,+fma,+f16c"), "avx512": ("x86_64", "+avx512f"), "neon": ("aarch64", "+neon")}


def run_as(name, module, *arguments):
    from tercet_worker.kernels.cpu.simd import target

    environment = dict(os.environ)
    if name != target.NAME:
        environment["NUMBA_OPT"] = "0"  # unoptimized code is several times quicker to compile
    if name == "avx2" and target.NAME == "avx512":  # this host can run the very instructions
        environment |= {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": TARGETS[name][1]}
    command = [sys.executable, "-m", __name__, name, module, *arguments]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]


if __name__ == "__main__":
    _, name, *sys.argv = sys.argv
    machine, features = TARGETS[name]
    with mock.patch("platform.machine", return_value=machine), mock.patch.object(config, "CPU_FEATURES", features):
        from tercet_worker.kernels.cpu.simd import target
    assert name == target.NAME
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
