"""Routes that take a body: it is read within limits of size and time, and then validated."""

import asyncio
import contextlib
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from typing import Any

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from tercet.runtime.errors import BodyTooLarge, RequestTimeout
from tercet.runtime.lifecycle import first_of
from tercet_gateway.web.auth import get_pipeline

_MIN_BYTES_PER_S = 1024


class BodyRoute(APIRoute, ABC):
    """For an endpoint that takes a body and then the request. The endpoint and its response both run within the
    request's pipeline, and are cancelled if the client hangs up."""

    @abstractmethod
    async def read(self, http: Request, held: contextlib.ExitStack) -> Any:
        """The endpoint's body. What is put in `held` is released when the request ends."""

    async def handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self.body_field is None or scope["method"] != "POST":
            return await super().handle(scope, receive, send)
        pipeline = get_pipeline(http := Request(scope, receive))

        async def respond(body: Any) -> None:
            with pipeline:
                response = await self.endpoint(body, http)
                await response(scope, receive, send)

        with contextlib.ExitStack() as held:
            try:
                body = await self.read(http, held)
            except ClientDisconnect:
                return await Response(status_code=499)(scope, receive, send)
            return await first_of(respond(body), _disconnection(receive))

    def validate(self, parsed: Any) -> Any:
        assert self.body_field
        body, errors = self.body_field.validate(parsed, loc=("body",))
        if errors:
            raise RequestValidationError(errors)
        return body


async def _disconnection(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


async def pieces_of(http: Request, limit: int, timeout_s: float, too_large: BodyTooLarge) -> AsyncIterator[bytes]:
    if int(http.headers.get("content-length", 0)) > limit:
        raise too_large
    size, has_more, now = 0, True, asyncio.get_running_loop().time
    due = now() + timeout_s
    while has_more:
        try:
            async with asyncio.timeout_at(due):
                message = await http.receive()
        except TimeoutError:
            pace = f"a pace of {_MIN_BYTES_PER_S} bytes a second"
            raise RequestTimeout(f"The body fell {timeout_s:g} s behind {pace} (--read-timeout).") from None
        if message["type"] == "http.disconnect":
            raise ClientDisconnect
        piece, has_more = message.get("body", b""), message.get("more_body", False)
        if (size := size + len(piece)) > limit:
            raise too_large
        due = min(due + len(piece) / _MIN_BYTES_PER_S, now() + timeout_s)
        yield piece
