"""Reads a model's folder: its configuration, which files hold its weights, and a fingerprint of its tokenizer."""

import hashlib
import json
import re
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

from tercet.model import hf_config
from tercet.runtime.errors import StartupError

Part = Literal["model", "tokenizer", "adapter"]
TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer.model",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "added_tokens.json",
    "tekken.json",
)
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
GGUF_SOURCE = ".gguf-source"
"""In a folder that was derived from a GGUF file: its record of that file."""
QUANTIZATION_FILES = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq", "quant_config.json": "awq"}
"""Where some quantizers keep their settings, in place of config.json, and the `quant_method` that each stands for."""
ADAPTER_NAME_RULE = "1 to 256 printable characters, with no comma or space"
_WEIGHTS, _INDEX, _CHOSEN_WEIGHTS = "model.safetensors", "model.safetensors.index.json", "transformers_weights"
_SPECIAL_FLOATS = ("Infinity", "-Infinity", "NaN")


def is_adapter_name(name: str) -> bool:
    """Metrics list names with commas between them."""
    return name.isprintable() and bool(re.fullmatch(r"[^,\s]{1,256}", name))


@contextmanager
def locate_errors(name: str | Path, failure: type[Exception] = StartupError, end: str = ".") -> Iterator[None]:
    """For files that people edit: what goes wrong in reading, decoding or parsing one says where it is."""
    try:
        yield
    except OSError as error:
        raise failure(f"Cannot read {name}: {error.strerror}{end}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise failure(f"{name}, line {line}: this is not UTF-8{end}") from None
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        raise failure(f"{name}, line {error.lineno}: this is not valid JSON ({cause}){end}") from None
    except (ValueError, RecursionError):
        raise failure(f"{name} is nested too deeply, or holds too long a number{end}") from None


def _special_float(content: dict[str, Any]) -> dict[str, Any] | float:
    """transformers writes a number that JSON lacks as `{"__float__": "Infinity"}`."""
    return float(content["__float__"]) if len(content) == 1 and content.get("__float__") in _SPECIAL_FLOATS else content


def read_json(path: Path) -> dict[str, Any]:
    with locate_errors(path):
        content = json.loads(path.read_bytes(), object_hook=_special_float)
    if not isinstance(content, dict):
        raise StartupError(f"{path} must hold a JSON object.")
    return content


def read_optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def write_atomically(path: Path, content: bytes) -> None:
    """For a cache, which several services may share."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{secrets.token_hex(8)}")
    try:
        temporary.write_bytes(content)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def implies_an_adapter(folder: Path, overrides: Mapping[str, Any]) -> bool:
    return (folder / ADAPTER_CONFIG).exists() and _CHOSEN_WEIGHTS not in overrides


def read_config(folder: Path, overrides: Mapping[str, Any]) -> dict[str, Any]:
    if implies_an_adapter(folder, overrides):
        own = next((name for name in (_WEIGHTS, _INDEX) if (folder / name).exists()), None)
        alone = f", or serve the weights alone with {_choosing(own)}" if own else ""
        raise StartupError(
            f"{folder} has an {ADAPTER_CONFIG}, so transformers would add that adapter to the model; "
            f"give the base model, and the adapter in --lora-modules{alone}."
        )
    saved = read_json(path := folder / "config.json")
    if (saved | dict(overrides)).get("configuration_files"):
        raise StartupError(f"{path} defers to configuration_files, which are not supported; put one in its place.")
    config = hf_config.resolve(saved | _quantization_apart(folder, saved), overrides)
    if not isinstance(config.get("vocab_size"), int):
        raise StartupError(f"{path} has no vocab_size; give a language model, or add it with --hf-overrides.")
    return config


def _quantization_apart(folder: Path, config: Mapping[str, Any]) -> dict[str, Any]:
    """A `quantization_config` from `text_config` or from a file of its own, if none at the top names its method."""
    text, key = config.get("text_config"), "quantization_config"
    stated = config.get(key) or (text.get(key) if isinstance(text, dict) else None) or {}
    if isinstance(stated, dict) and "quant_method" not in stated and not config.get("compression_config"):
        for name, method in QUANTIZATION_FILES.items():
            if (folder / name).exists():
                return {key: {"quant_method": method, **stated, **read_json(folder / name)}}
    return {key: stated} if stated else {}


def stays_inside(name: str) -> bool:
    """Of a path that a model's file gives."""
    return not Path(name).is_absolute() and ".." not in Path(name).parts


def weight_candidates(config: Mapping[str, Any]) -> list[str]:
    """In transformers' order. The first that exists has the weights, or is their index."""
    if (chosen := config.get(_CHOSEN_WEIGHTS)) is None:
        return [_WEIGHTS, _INDEX]
    if not (isinstance(chosen, str) and stays_inside(chosen) and ".safetensors" in chosen):
        raise StartupError(f"{_CHOSEN_WEIGHTS} is {chosen!r}; name a safetensors file or index in the model's folder.")
    return [chosen]


def gguf_parts(folder: Path) -> list[Path]:
    """Those that `folder` was derived from. An ordinary folder has none."""
    return list(map(Path, read_optional_json(folder / GGUF_SOURCE).get("files", ())))


def weight_files(folder: Path, config: Mapping[str, Any]) -> list[Path]:
    """A GGUF file's parts, or those that transformers would read. Where two hold one tensor, the later counts."""
    if parts := gguf_parts(folder):
        return parts
    candidates = weight_candidates(config)
    if (path := next(filter(Path.is_file, map(folder.joinpath, candidates)), None)) is None:
        raise StartupError(f"{folder} has no {candidates[0]}{_in_place_of_weights(folder)}.")
    if path.suffix != ".json":
        return [path]
    shards = read_json(path).get("weight_map")
    if not (
        isinstance(shards, dict) and shards and all(isinstance(n, str) and stays_inside(n) for n in shards.values())
    ):
        raise StartupError(f"{path} needs a weight_map that names files in its own folder; download it again.")
    return [folder / name for name in sorted(set(shards.values()))]


def _in_place_of_weights(folder: Path) -> str:
    def first(pattern: str) -> str | None:
        return min((path.name for path in folder.glob(pattern)), default=None)

    if first("model-*-of-*.safetensors") and not first("*.safetensors.index*.json"):
        return f", and its shards have no {_INDEX}; download it again"
    if other := first("*.safetensors.index*.json") or first("model*.safetensors") or first("gptq_*.safetensors"):
        return f"; if its variant {other} is the one to serve, pass {_choosing(other)}"
    if other := first("*.gguf"):
        return f"; to serve a GGUF file, name it, as in {folder / other}"
    return "; give a checkpoint in that format"


def _choosing(name: str) -> str:
    return f"--hf-overrides '{json.dumps({_CHOSEN_WEIGHTS: name})}'"


def context_len(config: Mapping[str, Any], requested: int | None) -> int:
    keys = "max_position_embeddings", "n_positions", "max_target_positions"
    trained: int | None = next(filter(None, map(config.get, keys)), None)
    if trained is None:
        if requested is None:
            raise StartupError("The model does not state its context length; set --max-model-len.")
        return requested
    if requested is not None and requested > trained:
        raise StartupError(f"--max-model-len is {requested}, but the model has {trained} positions; lower it.")
    return requested or trained


def tokenizer_fingerprint(folder: Path) -> str:
    """Covers what gives token ids their meaning, and not the chat template, which may change on its own."""
    digest = hashlib.sha256()
    for name in TOKENIZER_FILES:
        if (path := folder / name).is_file():
            digest.update(name.encode() + path.read_bytes())
    for name in ("tokenizer_config.json", "special_tokens_map.json"):
        if (path := folder / name).is_file():
            roles = {key: value for key, value in read_json(path).items() if "token" in key}
            digest.update(json.dumps(roles, sort_keys=True).encode())
    return digest.hexdigest()[:32]
