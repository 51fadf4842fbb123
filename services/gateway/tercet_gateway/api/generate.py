"""`POST /inference/v1/generate`: token ids in; token ids, text or a parsed message out."""

from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal, cast

from fastapi import APIRouter, Request, Response
from pydantic import model_validator

from tercet.runtime.errors import InvalidRequest
from tercet.v1.render_pb2 import REASONING_ENDED, REASONING_UNSPECIFIED
from tercet_gateway import sampling
from tercet_gateway.api import chunks
from tercet_gateway.api.assistant import MessageWriter
from tercet_gateway.api.dialect import Dialect
from tercet_gateway.fields import SamplingFields
from tercet_gateway.offload import offload
from tercet_gateway.output.choice import Delta
from tercet_gateway.pipeline import Pipeline
from tercet_gateway.planning import Plan
from tercet_gateway.request import GenerationRequest, Named, Reading
from tercet_gateway.schema import Fields, Json, TokenIds, within
from tercet_gateway.tools import ToolFields
from tercet_gateway.web import headers
from tercet_gateway.web.body import JsonRoute

router = APIRouter(route_class=JsonRoute)

_OUTER = (
    "request_id",
    "model",
    "stream",
    "stream_options",
    "cache_salt",
    "priority",
    "return_token_ids",
    "output_mode",
)
_NOT_SAMPLING = ("truncate_prompt_tokens", "truncation_side", "echo")


class _ParseContext(ToolFields):
    include_reasoning: bool = True


class _SamplingParams(SamplingFields):
    max_tokens: Annotated[int, within(0, param=True)] | None = None
    logprobs: Annotated[int, within(-1, param=True)] | None = None
    detokenize: bool = True
    output_mode: Literal["tokens", "text", "derender"] = "tokens"

    _NOT_BUILT: ClassVar[dict[str, Callable[[Any], object]]] = SamplingFields._NOT_BUILT | dict.fromkeys(
        ("prompt_logprob_token_ids", "prompt_logprob_start", "trace_decode_token_ids", "extra_args"), bool
    )


class GenerateRequest(Fields):
    token_ids: TokenIds
    sampling_params: _SamplingParams
    parse_context: _ParseContext | None = None
    reasoning_ended: bool = False

    @model_validator(mode="before")
    @classmethod
    def _gather_options(cls, body: Any) -> Any:
        """So that the rules which span them apply here as in chat."""
        if not isinstance(body, dict) or not isinstance(params := body.get("sampling_params"), dict):
            return body
        for name in ("features", "kv_transfer_params"):
            if body.get(name):
                raise InvalidRequest(f"{name} is not supported by this server.", param=name)
        outer = {name: body.get(name) for name in _OUTER}
        return body | {"sampling_params": params | outer | dict.fromkeys(_NOT_SAMPLING)}


def amend_schemas(schemas: Json) -> None:
    """Show the options in the OpenAPI document where callers put them, rather than where they are gathered."""
    outer, inner = (schemas[model.__name__]["properties"] for model in (GenerateRequest, _SamplingParams))
    outer |= {name: inner.pop(name) for name in _OUTER}
    for name in _NOT_SAMPLING:
        del inner[name]


class _Generate(Dialect):
    reports_load = False

    def __init__(self, request: GenerationRequest, plan: Plan) -> None:
        super().__init__(request, plan)
        self._mode, self._writer = cast(_SamplingParams, request.fields).output_mode, MessageWriter(plan)
        self._begun: set[int] = set()

    @property
    def only_text_varies(self) -> bool:
        return False

    def head(self, *, streamed: bool) -> Json:
        head = {"request_id": self.request.id, "output_mode": self._mode}
        return head | ({"usage": None} if streamed else {"model": self.plan.model.name, "created": self.created})

    def chunk(self, delta: Delta) -> Json | None:
        role = {} if delta.index in self._begun else {"role": "assistant"}
        self._begun.add(delta.index)
        parsed = {"delta": role | self._writer.delta(delta)} if self._mode == "derender" else {}
        ids = self.prompt_token_ids(self.plan.prompts[0]) if role else None
        return {"choices": [self._choice(delta) | parsed], **({"prompt_token_ids": ids} if ids else {})}

    def body(self, choices: list[Delta]) -> Json:
        parsed = [{"message": self._writer.message(choice)} if self._mode == "derender" else {} for choice in choices]
        return {
            "choices": [self._choice(choice) | message for choice, message in zip(choices, parsed, strict=True)],
            "prompt_logprobs": self.prompt_logprobs(choices[0]),
            "prompt_token_ids": self.prompt_token_ids(self.plan.prompts[0]),
        }

    def _choice(self, delta: Delta) -> Json:
        write = self.logprobs.tokens if self._mode == "tokens" else self.logprobs.chat
        return {
            "index": delta.index,
            "token_ids": delta.token_ids,
            "logprobs": write(delta.logprobs) if self.request.logprobs else None,
            "finish_reason": self._writer.finish_reason(delta),
            "stop_reason": delta.stop_reason,
            **({"text": delta.parsed.content} if self._mode == "text" else {}),
        }


def _reading(params: _SamplingParams, context: _ParseContext | None) -> Reading | None:
    if context and params.output_mode == "derender":
        return Reading(context.offered(), context.include_reasoning)
    if context and params.output_mode == "tokens" and params.stop:  # to find the calls, where they do not apply
        return Reading(context.offered(), include_reasoning=True)
    return None


@router.post("/inference/v1/generate")
async def generate(body: GenerateRequest, http: Request) -> Response:
    params, context = body.sampling_params, body.parse_context
    model = Pipeline.of(http).fleet.model(params.model)
    if not body.token_ids:
        raise InvalidRequest("token_ids is empty.", param="token_ids")
    await offload(sampling.check_token_ids, body.token_ids, model, "token_ids", "token_ids")
    if not params.detokenize and (params.stop or params.output_mode != "tokens"):
        raise InvalidRequest("detokenize must be true for stop strings and for an output_mode other than tokens.")
    parses = params.output_mode == "derender"
    if parses and context is None and (model.description.tool_parser or model.description.reasoning_parser):
        raise InvalidRequest("output_mode derender needs the parse_context that render gave.", param="parse_context")
    request = GenerationRequest(
        id=headers.reply_id("generate-tokens-", http, params),
        prompts=[body.token_ids],
        fields=params,
        priority=headers.priority(http, params),
        max_tokens=Named.first(params, "max_tokens"),
        logprobs=Named.first(params, "logprobs"),
        prompt_logprobs=Named.first(params, "prompt_logprobs"),
        structured=params.structured(),
        thinking_token_budget=params.thinking_budget,
        reasoning=REASONING_ENDED if body.reasoning_ended else REASONING_UNSPECIFIED,
        reading=_reading(params, context),
        model_defaults=False,
    )
    return chunks.reply(request, _Generate)
