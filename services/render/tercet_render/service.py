"""The `Render` gRPC service."""

import asyncio
import logging
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc

from tercet import prompts, rpc
from tercet.errors import InvalidRequest, RequestError, Unavailable
from tercet.model_files import ModelFiles
from tercet.settings import RenderSettings
from tercet.v1 import render_pb2 as pb
from tercet.v1.render_pb2_grpc import RenderServicer
from tercet_render import defaults
from tercet_render.formats.jinja import JinjaFormat
from tercet_render.tokenizer import Tokenizer

_log = logging.getLogger(__name__)
_SMALL_REQUEST_BYTES = 64 << 10

_Context = grpc.aio.ServicerContext[Any, Any]


class RenderService(RenderServicer):
    def __init__(self, files: ModelFiles, settings: RenderSettings) -> None:
        self._card, self._log_error_stack = files.card, settings.log_error_stack
        self._tokenizer = Tokenizer(files.tokenizer_folder, trust_remote_code=settings.trust_remote_code)
        self._format = JinjaFormat(self._tokenizer, settings)
        self._description = pb.DescribeResponse(
            model=files.card,
            eos_token_ids=defaults.eos_token_ids(files, self._tokenizer.hf.eos_token_id),
            defaults=defaults.sampling_defaults(files, settings),
        )
        self._vocabulary = self._tokenizer.vocabulary(files.card.vocab_size)
        self._vocabulary.tokenizer_fingerprint = files.card.tokenizer_fingerprint
        # Large requests queue among themselves, so that they neither delay small ones nor fill the memory.
        self._small, self._large = ThreadPoolExecutor(8), ThreadPoolExecutor(2)

    async def Describe(self, request: pb.DescribeRequest, context: _Context) -> pb.DescribeResponse:
        return self._description

    async def GetVocabulary(self, request: pb.GetVocabularyRequest, context: _Context) -> pb.GetVocabularyResponse:
        return self._vocabulary

    async def Encode(self, request: pb.EncodeRequest, context: _Context) -> pb.EncodeResponse:
        threads = self._small if request.ByteSize() <= _SMALL_REQUEST_BYTES else self._large
        try:
            return await asyncio.get_running_loop().run_in_executor(threads, self._encode, request)
        except RequestError as error:
            if self._log_error_stack:
                _log.warning("Refused a request", exc_info=True)
            await rpc.abort(context, error)
        except Exception:
            _log.exception("Failed to render a request")
            await rpc.abort(context, RequestError("Rendering failed."))

    def _encode(self, request: pb.EncodeRequest) -> pb.EncodeResponse:
        if request.tokenizer_fingerprint != self._card.tokenizer_fingerprint:
            raise Unavailable("The render service has changed its tokenizer.")
        response, tokenizer, limits = pb.EncodeResponse(), self._tokenizer, request.limits
        if request.HasField("conversation"):
            token_ids = self._format.encode(request.conversation, limits, add_special_tokens=request.add_special_tokens)
            response.prompts.append(prompts.fit(self._known(token_ids, "messages"), limits, "messages"))
        for text in request.texts.texts:
            token_ids = tokenizer.encode(
                tokenizer.clip(text, limits, "prompt"), add_special_tokens=request.add_special_tokens
            )
            response.prompts.append(prompts.fit(self._known(token_ids, "prompt"), limits, "prompt"))
        for word in request.bad_words:
            bare = word.lstrip()
            for spelling in (bare, f" {bare}") if bare else (word,):
                if token_ids := self._known(tokenizer.encode(spelling), "bad_words"):
                    response.bad_words.add(token_ids=token_ids)
        return response

    def _known(self, token_ids: list[int], field: str) -> list[int]:
        """Some tokenizers have added tokens that the model has no embedding for."""
        if token_ids and max(token_ids) >= self._card.vocab_size:
            raise InvalidRequest(f"{field} holds token {max(token_ids)}, which the model does not know.", param=field)
        return token_ids
