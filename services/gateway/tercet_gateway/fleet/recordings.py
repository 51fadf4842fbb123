"""Reads a recording's windows from a render service, and from another if that one is lost."""

from collections.abc import AsyncGenerator

import grpc

from tercet.runtime.errors import Unavailable
from tercet.v1.render_pb2 import SplitRecordingRequest, SplitRecordingResponse
from tercet_gateway.fleet.fleet import Fleet
from tercet_gateway.fleet.model import Model
from tercet_gateway.fleet.render_link import RenderLink

_Call = grpc.aio.UnaryStreamCall[SplitRecordingRequest, SplitRecordingResponse]


async def read_windows(
    fleet: Fleet, model: Model, request: SplitRecordingRequest
) -> AsyncGenerator[SplitRecordingResponse, None]:
    """`request.first_window` counts those that have come."""
    request.tokenizer_fingerprint, calls = model.description.model.tokenizer_fingerprint, list[_Call]()

    async def read(link: RenderLink) -> tuple[RenderLink, object]:
        return link, await calls[-1].read()

    async def start(link: RenderLink) -> tuple[RenderLink, object]:
        while calls:
            calls.pop().cancel()
        calls.append(link.stub.SplitRecording(request))
        return await read(link)

    try:
        link, window = await fleet.ask_render(model, start)
        while isinstance(window, SplitRecordingResponse):
            request.first_window += 1
            yield window
            try:
                _, window = await link.call(read)
            except Unavailable:
                link, window = await fleet.ask_render(model, start)
    finally:
        for call in calls:
            call.cancel()
