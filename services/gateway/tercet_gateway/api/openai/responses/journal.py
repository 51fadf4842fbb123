"""What the record of a background response holds beside the response: what it was planned as, and its steps so far.

Events are kept with the steps that made them, so that reading needs no model, and gives the same bytes in any version.
"""

import asyncio
import zlib
from collections.abc import AsyncIterator, Iterable, Sequence
from typing import NamedTuple

import orjson

from tercet.runtime.errors import NotFound, RequestError, Unavailable
from tercet.v1.journal_pb2 import JournalEntry
from tercet.v1.worker_pb2 import SequenceUpdate
from tercet_gateway.api.writer import named_events
from tercet_gateway.protocol.error_bodies import ErrorInfo
from tercet_gateway.protocol.schema import Json
from tercet_gateway.storage.store import Key, Store

ENTRIES_PER_READ = 512
_LEAST_PAUSE_S, _MOST_PAUSE_S = 0.025, 0.5
_DICTIONARY = (
    b"event: response.function_call_arguments.delta\n"
    b'data: {"type":"response.function_call_arguments.delta","item_id":"fc_'
    b'event: response.reasoning_text.delta\ndata: {"type":"response.reasoning_text.delta","item_id":"rs_'
    b'event: response.output_text.delta\ndata: {"type":"response.output_text.delta","item_id":"msg_%b000",'
    b'"output_index":0,"content_index":0,"delta":" the","logprobs":[],"sequence_number":'
)
"""Part of the stored format. With it, a token's event takes a sixth of its size."""


class Entry(NamedTuple):
    first_number: int  # of its events
    events: list[bytes]
    steps: Sequence[SequenceUpdate]


def pack(key: Key, first_number: int, events: bytes, steps: Sequence[SequenceUpdate] = ()) -> bytes:
    entry = JournalEntry(first_number=first_number, events=events, steps=steps)
    compressor = zlib.compressobj(wbits=-15, zdict=_DICTIONARY % key.name.encode())
    return compressor.compress(entry.SerializeToString()) + compressor.flush()


def unpack(key: Key, packed: bytes) -> Entry:
    entry = JournalEntry.FromString(zlib.decompressobj(-15, _DICTIONARY % key.name.encode()).decompress(packed))
    return Entry(entry.first_number, [event + b"\n\n" for event in entry.events.split(b"\n\n")[:-1]], entry.steps)


def output_of(events: Iterable[bytes]) -> list[Json]:
    """The items that these events build, of which the last may be unfinished."""
    items, pieces = dict[int, Json](), list[str]()
    for event in (orjson.loads(one.partition(b"\ndata: ")[2]) for one in events):
        if "item" in event:
            items[event["output_index"]], pieces = event["item"], []
        elif event["type"] == "response.content_part.added":
            items[event["output_index"]]["content"] = [event["part"]]
        elif "delta" in event:
            pieces.append(event["delta"])
    if pieces:
        last = items[len(items) - 1]
        holder, name = (last["content"][0], "text") if "content" in last else (last, "arguments")
        holder[name] = "".join(pieces)
    return list(items.values())


async def follow(store: Store, key: Key, owner: str, after: int) -> AsyncIterator[tuple[bytes, bool]]:
    """The events whose numbers are above `after`, until the last. It waits while the store is out of reach."""
    position, last, pause_s = 0, b"", _LEAST_PAUSE_S
    try:
        while True:
            try:
                # The last entry that was read is read again, to see that the list is still the one that it was.
                record = await store.read(key, owner, start=(start := max(0, position - 1)), count=ENTRIES_PER_READ)
            except Unavailable:
                await asyncio.sleep(_MOST_PAUSE_S)
                continue
            if record is None:
                raise NotFound("The response has been deleted, or Redis has lost it.")
            if position and record.entries[:1] != [last]:
                position = 0  # Redis restarted without its latest writes, and they are being made again
                continue
            entries = [unpack(key, packed) for packed in record.entries[bool(position) :]]
            events = [event for entry in entries for event in entry.events[max(0, after + 1 - entry.first_number) :]]
            if entries:
                position, last = start + len(record.entries), record.entries[-1]
                after = max(after, entries[-1].first_number + len(entries[-1].events) - 1)
            yield b"".join(events), (is_last := position == record.length and not record.is_running)
            if is_last:
                return
            if position == record.length:
                await asyncio.sleep(pause_s := _LEAST_PAUSE_S if events else min(_MOST_PAUSE_S, 1.5 * pause_s))
    except RequestError as error:
        yield error_event(ErrorInfo.of(error), after + 1), True


def error_event(error: ErrorInfo, number: int) -> bytes:
    """It ends one reader's stream, and is not stored."""
    event = {"type": "error", "code": "server_error", "message": error.message, "param": None, **error.for_responses()}
    return named_events([event | {"sequence_number": number}])
