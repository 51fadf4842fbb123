"""The form of a transcription or a translation. Its fields arrive as text, and an empty one counts as absent."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator

from tercet.runtime.errors import InvalidRequest, quoted
from tercet.v1.render_pb2 import SpeechFormat
from tercet_gateway.protocol import fields
from tercet_gateway.protocol.sampling_params import SamplingParams
from tercet_gateway.protocol.schema import at_most

_SAMPLING = {
    *("model", "cache_salt", "temperature", "top_p", "top_k", "min_p", "seed"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty"),
}
_UNSUPPORTED = {
    **dict.fromkeys(("known_speaker_names", "known_speaker_references", "hotwords", "keywords", "languages"), ()),
    "use_beam_search": ("false",),
    "n": ("1",),
    "vllm_xargs": ("{}",),
    "chunking_strategy": ("auto",),
}
"""With the values that change nothing."""


class TranscriptionRequest(BaseModel):
    model_config = ConfigDict(extra="ignore")

    file: Annotated[bytes, Field(strict=True, repr=False)]
    model: str | None = None
    language: Annotated[str, Field(max_length=64)] | None = None
    to_language: Annotated[str, Field(max_length=64)] | None = None
    prompt: str = ""
    response_format: Literal["json", "text", "verbose_json", "srt", "vtt"] = "json"
    timestamp_granularities: Annotated[list[Literal["segment", "word"]], at_most(2)] = []
    include: Annotated[list[Literal["logprobs"]], at_most(1)] = []
    stream: bool = False
    max_completion_tokens: fields.MaxTokens = None
    temperature: fields.Temperature = 0
    top_p: fields.TopP = None
    top_k: fields.TopK = None
    min_p: fields.MinP = None
    frequency_penalty: fields.Penalty = None
    presence_penalty: fields.Penalty = None
    repetition_penalty: fields.RepetitionPenalty = None
    seed: fields.Seed = -1
    priority: fields.Priority = 0
    cache_salt: fields.CacheSalt = None
    request_id: fields.RequestId = None

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, form: Any) -> Any:
        for key, value in form.items():
            name = key.partition("[")[0]
            if name in _UNSUPPORTED and str(value).lower() not in _UNSUPPORTED[name]:
                raise InvalidRequest(f"{name} is not supported by this server.", param=name)
        if isinstance(form.get("file"), str):
            raise InvalidRequest("file must be an uploaded file, as from curl's -F file=@talk.mp3.", param="file")
        return form

    def model_post_init(self, context: Any) -> None:
        name = "timestamp_granularities"
        if "word" in self.timestamp_granularities:
            raise InvalidRequest(f"{name} may hold only segment; the times of words are not found.", param=name)
        if self.timestamp_granularities and not self.is_timed:
            raise InvalidRequest(f"{name} needs a response_format of verbose_json.", param=name)
        if self.include and self.response_format != "json":
            raise InvalidRequest("include needs a response_format of json.", param="include")
        if self.stream and self.is_timed:
            raise InvalidRequest("stream needs a response_format of json or text.", param="stream")

    @property
    def is_timed(self) -> bool:
        return self.response_format not in ("json", "text")

    def sampling_params(self, **others: Any) -> SamplingParams:
        return SamplingParams.model_construct(**self.model_dump(include=_SAMPLING) | others)

    def language_code(self, speech: SpeechFormat, task: str) -> str:
        """Empty if it is to be detected."""
        if task == "translate" and not speech.task_token_ids:
            raise InvalidRequest("This model knows only English, and cannot translate.", param="model")
        if self.to_language and (task != "translate" or _code(self.to_language, speech, "to_language") != "en"):
            raise InvalidRequest("to_language may only be en, in a translation.", param="to_language")
        return _code(self.language, speech, "language") if self.language else speech.default_language


def _code(language: str, speech: SpeechFormat, field: str) -> str:
    """Of a code, a tag such as `pt-BR`, or an English name."""
    given, names = language.strip().lower().replace("_", "-"), speech.language_names
    if code := next((code for code, name in names.items() if given == name or given.partition("-")[0] == code), None):
        return code
    raise InvalidRequest(f"{field} is {quoted(language)}; the model knows {', '.join(sorted(names))}.", param=field)
