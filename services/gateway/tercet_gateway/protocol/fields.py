"""The types of the fields that dialects share. Each request body lists its own fields, in these types."""

import re
from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo

from tercet.model.media import VIDEO_LOADER_KEYS, VIDEO_SAMPLING_KEYS
from tercet.runtime.errors import InvalidRequest
from tercet.runtime.settings import MAX_STOP_STRINGS
from tercet_gateway.protocol.schema import INT32, INT64, ONE_OR_MANY, RequestModel, at_most, entries_at_most, within

MAX_SEQUENCES = 16384
"""In one request: prompts times `n`."""
MAX_REQUEST_ID = 256


def _no_empty_strings(texts: list[str], info: ValidationInfo) -> list[str]:
    if not all(texts):
        raise InvalidRequest(f"{info.field_name} holds an empty string.")
    return texts


def _none_if_empty(stop: Any) -> Any:
    return [] if stop == "" else stop


def _turns_something_on(options: Any) -> bool:
    return any(options.values()) if isinstance(options, dict) else bool(options)


def _check_salt(salt: str) -> str:
    if not re.fullmatch(r"[^@/\\\x00]{1,128}", salt):
        raise InvalidRequest(
            "cache_salt must be 1 to 128 characters, none of them @, /, \\ or NUL.", param="cache_salt"
        )
    return salt


Texts = list[Annotated[str, Field(max_length=1024)]]
NONE_EMPTY = AfterValidator(_no_empty_strings)


class StreamOptions(RequestModel):
    include_usage: bool = False
    continuous_usage_stats: bool = False


Priority = Annotated[int, within(*INT32)]
Metadata = Annotated[
    dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]], entries_at_most(16)
]
CacheSalt = Annotated[str, AfterValidator(_check_salt)] | None
RequestId = Annotated[str, Field(max_length=MAX_REQUEST_ID)] | None
Temperature = Annotated[float, within(0, 2, param=True)] | None
TopP = Annotated[float, within(0, 1, param=True)] | None
TopK = Annotated[int, within(-1)] | None
MinP = Annotated[float, within(0, 1)] | None
Penalty = Annotated[float, within(-2, 2)] | None
RepetitionPenalty = Annotated[float, within(0, open_low=True)] | None
Seed = Annotated[int, within(*INT64)]
Stop = Annotated[Texts, at_most(MAX_STOP_STRINGS), NONE_EMPTY, ONE_OR_MANY, BeforeValidator(_none_if_empty)]
StopTokenIds = Annotated[list[int], at_most(128)]
MinTokens = Annotated[int, within(0)] | None
MaxTokens = Annotated[int, within(1, param=True)] | None
MaxTokensOrZero = Annotated[int, within(0, param=True)] | None
LogitBias = Annotated[dict[str, Annotated[float, Field(allow_inf_nan=False)]], entries_at_most(1024)]
TokenIdSet = Annotated[list[int], at_most(1 << 18)]
BadWords = Annotated[Texts, at_most(128), NONE_EMPTY]
CountOrAll = Annotated[int, within(-1, param=True)] | None  # -1 is all
Side = Literal["left", "right"]
ThinkingBudget = Annotated[int, within(-1, INT32[1], param=True)]  # -1 is none
NumChoices = Annotated[int, within(1, MAX_SEQUENCES)]
StreamInterval = Annotated[int, within(1)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Documents = Annotated[list[dict[str, Any]], at_most(1024)] | None


def _cannot_be_applied(loading: Any) -> object:
    if not isinstance(loading, dict):
        return loading
    video = loading.get("video") or {}
    return (
        loading.get("image") or not isinstance(video, dict) or video.keys() - {*VIDEO_SAMPLING_KEYS, *VIDEO_LOADER_KEYS}
    )


def with_video_sampling(body: Any) -> Any:
    """vLLM takes a video's `fps` and `num_frames` in `media_io_kwargs` too, where -1 leaves one to the model."""
    match body:
        case {"media_io_kwargs": {"video": dict(video)}} if isinstance(
            own := body.get("mm_processor_kwargs") or {}, dict
        ):
            sampling = {key: video[key] for key in VIDEO_SAMPLING_KEYS if video.get(key, -1) != -1}
            return body | {"mm_processor_kwargs": sampling | own}
    return body


UNSUPPORTED: dict[str, Callable[[Any], object] | None] = {
    **dict.fromkeys(("use_beam_search", "vllm_xargs", "return_prompt_text"), bool),
    **dict.fromkeys(("kv_transfer_params", "ec_transfer_params", "watermarking"), _turns_something_on),
    "repetition_detection": lambda value: value.get("max_pattern_size") if isinstance(value, dict) else value,
    "media_io_kwargs": _cannot_be_applied,
}
"""vLLM's fields that every dialect must `refuse`."""
