"""Stored responses, and the conversations that they make. Each holds its own items, and names the one before."""

import asyncio
import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import orjson

from tercet.runtime.errors import InvalidRequest, NotFound, RequestError, quoted
from tercet_gateway.api.openai.responses.items import is_reference
from tercet_gateway.api.openai.responses.request import ResponsesRequest
from tercet_gateway.protocol.messages import MAX_MESSAGES
from tercet_gateway.protocol.schema import Json
from tercet_gateway.serving.offload import body_bytes, offload
from tercet_gateway.storage import ids
from tercet_gateway.storage.store import Key, Record, Store, Write

KIND = "response"
_MAX_HISTORY_BYTES = 64 << 20
_ORDINARY_SHARE = 0.75  # most are stored only because that is the default, and must leave room for jobs and files
_LARGE_BYTES = 256 << 10  # is parsed in a thread


class Turn(NamedTuple):
    """A request, with all that it refers to in its `input`."""

    body: ResponsesRequest
    name: str  # of its response's record, and in the ids of its items
    own_items: Sequence[Json]
    earlier: Sequence[Key] = ()
    earlier_model: str | None = None  # that made the response before

    def write(self, response: Json, **fields: bytes) -> Write:
        items = [_as_listed(item, f"{self.name}i{number:x}") for number, item in enumerate(self.own_items)]
        fields |= {"response": orjson.dumps(response), "input": orjson.dumps(items)}
        return Write(Key(KIND, self.name), fields, keeps=self.earlier)


class Stored(NamedTuple):
    key: Key
    response: Json
    input: list[Json]
    record: Record


class Responses:
    """One owner's, for the length of a request."""

    def __init__(self, store: Store, owner: str) -> None:
        self.store, self.owner, self._bytes = store, owner, 0

    async def find(self, response_id: str, *, with_input: bool = False, param: str | None = None) -> Stored:
        found = await self._load(ids.name_in(response_id, "resp_", "(?:_.*)?"), with_input=with_input)
        if found is None or found.response["id"] != response_id:
            causes = "It may have expired or been deleted, or its `store` was false."
            raise NotFound(f"There is no response with the id {quoted(response_id)}. {causes}", param=param)
        return found

    async def history(self, response_id: str | None) -> list[Stored]:
        """That response and those before it, the first first."""
        chain = list[Stored]()
        while response_id:
            if len(chain) == MAX_MESSAGES:
                raise InvalidRequest(f"A conversation has at most {MAX_MESSAGES} turns.", param="previous_response_id")
            chain.append(await self.find(response_id, with_input=True, param="previous_response_id"))
            response_id = chain[-1].response["previous_response_id"]
        return chain[::-1]

    async def resolve(self, body: ResponsesRequest) -> Turn:
        own, name = body.raw_items(), ids.new_name()
        if not (body.previous_response_id or any(map(is_reference, own))):
            return Turn(body, name, own)
        chain = await self.history(body.previous_response_id)
        if chain and chain[-1].record.is_running:
            message = "The previous response is still in progress; wait for it, or cancel it."
            raise InvalidRequest(message, param="previous_response_id")
        sources = {one.key.name: _by_id(one) for one in chain}
        own = [await self._item(item["id"], sources) if is_reference(item) else item for item in own]
        body_bytes.set(body_bytes.get() + self._bytes)
        body = await offload(body.with_input, [*items_of(chain), *own])
        return Turn(body, name, own, [one.key for one in chain], chain[-1].response["model"] if chain else None)

    async def save(self, turn: Turn, response: Json) -> Json:
        """A finished response, as its caller is to see it."""
        try:
            if not self.store.is_up:  # its answer is ready, and does not wait for an outage
                return response | {"store_error": "Redis, which holds stored responses, is out of reach."}
            write = await offload(turn.write, response | {"store": True})
            await self.store.write(replace(write, owner=self.owner, share=_ORDINARY_SHARE))
        except RequestError as error:
            return response | {"store_error": error.message}
        return response | {"store": True}

    async def _item(self, item_id: str, sources: dict[str, dict[str, Json]]) -> Json:
        if (name := ids.name_in(item_id, "[a-z]+_", "i?[0-9a-f]+")) not in sources:
            sources[name] = _by_id(found) if (found := await self._load(name, with_input=True)) else {}
        if (item := sources[name].get(item_id)) is None:
            raise NotFound(f"There is no stored item with the id {quoted(item_id)}; send it whole.", param="input")
        self._count(len(orjson.dumps(item)))  # it may be named many times
        return item

    async def _load(self, name: str, *, with_input: bool) -> Stored | None:
        key, fields = Key(KIND, name), ("response", "input") if with_input else ("response",)
        if not name or (record := await self.store.read(key, self.owner, *fields)) is None:
            return None
        self._count(sum(map(len, record.fields.values())) if with_input else 0)
        response = await _parsed(record.fields["response"])
        if record.is_running and record.is_cancelled:  # nothing else can come of it
            response["status"] = "cancelled"
        return Stored(key, response, await _parsed(record.fields.get("input", b"[]")), record._replace(fields={}))

    def _count(self, size: int) -> None:
        self._bytes += size
        if self._bytes > _MAX_HISTORY_BYTES:
            raise InvalidRequest(f"A request may refer to {_MAX_HISTORY_BYTES >> 20} MiB of stored responses at most.")


def items_of(chain: Sequence[Stored]) -> list[Json]:
    return list(itertools.chain.from_iterable((*one.input, *one.response["output"]) for one in chain))


def _by_id(stored: Stored) -> dict[str, Json]:
    return {item["id"]: item for item in items_of([stored])}


async def _parsed(raw: bytes) -> Any:
    return await asyncio.to_thread(orjson.loads, raw) if len(raw) > _LARGE_BYTES else orjson.loads(raw)


def _as_listed(item: Json, stem: str) -> Json:
    """With an id, a type and a status, and a message's text as a part, as OpenAI lists input items."""
    item = {name: value for name, value in item.items() if value is not None}
    kind = item.get("type") or "message"
    own_id = item["id"] if isinstance(item.get("id"), str) else f"{'msg' if kind == 'message' else 'item'}_{stem}"
    if kind == "message" and isinstance(text := item["content"], str):
        part: Json = (
            {"type": "output_text", "annotations": []} if item["role"] == "assistant" else {"type": "input_text"}
        )
        item["content"] = [part | {"text": text}]
    return {"status": "completed", **item, "type": kind, "id": own_id}
