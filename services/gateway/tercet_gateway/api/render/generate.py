"""`POST /inference/v1/generate`: token ids in; token ids, text or a parsed message out."""

from typing import Any, Literal, cast

from pydantic import model_validator

from tercet.runtime.errors import InvalidRequest
from tercet.v1.render_pb2 import REASONING_ENDED, REASONING_UNSPECIFIED
from tercet_gateway.api.openai.chat_writer import MessageWriter
from tercet_gateway.api.openai.chunks import ChoiceFormat
from tercet_gateway.fleet.model import Model
from tercet_gateway.output.choice import Delta
from tercet_gateway.protocol import fields
from tercet_gateway.protocol.request import GenerationRequest, NamedValue, Overrides, ParseOptions
from tercet_gateway.protocol.sampling_params import SamplingParams
from tercet_gateway.protocol.schema import Json, RequestModel, TokenIds, refuse
from tercet_gateway.protocol.tools import ToolChoiceParam, ToolList, Tools
from tercet_gateway.serving import sampling
from tercet_gateway.serving.planning import Plan

_OUTER = (
    *("request_id", "model", "stream", "stream_options"),
    *("cache_salt", "priority", "return_token_ids", "output_mode"),
)
_NOT_SAMPLING = ("truncate_prompt_tokens", "truncation_side", "echo")


class _ToolCalls(RequestModel):
    tools: ToolList = []
    tool_choice: ToolChoiceParam | None = None
    parallel_tool_calls: bool = True


class _ParseContext(_ToolCalls):
    include_reasoning: bool = True


class _SamplingParams(SamplingParams):
    max_tokens: fields.MaxTokensOrZero = None
    logprobs: fields.CountOrAll = None
    detokenize: bool = True
    tool_calls: _ToolCalls | None = None
    output_mode: Literal["tokens", "text", "derender"] = "tokens"

    _unsupported = refuse(
        fields.UNSUPPORTED
        | dict.fromkeys(
            ("prompt_logprob_token_ids", "prompt_logprob_start", "trace_decode_token_ids", "extra_args"), bool
        )
    )


class GenerateRequest(RequestModel):
    token_ids: TokenIds
    sampling_params: _SamplingParams
    parse_context: _ParseContext | None = None
    reasoning_ended: bool = False

    _unsupported = refuse(dict.fromkeys(("features", "kv_transfer_params"), bool))

    @model_validator(mode="before")
    @classmethod
    def _gather_options(cls, body: Any) -> Any:
        """So that the rules which span them apply here as in chat."""
        if not isinstance(body, dict) or not isinstance(params := body.get("sampling_params"), dict):
            return body
        outer = {name: body.get(name) for name in _OUTER}
        return body | {"sampling_params": params | outer | dict.fromkeys(_NOT_SAMPLING)}

    def to_request(self, overrides: Overrides, model: Model) -> GenerationRequest:
        params = self.sampling_params
        if not self.token_ids:
            raise InvalidRequest("token_ids is empty.", param="token_ids")
        sampling.check_token_ids(self.token_ids, model, "token_ids", "token_ids")
        if not params.detokenize and (params.stop or params.output_mode != "tokens"):
            raise InvalidRequest("detokenize must be true for stop strings and for an output_mode other than tokens.")
        if params.output_mode == "derender" and self.parse_context is None and model.has_markup:
            raise InvalidRequest(
                "output_mode derender needs the parse_context that render gave.", param="parse_context"
            )
        calls = params.tool_calls or self.parse_context or _ToolCalls()
        return GenerationRequest(
            id=overrides.reply_id("generate-tokens-", params.request_id),
            prompts=[self.token_ids],
            params=params,
            priority=overrides.priority_or(params.priority),
            max_tokens=NamedValue.first(params, "max_tokens"),
            logprobs=NamedValue.first(params, "logprobs"),
            prompt_logprobs=NamedValue.first(params, "prompt_logprobs"),
            constraint=params.constraint(),
            tools=Tools.of(calls.tools, calls.tool_choice, calls.parallel_tool_calls),
            reasoning=REASONING_ENDED if self.reasoning_ended else REASONING_UNSPECIFIED,
            parsing=self._parse_options(),
            model_defaults=False,
        )

    def _parse_options(self) -> ParseOptions | None:
        """Plain tokens are parsed too, for stop strings, which spare reasoning and calls, and to check the calls."""
        params, context = self.sampling_params, self.parse_context
        if params.output_mode == "text" or not (context or params.tool_calls):
            return None
        return ParseOptions(context is None or context.include_reasoning or params.output_mode == "tokens")


def amend_schemas(schemas: Json) -> None:
    """Show the options in the OpenAPI document where callers put them, rather than where they are gathered."""
    outer, inner = (schemas[model.__name__]["properties"] for model in (GenerateRequest, _SamplingParams))
    outer |= {name: inner.pop(name) for name in _OUTER}
    for name in _NOT_SAMPLING:
        del inner[name]


class GenerateFormat(ChoiceFormat):
    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self._mode, self._writer = cast(_SamplingParams, self.params).output_mode, MessageWriter(plan)
        self._begun: set[int] = set()
        self.only_text_varies = False  # every chunk has its token ids

    def head(self, *, streamed: bool) -> Json:
        head = {"request_id": self.request.id, "output_mode": self._mode}
        return head | ({"usage": None} if streamed else {"model": self.plan.model.name, "created": self.created})

    def chunk(self, delta: Delta) -> Json | None:
        role = {} if delta.index in self._begun else {"role": "assistant"}
        self._begun.add(delta.index)
        parsed = {"delta": role | self._writer.delta(delta)} if self._mode == "derender" else {}
        ids = self.prompt_token_ids(0) if role else None
        return {"choices": [self._choice(delta) | parsed], **({"prompt_token_ids": ids} if ids else {})}

    def body(self, choices: list[Delta]) -> Json:
        parsed = [{"message": self._writer.message(choice)} if self._mode == "derender" else {} for choice in choices]
        return {
            "choices": [self._choice(choice) | message for choice, message in zip(choices, parsed, strict=True)],
            "prompt_logprobs": self.prompt_logprobs(choices[0]),
            "prompt_token_ids": self.prompt_token_ids(0),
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
