"""What the model's `generation_config.json` says about sampling and stopping."""

import logging
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, Field, NonNegativeInt, ValidationError

from tercet.model.checkpoint import read_json
from tercet.model.config import ModelConfig
from tercet.runtime.errors import StartupError
from tercet.runtime.settings import RenderSettings
from tercet.v1.model_pb2 import TokenIds
from tercet.v1.render_pb2 import GenerationDefaults

_log = logging.getLogger(__name__)
_FILE = "generation_config.json"
_ONE_OR_MANY = BeforeValidator(lambda value: value if isinstance(value, list) else [value])
_UNSET_MAX_LENGTH = 20  # transformers' own default, which older versions wrote into every file
_MAX_BANNED_TOKENS = 64
_Schema = TypeVar("_Schema", bound=BaseModel)

_UNSUPPORTED: dict[str, Any] = {
    **dict.fromkeys(("num_beams", "typical_p", "guidance_scale", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("min_length", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size"), 0),
    **dict.fromkeys(("penalty_alpha", "epsilon_cutoff", "eta_cutoff", "token_healing"), 0),
    **dict.fromkeys(("top_h", "max_time", "dola_layers", "watermarking_config", "sequence_bias")),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty")),
    **dict.fromkeys(("begin_suppress_tokens", "constraints", "force_words_ids")),
    **{f"general.sampling.{key}": 0 for key in ("mirostat", "xtc_probability", "penalty_last_n", "sequence")},  # GGUF's
}
"""Keys that change transformers' answer and that Tercet cannot apply, each with the value that changes nothing."""


class _EosConfig(BaseModel):
    eos_token_id: Annotated[list[int], _ONE_OR_MANY] = []


class _GenerationConfig(_EosConfig):
    do_sample: bool = True
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, gt=0, le=1)
    top_k: int | None = Field(None, ge=-1, lt=2**31)
    min_p: float | None = Field(None, ge=0, le=1)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    repetition_penalty: float | None = Field(None, gt=0, allow_inf_nan=False)
    max_new_tokens: int | None = Field(None, ge=1, lt=2**31)
    min_new_tokens: int = Field(0, ge=0, lt=2**31)
    max_length: int = Field(_UNSET_MAX_LENGTH, ge=1)
    skip_special_tokens: bool | None = None
    stop_strings: Annotated[list[Annotated[str, Field(min_length=1)]], _ONE_OR_MANY] = []
    suppress_tokens: list[int] = []
    bad_words_ids: list[Annotated[list[NonNegativeInt], Field(min_length=1, max_length=_MAX_BANNED_TOKENS)]] = []


def sampling_defaults(model: ModelConfig, settings: RenderSettings) -> GenerationDefaults:
    overrides = settings.override_generation_config
    if unknown := overrides.keys() - _GenerationConfig.model_fields.keys() - _UNSUPPORTED.keys():
        known = ", ".join(_GenerationConfig.model_fields)
        raise StartupError(f"--override-generation-config cannot set {min(unknown)!r}; it takes {known}.")
    if model.pooling:
        return GenerationDefaults()
    values = generation_config(model, settings)
    if model.transcribes:  # the speech format has the first, and the second does not count a window's rows
        values |= dict.fromkeys(("begin_suppress_tokens", "max_length"))
    for key, neutral in _UNSUPPORTED.items():
        if values.get(key) not in (None, neutral, []):
            raise StartupError(
                f"The generation config sets {key}, which Tercet cannot apply; to serve without it, set "
                f"--override-generation-config '{{\"{key}\": null}}'."
            )
    config = _validated(_GenerationConfig, values)
    if not config.do_sample and ("do_sample" in overrides or "temperature" not in overrides):
        config.temperature = 0
    if config.max_new_tokens or config.max_length == _UNSET_MAX_LENGTH or config.max_length >= model.max_model_len:
        config.max_length = 0
    else:
        _log.warning(
            "Replies without max_tokens end where they and their prompt have %d tokens, the generation config's "
            "max_length; --override-generation-config '{\"max_length\": null}' lifts that.",
            config.max_length,
        )
    operators_limit = "max_new_tokens" in overrides or settings.generation_config != "auto"
    return GenerationDefaults(
        max_tokens_cap=(config.max_new_tokens or 0) if operators_limit else 0,
        **config.model_dump(include=set(GenerationDefaults.DESCRIPTOR.fields_by_name)),
        banned_sequences=[TokenIds(token_ids=banned) for banned in _banned(config, model.vocab_size)],
    )


def generation_config(model: ModelConfig, settings: RenderSettings) -> dict[str, Any]:
    """A speech model cannot do without its own."""
    own = _model_config(model, settings) if model.transcribes else {}
    return own | _selected_config(model, settings) | settings.override_generation_config


def eos_token_ids(model: ModelConfig, settings: RenderSettings, tokenizer_eos: int | None) -> list[int]:
    """These come from the model whatever `--generation-config` says, since replies would not end without them."""
    values = model.hf_config | _without_nulls(_model_config(model, settings)) | settings.override_generation_config
    candidates = [tokenizer_eos, *_validated(_EosConfig, values).eos_token_id]
    return sorted({token for token in candidates if token is not None and 0 <= token < model.vocab_size})


def _model_config(model: ModelConfig, settings: RenderSettings) -> dict[str, Any]:
    """As in transformers, a model without the file has these keys at the top of its `config.json`."""
    if (path := model.folder / _FILE).exists():
        return read_json(path)
    return read_json(model.folder / "config.json") | settings.hf_overrides


def _selected_config(model: ModelConfig, settings: RenderSettings) -> dict[str, Any]:
    match settings.generation_config:
        case "auto":
            return _model_config(model, settings)
        case "vllm":
            return {}
        case folder:
            if not (path := Path(folder).expanduser() / _FILE).exists():
                raise StartupError(f"--generation-config must be auto, vllm or a folder that holds {_FILE}.")
            return read_json(path)


def _without_nulls(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}


def _validated(schema: type[_Schema], values: dict[str, Any]) -> _Schema:
    try:
        return schema.model_validate(_without_nulls(values))
    except ValidationError as error:
        first = error.errors()[0]
        raise StartupError(
            f"The default for {first['loc'][0]} is refused ({first['msg']}); mend it with --override-generation-config."
        ) from None


def _banned(config: _GenerationConfig, vocab_size: int) -> list[list[int]]:
    """transformers lets `suppress_tokens` ban the end of a reply, but not `bad_words_ids`."""
    if (highest := max(map(max, config.bad_words_ids), default=0)) >= vocab_size:
        raise StartupError(
            f"bad_words_ids holds token {highest}, which the model lacks; mend it with --override-generation-config."
        )
    words = [word for word in config.bad_words_ids if len(word) > 1 or word[0] not in config.eos_token_id]
    return words + [[token] for token in config.suppress_tokens if 0 <= token < vocab_size]
