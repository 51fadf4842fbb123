"""Which services are running, by their served names, and where a request for one of them goes."""

import asyncio
import itertools
import logging
import random
import weakref
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from tercet.model.vocabulary import Vocabulary
from tercet.runtime.errors import Unavailable
from tercet.runtime.lifecycle import first_of
from tercet.runtime.settings import GatewaySettings
from tercet.runtime.transport.channels import ChannelFactory
from tercet.v1.model_pb2 import ModelCard
from tercet.v1.render_pb2 import EncodeRequest, EncodeResponse
from tercet.v1.worker_pb2 import ROLE_DECODE, ROLE_PREFILL, ROLE_UNSPECIFIED, ActiveVersion, Adapter
from tercet_gateway.fleet.backlog import Backlog
from tercet_gateway.fleet.discovery import Discovery
from tercet_gateway.fleet.model import Model, ModelKey
from tercet_gateway.fleet.render_link import RENDER_TIMEOUT_S, RenderInfo, RenderLink
from tercet_gateway.fleet.routing import Router
from tercet_gateway.fleet.spec import FleetSpec
from tercet_gateway.fleet.versions import VersionSelector, VersionTracker
from tercet_gateway.fleet.weights import VersionWeights
from tercet_gateway.fleet.worker_state import Reservation, RoutingRequest
from tercet_gateway.fleet.worker_stream import WorkerLink, WorkerStream

_log = logging.getLogger(__name__)
_Reply = TypeVar("_Reply")
_PROBE_S, _PROBE_POLL_S = 3, 0.01
"""A new gateway waits for this long to hear from every service, or it would serve whichever version answered first."""
_CHOICE_S = 1


