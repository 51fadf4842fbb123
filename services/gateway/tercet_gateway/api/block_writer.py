"""Replies in the form that the Responses and Messages APIs share: a list of blocks, streamed as named events."""

import secrets
from abc import abstractmethod
from collections.abc import Iterable, Iterator

import orjson
from fastapi import Request, Response

from tercet_gateway.generation import Generation
from tercet_gateway.output.blocks import Block, Blocks, Change
from tercet_gateway.output.choice import Delta
from tercet_gateway.request import GenerationRequest
from tercet_gateway.schema import Json
from tercet_gateway.web.errors import json_response
from tercet_gateway.web.writer import Writer


class BlockWriter(Writer):
    def __init__(self, http: Request, request: GenerationRequest, generation: Generation) -> None:
        super().__init__(http, request, generation)
        self.blocks, self._stem = Blocks(generation.plan.rules), secrets.token_hex(10)

    @abstractmethod
    def tell(self, change: Change) -> Iterable[Json]:
        """The events for one change."""

    @abstractmethod
    def body(self) -> Json: ...

    def follow(self, deltas: Iterable[Delta]) -> Iterator[Json]:
        """Adds them to the blocks, as their events are drawn."""
        return (event for delta in deltas for change in self.blocks.add(delta) for event in self.tell(change))

    def events(self, deltas: Iterable[Delta]) -> bytes:
        return self.encode(self.follow(deltas))

    async def whole(self) -> Response:
        """It is the stream with its events left out, so that the two cannot differ."""
        async for deltas in self.generation.deltas():
            for _ in self.follow(deltas):
                pass
        return json_response(self.body())

    def encode(self, events: Iterable[Json]) -> bytes:
        return b"".join(
            [b"event: %b\ndata: %b\n\n" % (event["type"].encode(), orjson.dumps(event)) for event in events]
        )

    def fingerprint(self) -> Json:
        """Neither API has this field of chat's, but their clients keep fields that they do not know."""
        return {"system_fingerprint": self.generation.fingerprint}

    def block_id(self, prefix: str, block: Block) -> str:
        """Its last nine characters differ too, since Mistral's format keeps only those of a call's id."""
        return f"{prefix}_{self._stem}{block.index:03x}"
