"""Runs a request for as long as its client stays."""

from collections.abc import Awaitable, Callable

from fastapi import Request, Response
from starlette.types import Receive, Scope, Send

from tercet.runtime.lifecycle import first_of
from tercet_gateway.generation import Generation
from tercet_gateway.pipeline import Pipeline
from tercet_gateway.request import GenerationRequest
from tercet_gateway.web.event_stream import EventStream
from tercet_gateway.web.writer import Writer


class Attended(Response):
    """Does the work of making a response only for as long as the client stays."""

    def __init__(self, work: Callable[[], Awaitable[Response]]) -> None:
        super().__init__()
        self._work = work

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def respond() -> None:
            await (await self._work())(scope, receive, send)

        await first_of(respond(), _disconnection(receive))


class Reply(Response):
    """A generation, as a stream of events or as one body. `JsonRoute` ends it if the client hangs up."""

    def __init__(
        self,
        request: GenerationRequest,
        writer: Callable[[Request, GenerationRequest, Generation], Writer],
        amend: Callable[[Pipeline, GenerationRequest], Awaitable[GenerationRequest]] | None = None,
    ) -> None:
        """`amend` is for a change to the request that takes real work."""
        super().__init__()
        self._request, self._writer, self._amend = request, writer, amend

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        http = Request(scope, receive)
        pipeline, request = Pipeline.of(http), self._request
        if self._amend:
            await pipeline.visit.screen(pipeline.fleet.model(request.fields.model).served_name)
            request = await self._amend(pipeline, request)
        async with pipeline.generate(request) as generation:
            writer = self._writer(http, request, generation)
            if request.fields.stream:
                await EventStream(http, send, writer).run()
            else:
                await (await writer.whole())(scope, receive, send)


async def _disconnection(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
