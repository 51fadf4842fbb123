"""Routes that take a JSON body: it is read within limits of size, time and depth, and then validated."""

import asyncio
import gc
import re
from typing import Any

import orjson
from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from tercet.runtime.errors import BodyTooLarge, MalformedRequest, RequestTimeout
from tercet.runtime.lifecycle import first_of
from tercet.runtime.settings import HttpSettings
from tercet_gateway.serving.offload import body_bytes, offload
from tercet_gateway.web import compression
from tercet_gateway.web.auth import get_pipeline

MAX_DEPTH = 64
_MIN_BYTES_PER_S = 1024
_ESCAPES = re.compile(rb"\\(?:\\|ud[89ab]\w\w\\ud[c-f]\w\w|(ud[89a-f][\da-f]{2}))", re.IGNORECASE)
"""An escaped backslash, a surrogate pair, or in the group half of one."""


class JsonRoute(APIRoute):
    """For an endpoint that takes a body and then the request. The endpoint and its response both run within the
    request's pipeline, and are cancelled if the client hangs up."""

    async def handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self.body_field is None or scope["method"] != "POST":
            return await super().handle(scope, receive, send)
        pipeline = get_pipeline(http := Request(scope, receive))
        try:
            raw = await _read(http, pipeline.settings)
        except ClientDisconnect:
            return await Response(status_code=499)(scope, receive, send)
        body_bytes.set(len(raw))
        body = await offload(self._validate, raw)
        del raw  # or it would be held for as long as the reply takes

        async def respond() -> None:
            with pipeline:
                response = await self.endpoint(body, http)
                await response(scope, receive, send)

        return await first_of(respond(), _disconnection(receive))

    def _validate(self, raw: bytes) -> Any:
        assert self.body_field
        body, errors = self.body_field.validate(_parse(raw), loc=("body",))
        if errors:
            raise RequestValidationError(errors)
        return body


async def _disconnection(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


async def _read(http: Request, settings: HttpSettings) -> bytes:
    # A page of another site cannot send this type unless CORS allows it, which guards a gateway that has no key.
    if http.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise MalformedRequest("Content-Type must be application/json.")
    coding, limit = compression.coding_of(http.headers.getlist("content-encoding")), settings.max_body_bytes
    if int(http.headers.get("content-length", 0)) > limit:
        raise BodyTooLarge.over(limit)
    body, now, timeout_s = bytearray(), asyncio.get_running_loop().time, settings.read_timeout
    try:
        async with asyncio.timeout_at(due := now() + timeout_s) as deadline:
            async for piece in http.stream():
                body += piece
                if len(body) > limit:
                    raise BodyTooLarge.over(limit)
                deadline.reschedule(due := min(due + len(piece) / _MIN_BYTES_PER_S, now() + timeout_s))
    except TimeoutError:
        message = f"The body fell {timeout_s:g} s behind a pace of {_MIN_BYTES_PER_S} bytes a second (--read-timeout)."
        raise RequestTimeout(message) from None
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
