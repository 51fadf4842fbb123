"""A call's options, with vLLM's names and defaults. The gateway checks their values, as it does any request's."""

import copy
import dataclasses
import math
from dataclasses import dataclass
from typing import Any, Self

Json = dict[str, Any]

_UNSUPPORTED = (
    *("logits_processors", "extra_args", "repetition_detection", "watermarking"),
    *("prompt_logprob_token_ids", "prompt_logprob_start"),
)
_NO_EFFECT = "output_kind", "stream_interval", "flat_logprobs", "skip_clone", "skip_reading_prefix_cache"


@dataclass
class StructuredOutputsParams:
    """Exactly one of the first five holds the reply."""

    json: str | Json | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None
    disable_any_whitespace: bool = False
    disable_additional_properties: bool = False
    whitespace_pattern: str | None = None
    structural_tag: str | None = None


@dataclass(kw_only=True)
class SamplingParams:
    """These defaults apply as they stand, whatever the model's generation config says."""

    n: int = 1
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    seed: int | None = None
    max_tokens: int | None = 16
    min_tokens: int = 0
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    logprob_token_ids: list[int] | None = None
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None
    structured_outputs: StructuredOutputsParams | None = None
    thinking_token_budget: int | None = None
    truncate_prompt_tokens: int | None = None
    detokenize: bool = True
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True

    # These change no answer.
    output_kind: Any = None
    stream_interval: int | None = None
    flat_logprobs: bool = False
    skip_clone: bool = False
    skip_reading_prefix_cache: bool | None = None

    # These are refused.
    logits_processors: Any = None
    extra_args: Json | None = None
    repetition_detection: Any = None
    watermarking: bool | None = None
    prompt_logprob_token_ids: Any = None
    prompt_logprob_start: int | None = None

    def __post_init__(self) -> None:
        self._check()

    @classmethod
    def from_optional(cls, **values: Any) -> Self:
        """None stands for the default, except in `max_tokens`."""
        return cls(**{name: value for name, value in values.items() if value is not None or name == "max_tokens"})

    def clone(self) -> Self:
        return copy.deepcopy(self)

    def _check(self) -> None:
        for name in _UNSUPPORTED:
            if hasattr(value := getattr(self, name), "shape") or value:
                raise ValueError(f"SamplingParams.{name} is not supported by Tercet.")
        for name, value in vars(self).items():
            if isinstance(value, float) and not math.isfinite(value):  # in JSON it would be null, and so the default
                raise ValueError(f"SamplingParams.{name} is {value}; it must be finite.")


def sampling_fields(params: SamplingParams, context_len: int) -> Json:
    """As a request has them."""
    params._check()  # a script may have changed a field
    names = (field.name for field in dataclasses.fields(params) if field.name not in (*_UNSUPPORTED, *_NO_EFFECT))
    fields = {name: value for name in names if (value := getattr(params, name)) is not None}
    # Offline, a limit beyond the context is no mistake.
    fields["max_tokens"] = context_len if params.max_tokens is None else min(params.max_tokens, context_len)
    if params.logprob_token_ids:
        fields.setdefault("logprobs", 0)
    if params.logit_bias:
        fields["logit_bias"] = {str(token_id): bias for token_id, bias in params.logit_bias.items()}
    return fields | {name: int(fields[name]) for name in ("logprobs", "prompt_logprobs") if fields.get(name) is True}


@dataclass
class BeamSearchParams:
    """A beam's merit is its logprob over its length, prompt included, to the power of `length_penalty`."""

    beam_width: int
    max_tokens: int
    ignore_eos: bool = False
    temperature: float = 0.0
    length_penalty: float = 1.0
    include_stop_str_in_output: bool = False  # no effect, since there are no stop strings
    structured_outputs: StructuredOutputsParams | None = None  # refused
    skip_special_tokens: bool = True

    def __post_init__(self) -> None:
        self._check()

    def _check(self) -> None:
        if self.structured_outputs:
            raise ValueError("BeamSearchParams.structured_outputs is not supported by Tercet.")
        for name in ("beam_width", "max_tokens"):
            if getattr(self, name) < 1:
                raise ValueError(f"BeamSearchParams.{name} must be at least 1.")


@dataclass(kw_only=True)
class PoolingParams:
    use_activation: bool | None = None
    dimensions: int | None = None
    truncate_prompt_tokens: int | None = None
    task: str | None = None

    def clone(self) -> Self:
        return copy.copy(self)


@dataclass(frozen=True)
class LoRARequest:
    """`lora_path` is a folder that PEFT saved, or a name on the hub. It is read once, unless `load_inplace` is set."""

    lora_name: str
    lora_int_id: int
    lora_path: str
    base_model_name: str | None = None
    load_inplace: bool = False
