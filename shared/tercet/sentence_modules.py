"""Reads what sentence-transformers saved beside a model: the modules that follow it, and their settings."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tercet.checkpoint import naming_the_line, read_json
from tercet.errors import StartupError

# The modes, each with its flag in older files, which concatenate them in this order.
_MODES = {
    "cls": "cls_token",
    "max": "max_tokens",
    "mean": "mean_tokens",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean": "weightedmean_tokens",
    "lasttoken": "lasttoken",
}
_ACTIVATIONS = ("identity", "tanh", "sigmoid", "softmax", "relu", "gelu", "silu")


@dataclass(frozen=True)
class Dense:
    path: str  # within the model's folder
    in_features: int
    out_features: int
    bias: bool
    activation: str
    residual: bool


@dataclass(frozen=True)
class Normalize:
    pass


@dataclass(frozen=True)
class Modules:
    """The defaults stand for a model that has none."""

    modes: tuple[str, ...] = ()
    steps: tuple[Dense | Normalize, ...] = ()
    """After pooling, or on each token if there are no `modes`."""
    score_tokens: tuple[int, ...] = ()
    """The token for yes, or those for no and yes, whose logits are a language model's score."""
    cross_encoder: bool = False
    activation: str | None = None
    """A cross-encoder's, by its class."""
    max_len: int | None = None
    dimensions: int | None = None
    lowercase: bool = False


def activation_named(class_name: str) -> str:
    """From the dotted name of a torch module, which is never imported."""
    name = class_name.rpartition(".")[2].lower()
    if not class_name.startswith("torch.") or name not in _ACTIVATIONS:
        raise StartupError(f"The activation {class_name} is not supported; use one of: {', '.join(_ACTIVATIONS)}.")
    return name


def read(folder: Path) -> Modules | None:
    if not (path := folder / "modules.json").exists():
        return None
    try:
        return _read(folder, _read_list(path))
    except (KeyError, TypeError, AttributeError) as error:
        raise StartupError(f"The modules that {path} lists are malformed ({error!r}); save the model again.") from None


def _read_list(path: Path) -> list[Any]:
    with naming_the_line(path):
        return list(json.loads(path.read_bytes()))


def _read(folder: Path, listed: list[Any]) -> Modules:
    modes: tuple[str, ...] = ()
    steps: list[Dense | Normalize] = []
    score_tokens: tuple[int, ...] = ()
    for index, module in enumerate(listed):
        name, path = module["type"], module["path"]
        kind = name.rpartition(".")[2] if name.startswith("sentence_transformers.") else None
        if Path(path).is_absolute() or ".." in Path(path).parts:
            raise _unsupported(name, f"it lies outside the model's folder, in {path}")
        if kind == "Transformer" and index == 0:
            if path:
                raise _unsupported(name, f"it lies in the subfolder {path}")
        elif kind == "Pooling":
            if modes or steps:
                raise _unsupported(name, "it does not come straight after the model")
            modes = _modes(read_json(folder / path / "config.json"))
        elif kind == "Dense":
            steps.append(_dense(path, read_json(folder / path / "config.json"), pooled=bool(modes)))
        elif kind == "Normalize":
            steps.append(Normalize())
        elif kind == "LogitScore":
            tokens = read_json(folder / path / "config.json")
            score_tokens = tuple(t for t in (tokens.get("false_token_id"), tokens["true_token_id"]) if t is not None)
        elif kind != "Dropout":
            raise _unsupported(name, "Tercet runs only Transformer, Pooling, Dense, Normalize and LogitScore")

    whole = _optional(folder / "config_sentence_transformers.json")
    body = _optional(min(folder.glob("sentence_*_config.json"), default=folder / "sentence_bert_config.json"))
    return Modules(
        modes,
        tuple(steps),
        score_tokens,
        cross_encoder=whole.get("model_type") == "CrossEncoder",
        activation=whole.get("activation_fn"),
        max_len=body.get("max_seq_length") or _optional(folder / "tokenizer_config.json").get("model_max_length"),
        dimensions=whole.get("truncate_dim"),
        lowercase=bool(body.get("do_lower_case")),
    )


def _modes(config: Mapping[str, Any]) -> tuple[str, ...]:
    flagged = [mode for mode, flag in _MODES.items() if config.get(f"pooling_mode_{flag}")]
    named = config.get("pooling_mode") or flagged or "mean"
    modes = (named,) if isinstance(named, str) else tuple(named)
    if unknown := set(modes) - set(_MODES):
        raise _unsupported("Pooling", f"its mode is {min(unknown)!r}")
    return modes


def _dense(path: str, config: Mapping[str, Any], pooled: bool) -> Dense:
    source = config.get("module_input_name", "sentence_embedding")
    if source != ("sentence_embedding" if pooled else "token_embeddings"):
        raise _unsupported("Dense", f"it reads {source}, which the module before it does not give")
    activation = activation_named(config.get("activation_function", "torch.nn.Tanh"))
    sizes = config["in_features"], config["out_features"]
    return Dense(path, *sizes, config.get("bias", True), activation, config.get("use_residual", False))


def _optional(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def _unsupported(module: str, reason: str) -> StartupError:
    return StartupError(f"The module {module} in modules.json is not supported, as {reason}; choose another model.")
