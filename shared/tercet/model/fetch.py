"""Finds what the settings name, on disk or on the hub: a model, its draft model and its adapters."""

import json
import os
import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from tercet.model import checkpoint
from tercet.model.config import ModelConfig
from tercet.model.gguf import file_names
from tercet.model.gguf.folder import GgufPaths, derived_folder
from tercet.runtime.engine_args import SpeculativeConfig, parse_speculative_config
from tercet.runtime.errors import StartupError

if TYPE_CHECKING:  # `fetch_folder` is also used where pydantic is not installed
    from tercet.runtime.settings import ModelSettings, WorkerSettings

_PATH_STARTS = ("/", ".", "~")
_WITH_QUANTIZATION = re.compile(r"(?P<place>.+):(?P<quantization>[\w.-]+)")
_HUB_FILE = re.compile(r"(?P<place>\w[^/]*/[^/]+)/(?P<name>.+)")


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
    """The folder of a Hugging Face name or of a local path, downloading what it lacks. A GGUF file's is derived."""
    if os.path.isdir(os.path.expanduser(model)):
        folder = Path(model).expanduser()
        if "model" in parts:
            file_names.require_choice(model, [*file_names.in_folder(folder), *map(str, folder.glob("*.safetensors"))])
        return folder
    if "adapter" in parts and file_names.is_gguf(model):
        raise StartupError(f"The adapter {model} is in GGUF, which is not supported; give the folder that PEFT saved.")
    if "adapter" not in parts and (gguf := _fetch_gguf(model, revision, download_dir, weights, parts)):
        return derived_folder(gguf, parts, download_dir)
    if model.startswith(_PATH_STARTS):
        raise StartupError(f"There is no folder {model}; give a model's folder or its Hugging Face name.")

    from tercet.model.hub import cache, files

    gather = partial(files.gather, weights=weights, overrides=overrides or {}, parts=parts)
    return cache.fetch(model, revision, download_dir, gather)


def _fetch_gguf(
    model: str, revision: str | None, download_dir: Path | None, weights: bool, parts: tuple[checkpoint.Part, ...]
) -> GgufPaths | None:
    """For FILE, FOLDER:QUANT, OWNER/NAME:QUANT and OWNER/NAME/FILE.gguf. None if `model` has none of these forms."""
    path, chosen = os.path.expanduser(model), _WITH_QUANTIZATION.fullmatch(model)
    if os.path.isfile(path):
        return GgufPaths.of(Path(path))
    if not (chosen or file_names.is_gguf(model)):
        return None
    if chosen and os.path.isdir(folder := os.path.expanduser(chosen["place"])):
        name = file_names.choose(chosen["place"], file_names.in_folder(Path(folder)), chosen["quantization"])
        return GgufPaths.of(Path(folder, name))
    if chosen and model.startswith(_PATH_STARTS):
        raise StartupError(f"There is no folder {chosen['place']}; :{chosen['quantization']} picks a GGUF file in one.")
    if not (named := chosen or _HUB_FILE.fullmatch(model)) or (not chosen and os.path.isdir(os.path.dirname(model))):
        raise StartupError(f"There is no file {model}; for one on Hugging Face, give owner/name:Q4_K_M or its path.")

    from tercet.model.hub import cache, gguf_files

    name, quantization = ("", chosen["quantization"]) if chosen else (named["name"], "")
    gather = partial(gguf_files.gather, name=name, quantization=quantization, weights=weights, parts=parts)
    return cache.fetch(named["place"], revision, download_dir, gather, main_files=[name] if name else [])


def hub_commit(folder: Path) -> str | None:
    """That of a folder which `fetch_folder` gave, if its files are in the hub's cache."""
    path = next(iter(checkpoint.gguf_parts(folder)), folder)
    return next((each.name for each in (path, *path.parents) if each.parent.name == "snapshots"), None)


def fetch_weights(settings: "WorkerSettings") -> ModelConfig:
    """The model, with the weights that --load-format asks for."""
    model = fetch_model(settings, weights=settings.load_format != "dummy")
    found = "gguf" if checkpoint.gguf_parts(model.folder) else "safetensors"
    if settings.load_format not in ("auto", "dummy", found):
        raise StartupError(f"--load-format is {settings.load_format}, but the model is in {found}; leave it out.")
    return model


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
        limit_mm_per_prompt=settings.limit_mm_per_prompt,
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