class Fleet:
    def __init__(self, settings: GatewaySettings) -> None:
        self._settings = settings
        dial = ChannelFactory(settings.grpc_token, settings.grpc_ca_file, settings.grpc_server_name).open
        vocabularies = weakref.WeakValueDictionary[tuple[str, int], Vocabulary]()
        self._renders = Discovery(lambda at, host: RenderLink(at, dial(at, host), vocabularies))
        self._workers = Discovery(
            lambda at, host: WorkerLink(at, host, dial(at, host), settings.worker_timeout, self._join)
        )
        self._connected: list[WorkerStream] = []  # retired ones too, while their requests finish
        self.backlogs: dict[str, Backlog[WorkerStream]] = {}  # by served name
        self._versions, self._probed = VersionTracker(self._announce), False
        self._selector = VersionSelector(self._render_infos, self._streams, self._versions)
        self._drained: set[str] = set()  # the served names whose latest worker to go had been told to
        self.weights = VersionWeights(self.cards, self.healthy)
        self.spec, self._has_workers = FleetSpec(), False
        self.apply(self.spec)

    def apply(self, spec: FleetSpec) -> None:
        self.weights.change(spec.weights, self.cards().keys() - self.spec.hidden)
        settings, self.spec = self._settings, spec
        self.expected_models = list(dict.fromkeys([*settings.expected_models, *spec.expected_models]))
        self._has_workers = bool(settings.workers or spec.workers)
        self._renders.set_names([*settings.render, *spec.render])
        self._workers.set_names([*settings.workers, *spec.workers])

    async def run(self) -> None:
        await first_of(self._renders.run(), self._workers.run(), self._follow_versions())

    def cards(self) -> dict[str, ModelCard]:
        """By served name, with the shortest context that any live service allows."""
        if not self._probed:
            return {}
        seen = [(link.info.description.model, link.up) for link in self._renders.links.values() if link.info]
        unlike = {(stream.card_key, stream.broken): stream for stream in self._streams()}.values()
        seen += [(stream.info.model, not stream.broken) for stream in unlike]
        cards = {name: card for card, _ in seen for name in card.names}  # in the addresses' order, whatever is live
        for card in sorted((card for card, live in seen if live), key=lambda card: -card.context_len):
            cards |= dict.fromkeys(card.names, card)
        return cards

    def adapters(self) -> dict[str, dict[str, Adapter]]:
        """By name, and then by the base models that have it."""
        return self._selector.adapters()

    def adapter(self, name: str) -> dict[str, Adapter]:
        return self._selector.adapter(name)

    def healthy(self, name: str | None = None) -> bool:
        """Whether that model, or else any, can be served."""
        return any(self._selector.model(served, self._has_workers) for served in ([name] if name else self.cards()))

    def media_kinds(self, name: str) -> list[str]:
        """That its messages may hold."""
        return model.description.media_kinds[:] if (model := self._selector.model(name, False)) else []

    def version(self, name: str, adapter: str = "") -> str | None:
        """That takes new requests, if any does. `adapter` is a digest."""
        model, worker = self._selector.model(name, True), self._selector.active_worker(name)
        return replace(model, adapter=adapter).version(worker.info) if model and worker else None

    def model(self, name: str, *, needs_worker: bool = True) -> Model | None:
        return self._selector.model(name, True) or self._selector.model(name, needs_worker)

    def was_stopped(self, name: str) -> bool:
        """Whether a model that has no worker ready is without one on purpose, rather than by a failure."""
        return name in self._drained or any(one.load.draining and name in one.names for one in self.connected())

    def names_with_workers(self) -> set[str] | None:
        """Lost workers count too. None while the very first is awaited."""
        names = {name for stream in self._streams() for name in stream.names}
        return names if names or not self._has_workers else None

    async def encode(self, model: Model, request: EncodeRequest) -> EncodeResponse:
        request.tokenizer_fingerprint = model.description.model.tokenizer_fingerprint
        return await self.ask_render(model, lambda link: link.stub.Encode(request, timeout=RENDER_TIMEOUT_S))

    async def ask_render(self, model: Model, ask: Callable[[RenderLink], Awaitable[_Reply]]) -> _Reply:
        """Tries the least busy render service of the model's version first, and the others if it cannot answer."""
        links = [
            link
            for link in self._renders.links.values()
            if link.up and link.info and model.matches(link.info.description.model)
        ]
        failure = Unavailable(f"{model.name} has no render service ready.")

        def rank(link: RenderLink) -> tuple[bool, int, float]:
            return not link.info or link.info.version != model.render_version, link.calls, random.random()

        for link in sorted(links, key=rank):
            try:
                return await link.call(ask)
            except Unavailable as error:
                failure = error
        raise failure

    async def place(self, model: Model, routing: RoutingRequest) -> Reservation[WorkerStream]:
        if (backlog := self.backlogs.get(model.served_name)) is None:
            round_robin, tokens = self._settings.routing == "round-robin", self._settings.remote_prefill_tokens
            router = Router(round_robin=round_robin, remote_prefill_tokens=tokens)
            backlog = self.backlogs[model.served_name] = Backlog(self.eligible, router, self._settings.failover_timeout)
        return await backlog.place(routing)

    def eligible(self, model_key: ModelKey) -> list[WorkerStream]:
        """Those that may take an admitted request, all of one version. One that is leaving is the last resort."""
        fitting = [stream for stream in self.connected() if stream.serves(model_key)]
        return self._selector.of_one_version(
            model_key.name, [stream for stream in fitting if stream.accepting] or fitting
        )

    def standby_workers(self) -> list[WorkerStream]:
        """They would take requests, but another version of their model does."""
        workers = self.workers()
        active = {
            name: self._selector.worker_version(name) for name in {worker.info.model.names[0] for worker in workers}
        }
        return [worker for worker in workers if active[worker.info.model.names[0]] not in (None, worker.version)]

    def workers(self) -> list[WorkerStream]:
        return [stream for stream in self._streams() if stream.accepting]

    def connected(self) -> list[WorkerStream]:
        return [stream for stream in self._connected if not stream.broken]

    def waiting_sequences(self, name: str) -> int:
        """Admitted ones that are still in this gateway: with no worker yet, or behind their request's others."""
        workers = (worker for worker in self.connected() if worker.info.model.names[0] == name)
        by_tenant = (reservations for worker in workers for reservations in worker.reservations.values())
        held_back = sum(reservation.held_back for reservation in itertools.chain.from_iterable(by_tenant))
        return held_back + (self.backlogs[name].sequences if name in self.backlogs else 0)

    def renders(self) -> list[ModelCard]:
        return [render.description.model for render in self._render_infos()]

    def _join(self, stream: WorkerStream) -> None:
        """It takes the lowest number that is free, so that restarts add no series to the metrics."""
        others = self.connected()
        taken = {other.engine for other in others if other.info.model.names[0] == stream.info.model.names[0]}
        stream.engine = next(number for number in map(str, itertools.count()) if number not in taken)
        self._connected, stream.on_change = [*others, stream], self._review
        stream.on_versions, stream.has_replacement = self._versions.update, lambda: self._has_replacement(stream)
        stream.on_end = lambda: self._note_end(stream)
        self._drained.difference_update(stream.names)
        _check_pairing(stream, others)
        self._versions.update(stream.first_versions)
        self._announce(self._versions.announced())
        self._choose_versions()
        self._review()

    def _note_end(self, stream: WorkerStream) -> None:
        (self._drained.update if stream.load.draining else self._drained.difference_update)(stream.names)

    def _has_replacement(self, leaving: WorkerStream) -> bool:
        return any(
            other.pairing_key == leaving.pairing_key
            and other.info.model.context_len >= leaving.info.model.context_len
            and other.digests >= leaving.digests
            and set(other.info.model.names) >= set(leaving.info.model.names)
            for other in self.workers()
        )

    def _review(self) -> None:
        for backlog in self.backlogs.values():
            backlog.review()

    def _streams(self) -> list[WorkerStream]:
        return [link.stream for link in self._workers.links.values() if link.stream and self._probed]

    async def _follow_versions(self) -> None:
        """Choices are made as requests come. This is so that an idle gateway, too, knows and tells which is in use."""
        for _ in range(round(_PROBE_S / _PROBE_POLL_S)):
            await asyncio.sleep(_PROBE_POLL_S)
            if self._renders.probed and self._workers.probed:
                break
        self._probed = True
        while True:
            self._choose_versions()
            await asyncio.sleep(_CHOICE_S)
            self.weights.review()

    def _choose_versions(self) -> None:
        for name in self.cards():
            self._selector.model(name, False)
        self._selector.review_adapters()

    def _announce(self, versions: Mapping[str, ActiveVersion]) -> None:
        for stream in self.connected():
            stream.send_versions(versions)

    def _render_infos(self) -> list[RenderInfo]:
        links = self._renders.links.values() if self._probed else ()
        return [link.info for link in links if link.up and link.info]


def _check_pairing(joining: WorkerStream, others: Sequence[WorkerStream]) -> None:
    for other in others:
        is_pair = {joining.role, other.role} == {ROLE_PREFILL, ROLE_DECODE} and joining.names == other.names
        if is_pair and joining.block_format != other.block_format:
            _log.warning(
                "Workers %s and %s cannot exchange blocks; give both roles the same weights, --quantization, "
                "--block-size, --max-model-len, --dtype, --kv-cache-dtype and --speculative-config",
                *(joining.address, other.address),
            )
            return
        if {joining.role, other.role} == {ROLE_PREFILL, ROLE_UNSPECIFIED} and joining.names == other.names:
            own = other if joining.role else joining
            _log.warning("Worker %s has no --role decode, so it does not use the prefill workers", own.address)
            return
