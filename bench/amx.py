"""Times the linear layers of SmolLM2-1.7B on AMX tiles against the vector kernels, with random weights.

Rates are tokens a second through the linear layers alone. The integer tiles are used for every row count above 8 here,
whatever a worker's own timing would choose.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial

import torch

from tercet.runtime import resources
from tercet_worker.kernels.cpu.amx import instructions
from tercet_worker.kernels.cpu.amx.backend import AmxKernels, check_bfloat16
from tercet_worker.kernels.cpu.backend import CpuKernels
from tercet_worker.kernels.quantized_weight import Groups, QuantizedWeight, Weight

SHAPES = (6144, 2048), (2048, 2048), (16384, 2048), (2048, 8192)
MODEL_LAYERS = 24


class AlwaysTiles(AmxKernels):
    def _is_faster(self, *_: object) -> bool:
        return True


def quantized(bits: int, group: int, rows: int, columns: int) -> Weight:
    codes, scales = torch.randint(1 << bits, (rows, columns), dtype=torch.uint8), torch.rand(rows, columns // group)
    return QuantizedWeight(codes, bits, (Groups(scales.half(), group),), zero_point=1 << bits - 1)


FORMATS: dict[str, Callable[[int, int], Weight]] = {
    "bfloat16": lambda rows, columns: torch.randn(rows, columns).bfloat16(),
    **{
        f"int{bits} by {group}": partial(quantized, bits, group)
        for bits, group in ((4, 32), (4, 128), (6, 16), (8, 32))
    },
}


def timer(kernels: CpuKernels, weights: list[Weight], layers: int) -> Callable[[int], float]:
    matrices = [kernels.matrix(weight) for weight in weights * layers]

    def seconds(rows: int) -> float:
        inputs = {depth: torch.randn(rows, depth) for _, depth in SHAPES}
        start = time.perf_counter()
        for matrix in matrices:
            kernels.linear(inputs[matrix.in_features], matrix)
        return (time.perf_counter() - start) * MODEL_LAYERS / layers

    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=resources.cores())
    parser.add_argument("--layers", type=int, default=12, help="enough that the weights do not fit in the caches")
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 8, 16, 96, 384])
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if problem := instructions.why_unavailable() or check_bfloat16():
        raise SystemExit(f"Cannot time AMX tiles: {problem}.")
    torch.set_num_threads(1)
    print("| Weights | Rows | Vectors | Tiles | Ratio |\n|---|---|---|---|---|")
    for name, make in FORMATS.items():
        weights = [make(*shape) for shape in SHAPES]
        with (
            closing(CpuKernels(torch.bfloat16, args.threads)) as vectors,
            closing(AlwaysTiles(torch.bfloat16, args.threads, for_bfloat16=True)) as tiles,
        ):
            timers = [timer(kernels, weights, args.layers) for kernels in (vectors, tiles)]
            for rows in args.rows:
                rounds = [[seconds(rows) for seconds in timers] for _ in range(args.rounds)]
                slow, fast = (rows / statistics.median(times) for times in zip(*rounds, strict=True))
                print(f"| {name} | {rows} | {slow:.1f} | {fast:.1f} | {fast / slow:.2f}x |", flush=True)


if __name__ == "__main__":
    main()
