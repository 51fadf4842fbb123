"""What this machine can do at best: how fast it reads memory, and multiplies float32 matrices."""

import time
from collections.abc import Callable

import numpy as np
import torch

from harness import row
from tercet_worker.kernels.cpu.memory import huge_pages

_BYTES, _SIDE = 1 << 30, 2048


def best_s(work: Callable[[], object]) -> float:
    times = []
    for _ in range(8):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return min(times)


def main() -> None:
    values, matrix = huge_pages(_BYTES).view(torch.float32).fill_(1), torch.rand(_SIDE, _SIDE)
    table, ones = values.view(-1, 4096).numpy(), np.ones(4096, np.float32)
    # torch and NumPy bring different libraries, and either may be the faster here.
    read_s = min(best_s(values.sum), best_s(lambda: table @ ones))
    product_s = min(best_s(lambda: matrix @ matrix), best_s(lambda: matrix.numpy() @ matrix.numpy()))
    print(row(["read, GB/s", "GFLOP/s"]))
    print(row([f"{_BYTES / read_s / 1e9:.1f}", f"{2 * _SIDE**3 / product_s / 1e9:.0f}"]))


if __name__ == "__main__":
    main()
