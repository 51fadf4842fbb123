"""The steps that every pooling route takes: have render prepare the inputs, then have a worker pool them."""

import asyncio
import time
from collections.abc import Iterable, Sequence
from typing import Any, cast

import numpy as np
import orjson

from tercet.runtime.errors import InvalidRequest, RequestError
from tercet.v1 import pooling_pb2 as pb
from tercet.v1.model_pb2 import TASK_EMBED, TASK_TOKEN_EMBED
from tercet.v1.pooling_pb2_grpc import PoolingRenderStub
from tercet.v1.worker_pb2 import PoolInput, PoolRequest
from tercet_gateway.api.pooling.request import ClassifyRequest, PoolingInput, PoolingParams, ScoreRequest
from tercet_gateway.fleet.model import Model
from tercet_gateway.fleet.render_link import RENDER_TIMEOUT_S
from tercet_gateway.protocol.messages import Message, chat_options
from tercet_gateway.protocol.request import Overrides
from tercet_gateway.protocol.tools import Tools
from tercet_gateway.serving.offload import offload
from tercet_gateway.serving.pipeline import Pipeline, PoolOutput

_MANY_VALUES = 1 << 19  # more are checked off the event loop
_IDS_AT_ONCE = 1 << 14


class PoolingJob:
    def __init__(
        self, pipeline: Pipeline, overrides: Overrides, prefix: str, body: PoolingParams, model: Model
    ) -> None:
        self.id, self.created = overrides.reply_id(prefix, body.request_id), int(time.time())
        self.model, self.card, self.pipeline = model, model.description.model, pipeline
        self.fingerprint: str | None = None  # of the worker that answered
        self._body, self._priority = body, overrides.priority_or(body.priority)
        self._token_ids: orjson.Fragment | None = None

    def fitting(self, *, special_by_default: bool = True) -> pb.Fitting:
        body, context_len = self._body, self.model.context_len
        keep = body.truncate_prompt_tokens or self.card.pooling.truncate_prompt_tokens or None
        if keep and keep > context_len:
            message = f"truncate_prompt_tokens is {keep!s:.40}, more than the context of {context_len} tokens."
            raise InvalidRequest(message, param="truncate_prompt_tokens")
        return pb.Fitting(
            tokenizer_fingerprint=self.card.tokenizer_fingerprint,
            context_len=context_len,
            keep_tokens=context_len if keep == -1 else keep,
            keep_start=(body.truncation_side or self.card.pooling.truncation_side) != "left",
            add_special_tokens=special_by_default if body.add_special_tokens is None else body.add_special_tokens,
            pad=body.padding == "max_length",
        )

    def dimensions(self, requested: int | None) -> int:
        """0 for all of them."""
        if requested is None:
            return 0
        pooling, embeds = self.card.pooling, self.card.task in (TASK_EMBED, TASK_TOKEN_EMBED)
        if embeds and requested == pooling.output_size:
            return requested if pooling.matryoshka else 0
        if not (embeds and pooling.matryoshka):
            raise InvalidRequest(f"dimensions needs a Matryoshka embedding model, and {self.model.name} is not one.")
        if pooling.matryoshka_dimensions and requested not in pooling.matryoshka_dimensions[:]:
            raise InvalidRequest(
                f"dimensions is {requested!s:.40}; this model allows {pooling.matryoshka_dimensions[:]}."
            )
        if not 1 <= requested <= pooling.output_size:
            raise InvalidRequest(f"dimensions is {requested!s:.40}; the allowed range is [1, {pooling.output_size}].")
        return requested

    async def prepare_inputs(self, body: ClassifyRequest, *, check_ids: bool = False) -> Sequence[PoolInput]:
        inputs = body.inputs()
        batch = await offload(_packed, inputs)
        batch.input_type, batch.check_ids = body.input_type, check_ids and body.add_special_tokens is not False
        is_chat = batch.sources[0].HasField("messages_json")
        options = chat_options(
            cast(list[list[Message]], inputs) if is_chat else [],
            Tools(),
            body.variables(),
            body.chat_template,
            add_generation_prompt=body.add_generation_prompt,
            continue_final_message=body.continue_final_message,
            documents_json=b"null",
        )
        batch.chat.CopyFrom(options)
        return await self.prepare(
            pb.PrepareRequest(fitting=self.fitting(special_by_default=not is_chat), sources=batch)
        )

    async def prepare(self, request: pb.PrepareRequest) -> Sequence[PoolInput]:
        count = len(request.sources.sources or request.scoring.pairs or request.scoring.passages)
        await self.pipeline.admission.precheck(self.model.served_name, count)
        if self._body.prompt_name is not None:
            request.prompt_name = self._body.prompt_name
        response = await self.pipeline.fleet.ask_render(
            self.model, lambda link: PoolingRenderStub(link.channel).Prepare(request, timeout=RENDER_TIMEOUT_S)
        )
        if isinstance(body := self._body, ClassifyRequest | ScoreRequest) and body.return_token_ids:
            self._token_ids = await asyncio.to_thread(_token_ids, body, request.scoring, response.inputs)
        return response.inputs

    async def pool(
        self, inputs: Sequence[PoolInput], use_activation: bool | None, dimensions: int = 0
    ) -> list[PoolOutput]:
        call = PoolRequest(inputs=inputs, dimensions=dimensions, use_activation=use_activation, priority=self._priority)
        outputs, self.fingerprint = await self.pipeline.pool(call, self.model, self.id, self._body.cache_salt)
        if sum(output.size for output in outputs) > _MANY_VALUES:
            await asyncio.to_thread(_check_finite, outputs)
        else:
            _check_finite(outputs)
        return outputs

    def envelope(self, prompt_tokens: int) -> dict[str, Any]:
        """All of a list reply but its `data`."""
        usage = {"prompt_tokens": prompt_tokens, "total_tokens": prompt_tokens, "completion_tokens": 0}
        head = {"id": self.id, "object": "list", "created": self.created, "model": self.model.name}
        token_ids = {} if self._token_ids is None else {"prompt_token_ids": self._token_ids}
        return head | {"system_fingerprint": self.fingerprint, "usage": usage} | token_ids


