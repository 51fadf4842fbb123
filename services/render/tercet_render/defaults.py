"""What the model's `generation_config.json` says about sampling and stopping."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from tercet.checkpoint import read_json
from tercet.errors import StartupError
from tercet.model_files import ModelFiles
from tercet.settings import RenderSettings
from tercet.v1.render_pb2 import GenerationDefaults

_FILE = "generation_config.json"


class _Defaults(BaseModel):
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, gt=0, le=1)
    top_k: int | None = Field(None, ge=-1, lt=2**31)
    min_p: float | None = Field(None, ge=0, le=1)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    repetition_penalty: float | None = Field(None, gt=0, allow_inf_nan=False)
    max_new_tokens: int | None = Field(None, ge=1, lt=2**31)
    skip_special_tokens: bool | None = None


def _models_own(files: ModelFiles) -> dict[str, Any]:
    return read_json(path) if (path := files.folder / _FILE).exists() else {}


def sampling_defaults(files: ModelFiles, settings: RenderSettings) -> GenerationDefaults:
    if unknown := settings.override_generation_config.keys() - _Defaults.model_fields.keys():
        known = ", ".join(_Defaults.model_fields)
        raise StartupError(f"--override-generation-config cannot set {min(unknown)!r}; it takes {known}.")
    match settings.generation_config:
        case "auto":
            values = _models_own(files)
        case "vllm":
            values = {}
        case folder:
            if not (path := Path(folder).expanduser() / _FILE).exists():
                raise StartupError(f"--generation-config must be auto, vllm or a folder that holds {_FILE}.")
            values = read_json(path)
    try:
        return GenerationDefaults(**_Defaults(**values | settings.override_generation_config).model_dump())
    except ValidationError as error:
        fault = error.errors()[0]
        raise StartupError(
            f"The default for {fault['loc'][0]} is refused ({fault['msg']}); mend it with --override-generation-config."
        ) from None


def eos_token_ids(files: ModelFiles, tokenizers_own: int | None) -> list[int]:
    """These come from the model whatever `--generation-config` says, since replies would not end without them."""
    listed = _models_own(files).get("eos_token_id", files.config.get("eos_token_id"))
    candidates = [tokenizers_own, *(listed if isinstance(listed, list) else [listed])]
    return sorted({token for token in candidates if isinstance(token, int) and 0 <= token < files.card.vocab_size})
