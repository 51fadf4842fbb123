"""Feeds the inputs of `Pool` calls to the engine, a few steps' worth at a time, so that a large call lets others by."""

import asyncio
from collections import Counter
from functools import partial

from tercet.runtime.errors import RequestError
from tercet.v1 import worker_pb2 as pb
from tercet_worker.engine.messages import RequestOutput
from tercet_worker.executor import ipc
from tercet_worker.server import translate
from tercet_worker.server.request_tracker import RequestTracker

_STEPS_AHEAD = 4


class PoolingHandler:
    """The engine is fair between tenants. A tenant's calls share one window, so a new one waits for no more than
    that however many large ones came before it."""

    def __init__(self, tracker: RequestTracker, step_tokens: int) -> None:
        self.num_pending = 0  # inputs that the engine has not been given yet
        self._tracker, self._window = tracker, _STEPS_AHEAD * step_tokens
        self._calls: Counter[str] = Counter()  # by tenant

    async def run(self, call: pb.PoolRequest) -> pb.PoolResponse:
        outputs, finished = [b""] * len(call.inputs), asyncio.Queue[tuple[int, RequestOutput]]()
        live: dict[int, int] = {}  # the engine's ids, by the inputs' indices
        tenant, started, tokens, queued_s = call.share.tenant, 0, 0, 0.0

        def receive(index: int, output: RequestOutput) -> None:
            finished.put_nowait((index, output))

        self.num_pending += len(outputs)
        self._calls[tenant] += 1
        try:
            while live or started < len(outputs):
                new_requests = []
                while started < len(outputs) and tokens < self._window / self._calls[tenant] and finished.empty():
                    live[started] = self._tracker.register(partial(receive, started))
                    request = translate.to_pooling_request(call, call.inputs[started], live[started])
                    new_requests.append(ipc.NewRequest(request))
                    tokens += len(call.inputs[started].token_ids)
                    started, self.num_pending = started + 1, self.num_pending - 1
                self._tracker.send(new_requests)
                index, output = await finished.get()
                if output.error:
                    raise RequestError(f"Pooling failed for input {index}: {output.error}.")
                outputs[index], tokens = output.pooled, tokens - len(call.inputs[index].token_ids)
                queued_s = output.queued_s if index == 0 else queued_s
                del live[index]
        finally:
            self.num_pending -= len(outputs) - started
            self._calls -= Counter([tenant])
            self._tracker.send(aborts=live.values())
        return pb.PoolResponse(outputs=outputs, queued_s=queued_s)
