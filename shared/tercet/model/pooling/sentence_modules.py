"""Reads what sentence-transformers saved beside a model: the modules that follow it, and their settings."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tercet.model.checkpoint import locate_errors, read_json
from tercet.model.pooling import sentence_inputs
from tercet.runtime.errors import StartupError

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
_SIMILARITIES = ("cosine", "dot", "euclidean", "manhattan")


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
    dimensions: int | None = None
    pools_prompt: bool = True
    similarity: str = "cosine"
    inputs: sentence_inputs.Inputs = field(default_factory=sentence_inputs.Inputs)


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
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise StartupError(f"The modules that {path} lists are malformed ({error!r}); save the model again.") from None


def _read_list(path: Path) -> list[Any]:
    with locate_errors(path):
        return list(json.loads(path.read_bytes()))


def _read(folder: Path, listed: list[Any]) -> Modules:
    kinds = [_kind(index, module) for index, module in enumerate(listed)]
    whole = _optional(folder / "config_sentence_transformers.json")
    if (model_type := whole.get("model_type", "SentenceTransformer")) not in ("SentenceTransformer", "CrossEncoder"):
        raise StartupError(f"sentence-transformers' {model_type} models are not supported; choose another model.")
    if (size := whole.get("truncate_dim")) is not None and not (type(size) is int and size > 0):
        raise StartupError(f"The model's truncate_dim is {size!r}; make it a positive integer, or remove it.")
    transformer, cross_encoder = sentence_inputs.read_transformer(folder), model_type == "CrossEncoder"

    modes: tuple[str, ...] = ()
    steps: list[Dense | Normalize] = []
    score_tokens: tuple[int, ...] = ()
    pools_prompt, feature = True, transformer["module_output_name"]  # the name of the last module's output
    for kind, module in zip(kinds, listed, strict=True):
        path = folder / module["path"] / "config.json"
        if kind == "Pooling":
            if feature != "token_embeddings" or steps:
                raise _unsupported(kind, "it does not come straight after the model's hidden states")
            config = read_json(path)
            modes, pools_prompt, feature = _modes(config), config.get("include_prompt", True), "sentence_embedding"
        elif kind == "LogitScore":
            config = read_json(path)
            _check_input(kind, config.get("module_input_name", "causal_logits"), feature)
            score_tokens = tuple(t for t in (config.get("false_token_id"), config["true_token_id"]) if t is not None)
            feature = "scores"
        elif kind in ("Dense", "Normalize"):
            if transformer["module_output_name"] != "token_embeddings":
                raise _unsupported(kind, "it follows the model's logits")
            config = read_json(path) if kind == "Dense" else _optional(path)
            _check_input(kind, config.get("module_input_name", "sentence_embedding"), feature)
            steps.append(_dense(module["path"], config) if kind == "Dense" else Normalize())
            feature = config.get("module_output_name") or feature
    if feature != (wanted := "scores" if cross_encoder else "sentence_embedding" if modes else "token_embeddings"):
        raise _unsupported(kinds[-1], f"it gives {feature}, and a {model_type} ends with {wanted}")

    return Modules(
        modes,
        tuple(steps),
        score_tokens,
        cross_encoder=cross_encoder,
        activation=whole.get("activation_fn"),
        dimensions=size,
        pools_prompt=bool(pools_prompt),
        similarity=name if (name := whole.get("similarity_fn_name")) in _SIMILARITIES else "cosine",
        inputs=sentence_inputs.read(folder, transformer, whole),
    )


def _kind(index: int, module: Mapping[str, Any]) -> str:
    name, path = module["type"], module["path"]
    kind: str = name.rpartition(".")[2] if name.startswith("sentence_transformers.") else ""
    if Path(path).is_absolute() or ".." in Path(path).parts:
        raise _unsupported(name, f"it lies outside the model's folder, in {path}")
    if kind not in (("Pooling", "Dense", "Normalize", "LogitScore", "Dropout") if index else ("Transformer",)):
        raise _unsupported(name, "Tercet runs only a Transformer, and then Pooling, Dense, Normalize and LogitScore")
    if path and not index:
        raise _unsupported(name, f"it lies in the subfolder {path}")
    return kind


def _check_input(kind: str, source: str, feature: str) -> None:
    if source != feature:
        raise _unsupported(kind, f"it reads {source}, and the module before it gives {feature}")


def _modes(config: Mapping[str, Any]) -> tuple[str, ...]:
    flagged = [mode for mode, flag in _MODES.items() if config.get(f"pooling_mode_{flag}")]
    named = config.get("pooling_mode") or flagged or "mean"
    modes = (named,) if isinstance(named, str) else tuple(named)
    if unknown := set(modes) - set(_MODES):
        raise _unsupported("Pooling", f"its mode is {min(unknown)!r}")
    return modes


def _dense(path: str, config: Mapping[str, Any]) -> Dense:
    activation = activation_named(config.get("activation_function", "torch.nn.Tanh"))
    sizes = config["in_features"], config["out_features"]
    return Dense(path, *sizes, config.get("bias", True), activation, config.get("use_residual", False))


def _optional(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def _unsupported(module: str, reason: str) -> StartupError:
    return StartupError(f"The module {module} in modules.json is not supported, as {reason}; choose another model.")
