"""The `Render` gRPC service."""

import asyncio
import json
import threading
from typing import Any

import grpc

from tercet.model.grammar_tokenizer import compiler_threads
from tercet.runtime.transport import rpc
from tercet.v1 import render_pb2 as pb
from tercet.v1.render_pb2_grpc import RenderServicer
from tercet_render.renderer import Renderer

_SMALL_REQUEST_BYTES = 64 << 10

_Context = grpc.aio.ServicerContext[Any, Any]


class RenderService(RenderServicer):
    def __init__(self, renderer: Renderer, *, log_refusals: bool) -> None:
        self._renderer, self._log_refusals = renderer, log_refusals
        # Whatever may be slow queues among its own kind, so that it neither delays plain requests nor fills the memory.
        self._plain, self._large, self._grammars, self._templates = (compiler_threads(count) for count in (8, 2, 4, 2))
        self._images = compiler_threads(16)  # most of them wait for other hosts; only a few decode at once

    async def Describe(self, request: pb.DescribeRequest, context: _Context) -> pb.DescribeResponse:
        return self._renderer.description

    async def GetVocabulary(self, request: pb.GetVocabularyRequest, context: _Context) -> pb.GetVocabularyResponse:
        return self._renderer.token_table

    async def GetTokenizerInfo(
        self, request: pb.GetTokenizerInfoRequest, context: _Context
    ) -> pb.GetTokenizerInfoResponse:
        return pb.GetTokenizerInfoResponse(info_json=json.dumps(self._renderer.tokenizer.info()).encode())

    async def Encode(self, request: pb.EncodeRequest, context: _Context) -> pb.EncodeResponse:
        if request.images:
            threads = self._images
        elif request.chat.HasField("template"):
            threads = self._templates
        elif request.ByteSize() > _SMALL_REQUEST_BYTES:
            threads = self._large
        else:
            threads = self._grammars if request.HasField("constraint") else self._plain
        cancelled = threading.Event()
        work = asyncio.get_running_loop().run_in_executor(threads, self._renderer.encode, request, cancelled)
        try:
            return await rpc.handle("Render/Encode", context, work, log_refusals=self._log_refusals)
        finally:
            cancelled.set()  # a thread that has begun would outlive a caller who hung up
