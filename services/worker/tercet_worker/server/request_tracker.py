"""Shares one engine among streams and calls: numbers their requests, and routes each output to its owner."""

import itertools
from collections.abc import Callable, Iterable, Sequence

from tercet_worker.engine.messages import RequestOutput
from tercet_worker.executor import ipc
from tercet_worker.executor.engine_client import EngineClient


class RequestTracker:
    def __init__(self, engine: EngineClient, on_end: Callable[[int], None] = lambda _: None) -> None:
        self._engine, self._ids, self._on_end = engine, itertools.count(), on_end
        self._listeners: dict[int, Callable[[RequestOutput], None]] = {}

    def register(self, listener: Callable[[RequestOutput], None]) -> int:
        """The id for a request, which must then be sent or aborted."""
        self._listeners[request_id := next(self._ids)] = listener
        return request_id

    def send(self, new_requests: Sequence[ipc.NewRequest] = (), aborts: Iterable[int] = ()) -> None:
        """A request that has finished needs no abort, and one is harmless."""
        live = [request_id for request_id in aborts if self._listeners.pop(request_id, None)]
        for request_id in live:
            self._on_end(request_id)
        if new_requests or live:
            self._engine.send(ipc.EngineInput(new_requests, live))

    def route(self, outputs: list[RequestOutput]) -> None:
        for output in outputs:
            find = self._listeners.pop if output.finish_reason else self._listeners.get
            if listener := find(output.id, None):
                listener(output)
            if output.finish_reason:
                self._on_end(output.id)
