"""An engine process that computes nothing: each step gives every sequence a token, and takes a fixed time.

A sequence that finds the engine idle gets its first token at once, so all of that wait is the front end's. New
sequences have their first step to themselves, as in a prefill, so that thousands can arrive quickly.
"""

import contextlib
import random
import signal
import sys
import time
from collections import deque
from typing import Any

from tercet_worker.engine.messages import EngineStats, FinishReason, Request, RequestOutput
from tercet_worker.engine.scheduler import SchedulerConfig
from tercet_worker.executor import ipc
from tercet_worker.executor.channel import FOREVER, Channel

_CONFIG: dict[str, Any] = {"context_len": 8192, "max_num_batched_tokens": 8192, "num_pages": 8192}
_IDLE_STEP_S = 0.25


class Replay:
    def __init__(self, config: SchedulerConfig) -> None:
        self._config = config
        self._tokens = random.Random(0).choices(range(1000, 30000), k=4099)
        self.running: dict[int, Request] = {}
        self._made: dict[int, int] = {}
        self._new: dict[int, Request] = {}
        self._blocks: deque[int] = deque()
        self._generated = 0

    def handle(self, message: ipc.EngineInput) -> None:
        for request in (new.request for new in message.new_requests):
            self.running[request.id] = self._new[request.id] = request
            self._made[request.id] = len(request.output_token_ids)
        for request_id in message.aborts:
            self._end(request_id)

    def step(self) -> ipc.EngineOutput:
        """As in a real engine, sequences fill cache blocks, which push old ones out."""
        batch, outputs, added = list((self._new or self.running).values()), [], []
        self._new.clear()
        for request in batch:
            made = self._made[request.id] = self._made[request.id] + 1
            token_ids = [self._tokens[(request.seed + made) % len(self._tokens)]]
            if (len(request.prompt_token_ids) + request.id + made) % self._config.block_size == 0:
                added.append(random.getrandbits(64))
            if finish := FinishReason.LENGTH if made >= request.sampling.max_tokens else None:
                self._end(request.id)
            outputs.append(
                RequestOutput(request.id, token_ids, finish_reason=finish, queued_s=1e-6 if made == 1 else 0.0)
            )
        self._blocks += added
        removed = [self._blocks.popleft() for _ in range(len(self._blocks) - self._config.num_pages)]
        self._generated += len(outputs)
        return ipc.EngineOutput(
            outputs, EngineStats(len(self.running), generated_tokens=self._generated), added, removed
        )

    def _end(self, request_id: int) -> None:
        self.running.pop(request_id, None)
        self._new.pop(request_id, None)
        self._made.pop(request_id, None)


def serve(client: Channel, step_s: float) -> None:
    [(init, _)] = client.receive(FOREVER)
    config = SchedulerConfig(max_num_seqs=init.config.max_num_seqs, block_size=init.config.block_size, **_CONFIG)
    client.send(ipc.EngineReady(config, 1, "replay", "replay", {}, ()))
    replay = Replay(config)
    while True:
        for message in client.receive(0 if replay.running else _IDLE_STEP_S):
            replay.handle(message)
        due = time.monotonic() + step_s
        client.send(replay.step())
        if replay.running:
            time.sleep(max(0, due - time.monotonic()))


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    with contextlib.suppress(ConnectionError, EOFError):  # its worker has gone
        serve(Channel(int(sys.argv[2])), float(sys.argv[1]) / 1000)
