"""The `PoolingRender` gRPC service."""

import asyncio
import threading
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

import grpc

from tercet.runtime.errors import InvalidRequest
from tercet.runtime.transport import rpc
from tercet.v1 import pooling_pb2 as pb
from tercet.v1.pooling_pb2_grpc import PoolingRenderServicer
from tercet_render.pooling.plugin import Begun, Plugin
from tercet_render.pooling.preparer import Preparer

_SMALL_REQUEST_BYTES, _FEW_PAIRS = 64 << 10, 128

_Context = grpc.aio.ServicerContext[Any, Any]
_Reply = TypeVar("_Reply")


class PoolingService(PoolingRenderServicer):
    def __init__(self, preparer: Preparer, plugin: Plugin | None, *, log_refusals: bool) -> None:
        self._preparer, self._plugin, self._log_refusals = preparer, plugin, log_refusals
        # As in `RenderService`, what may be slow queues among its own kind.
        self._plain, self._slow, self._plugins = (ThreadPoolExecutor(count) for count in (4, 2, 4))

    async def Prepare(self, request: pb.PrepareRequest, context: _Context) -> pb.PrepareResponse:
        slow = (
            request.ByteSize() > _SMALL_REQUEST_BYTES
            or len(request.scoring.pairs) > _FEW_PAIRS
            or request.sources.chat.HasField("template")
        )
        threads = self._slow if slow else self._plain
        over = threading.Event()  # so that a thread does not work on for a caller who has gone
        try:
            job = partial(self._preparer.prepare, request, lambda: not over.is_set())
            return await self._run("Prepare", context, threads, job)
        finally:
            over.set()

    async def Process(
        self, steps: AsyncIterator[pb.ProcessRequest], context: _Context
    ) -> AsyncIterator[pb.ProcessResponse]:
        def plugin() -> Plugin:
            if self._plugin is None:
                raise InvalidRequest("This model has no IO processor plugin.", param="task")
            return self._plugin

        steps = aiter(steps)
        if (first := await anext(steps, None)) is None:
            return
        begun: Begun = await self._run("Process", context, self._plugins, lambda: plugin().begin(first.start))
        yield pb.ProcessResponse(work=begun.work)
        if (second := await anext(steps, None)) is not None:
            result = await self._run("Process", context, self._plugins, lambda: plugin().finish(begun, second.outputs))
            yield pb.ProcessResponse(result_json=result)

    async def _run(
        self, method: str, context: _Context, threads: ThreadPoolExecutor, job: Callable[[], _Reply]
    ) -> _Reply:
        work = asyncio.get_running_loop().run_in_executor(threads, job)
        return await rpc.handle(f"PoolingRender/{method}", context, work, log_refusals=self._log_refusals)
