"""Reading a JSON body within limits of size and depth, before FastAPI validates it."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

import orjson
from fastapi import Request, Response
from fastapi.routing import APIRoute
from starlette.requests import ClientDisconnect

from tercet.errors import MalformedRequest
from tercet_gateway.pipeline import Pipeline

MAX_DEPTH = 64
_LARGE_BYTES = 256 << 10


class _ParsedRequest(Request):
    raw: bytes
    parsed: Any

    async def body(self) -> bytes:
        return self.raw

    async def json(self) -> Any:
        return self.parsed


class JsonRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def read_and_handle(original: Request) -> Response:
            request = _ParsedRequest(original.scope, original.receive)
            request.raw = await _read(original, Pipeline.of(original).settings.max_body_bytes)
            try:
                request.parsed = orjson.loads(request.raw.removeprefix(b"\xef\xbb\xbf"))
            except orjson.JSONDecodeError as error:
                raise MalformedRequest(f"The body is not valid JSON: {error}.", param="body") from None
            if request.raw.count(b"[") + request.raw.count(b"{") > MAX_DEPTH:
                if len(request.raw) > _LARGE_BYTES:
                    await asyncio.to_thread(_check_depth, request.parsed)  # lets other requests' tokens through
                else:
                    _check_depth(request.parsed)
            return await handle(request)

        return read_and_handle


async def _read(request: Request, limit: int) -> bytes:
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise MalformedRequest("Content-Type must be application/json.")
    too_large = MalformedRequest(f"The body is larger than {limit} bytes (--max-body-bytes).", param="body")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    body = bytearray()
    try:
        async for piece in request.stream():
            body += piece
            if len(body) > limit:
                raise too_large
    except ClientDisconnect:
        raise MalformedRequest("The body was cut off.", param="body") from None
    return bytes(body)


def _check_depth(value: Any) -> None:
    level = [value] if isinstance(value, list | dict) else []
    for _ in range(MAX_DEPTH):
        children = (child for parent in level for child in (parent.values() if isinstance(parent, dict) else parent))
        level = [child for child in children if type(child) in (list, dict)]
    if level:
        raise MalformedRequest(f"The body is nested more than {MAX_DEPTH} levels deep.", param="body")
