"""The options that dialects share, with the rules that span several of them and need no model."""

from typing import Any

from pydantic import model_validator

from tercet.runtime.errors import InvalidRequest
from tercet_gateway.protocol import fields
from tercet_gateway.protocol.constraints import Choices, Format, NamedConstraint, ResponseFormat, StructuredOutputs
from tercet_gateway.protocol.schema import Json, RequestModel


class CommonParams(RequestModel):
    """The options of every dialect. Where the default is None, the model's own applies if it has one."""

    model: str | None = None
    priority: fields.Priority = 0
    cache_salt: fields.CacheSalt = None
    request_id: fields.RequestId = None
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: Any = None
    guided_regex: str | None = None
    guided_choice: Choices | None = None
    guided_grammar: str | None = None
    temperature: fields.Temperature = None
    top_p: fields.TopP = None
    top_k: fields.TopK = None
    min_p: fields.MinP = None
    presence_penalty: fields.Penalty = None
    frequency_penalty: fields.Penalty = None
    repetition_penalty: fields.RepetitionPenalty = None
    seed: fields.Seed = -1
    stop: fields.Stop = []
    stop_token_ids: fields.StopTokenIds = []
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    min_tokens: fields.MinTokens = None
    logit_bias: fields.LogitBias = {}
    allowed_token_ids: fields.TokenIdSet | None = None
    bad_words: fields.BadWords = []
    skip_special_tokens: bool | None = None
    spaces_between_special_tokens: bool = True  # tokens' bytes are joined as they are, so none are ever added
    truncate_prompt_tokens: fields.CountOrAll = None
    truncation_side: fields.Side = "left"
    mm_processor_kwargs: Json = {}
    _video_sampling = model_validator(mode="before")(staticmethod(fields.with_video_sampling))
    thinking_token_budget: fields.ThinkingBudget = -1
    stream: bool = False


class SamplingParams(CommonParams):
    """With the options that the Responses and Messages APIs lack."""

    n: fields.NumChoices = 1
    prompt_logprobs: fields.CountOrAll = None
    logprob_token_ids: fields.TokenIdSet = []
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    return_token_offsets: bool = False  # on the render routes
    echo: bool = False
    stream_options: fields.StreamOptions | None = None
    stream_interval: fields.StreamInterval = 1

    @staticmethod
    def of(body: RequestModel) -> "SamplingParams":
        """From a body that has all these fields, and has checked each. `model_construct` takes five times as long."""
        values = vars(body)
        params = _DEFAULTS.model_copy(update={name: values[name] for name in vars(_DEFAULTS)})
        params.model_post_init(None)
        return params

    def model_post_init(self, context: Any) -> None:
        if self.truncate_prompt_tokens == 0:
            raise InvalidRequest("truncate_prompt_tokens of 0 would leave no prompt.", param="truncate_prompt_tokens")
        if self.allowed_token_ids == []:
            raise InvalidRequest("allowed_token_ids is empty, so no token could be chosen.")
        if self.stream_options and any(dict(self.stream_options).values()) and not self.stream:
            raise InvalidRequest("stream_options needs stream to be true.", param="stream_options")
        if self.prompt_logprobs and self.stream:
            raise InvalidRequest("prompt_logprobs cannot be streamed.", param="prompt_logprobs")
        if len(self.logprob_token_ids) > 256:
            raise InvalidRequest("logprob_token_ids may hold at most 256 ids.", param="logprob_token_ids")

    @property
    def thinking_budget(self) -> int | None:
        return None if self.thinking_token_budget == -1 else self.thinking_token_budget

    def constraint(self, *formats: Format) -> NamedConstraint | None:
        """The one that the request has, whichever field it is in."""
        found = [
            *formats,
            ("response_format", self.response_format.structured_outputs() if self.response_format else None),
            ("structured_outputs", self.structured_outputs),
        ]
        for kind in ("json", "regex", "choice", "grammar"):
            if (value := getattr(self, f"guided_{kind}")) is not None:
                found.append((f"guided_{kind}", StructuredOutputs(**{kind: value})))
        named: list[NamedConstraint] = []
        for field, outputs in found:
            if outputs and all(outputs != other for _, other in named):  # clients send one under two names, to be safe
                named.append((field, outputs))
        schemas = (outputs.json_schema for _, outputs in named)
        if any(isinstance(schema, dict) and schema.get("type") == "object" for schema in schemas):
            named = [(field, outputs) for field, outputs in named if not outputs.json_object]  # it follows from that
        if len(named) > 1:
            raise InvalidRequest(f"{named[0][0]} and {named[1][0]} each constrain the reply; give only one.")
        return named[0] if named else None


_DEFAULTS = SamplingParams.model_construct()
