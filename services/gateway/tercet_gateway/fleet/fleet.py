"""Which models are served, and where a request for one goes."""

import random
import weakref
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TypeVar

from tercet.errors import Unavailable, UnknownModel, quoted
from tercet.lifecycle import first_of
from tercet.settings import GatewaySettings
from tercet.v1.model_pb2 import ModelCard
from tercet.v1.render_pb2 import DescribeResponse, EncodeRequest, EncodeResponse
from tercet.vocabulary import Vocabulary
from tercet_gateway.fleet.discovery import Discovery
from tercet_gateway.fleet.render_link import RenderLink
from tercet_gateway.fleet.worker_link import WorkerLink, WorkerStream

_Reply = TypeVar("_Reply")


@dataclass(frozen=True)
class Model:
    """A model as one request sees it. Whatever serves that request must have the same tokenizer."""

    name: str  # the one that replies carry
    requested_name: str
    context_len: int
    description: DescribeResponse
    vocabulary: Vocabulary

    def matches(self, card: ModelCard) -> bool:
        return self.requested_name in card.names and _same_tokens(card, self.description.model)


def _same_tokens(a: ModelCard, b: ModelCard) -> bool:
    return a.tokenizer_fingerprint == b.tokenizer_fingerprint and a.vocab_size == b.vocab_size


class Fleet:
    def __init__(self, settings: GatewaySettings) -> None:
        self._has_workers = bool(settings.workers)
        vocabularies = weakref.WeakValueDictionary[tuple[str, int], Vocabulary]()
        self._renders = Discovery(settings.render, lambda address: RenderLink(address, vocabularies))
        self._workers = Discovery(settings.workers, lambda address: WorkerLink(address, settings.worker_timeout))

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

    @property
    def healthy(self) -> bool:
        return any(self._pair(name, self._has_workers) for name in self.cards())

    def model(self, requested: str | None, *, needs_worker: bool = True) -> Model:
        if not (cards := self.cards()):
            raise Unavailable("No model is ready yet.")
        name = requested or next(iter(cards))
        if name not in cards:
            served = ", ".join(cards)
            raise UnknownModel(f"No model named {quoted(name)} is served. The models are: {served}.", param="model")
        if model := self._pair(name, True) or self._pair(name, needs_worker):
            return model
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

    def worker(self, model: Model) -> WorkerStream:
        able = [
            stream
            for stream in self._streams()
            if stream.accepting
            and model.matches(stream.info.model)
            and stream.info.model.context_len >= model.context_len
        ]
        if not able:
            raise Unavailable(f"{model.name} has no worker ready.")
        return min(able, key=lambda stream: (stream.busyness, random.random()))

    def _streams(self) -> list[WorkerStream]:
        return [link.stream for link in self._workers.links.values() if link.stream]

    def _pair(self, name: str, needs_worker: bool) -> Model | None:
        workers = [
            stream.info.model for stream in self._streams() if stream.accepting and name in stream.info.model.names
        ]
        for link in self._renders.links.values():
            if not (link.up and link.described and name in (card := link.described.description.model).names):
                continue
            lengths = [worker.context_len for worker in workers if _same_tokens(worker, card)]
            if lengths or not needs_worker:
                return Model(card.names[0], name, min([card.context_len, *lengths]), *link.described)
        return None
