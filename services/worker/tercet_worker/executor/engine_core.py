"""The engine's loop. Every rank of the first stage runs a whole engine, and all get rank 0's input, so they stay equal.

That input goes over sockets rather than a collective, so an idle rank sleeps in the kernel, with no timeout.
"""

import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from typing import NoReturn

from tercet.model.block_hashes import short_hash
from tercet_worker.config import LoraWeights
from tercet_worker.engine.engine import Engine
from tercet_worker.engine.messages import Request, RequestOutput
from tercet_worker.executor import ipc
from tercet_worker.executor.block_copies import BlockCopies
from tercet_worker.executor.channel import FOREVER, Channel, pack
from tercet_worker.structured_output.base import Guide, GuideError
from tercet_worker.structured_output.guidance import GuideCompiler

_COMPILING_POLL_S = 0.001
_IDLE_STEP_S = 0.5
"""An idle engine sends an empty output this often, so that silence always means that it is stuck."""


class EngineCore:
    def __init__(
        self, engine: Engine, compiler: GuideCompiler, copies: BlockCopies, ping_stages: Callable[[], None] | None
    ) -> None:
        self._copies = copies
        self._engine, self._compiler, self._ping_stages = engine, compiler, ping_stages
        self._compiling: dict[int, tuple[Request, Future[Guide]]] = {}  # requests that wait for their guides, by id
        self._adapters: dict[str, LoraWeights] = {}  # by digest

    def run_driver(self, client: Channel, followers: list[Channel]) -> NoReturn:
        """Rank 0's loop. `client` is the gRPC process."""
        engine, outputs = self._engine, list[RequestOutput]()
        cache, loads = engine.scheduler.kv_cache_manager, engine.scheduler.loads
        while True:
            wait_s = (
                0 if not (engine.idle or engine.is_blocked) else _COMPILING_POLL_S if self._compiling else _IDLE_STEP_S
            )
            inputs = client.receive(wait_s)
            now = engine.scheduler.now = time.monotonic()
            self._handle_inputs(inputs)
            compiled = {request.id: _error(guide) for request, guide in self._compiling.values() if guide.done()}
            self._add_compiled(compiled)
            if (ping := wait_s == _IDLE_STEP_S and not inputs) and self._ping_stages:
                self._ping_stages()
            if followers:
                _broadcast(ipc.StepBroadcast(inputs, compiled, _checksum(outputs), ping, now), followers)
            started, outputs = time.monotonic(), engine.step()
            timing = engine.num_rows, time.monotonic() - started
            added, removed = ([*map(short_hash, hashes)] for hashes in cache.take_events())
            offers = cache.offers or ()
            client.send(ipc.EngineOutput(outputs, engine.stats, added, removed, offers, *loads.take_events(), *timing))
            if offers:
                cache.offers = []

    def run_follower(self, driver: Channel) -> NoReturn:
        outputs: list[RequestOutput] = []
        while True:
            for step in driver.receive(FOREVER):
                if step.ping:
                    if self._ping_stages:
                        self._ping_stages()
                    driver.send(None)
                if step.last_checksum != _checksum(outputs):
                    raise RuntimeError("This rank's tokens differ from rank 0's.")
                self._engine.scheduler.now = step.now
                self._handle_inputs(step.inputs)
                self._add_compiled(step.compiled)
                outputs = self._engine.step()
                self._engine.scheduler.loads.take_events()

    def _handle_inputs(self, inputs: list[ipc.EngineInput]) -> None:
        for new_requests, aborts, adapters, copies, ended_loads in inputs:
            for copy in copies:
                self._copies.run(copy)
            for ended in ended_loads:
                self._engine.scheduler.end_load(*ended)
            for digest, adapter in adapters:
                if adapter:
                    self._adapters[digest] = adapter
                else:
                    del self._adapters[digest]  # the requests that use it keep it alive
            for request, spec, digest in new_requests:
                if digest:
                    request = replace(request, adapter=self._adapters[digest])
                if spec:
                    self._compiling[request.id] = request, self._compiler.submit(spec, request.output_token_ids)
                else:
                    self._engine.add(request)
            for request_id in aborts:
                self._engine.abort(request_id)
                if request_id in self._compiling:
                    self._compiling.pop(request_id)[1].cancel()

    def _add_compiled(self, compiled: dict[int, str | None]) -> None:
        """Given rank 0's results, a follower waits for its own copy of each guide, and raises if that fails."""
        for request_id, error in compiled.items():
            request, guide = self._compiling.pop(request_id)
            if error is None:
                self._engine.add(replace(request, guide=guide.result()))
            else:
                guide.cancel()
                self._engine.reject(request_id, error)


def _error(guide: Future[Guide]) -> str | None:
    if (failure := guide.exception()) is None:
        return None
    return str(failure) if isinstance(failure, GuideError) else "the grammar failed"


def _broadcast(step: ipc.StepBroadcast, followers: list[Channel]) -> None:
    packed = pack(step)
    for follower in followers:
        follower.send_packed(packed)
        if step.ping:
            follower.receive(FOREVER)


def _checksum(outputs: list[RequestOutput]) -> int:
    # Only integers hash alike in every process.
    return hash(tuple((output.id, output.finish_reason is None, *output.token_ids) for output in outputs))