def _packed(inputs: list[PoolingInput]) -> pb.Sources:
    batch = pb.Sources()
    for index, source in enumerate(inputs):
        if isinstance(source, str):
            batch.sources.add(text=source)
        elif isinstance(source[0], int):
            token_ids = batch.sources.add().tokens.token_ids
            try:
                for start in range(0, len(source), _IDS_AT_ONCE):  # protobuf holds the interpreter lock
                    token_ids.extend(source[start : start + _IDS_AT_ONCE])
            except ValueError:
                message = f"input {index} holds a number that is outside the range of token ids."
                raise InvalidRequest(message, param="input") from None
        else:
            batch.sources.add(messages_json=orjson.dumps(source))
    return batch


def _token_ids(body: PoolingParams, scoring: pb.Scoring, inputs: Sequence[PoolInput]) -> orjson.Fragment:
    """A list for each item of the reply. An embedder's pair has its query's, and then its document's."""
    rows: Iterable[list[int]] = (one.token_ids[:] for one in inputs)
    if isinstance(body, ScoreRequest) and not scoring.pairs:
        own = {(passage.input_type, passage.text): row for passage, row in zip(scoring.passages, rows, strict=True)}
        rows = (own["query", query] + own["document", document] for query, document in body.pairs().texts)
    return orjson.Fragment(b"[" + b",".join(map(orjson.dumps, rows)) + b"]")


def _check_finite(outputs: list[PoolOutput]) -> None:
    for index, output in enumerate(outputs):
        if not np.isfinite(output).all():
            raise RequestError(
                f"The model gave a value that is not finite for input {index}; a wider --dtype may help."
            )


def count_tokens(inputs: Sequence[PoolInput]) -> int:
    return sum(len(source.token_ids) for source in inputs)
