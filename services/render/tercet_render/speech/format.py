"""The tokens by which Whisper is told a language and a task, and by which it tells times."""

from collections.abc import Mapping
from typing import Any

from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

from tercet.runtime.errors import StartupError
from tercet.v1.media_pb2 import TimestampRules
from tercet.v1.render_pb2 import SpeechFormat
from tercet_render.tokenizers.base import Tokenizer

_MULTILINGUAL_VOCABULARY = 51865


def token_id(tokenizer: Tokenizer, name: str) -> int | None:
    token_ids = tokenizer.encode(f"<|{name}|>")
    return token_ids[0] if len(token_ids) == 1 else None


def required_token_id(tokenizer: Tokenizer, name: str) -> int:
    if (found := token_id(tokenizer, name)) is None:
        raise StartupError(f"The tokenizer lacks <|{name}|>; check --tokenizer.")
    return found


def describe(tokenizer: Tokenizer, generation: Mapping[str, Any], vocab_size: int) -> SpeechFormat:
    """`generation` is the model's generation config."""
    no_timestamps, initial = required_token_id(tokenizer, "notimestamps"), generation.get("max_initial_timestamp_index")
    result = SpeechFormat(
        start_token_id=required_token_id(tokenizer, "startoftranscript"),
        no_speech_token_id=token_id(tokenizer, "nospeech") or token_id(tokenizer, "nocaptions"),
        banned_first_token_ids=generation.get("begin_suppress_tokens"),
        timestamps=TimestampRules(
            first_token_id=no_timestamps + 1,
            max_initial_index=vocab_size - no_timestamps if initial is None else initial,
            no_timestamps_token_id=no_timestamps,
            eos_token_id=required_token_id(tokenizer, "endoftext"),
        ),
    )
    if not generation.get("is_multilingual", vocab_size >= _MULTILINGUAL_VOCABULARY):
        result.language_names["en"], result.default_language = LANGUAGES["en"], "en"
        return result
    for code, name in LANGUAGES.items():
        if found := token_id(tokenizer, code):
            result.language_token_ids[code], result.language_names[code] = found, name
    result.task_token_ids.update({task: required_token_id(tokenizer, task) for task in ("transcribe", "translate")})
    result.default_language = _default_language(generation, result.language_token_ids)
    return result


def _default_language(generation: Mapping[str, Any], codes: Mapping[str, int]) -> str:
    """A model that was tuned for one language names it, in one of two ways."""
    if not (stated := generation.get("language")):
        forced = dict(generation.get("forced_decoder_ids") or ()).get(1)
        return next((code for code, own in codes.items() if own == forced), "")
    name = str(stated).lower().strip("<|>")
    if (code := TO_LANGUAGE_CODE.get(name, name)) not in codes:
        raise StartupError(f"The generation config's language, {stated!r}, is none of the model's; mend it.")
    return str(code)
