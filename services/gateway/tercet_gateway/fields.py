"""The request fields that the APIs share, with the rules that need no model."""

import re
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, Field, ValidationInfo, model_validator

from tercet.runtime.errors import InvalidRequest
from tercet.runtime.settings import MAX_STOP_STRINGS
from tercet_gateway.constraints import ConstraintFields
from tercet_gateway.schema import INT32, INT64, ONE_OR_MANY, Fields, at_most, entries_at_most, within

MAX_SEQUENCES = 16384
"""In one request: prompts times `n`."""
MAX_REQUEST_ID = 256


def _no_empty_strings(texts: list[str], info: ValidationInfo) -> list[str]:
    if not all(texts):
        raise InvalidRequest(f"{info.field_name} holds an empty string.")
    return texts


def _check_salt(salt: str) -> str:
    if not re.fullmatch(r"[^@/\\\x00]{1,128}", salt):
        raise InvalidRequest(
            "cache_salt must be 1 to 128 characters, none of them @, /, \\ or NUL.", param="cache_salt"
        )
    return salt


Texts = list[Annotated[str, Field(max_length=1024)]]
NONE_EMPTY = AfterValidator(_no_empty_strings)


class StreamOptions(Fields):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class RequestFields(Fields):
    """What every request for a worker's time may say."""

    model: str | None = None
    priority: Annotated[int, within(*INT32)] = 0
    cache_salt: Annotated[str, AfterValidator(_check_salt)] | None = None
    request_id: Annotated[str, Field(max_length=MAX_REQUEST_ID)] | None = None


class ChoiceFields(RequestFields, ConstraintFields):
    """What decides one choice, in every API. Where the default is None, the model's own applies if it has one."""

    temperature: Annotated[float, within(0, 2, param=True)] | None = None
    top_p: Annotated[float, within(0, 1, param=True)] | None = None
    top_k: Annotated[int, within(-1)] | None = None
    min_p: Annotated[float, within(0, 1)] | None = None
    presence_penalty: Annotated[float, within(-2, 2)] | None = None
    frequency_penalty: Annotated[float, within(-2, 2)] | None = None
    repetition_penalty: Annotated[float, within(0, open_low=True)] | None = None
    seed: Annotated[int, within(*INT64)] = -1
    stop: Annotated[Texts, at_most(MAX_STOP_STRINGS), NONE_EMPTY, ONE_OR_MANY] = []
    stop_token_ids: Annotated[list[int], at_most(128)] = []
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    min_tokens: Annotated[int, within(0)] | None = None
    logit_bias: Annotated[dict[str, Annotated[float, Field(allow_inf_nan=False)]], entries_at_most(1024)] = {}
    allowed_token_ids: Annotated[list[int], at_most(1 << 18)] | None = None
    bad_words: Annotated[Texts, at_most(128), NONE_EMPTY] = []
    skip_special_tokens: bool | None = None
    spaces_between_special_tokens: bool = True  # tokens' bytes are joined as they are, so none are ever added
    truncate_prompt_tokens: Annotated[int, within(-1, param=True)] | None = None
    truncation_side: Literal["left", "right"] = "left"
    stream: bool = False
    mm_processor_kwargs: dict[str, Any] = {}
    thinking_token_budget: Annotated[int, within(-1, INT32[1], param=True)] = -1

    _NOT_BUILT: ClassVar[dict[str, Callable[[Any], object]]] = {
        **dict.fromkeys(
            ("use_beam_search", "repetition_detection", "vllm_xargs", "kv_transfer_params", "ec_transfer_params"), bool
        ),
        **dict.fromkeys(("watermarking", "media_io_kwargs", "return_prompt_text"), bool),
    }
    """Documented fields that Tercet cannot honour, each with a test for the values that would change the answer."""

    @property
    def thinking_budget(self) -> int | None:
        return None if self.thinking_token_budget == -1 else self.thinking_token_budget

    @model_validator(mode="before")
    @classmethod
    def _refuse_what_is_not_built(cls, body: Any) -> Any:
        for name, matters in cls._NOT_BUILT.items() if isinstance(body, dict) else ():
            if (value := body.get(name)) is not None and matters(value):
                raise InvalidRequest(f"{name} is not supported by this server.", param=name)
        return body

    @model_validator(mode="after")
    def _leave_something(self) -> Self:
        if self.truncate_prompt_tokens == 0:
            raise InvalidRequest("truncate_prompt_tokens of 0 would leave no prompt.", param="truncate_prompt_tokens")
        if self.allowed_token_ids == []:
            raise InvalidRequest("allowed_token_ids is empty, so no token could be chosen.")
        return self


class SamplingFields(ChoiceFields):
    """With what a reply made of choices may show."""

    n: Annotated[int, within(1, MAX_SEQUENCES)] = 1
    prompt_logprobs: Annotated[int, within(-1, param=True)] | None = None
    logprob_token_ids: Annotated[list[int], at_most(1 << 18)] = []
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    return_token_offsets: bool = False  # on the render routes
    echo: bool = False
    stream_options: StreamOptions | None = None
    stream_interval: Annotated[int, within(1)] = 1

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.stream_options and self.stream_options.model_fields_set and not self.stream:
            raise InvalidRequest("stream_options needs stream to be true.", param="stream_options")
        if self.prompt_logprobs and self.stream:
            raise InvalidRequest("prompt_logprobs cannot be streamed.", param="prompt_logprobs")
        if len(self.logprob_token_ids) > 256:
            raise InvalidRequest("logprob_token_ids may hold at most 256 ids.", param="logprob_token_ids")
        return self
