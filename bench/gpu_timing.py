"""What the GPU scripts share: timing work on the card."""

import statistics
import time
from collections.abc import Callable

import torch


def seconds(work: Callable[[], object], rounds: int = 1) -> float:
    timings = []
    for _ in range(rounds):
        torch.cuda.synchronize()
        started = time.perf_counter()
        work()
        torch.cuda.synchronize()
        timings.append(time.perf_counter() - started)
    return statistics.median(timings)


def graph_seconds(work: Callable[[], object]) -> float:
    """Replayed as a CUDA graph, so that Python's part does not count. It must have run once already."""
    graph, edges = torch.cuda.CUDAGraph(), [torch.cuda.Event(enable_timing=True) for _ in range(4)]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        try:
            work()
        finally:
            graph.capture_end()
        for edge in edges:
            graph.replay()
            edge.record()
    torch.cuda.synchronize()
    return float(statistics.median(map(torch.cuda.Event.elapsed_time, edges, edges[1:]))) / 1000
