"""Which models are served, and where a request for one goes."""

import itertools
import random
import weakref
from collections.abc import Awaitable, Callable, Collection
from dataclasses import replace
from typing import TypeVar

from tercet.errors import NotFound, Unavailable, Unsupported, quoted
from tercet.lifecycle import first_of
from tercet.settings import GatewaySettings
from tercet.transport import Dialer
from tercet.v1.model_pb2 import TASK_GENERATE, ModelCard, Task
from tercet.v1.render_pb2 import EncodeRequest, EncodeResponse
from tercet.v1.worker_pb2 import Adapter
from tercet.vocabulary import Vocabulary
from tercet_gateway.fleet.backlog import Backlog
from tercet_gateway.fleet.discovery import Discovery
from tercet_gateway.fleet.model import Model, kind, task_name
from tercet_gateway.fleet.occupancy import Need, Seat
from tercet_gateway.fleet.render_link import RenderLink
from tercet_gateway.fleet.routing import Router
from tercet_gateway.fleet.worker_link import WorkerLink
from tercet_gateway.fleet.worker_stream import WorkerStream

_Reply = TypeVar("_Reply")
ANY_TASK = tuple(Task.values())


class Fleet:
    def __init__(self, settings: GatewaySettings) -> None:
        self._settings, self._has_workers = settings, bool(settings.workers)
        dial = Dialer(settings.grpc_token, settings.grpc_ca_file, settings.grpc_server_name).dial
        vocabularies = weakref.WeakValueDictionary[tuple[str, int], Vocabulary]()
        self._renders = Discovery(settings.render, lambda at, host: RenderLink(at, dial(at, host), vocabularies))
        self._workers = Discovery(
            settings.workers, lambda at, host: WorkerLink(at, dial(at, host), settings.worker_timeout, self._join)
        )
        self._connected: list[WorkerStream] = []  # retired ones too, while their requests finish
        self.backlogs: dict[str, Backlog[WorkerStream]] = {}  # by served name

    async def run(self) -> None:
        await first_of(self._renders.run(), self._workers.run())

    def cards(self) -> dict[str, ModelCard]:
        """By served name, with the shortest context that any live service allows."""
        seen = [(link.described.description.model, link.up) for link in self._renders.links.values() if link.described]
        seen += [(stream.info.model, not stream.broken) for stream in self._streams()]
        cards = {name: card for card, _ in seen for name in card.names}  # in the addresses' order, whatever is live
        for card in sorted((card for card, live in seen if live), key=lambda card: -card.context_len):
            cards |= dict.fromkeys(card.names, card)
        return cards

    def adapters(self) -> dict[str, tuple[str, Adapter]]:
        """By name, each with its base model's. A lost worker's stay known only while its model has no other."""
        streams = self._streams()
        live = {stream.info.model.names[0] for stream in streams if stream.accepting}
        return {
            adapter.name: (base, adapter)
            for stream in streams
            if (base := stream.info.model.names[0]) not in live or stream.accepting
            for adapter in stream.adapters
        }

    def healthy(self, name: str | None = None) -> bool:
        """Whether that model, or else any, can be served."""
        return any(self._pair(served, self._has_workers) for served in ([name] if name else self.cards()))

    def model(
        self, requested: str | None, tasks: Collection[Task.ValueType] = (TASK_GENERATE,), *, needs_worker: bool = True
    ) -> Model:
        """With none requested, the first that has one of the tasks."""
        if not (cards := self.cards()):
            raise Unavailable("No model is ready yet.")
        name = requested or next((name for name, card in cards.items() if card.task in tasks), next(iter(cards)))
        base, adapter = (name, None) if name in cards else self.adapters().get(name, (name, None))
        if base not in cards:
            served = ", ".join(cards)
            raise NotFound(f"No model named {quoted(name)} is served. The models are: {served}.", param="model")
        if (task := cards[base].task) not in tasks:
            raise Unsupported(f"{name} is served for the task {task_name(task)}, which this route does not take.")
        if model := self._pair(base, True) or self._pair(base, needs_worker):
            return replace(model, name=name, adapter=adapter.digest) if adapter else model
        raise Unavailable(f"{name} needs a render service and a worker with the same tokenizer, and has none ready.")

    async def encode(self, model: Model, request: EncodeRequest) -> EncodeResponse:
        request.tokenizer_fingerprint = model.description.model.tokenizer_fingerprint
        return await self.ask_render(model, lambda link: link.encode(request))

    async def ask_render(self, model: Model, ask: Callable[[RenderLink], Awaitable[_Reply]]) -> _Reply:
        """Tries the least busy render service first, and the others if it cannot answer."""
        links = [
            link
            for link in self._renders.links.values()
            if link.up and link.described and model.matches(link.described.description.model)
        ]
        failure = Unavailable(f"{model.name} has no render service ready.")
        for link in sorted(links, key=lambda link: (link.calls, random.random())):
            try:
                return await ask(link)
            except Unavailable as error:
                failure = error
        raise failure

    async def place(self, model: Model, need: Need) -> Seat[WorkerStream]:
        if (backlog := self.backlogs.get(model.served_name)) is None:
            router = Router(round_robin=self._settings.routing == "round-robin")
            backlog = self.backlogs[model.served_name] = Backlog(self._streams, router, self._settings.failover_timeout)
        return await backlog.place(need)

    def workers(self) -> list[WorkerStream]:
        return [stream for stream in self._streams() if stream.accepting]

    def connected(self) -> list[WorkerStream]:
        return [stream for stream in self._connected if not stream.broken]

    def waiting_sequences(self, name: str) -> int:
        """Admitted ones that are still in this gateway: with no worker yet, or behind their request's others."""
        workers = (worker for worker in self.connected() if worker.info.model.names[0] == name)
        held_back = sum(seat.held_back for worker in workers for seats in worker.seats.values() for seat in seats)
        return held_back + (self.backlogs[name].sequences if name in self.backlogs else 0)

    def renders(self) -> list[ModelCard]:
        return [link.described.description.model for link in self._renders.links.values() if link.up and link.described]

    def _join(self, stream: WorkerStream) -> None:
        """It takes the lowest number that is free, so that restarts add no series to the metrics."""
        others = self.connected()
        taken = {other.engine for other in others if other.info.model.names[0] == stream.info.model.names[0]}
        stream.engine = next(number for number in map(str, itertools.count()) if number not in taken)
        self._connected, stream.on_change = [*others, stream], self._review
        self._review()

    def _review(self) -> None:
        for backlog in self.backlogs.values():
            backlog.review()

    def _streams(self) -> list[WorkerStream]:
        return [link.stream for link in self._workers.links.values() if link.stream]

    def _pair(self, name: str, needs_worker: bool) -> Model | None:
        workers = [
            stream.info.model for stream in self._streams() if stream.accepting and name in stream.info.model.names
        ]
        for link in self._renders.links.values():
            if not (link.up and link.described and name in (card := link.described.description.model).names):
                continue
            lengths = [worker.context_len for worker in workers if kind(worker) == kind(card)]
            if lengths or not needs_worker:
                return Model(card.names[0], name, min([card.context_len, *lengths]), *link.described)
        return None
