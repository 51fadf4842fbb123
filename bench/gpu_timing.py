"""What the GPU scripts share: timing work on the card."""

import os
import statistics
import time
from collections.abc import Callable

import torch


def device() -> torch.device:
    """The CPU stands in for the card under Triton's interpreter, so that the scripts can be rehearsed."""
    return torch.device("cpu") if os.environ.get("TRITON_INTERPRET") == "1" else torch.device("cuda", 0)


def synchronize() -> None:
    if device().type == "cuda":
        torch.cuda.synchronize()


def seconds(work: Callable[[], object], rounds: int = 1) -> float:
    timings = []
    for _ in range(rounds):
        synchronize()
        started = time.perf_counter()
        work()
        synchronize()
        timings.append(time.perf_counter() - started)
    return statistics.median(timings)


def graph_seconds(work: Callable[[], object]) -> float:
    """Replayed as a CUDA graph, so that Python's part does not count. It must have run once already."""
    if device().type == "cpu":
        return seconds(work)
    graph, edges = torch.cuda.CUDAGraph(), [torch.cuda.Event(enable_timing=True) for _ in range(6)]
    free, total = torch.cuda.mem_get_info()
    if free < total / 2:  # earlier graphs' memory stays reserved, and cannot be given back during a capture
        torch.cuda.empty_cache()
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
