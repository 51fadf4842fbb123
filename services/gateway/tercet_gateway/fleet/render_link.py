"""A gateway's connection to one render service."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, MutableMapping
from typing import NamedTuple, Self, TypeVar

import grpc

from tercet.model.vocabulary import Vocabulary
from tercet.runtime.errors import Unavailable
from tercet.runtime.transport import rpc
from tercet.v1 import render_pb2 as pb
from tercet.v1.render_pb2_grpc import RenderStub
from tercet_gateway.fleet.discovery import InFlightCalls, Link
from tercet_gateway.fleet.model import render_version

_log = logging.getLogger(__name__)
_POLL_UP_S, _POLL_DOWN_S = 1.0, 0.1
_DESCRIBE_TIMEOUT_S, RENDER_TIMEOUT_S = 10, 60
_MAX_CALLS = 4096
_Reply = TypeVar("_Reply")


class RenderInfo(NamedTuple):
    description: pb.DescribeResponse
    vocabulary: Vocabulary
    version: str


class RenderLink(Link):
    def __init__(
        self, address: str, channel: grpc.aio.Channel, vocabularies: MutableMapping[tuple[str, int], Vocabulary]
    ) -> None:
        super().__init__("render", address, channel)
        self.info: RenderInfo | None = None  # kept while the service is down, so that its model stays known
        self.up = False
        self._in_flight, self._vocabularies, self.stub = InFlightCalls(), vocabularies, RenderStub(channel)

    @property
    def calls(self) -> int:
        return len(self._in_flight)

    async def run(self) -> None:
        async with self.channel:
            while not self._retired or self.calls:
                try:
                    await self._describe()
                except grpc.aio.AioRpcError as error:
                    self._lose(error)
                    if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:  # it has frozen, so its calls go elsewhere
                        self._in_flight.cut_short()
                self.tried = True
                await asyncio.sleep(_POLL_UP_S if self.up else _POLL_DOWN_S)

    async def call(self, ask: Callable[[Self], Awaitable[_Reply]]) -> _Reply:
        if self.calls >= _MAX_CALLS:
            raise Unavailable("Too many requests are waiting to be rendered.")
        try:
            async with self._in_flight.one():
                return await ask(self)
        except TimeoutError:
            raise Unavailable("The render service is not answering.") from None
        except grpc.aio.AioRpcError as error:
            if error.code() == grpc.StatusCode.UNAVAILABLE:
                self._lose(error)
            raise rpc.to_request_error(error, "render") from None

    async def _describe(self) -> None:
        description = await self.stub.Describe(pb.DescribeRequest(), timeout=_DESCRIBE_TIMEOUT_S)
        if not self._is_compatible(description.model):
            self.up = False
            return
        key = description.model.tokenizer_fingerprint, description.model.vocab_size
        if (vocabulary := self._vocabularies.get(key)) is None:
            fetched = await self.stub.GetVocabulary(pb.GetVocabularyRequest(), timeout=RENDER_TIMEOUT_S)
            if (fetched.tokenizer_fingerprint, len(fetched.token_bytes)) != key:
                return  # it was replaced between the two calls
            vocabulary = self._vocabularies[key] = Vocabulary(fetched)
        if not self.up:
            _log.info("Render %s serves %s", self.address, description.model.names[0])
        self.info, self.up = RenderInfo(description, vocabulary, render_version(description)), True

    def _lose(self, error: grpc.aio.AioRpcError) -> None:
        if self.up:
            _log.warning("Lost render %s: %s", self.address, error.code().name)
        self._log_unusable(rpc.misconfiguration(error))
        self.up = False
