"""The `Render` and `PoolingRender` gRPC services. They pass each call to a thread."""

import asyncio
import json
import threading
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import grpc

from tercet.model.grammar_tokenizer import compiler_threads
from tercet.runtime.errors import InvalidRequest, Unsupported
from tercet.runtime.transport import rpc
from tercet.v1 import pooling_pb2
from tercet.v1 import render_pb2 as pb
from tercet.v1.pooling_pb2_grpc import PoolingRenderServicer
from tercet.v1.render_pb2_grpc import RenderServicer
from tercet.v1.worker_pb2 import PoolRequest, PoolResponse
from tercet_render.renderer import Renderer

if TYPE_CHECKING:
    from tercet_render.pooling.plugin import PluginRunner
    from tercet_render.pooling.preprocessor import PoolingPreprocessor
    from tercet_render.speech.splitter import RecordingSplitter

_SMALL_REQUEST_BYTES, _FEW_PAIRS = 64 << 10, 128

_Context = grpc.aio.ServicerContext[Any, Any]
_Reply = TypeVar("_Reply")


async def _run(
    method: str, context: _Context, threads: Executor, job: Callable[[threading.Event], _Reply], *, log_refusals: bool
) -> _Reply:
    """The job's event is set when the call ends, since a thread that has begun would outlive a caller who hung up."""
    cancelled = threading.Event()
    work = asyncio.get_running_loop().run_in_executor(threads, job, cancelled)
    try:
        return await rpc.handle(method, context, work, log_refusals=log_refusals)
    finally:
        cancelled.set()


class RenderService(RenderServicer):
    def __init__(self, renderer: Renderer, splitter: "RecordingSplitter | None", *, log_refusals: bool) -> None:
        self._renderer, self._splitter, self._log_refusals = renderer, splitter, log_refusals
        self._run = partial(_run, log_refusals=log_refusals)
        # Whatever may be slow queues among its own kind, so that it neither delays plain requests nor fills the memory.
        self._plain, self._large, self._grammars, self._templates = (compiler_threads(count) for count in (8, 2, 4, 2))
        self._recordings = ThreadPoolExecutor(4)
        self._media = compiler_threads(16)  # most of them wait for other hosts; only a few decode at once

    async def Describe(self, request: pb.DescribeRequest, context: _Context) -> pb.DescribeResponse:
        return self._renderer.description

    async def GetVocabulary(self, request: pb.GetVocabularyRequest, context: _Context) -> pb.GetVocabularyResponse:
        return self._renderer.token_table

    async def GetTokenizerInfo(
        self, request: pb.GetTokenizerInfoRequest, context: _Context
    ) -> pb.GetTokenizerInfoResponse:
        return pb.GetTokenizerInfoResponse(info_json=json.dumps(self._renderer.tokenizer.info()).encode())

    async def Encode(self, request: pb.EncodeRequest, context: _Context) -> pb.EncodeResponse:
        if request.media:
            threads = self._media
        elif request.chat.HasField("template"):
            threads = self._templates
        elif request.ByteSize() > _SMALL_REQUEST_BYTES:
            threads = self._large
        else:
            threads = self._grammars if request.HasField("constraint") or request.HasField("calls") else self._plain
        return await self._run("Render/Encode", context, threads, partial(self._renderer.encode, request))

    async def SplitRecording(self, request: pb.SplitRecordingRequest, context: _Context) -> None:  # type: ignore[override]
        await rpc.handle(
            "Render/SplitRecording", context, self._split(request, context), log_refusals=self._log_refusals
        )

    async def _split(self, request: pb.SplitRecordingRequest, context: _Context) -> None:
        """A write waits for the gateway to read, and no thread is held meanwhile."""
        self._renderer.check_tokenizer(request.tokenizer_fingerprint)
        if self._splitter is None:
            raise Unsupported("This model does not transcribe.")
        windows = self._splitter.split(request)
        try:
            while window := await asyncio.wrap_future(step := self._recordings.submit(next, windows, None)):
                await context.write(window)
        finally:
            step.add_done_callback(lambda _: windows.close())  # a generator cannot be closed while it runs


class PoolingService(PoolingRenderServicer):
    def __init__(
        self, preprocessor: "PoolingPreprocessor", plugin: "PluginRunner | None", *, log_refusals: bool
    ) -> None:
        self._preprocessor, self._plugin, self._run = preprocessor, plugin, partial(_run, log_refusals=log_refusals)
        # As in `RenderService`, what may be slow queues among its own kind.
        self._plain, self._slow, self._plugins = (ThreadPoolExecutor(count) for count in (4, 2, 4))

    async def Prepare(self, request: pooling_pb2.PrepareRequest, context: _Context) -> pooling_pb2.PrepareResponse:
        slow = (
            request.ByteSize() > _SMALL_REQUEST_BYTES
            or len(request.scoring.pairs) > _FEW_PAIRS
            or request.sources.chat.HasField("template")
        )
        job = partial(self._preprocessor.prepare, request)
        return await self._run("PoolingRender/Prepare", context, self._slow if slow else self._plain, job)

    async def Process(
        self, steps: AsyncIterator[pooling_pb2.ProcessRequest], context: _Context
    ) -> AsyncIterator[pooling_pb2.ProcessResponse]:
        def begin(start: pooling_pb2.ProcessStart) -> tuple[PoolRequest, Callable[[PoolResponse], bytes]]:
            if self._plugin is None:
                raise InvalidRequest("This model has no IO processor plugin.", param="task")
            return self._plugin.begin(start)

        steps, call = aiter(steps), ("PoolingRender/Process", context, self._plugins)
        if (first := await anext(steps, None)) is None:
            return
        work, finish = await self._run(*call, lambda _: begin(first.start))
        yield pooling_pb2.ProcessResponse(work=work)
        if (second := await anext(steps, None)) is not None:
            yield pooling_pb2.ProcessResponse(result_json=await self._run(*call, lambda _: finish(second.outputs)))
