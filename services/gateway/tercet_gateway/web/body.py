"""Reading a JSON body within limits of size and depth, before FastAPI validates it."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

import orjson
import zstandard
from fastapi import Request, Response
from fastapi.routing import APIRoute
from starlette.requests import ClientDisconnect

from tercet.errors import MalformedRequest, quoted
from tercet_gateway.pipeline import Pipeline

MAX_DEPTH = 64
_LARGE_BYTES = 256 << 10
_MAX_WINDOW_BYTES = 8 << 20  # the most that HTTP's zstd coding allows (RFC 9659)
_MAX_FRAMES = 1024
_SLICE_BYTES = 1024  # zstd expands 32,768 times at most, so a slice overshoots the limit by no more than 32 MiB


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
    encoding = ", ".join(request.headers.getlist("content-encoding")).strip().lower()
    if encoding not in ("", "identity", "zstd"):
        raise MalformedRequest(f"Content-Encoding cannot be {quoted(encoding)}; send zstd, or a plain body.")
    if int(request.headers.get("content-length", 0)) > limit:
        raise _too_large(limit)
    body = bytearray()
    try:
        async for piece in request.stream():
            body += piece
            if len(body) > limit:
                raise _too_large(limit)
    except ClientDisconnect:
        raise MalformedRequest("The body was cut off.", param="body") from None
    return await asyncio.to_thread(_decompress, body, limit) if encoding == "zstd" else bytes(body)


def _too_large(limit: int) -> MalformedRequest:
    return MalformedRequest(f"The body is larger than {limit} bytes (--max-body-bytes).", param="body")


def _decompress(packed: bytearray, limit: int) -> bytes:
    """By slices, since the library's readers that bound their output do not tell when a frame is cut short."""
    decompressor = zstandard.ZstdDecompressor(max_window_size=_MAX_WINDOW_BYTES)
    body, start = bytearray(), 0
    for _ in range(_MAX_FRAMES):
        frame = decompressor.decompressobj()
        while not frame.eof:
            if not (piece := packed[start : start + _SLICE_BYTES]):
                raise MalformedRequest("The zstd body was cut off.", param="body")
            try:
                body += frame.decompress(piece)
            except zstandard.ZstdError as error:
                message = f"The body is not zstd with a window of at most {_MAX_WINDOW_BYTES >> 20} MiB ({error})."
                raise MalformedRequest(message, param="body") from None
            if len(body) > limit:
                raise _too_large(limit)
            start += len(piece) - len(frame.unused_data)
        if start == len(packed):
            return bytes(body)
    raise MalformedRequest(f"The zstd body has more than {_MAX_FRAMES} frames.", param="body")


def _check_depth(value: Any) -> None:
    level = [value] if isinstance(value, list | dict) else []
    for _ in range(MAX_DEPTH):
        children = (child for parent in level for child in (parent.values() if isinstance(parent, dict) else parent))
        level = [child for child in children if type(child) in (list, dict)]
    if level:
        raise MalformedRequest(f"The body is nested more than {MAX_DEPTH} levels deep.", param="body")
