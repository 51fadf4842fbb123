"""Python's cost a step with 256 running sequences, overlapped as on a GPU. No model runs."""

import random
import statistics
import time
from collections.abc import Iterator

import torch

from harness import row
from tercet_worker.engine.input_batch import InputBatch
from tercet_worker.engine.messages import Request, SamplingParams
from tercet_worker.engine.sampling.sampler import SamplerOutput
from tercet_worker.engine.scheduler import Scheduler, SchedulerConfig
from tercet_worker.engine.sequence import Chunk
from tercet_worker.kernels.base import SamplingMetadata
from tercet_worker.kernels.reference import ReferenceKernels

_SEQUENCES, _STEPS, _BLOCK_SIZE = 256, 1000, 32


class _NoSampling(ReferenceKernels):
    def sample(self, logits: torch.Tensor, metadata: list[SamplingMetadata]) -> torch.Tensor:
        return torch.ones(len(metadata), dtype=torch.int64)


def steps() -> Iterator[tuple[float, float, float]]:
    scheduler = Scheduler(SchedulerConfig(4096, 32768, _BLOCK_SIZE, _SEQUENCES, 1 << 20))
    kernels, logits = _NoSampling(torch.device("cpu"), torch.float32), torch.zeros(_SEQUENCES, 8)
    for number in range(_SEQUENCES):
        prompt = random.choices(range(30000), k=random.randint(500, 1500))
        scheduler.add(Request(number, prompt, SamplingParams(2 * _STEPS, temperature=1, top_k=40), seed=number))
    sampled, last, plan = None, list[Chunk](), scheduler.config.cache_plan
    for _ in range(_STEPS):
        started = time.perf_counter()
        InputBatch(chunks := scheduler.schedule(), plan).upload(kernels, sampled)
        prepared = time.perf_counter()
        scheduler.update_from_output(last, sampled.results() if sampled else [])
        updated = time.perf_counter()
        sampled, last = SamplerOutput(kernels, logits, [chunk.sequence for chunk in chunks]), chunks
        yield prepared - started, updated - prepared, time.perf_counter() - updated


def main() -> None:
    torch.set_num_threads(1)
    print(row(["schedule, inputs ms", "update ms", "sampling ms"]))
    print(row([f"{1000 * statistics.median(column):.2f}" for column in zip(*steps(), strict=True)]))


if __name__ == "__main__":
    main()
