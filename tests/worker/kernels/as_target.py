"""Run as a module with `NAME ARGS`, this runs pytest with another instruction set's widths and tile shapes.

The code is still compiled for this host: LLVM splits a vector that is wider than its registers.
"""

import sys
from unittest import mock

import pytest
from numba import config

# What the machine is called, and its features.
TARGETS = {"avx2": ("x86_64", "+avx2,+fma,+f16c"), "avx512": ("x86_64", "+avx512f"), "neon": ("aarch64", "+neon")}

if __name__ == "__main__":
    _, name, *arguments = sys.argv
    machine, features = TARGETS[name]
    with mock.patch("platform.machine", return_value=machine), mock.patch.object(config, "CPU_FEATURES", features):
        from tercet_worker.kernels.cpu import target
    assert name == target.NAME
    sys.exit(pytest.main(arguments))
