"""Routes that take a JSON body, which may be compressed, and may be nested only so deep."""

import asyncio
import gc
import re
from contextlib import ExitStack
from typing import Any

import orjson
from fastapi import Request

from tercet.runtime.errors import BodyTooLarge, MalformedRequest
from tercet.runtime.settings import HttpSettings
from tercet_gateway.serving.offload import body_bytes, offload
from tercet_gateway.web import compression
from tercet_gateway.web.auth import get_pipeline
from tercet_gateway.web.body_route import BodyRoute, pieces_of

MAX_DEPTH = 64
_ESCAPES = re.compile(rb"\\(?:\\|ud[89ab]\w\w\\ud[c-f]\w\w|(ud[89a-f][\da-f]{2}))", re.IGNORECASE)
"""An escaped backslash, a surrogate pair, or in the group half of one."""


class JsonRoute(BodyRoute):
    async def read(self, http: Request, held: ExitStack) -> Any:
        raw = await _read(http, get_pipeline(http).settings)
        body_bytes.set(len(raw))
        return await offload(lambda: self.validate(_parse(raw)))


async def _read(http: Request, settings: HttpSettings) -> bytes:
    # A page of another site cannot send this type unless CORS allows it, which guards a gateway that has no key.
    if http.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise MalformedRequest("Content-Type must be application/json.")
    coding, limit = compression.coding_of(http.headers.getlist("content-encoding")), settings.max_body_bytes
    body = bytearray()
    async for piece in pieces_of(http, limit, settings.read_timeout, BodyTooLarge.over(limit)):
        body += piece
    return await asyncio.to_thread(compression.decompress, bytes(body), coding, limit) if coding else bytes(body)


def _parse(raw: bytes) -> Any:
    # JavaScript cuts text between the halves of an emoji, and a client then sends that half again in every turn.
    whole = _ESCAPES.sub(lambda escape: rb"\ufffd" if escape[1] else escape[0], raw.removeprefix(b"\xef\xbb\xbf"))
    gc.disable()  # or it would go over a body of many lists again and again, in a call that nothing can interrupt
    try:
        value = orjson.loads(whole)
    except orjson.JSONDecodeError as error:
        raise MalformedRequest(f"The body is not valid JSON: {error}.", param="body") from None
    finally:
        gc.enable()
    if raw.count(b"[") + raw.count(b"{") > MAX_DEPTH:
        _check_depth(value)
    return value


def _check_depth(value: Any) -> None:
    level = [value] if isinstance(value, list | dict) else []
    for _ in range(MAX_DEPTH):
        children = (child for parent in level for child in (parent.values() if isinstance(parent, dict) else parent))
        level = [child for child in children if type(child) in (list, dict)]
    if level:
        raise MalformedRequest(f"The body is nested more than {MAX_DEPTH} levels deep.", param="body")
