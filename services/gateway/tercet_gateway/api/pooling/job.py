"""The steps that every pooling route takes: have render prepare the inputs, then have a worker pool them."""

import asyncio
import time
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import orjson
from fastapi import Request
from numpy.typing import NDArray

from tercet.runtime.errors import InvalidRequest, RequestError
from tercet.v1 import pooling_pb2 as pb
from tercet.v1.model_pb2 import TASK_EMBED, TASK_TOKEN_CLASSIFY, TASK_TOKEN_EMBED
from tercet.v1.pooling_pb2_grpc import PoolingRenderStub
from tercet.v1.worker_pb2 import PoolInput
from tercet_gateway.api.chat import TemplateFields
from tercet_gateway.api.chat_messages import Message
from tercet_gateway.api.pooling.bodies import CommonFields, Given, InputFields
from tercet_gateway.fleet.model import Model
from tercet_gateway.offload import offload
from tercet_gateway.pipeline import Pipeline
from tercet_gateway.request import PoolingRequest
from tercet_gateway.web import headers

RENDER_TIMEOUT_S = 60
_MANY_VALUES = 1 << 19  # more are checked off the event loop
_IDS_AT_ONCE = 1 << 14

Output = NDArray[np.float32]


class Job:
    def __init__(self, http: Request, prefix: str, fields: CommonFields, model: Model) -> None:
        self.id, self.created = headers.reply_id(prefix, http, fields), int(time.time())
        self.model, self.card, self.pipeline = model, model.description.model, Pipeline.of(http)
        self._fields, self._priority = fields, headers.priority(http, fields)

    def fitting(self, *, special_by_default: bool = True) -> pb.Fitting:
        fields, context_len = self._fields, self.model.context_len
        keep = fields.truncate_prompt_tokens or self.card.pooling.truncate_prompt_tokens or None
        if keep and keep > context_len:
            message = f"truncate_prompt_tokens is {keep!s:.40}, more than the context of {context_len} tokens."
            raise InvalidRequest(message, param="truncate_prompt_tokens")
        return pb.Fitting(
            tokenizer_fingerprint=self.card.tokenizer_fingerprint,
            context_len=context_len,
            keep_tokens=context_len if keep == -1 else keep,
            keep_start=(fields.truncation_side or self.card.pooling.truncation_side) != "left",
            add_special_tokens=special_by_default if fields.add_special_tokens is None else fields.add_special_tokens,
            pad=fields.padding == "max_length",
        )

    def dimensions(self, asked: int | None) -> int:
        """0 for all of them."""
        if asked is None:
            return 0
        pooling, embeds = self.card.pooling, self.card.task in (TASK_EMBED, TASK_TOKEN_EMBED)
        if embeds and asked == pooling.output_size:
            return asked if pooling.matryoshka else 0
        if not (embeds and pooling.matryoshka):
            raise InvalidRequest(f"dimensions needs a Matryoshka embedding model, and {self.model.name} is not one.")
        if pooling.matryoshka_dimensions and asked not in pooling.matryoshka_dimensions[:]:
            raise InvalidRequest(f"dimensions is {asked!s:.40}; this model allows {pooling.matryoshka_dimensions[:]}.")
        if not 1 <= asked <= pooling.output_size:
            raise InvalidRequest(f"dimensions is {asked!s:.40}; the allowed range is [1, {pooling.output_size}].")
        return asked

    def shape(self, given: PoolInput, dimensions: int) -> list[int]:
        size = dimensions or self.card.pooling.output_size
        return [len(given.token_ids), size] if self.card.task in (TASK_TOKEN_EMBED, TASK_TOKEN_CLASSIFY) else [size]

    async def prepare_inputs(self, body: InputFields, *, check_ids: bool = False) -> Sequence[PoolInput]:
        inputs = body.inputs()
        batch = await offload(_packed, inputs)
        batch.input_type, batch.check_ids = body.input_type, check_ids and body.add_special_tokens is not False
        is_chat = batch.sources[0].HasField("messages_json")
        template = TemplateFields(
            chat_template=body.chat_template,
            chat_template_kwargs=body.variables(),
            add_generation_prompt=body.add_generation_prompt,
            continue_final_message=body.continue_final_message,
        )
        conversations = cast(list[list[Message]], inputs) if is_chat else []
        batch.chat.CopyFrom(template.chat_options(template.offered(), conversations))
        return await self.prepare(
            pb.PrepareRequest(fitting=self.fitting(special_by_default=not is_chat), sources=batch)
        )

    async def prepare(self, request: pb.PrepareRequest) -> Sequence[PoolInput]:
        count = len(request.sources.sources or request.scoring.pairs or request.scoring.passages)
        await self.pipeline.visit.screen(self.model.served_name, count)
        if self._fields.prompt_name is not None:
            request.prompt_name = self._fields.prompt_name
        response = await self.pipeline.fleet.ask_render(
            self.model,
            lambda link: link.call(lambda: PoolingRenderStub(link.channel).Prepare(request, timeout=RENDER_TIMEOUT_S)),
        )
        return response.inputs

    async def pool(self, inputs: Sequence[PoolInput], use_activation: bool | None, dimensions: int = 0) -> list[Output]:
        salt = self._fields.cache_salt
        outputs = await self.pipeline.pool(
            PoolingRequest(self.id, self.model, inputs, dimensions, use_activation, self._priority, salt)
        )
        if sum(output.size for output in outputs) > _MANY_VALUES:
            await asyncio.to_thread(_check_finite, outputs)
        else:
            _check_finite(outputs)
        return outputs

    def envelope(self, prompt_tokens: int) -> dict[str, Any]:
        """All of a list reply but its `data`."""
        usage = {"prompt_tokens": prompt_tokens, "total_tokens": prompt_tokens, "completion_tokens": 0}
        head = {"id": self.id, "object": "list", "created": self.created, "model": self.model.name}
        return head | {"system_fingerprint": self.pipeline.fingerprint, "usage": usage}


def _packed(inputs: list[Given]) -> pb.Sources:
    batch = pb.Sources()
    for index, given in enumerate(inputs):
        if isinstance(given, str):
            batch.sources.add(text=given)
        elif isinstance(given[0], int):
            token_ids = batch.sources.add().tokens.token_ids
            try:
                for start in range(0, len(given), _IDS_AT_ONCE):  # protobuf holds the interpreter lock
                    token_ids.extend(given[start : start + _IDS_AT_ONCE])
            except ValueError:
                message = f"input {index} holds a number that is outside the range of token ids."
                raise InvalidRequest(message, param="input") from None
        else:
            batch.sources.add(messages_json=orjson.dumps(given))
    return batch


def _check_finite(outputs: list[Output]) -> None:
    for index, output in enumerate(outputs):
        if not np.isfinite(output).all():
            raise RequestError(
                f"The model gave a value that is not finite for input {index}; a wider --dtype may help."
            )


def count_tokens(inputs: Sequence[PoolInput]) -> int:
    return sum(len(given.token_ids) for given in inputs)
