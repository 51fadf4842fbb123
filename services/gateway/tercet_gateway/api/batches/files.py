"""A file's content is its record's entries. It gets its description last, and until then no caller can see it."""

import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable

import orjson

from tercet.runtime.errors import InvalidRequest, NotFound, RequestError, Unavailable, quoted
from tercet_gateway.api.batches.request import FileRequest
from tercet_gateway.protocol.schema import Json
from tercet_gateway.storage import ids
from tercet_gateway.storage.store import Key, LeaseLost, Record, Store, Write

KIND, PREFIX = "file", "file-"
_PIECE_BYTES, _ENTRIES_PER_READ = 128 << 10, 16
_UPLOAD_TTL_S = 600  # for what a gateway that dies leaves of an upload


def key_of(file_id: str) -> Key:
    return Key(KIND, ids.name_in(file_id, PREFIX))


def describe(key: Key, filename: str, purpose: str, size: int, ttl_s: float) -> Json:
    now = int(time.time())
    head = {"id": PREFIX + key.name, "object": "file", "bytes": size, "created_at": now, "expires_at": now + int(ttl_s)}
    return head | {"filename": filename, "purpose": purpose, "status": "processed"}


def ttl_of(store: Store, asked_s: int | None) -> float:
    return min(store.settings.store_ttl, asked_s or store.settings.store_ttl)


async def upload(store: Store, owner: str, body: FileRequest) -> Json:
    if not body.file:
        raise InvalidRequest("The file is empty.", param="file")
    key, ttl_s = Key(KIND, ids.new_name()), ttl_of(store, body.seconds)
    try:
        for number, start in enumerate(range(0, len(body.file), _PIECE_BYTES)):
            piece = body.file[start : start + _PIECE_BYTES]
            await store.write(Write(key, entries=[piece], at=number, owner=owner, ttl_s=_UPLOAD_TTL_S))
        description = describe(key, body.filename[:1024], body.purpose, len(body.file), ttl_s)
        await store.write(Write(key, {"file": orjson.dumps(description)}, expects=number + 1, ttl_s=ttl_s))
    except (RequestError, LeaseLost) as error:
        with contextlib.suppress(RequestError):
            await store.delete(key, owner)
        raise Unavailable("Redis lost a part of the upload.") if isinstance(error, LeaseLost) else error from None
    return description


async def find(store: Store, owner: str, file_id: str, param: str | None = None) -> Json:
    if not ((record := await store.read(key_of(file_id), owner, "file")) and record.fields):
        raise NotFound(f"There is no file with the id {quoted(file_id)}.", param=param)
    description: Json = orjson.loads(record.fields["file"])
    return description


async def content(read: Callable[..., Awaitable[Record | None]]) -> AsyncIterator[bytes]:
    """Each entry. `read` takes `start` and `count`."""
    start = 0
    while record := await read(start=start, count=_ENTRIES_PER_READ):
        for entry in record.entries:
            yield entry
        if (start := start + len(record.entries)) >= record.length:
            return
    raise NotFound("The file has been deleted, or has expired.")
