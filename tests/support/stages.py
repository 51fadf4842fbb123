"""The stages of a pipeline as threads of one process."""

import contextlib
import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from queue import Queue
from threading import Barrier
from unittest.mock import patch

import torch

from tercet_worker.distributed.group import ParallelGroup
from tercet_worker.distributed.ring import Ring
from tercet_worker.distributed.stage import Stage
from tercet_worker.engine.engine import Engine
from tercet_worker.engine.messages import Request, SamplingParams
from tercet_worker.loading import sizing
from tercet_worker.loading.loader import load, load_later_stage
from tests.support.families import VOCAB_SIZE
from tests.support.models import DEVICE, run

PROMPT = torch.randint(VOCAB_SIZE, (70,), generator=torch.Generator().manual_seed(0)).tolist()


class ThreadRing(Ring):
    def __init__(self, stage, inboxes, shared, barrier):
        self._stage, self._device = stage, DEVICE
        self.inbox, self._outbox = inboxes[stage], inboxes[(stage + 1) % len(inboxes)]
        self._shared, self._barrier = shared, barrier

    def gather(self, value):
        self._shared[self._stage] = json.dumps(value)
        self._barrier.wait()
        values = list(map(json.loads, self._shared))
        self._barrier.wait()
        return values

    def send_tensor(self, tensor):
        self._outbox.put(tensor.clone())

    def receive_tensor(self, out):
        if (tensor := self.inbox.get(timeout=300)) is None:
            raise EOFError
        return out.copy_(tensor)


@dataclass(frozen=True)
class ThreadStage(ParallelGroup):
    def all_reduce_min(self, value, device):
        return min(self.ring.gather(value))


@contextlib.contextmanager
def open_pipeline(config, count):
    inboxes, shared, barrier = [Queue() for _ in range(count)], [None] * count, Barrier(count, timeout=300)
    first, *later = [
        ThreadStage(0, 1, stage=Stage(index, count), ring=ThreadRing(index, inboxes, shared, barrier))
        for index in range(count)
    ]

    def follow(group):
        try:
            load_later_stage(config, group)()
        except EOFError:
            pass
        finally:
            inboxes[0].put(None)

    with ThreadPoolExecutor(count) as threads:
        for group in later:
            threads.submit(follow, group)
        try:
            yield load(config, first)
        finally:
            barrier.abort()
            for inbox in inboxes:
                inbox.put(None)


def answers(engine):
    """Together and in chunks, and then from the prefix cache."""
    sampling = SamplingParams(max_tokens=20, temperature=0.8, logprobs=2)
    requests = [Request(n, PROMPT[n : n + length], sampling, seed=n) for n, length in enumerate([70, 9, 14])]
    return run(engine, *requests) + run(engine, requests[0])


def profiling_each_stage():
    """As a GPU's do before they are connected, whatever the device and however the cache is sized."""
    choose = sizing.scheduler_config

    def profile(config, model, *rest):
        Engine(model, limits := choose(config, model, *rest), enforce_eager=True).profile_run()
        return limits

    return patch.object(sizing, "scheduler_config", profile)
