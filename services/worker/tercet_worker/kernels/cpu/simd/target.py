"""The instruction set that Numba compiles for, and the tile shapes that fill its vector registers."""

import platform
from typing import NamedTuple

from llvmlite import binding
from numba import config


class Target(NamedTuple):
    name: str
    lanes: int  # float32 values in a vector
    panel_vectors: int  # a linear tile is this many vectors wide (an even number)...
    linear_rows: int  # ...and up to this many rows high
    attention_vectors: int
    attention_rows: int


def _detect() -> Target:
    if platform.machine().lower() in ("arm64", "aarch64"):
        return Target("neon", 4, 4, 5, 4, 5)
    features = set((config.CPU_FEATURES or binding.get_host_cpu_features().flatten()).split(","))
    if "+avx512f" in features:
        return Target("avx512", 16, 2, 12, 4, 6)
    if {"+avx2", "+fma", "+f16c"} <= features:
        return Target("avx2", 8, 2, 6, 4, 3)
    raise ImportError("the cpu kernels need a processor with AVX2, AVX-512 or NEON")


NAME, LANES, PANEL_VECTORS, LINEAR_ROWS, ATTENTION_VECTORS, ATTENTION_ROWS = _detect()
PANEL = PANEL_VECTORS * LANES
"""Output columns whose weights are stored together."""
LINEAR_UNROLL = 4 if NAME == "avx2" else 1
"""A step of the others' tiles has twice the arithmetic, so a loop's own instructions matter less."""
ATTENTION_WIDTH = ATTENTION_VECTORS * LANES
STRIP = 16
"""A block of the cache holds a whole number of strips of this many tokens."""
QUANTIZED_PANEL = 4 * LANES
PACKED_ROWS = 8
"""Up to so many rows read quantized weights as they are packed. More share the work of unpacking them."""
STATISTICS_BYTES = 12
"""What is kept beside each group of rounded activations."""
STREAMING = (config.CPU_NAME or binding.get_host_cpu_name()).startswith("znver")
"""On Zen, streaming weights that are read once past the caches is as fast as keeping them, and leaves Python's own
working set cached between steps."""
