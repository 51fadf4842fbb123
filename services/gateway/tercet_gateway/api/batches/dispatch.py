"""Runs one line of a batch through the gateway's own routes, with no connection."""

import asyncio
import contextlib
from typing import NamedTuple

from starlette.types import ASGIApp, Message

from tercet.runtime import logs
from tercet.runtime.batch_lines import Line
from tercet.runtime.fairness import LOWEST_PRIORITY
from tercet_gateway.admission.controller import RequestAdmission
from tercet_gateway.serving.gateway import Gateway
from tercet_gateway.serving.pipeline import Pipeline

_HEADERS = [(b"content-type", b"application/json"), (b"x-vllm-priority", b"%d" % LOWEST_PRIORITY)]


class Reply(NamedTuple):
    status: int
    headers: dict[bytes, bytes]
    body: bytes


async def dispatch(app: ASGIApp, gateway: Gateway, admission: RequestAdmission, line: Line, request_id: str) -> Reply:
    body, sent = line.body, list[Message]()
    if line.url == "/v1/responses":  # its result is stored with the batch. Of two equal keys, the last counts
        body = b'%b%b"store":false,"background":false}' % (body[:-1], b"," * (body != b"{}"))
    pending = [{"type": "http.request", "body": body}]

    async def receive() -> Message:
        return pending.pop() if pending else await asyncio.Future[Message]()

    async def send(message: Message) -> None:
        sent.append(message)

    logs.request_id.set(request_id)
    scope = {"type": "http", "asgi": {"spec_version": "2.4"}, "http_version": "1.1", "scheme": "http", "method": "POST"}
    place = {"path": line.url, "raw_path": line.url.encode(), "root_path": "", "query_string": b"", "server": None}
    with contextlib.suppress(Exception):  # it has been logged, and answered with a 500
        await app(
            {**scope, **place, "headers": _HEADERS, "state": {"pipeline": Pipeline(gateway, admission)}}, receive, send
        )
    return Reply(sent[0]["status"], dict(sent[0]["headers"]), b"".join(message["body"] for message in sent[1:]))
