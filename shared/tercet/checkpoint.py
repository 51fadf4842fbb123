"""A model's files: fetching them, reading its configuration, and telling two models apart."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from tercet.errors import StartupError

_TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer.model",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "added_tokens.json",
    "tekken.json",
)
_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.model.v*", "*.jinja", "*.tiktoken", "*.py"]
_ALL_FILES = [*_SMALL_FILES, "*.safetensors"]
# Subfolders and `consolidated` files hold the same model again, for other engines. Only named templates are wanted.
_NEVER_NEEDED = ["consolidated*", *(f"*/{kind}" for kind in _ALL_FILES if kind != "*.jinja")]
_LLAMA_DEFAULTS = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
}
_TEXT_DEFAULTS: dict[str, dict[str, Any]] = {
    "gemma3": {"vocab_size": 262208, "max_position_embeddings": 131072},
    "idefics3": _LLAMA_DEFAULTS,
    "smolvlm": _LLAMA_DEFAULTS,
}
"""Models whose `text_config` is read as if it were at the top level, with what their published files leave out."""


def fetch(model: str, *, revision: str | None = None, download_dir: Path | None = None, weights: bool = False) -> Path:
    """The folder of a Hugging Face name or of a local path, downloading what it lacks."""
    if (folder := Path(model).expanduser()).is_dir():
        return folder
    if model.startswith(("/", ".", "~")):
        raise StartupError(f"There is no folder {model}; give a model's folder or its Hugging Face name.")

    from huggingface_hub import errors, snapshot_download, try_to_load_from_cache

    patterns = _ALL_FILES if weights else _SMALL_FILES
    try:
        download = partial(snapshot_download, model, revision=revision, cache_dir=download_dir)
        folder = Path(download(allow_patterns=patterns, ignore_patterns=_NEVER_NEEDED))
        if (folder / "modules.json").exists():  # sentence-transformers keeps its modules in numbered subfolders
            download(allow_patterns=[f"[0-9]*_*/{pattern}" for pattern in patterns])
        return folder
    except errors.GatedRepoError:
        raise StartupError(f"{model} is gated; accept its terms on Hugging Face and set HF_TOKEN.") from None
    except errors.HFValidationError:
        raise StartupError(f"{model!r} is neither a folder nor a Hugging Face name such as owner/model.") from None
    except (OSError, ValueError) as error:
        # Offline, a cache that another program filled may lack only files that are never read.
        if isinstance(error, errors.LocalEntryNotFoundError) and isinstance(
            config := try_to_load_from_cache(model, "config.json", download_dir, revision), str
        ):
            return Path(config).parent
        cause = str(error).strip().partition("\n")[0]
        raise StartupError(f"Cannot fetch {model}; check the name, --revision and the network ({cause}).") from None


@contextmanager
def naming_the_line(name: str | Path, failure: type[Exception] = StartupError, end: str = ".") -> Iterator[None]:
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


def read_text(path: Path) -> str:
    with naming_the_line(path):
        return path.read_text(encoding="utf-8-sig")


def read_json(path: Path) -> dict[str, Any]:
    with naming_the_line(path):
        content = json.loads(path.read_bytes())
    if not isinstance(content, dict):
        raise StartupError(f"{path} must hold a JSON object.")
    return content


def read_config(folder: Path, overrides: Mapping[str, Any]) -> dict[str, Any]:
    config = read_json(folder / "config.json") | dict(overrides)
    if (defaults := _TEXT_DEFAULTS.get(config.get("model_type", ""))) is not None:
        text = defaults | (config.get("text_config") or {})
        config = text | {key: value for key, value in config.items() if value is not None} | dict(overrides)
    if not isinstance(config.get("vocab_size"), int):
        raise StartupError(f"{folder / 'config.json'} has no vocab_size; give a language model.")
    return config


def context_len(config: Mapping[str, Any], requested: int | None) -> int:
    trained: int | None = config.get("max_position_embeddings") or config.get("n_positions")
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
    for name in _TOKENIZER_FILES:
        if (path := folder / name).is_file():
            digest.update(name.encode() + path.read_bytes())
    for name in ("tokenizer_config.json", "special_tokens_map.json"):
        if (path := folder / name).is_file():
            roles = {key: value for key, value in read_json(path).items() if "token" in key}
            digest.update(json.dumps(roles, sort_keys=True).encode())
    return digest.hexdigest()[:32]
