"""Finds what the settings name, on disk or on the hub: a model, its draft model and its adapters."""

import json
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from tercet.model import checkpoint
from tercet.model.config import ModelConfig
from tercet.runtime.engine_args import SpeculativeConfig, parse_speculative_config
from tercet.runtime.errors import StartupError

if TYPE_CHECKING:  # `fetch_folder` is also used where pydantic is not installed
    from tercet.runtime.settings import ModelSettings, WorkerSettings


class LoraModule(NamedTuple):
    name: str
    path: str
    folder: Path


def fetch_folder(
    model: str,
    *,
    revision: str | None = None,
    download_dir: Path | None = None,
    weights: bool = False,
    overrides: Mapping[str, Any] | None = None,
    parts: tuple[checkpoint.Part, ...] = ("model",),
) -> Path:
    """The folder of a Hugging Face name or of a local path, downloading what it lacks."""
    if model and (folder := Path(model).expanduser()).is_dir():
        return folder
    if model.startswith(("/", ".", "~")):
        raise StartupError(f"There is no folder {model}; give a model's folder or its Hugging Face name.")

    from tercet.model.hub import files, snapshot

    gather = partial(files.gather, weights=weights, overrides=overrides or {}, parts=parts)
    return snapshot.fetch(model, revision, download_dir, gather)


def fetch_model(settings: "ModelSettings", *, weights: bool) -> ModelConfig:
    download_dir = settings.download_dir
    tokenizer = settings.tokenizer if settings.tokenizer != settings.model else None
    folder = fetch_folder(
        settings.model,
        revision=settings.revision,
        download_dir=download_dir,
        weights=weights,
        overrides=settings.hf_overrides,
        parts=("model",) if tokenizer else ("model", "tokenizer"),
    )
    tokenizer_folder = fetch_folder(tokenizer, download_dir=download_dir, parts=("tokenizer",)) if tokenizer else None
    return ModelConfig.from_folder(
        folder,
        name=settings.model,
        served_names=settings.names,
        tokenizer_folder=tokenizer_folder,
        hf_overrides=settings.hf_overrides,
        max_model_len=settings.max_model_len,
        runner=settings.runner,
        convert=settings.convert,
        pooler_config=settings.pooler_config,
        trust_remote_code=settings.trust_remote_code,
    )


def fetch_draft(settings: "WorkerSettings") -> tuple[SpeculativeConfig | None, Path | None]:
    """What --speculative-config asks for, and the folder of the draft model if it names one."""
    if not ((config := parse_speculative_config(settings.speculative_config)) and config.model):
        return config, None
    download_dir, weights = settings.download_dir, settings.load_format != "dummy"
    return config, fetch_folder(config.model, revision=config.revision, download_dir=download_dir, weights=weights)


def fetch_lora_modules(settings: "WorkerSettings") -> list[LoraModule]:
    """Those of `--lora-modules`, which takes vLLM's two spellings."""
    modules: dict[str, LoraModule] = {}
    for text in settings.lora_modules:
        try:
            if text.startswith("{"):
                name, path = (str(json.loads(text)[key]) for key in ("name", "path"))
            else:
                name, path = text.split("=", 1)
        except (ValueError, KeyError):
            raise StartupError(f"--lora-modules holds {text!r}; give each adapter as name=path.") from None
        if not checkpoint.is_adapter_name(name) or name in modules or name in settings.names:
            rule = checkpoint.ADAPTER_NAME_RULE
            raise StartupError(f"--lora-modules cannot use the name {name!r}; give each its own, of {rule}.")
        folder = fetch_folder(path, download_dir=settings.download_dir, parts=("adapter",))
        modules[name] = LoraModule(name, path, folder)
    return list(modules.values())
