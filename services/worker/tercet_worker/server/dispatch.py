"""Shares one engine among streams and calls: numbers their requests, and hands each its own updates."""

import itertools
import time
from collections.abc import Callable, Iterable, Sequence

from tercet_worker.engine.messages import EngineStats, RequestOutput
from tercet_worker.executor import ipc
from tercet_worker.executor.engine_client import EngineClient


class Dispatch:
    def __init__(self, engine: EngineClient) -> None:
        self.load, self.last_step = EngineStats(), time.monotonic()
        self._engine, self._ids = engine, itertools.count()
        self._listeners: dict[int, Callable[[RequestOutput], None]] = {}
        self.cached_blocks: set[int] = set()
        self.on_cache_change: Callable[[ipc.Step], None] = lambda _: None
        engine.on_step = self._on_step

    def register(self, listener: Callable[[RequestOutput], None]) -> int:
        """The id for a request, which must then be started or aborted."""
        self._listeners[request_id := next(self._ids)] = listener
        return request_id

    def send(self, starts: Sequence[ipc.Start] = (), aborts: Iterable[int] = ()) -> None:
        """A request that has finished needs no abort, and one is harmless."""
        live = [request_id for request_id in aborts if self._listeners.pop(request_id, None)]
        if starts or live:
            self._engine.send(ipc.Orders(starts, live))

    def _on_step(self, step: ipc.Step) -> None:
        self.load, self.last_step = step.load, time.monotonic()
        if step.blocks_added or step.blocks_removed:
            self.cached_blocks.difference_update(step.blocks_removed)
            self.cached_blocks.update(step.blocks_added)
            self.on_cache_change(step)
        for update in step.updates:
            find = self._listeners.pop if update.finish_reason else self._listeners.get
            if listener := find(update.id, None):
                listener(update)
