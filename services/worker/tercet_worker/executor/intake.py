"""Takes orders to an engine, holding each guided request back while its grammar compiles."""

from concurrent.futures import Future
from dataclasses import replace

from tercet_worker.config import LoraWeights
from tercet_worker.engine.engine import Engine
from tercet_worker.engine.messages import GuideError, Request
from tercet_worker.executor import ipc
from tercet_worker.executor.guides import GuideMaker


class Intake:
    def __init__(self, engine: Engine, guides: GuideMaker) -> None:
        self._engine, self._guides = engine, guides
        self._held: dict[int, Future[Request]] = {}
        self._adapters: dict[str, LoraWeights] = {}

    @property
    def compiling(self) -> bool:
        return bool(self._held)

    def take(self, orders: list[ipc.Orders]) -> None:
        for starts, aborts, adapters in orders:
            for digest, adapter in adapters:
                if adapter:
                    self._adapters[digest] = adapter
                else:
                    del self._adapters[digest]  # the requests that use it keep it alive
            for request, guide, digest in starts:
                if digest:
                    request = replace(request, adapter=self._adapters[digest])
                if guide:
                    self._held[request.id] = self._guides.attach(request, guide)
                else:
                    self._engine.add(request)
            for request_id in aborts:
                self._engine.abort(request_id)
                if abandoned := self._held.pop(request_id, None):
                    abandoned.cancel()

    def verdicts(self) -> list[ipc.Verdict]:
        """On the grammars that have finished compiling in this process."""
        return [ipc.Verdict(request_id, _refusal(future)) for request_id, future in self._held.items() if future.done()]

    def release(self, verdicts: list[ipc.Verdict]) -> None:
        """Given another rank's verdicts, this waits for its own copy of each grammar, and raises if that fails."""
        for request_id, refusal in verdicts:
            future = self._held.pop(request_id)
            if refusal is None:
                self._engine.add(future.result())
            else:
                future.cancel()
                self._engine.refuse(request_id, refusal)


def _refusal(future: Future[Request]) -> str | None:
    if (failure := future.exception()) is None:
        return None
    return str(failure) if isinstance(failure, GuideError) else "the grammar failed"
