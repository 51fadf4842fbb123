"""Reads what sentence-transformers saved with a model: how a text becomes its input, and the modules that follow it."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tercet.model.checkpoint import locate_errors, read_json, read_optional_json, stays_inside
from tercet.runtime.errors import StartupError

_Config = Mapping[str, Any]

TRANSFORMER_CONFIGS = [
    f"sentence_{name}_config.json"
    for name in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
]
# For each task, the model's output that is read, and the name under which the next module gets it.
_OUTPUTS = {
    "feature-extraction": ("last_hidden_state", "token_embeddings"),
    "sequence-classification": ("logits", "scores"),
    "text-generation": ("logits", "causal_logits"),
}
_OLD_NAMES = {"model_args": "model_kwargs", "tokenizer_args": "processor_kwargs", "config_args": "config_kwargs"}
_KNOWN = {"transformer_task", "modality_config", "module_output_name", "processing_kwargs", "max_seq_length"}
_KNOWN |= {"do_lower_case", "unpad_inputs", "backend", *_OLD_NAMES.values()}
# What may be passed on to transformers' loaders. All but the length and the side leave the answer as it is.
_LOADER_OPTIONS = {
    "model_kwargs": {
        *("dtype", "torch_dtype", "attn_implementation", "add_pooling_layer"),
        *("use_safetensors", "safe_serialization", "device_map", "low_cpu_mem_usage"),
    },
    "processor_kwargs": {"model_max_length", "truncation_side", "padding_side", "use_fast"},
    "config_kwargs": {"use_cache"},
}
_PADDING_OPTIONS = {"padding", "padding_side", "pad_to_multiple_of", "return_tensors", "logits_to_keep"}
_USUAL_OPTIONS = {
    "truncation": (True, False, "longest_first", "do_not_truncate"),
    "add_special_tokens": (True,),
    "restore_suffix": (True,),
    "continue_final_message": (False,),
}
# Options of `apply_chat_template`, which passes any other name on to the template.
_TEMPLATE_OPTIONS = {*_PADDING_OPTIONS, *_USUAL_OPTIONS, "max_length", "tools", "documents", "chat_template"}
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
class MessageFormat:
    """How texts become messages for the tokenizer's chat template."""

    as_parts: bool | None
    """Whether a message's content is a list of parts. None if the folder does not say."""
    add_generation_prompt: bool
    variables: Mapping[str, Any]


@dataclass(frozen=True)
class Inputs:
    """The defaults stand for a model that sentence-transformers did not save."""

    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt: str = ""
    messages: MessageFormat | None = None
    lowercase: bool = False
    max_len: int | None = None
    truncation_side: str = "right"


def _read_transformer(folder: Path) -> dict[str, Any]:
    """The settings of the first module, without nulls. Any that Tercet would not follow stops start-up."""
    found = (read_optional_json(folder / name) for name in TRANSFORMER_CONFIGS)
    saved = next(filter(None, found), {})
    config = {_OLD_NAMES.get(key, key): value for key, value in saved.items() if value is not None}
    if unknown := config.keys() - _KNOWN:
        raise _bad_setting(min(unknown), config[min(unknown)])
    for key, allowed in _LOADER_OPTIONS.items():
        if unknown := config.get(key, {}).keys() - allowed - {"trust_remote_code"}:
            raise _bad_setting(f"{key}.{min(unknown)}", config[key][min(unknown)])

    if (task := config.get("transformer_task", "feature-extraction")) not in _OUTPUTS:
        raise _bad_setting("transformer_task", task)
    output, name = _OUTPUTS[task]
    if (modalities := config.get("modality_config")) is not None:
        used = modalities.get("message") or modalities.get("text")
        if not used or used["method"] != "forward" or used["method_output_name"] not in (output, [output]):
            raise _bad_setting("modality_config", modalities)
        if config["module_output_name"] != name:
            raise _bad_setting("module_output_name", config["module_output_name"])
    return config | {"module_output_name": name}


def _read_inputs(folder: Path, transformer: _Config, model_config: _Config) -> Inputs:
    """`model_config` is what config_sentence_transformers.json holds."""
    prompts = {name: text or "" for name, text in (model_config.get("prompts") or {}).items()}
    if not all(isinstance(text, str) for text in prompts.values()):
        raise _bad_setting("prompts", prompts)
    if (default := model_config.get("default_prompt_name")) not in (None, "query", "document", *prompts):
        raise StartupError(f"The model's default_prompt_name is {default!r}, which is not among its prompts; mend it.")

    processing = transformer.get("processing_kwargs", {})
    options, messages = processing.get("text", {}) | processing.get("common", {}), None
    if message := transformer.get("modality_config", {}).get("message"):
        variables = dict(processing.get("chat_template", {}))
        own = {key: variables.pop(key) for key in _TEMPLATE_OPTIONS & variables.keys()}
        options = options | processing.get("text", {}) | own  # in this order of precedence only with a template
        as_parts = {"flat": False, "structured": True}.get(message.get("format"))
        messages = MessageFormat(as_parts, bool(variables.pop("add_generation_prompt", False)), variables)
    for key, value in options.items():
        if key not in (*_PADDING_OPTIONS, "max_length") and value not in (None, *_USUAL_OPTIONS.get(key, ())):
            raise _bad_setting(f"{key} in processing_kwargs", value)

    tokenizer = read_optional_json(folder / "tokenizer_config.json")
    if "max_seq_length" in transformer:
        tokenizer["model_max_length"] = transformer["max_seq_length"]
    tokenizer |= transformer.get("processor_kwargs", {})
    length = options.get("max_length") or tokenizer.get("model_max_length")
    return Inputs(
        prompts=prompts,
        default_prompt=prompts.get(default, ""),
        messages=messages,
        lowercase=bool(transformer.get("do_lower_case")),
        max_len=int(length) if length and length < math.inf else None,
        truncation_side=tokenizer.get("truncation_side") or "right",
    )


def _bad_setting(setting: str, value: Any) -> StartupError:
    return StartupError(
        f"The sentence-transformers setting {setting} is not supported as {value!r:.200}; "
        "save the model without it, or choose another."
    )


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
    inputs: Inputs = field(default_factory=Inputs)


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
        with locate_errors(path):
            listed = list(json.loads(path.read_bytes()))
        return _read(folder, listed)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise StartupError(f"The modules that {path} lists are malformed ({error!r}); save the model again.") from None


def _read(folder: Path, listed: list[Any]) -> Modules:
    kinds = [_kind(index, module) for index, module in enumerate(listed)]
    model_config = read_optional_json(folder / "config_sentence_transformers.json")
    model_type = model_config.get("model_type", "SentenceTransformer")
    if model_type not in ("SentenceTransformer", "CrossEncoder"):
        raise StartupError(f"sentence-transformers' {model_type} models are not supported; choose another model.")
    if (size := model_config.get("truncate_dim")) is not None and not (type(size) is int and size > 0):
        raise StartupError(f"The model's truncate_dim is {size!r}; make it a positive integer, or remove it.")
    transformer, cross_encoder = _read_transformer(folder), model_type == "CrossEncoder"

    modes: tuple[str, ...] = ()
    steps: list[Dense | Normalize] = []
    score_tokens: tuple[int, ...] = ()
    pools_prompt, feature = True, transformer["module_output_name"]  # the name of the last module's output
    for kind, module in zip(kinds, listed, strict=True):
        path = folder / module["path"] / "config.json"
        if kind == "Pooling":
            if feature != "token_embeddings" or steps:
                raise _bad_module(kind, "it does not come straight after the model's hidden states")
            config = read_json(path)
            modes, pools_prompt, feature = _modes(config), config.get("include_prompt", True), "sentence_embedding"
        elif kind == "LogitScore":
            config = read_json(path)
            _check_input(kind, config.get("module_input_name", "causal_logits"), feature)
            score_tokens = tuple(t for t in (config.get("false_token_id"), config["true_token_id"]) if t is not None)
            feature = "scores"
        elif kind in ("Dense", "Normalize"):
            if transformer["module_output_name"] != "token_embeddings":
                raise _bad_module(kind, "it follows the model's logits")
            config = read_json(path) if kind == "Dense" else read_optional_json(path)
            _check_input(kind, config.get("module_input_name", "sentence_embedding"), feature)
            steps.append(_dense(module["path"], config) if kind == "Dense" else Normalize())
            feature = config.get("module_output_name") or feature
    if feature != (wanted := "scores" if cross_encoder else "sentence_embedding" if modes else "token_embeddings"):
        raise _bad_module(kinds[-1], f"it gives {feature}, and a {model_type} ends with {wanted}")

    return Modules(
        modes,
        tuple(steps),
        score_tokens,
        cross_encoder=cross_encoder,
        activation=model_config.get("activation_fn"),
        dimensions=size,
        pools_prompt=bool(pools_prompt),
        similarity=name if (name := model_config.get("similarity_fn_name")) in _SIMILARITIES else "cosine",
        inputs=_read_inputs(folder, transformer, model_config),
    )


def _kind(index: int, module: _Config) -> str:
    name, path = module["type"], module["path"]
    kind: str = name.rpartition(".")[2] if name.startswith("sentence_transformers.") else ""
    if not stays_inside(path):
        raise _bad_module(name, f"it lies outside the model's folder, in {path}")
    if kind not in (("Pooling", "Dense", "Normalize", "LogitScore", "Dropout") if index else ("Transformer",)):
        raise _bad_module(name, "Tercet runs only a Transformer, and then Pooling, Dense, Normalize and LogitScore")
    if path and not index:
        raise _bad_module(name, f"it lies in the subfolder {path}")
    return kind


def _check_input(kind: str, source: str, feature: str) -> None:
    if source != feature:
        raise _bad_module(kind, f"it reads {source}, and the module before it gives {feature}")


def _modes(config: _Config) -> tuple[str, ...]:
    flagged = [mode for mode, flag in _MODES.items() if config.get(f"pooling_mode_{flag}")]
    named = config.get("pooling_mode") or flagged or "mean"
    modes = (named,) if isinstance(named, str) else tuple(named)
    if unknown := set(modes) - set(_MODES):
        raise _bad_module("Pooling", f"its mode is {min(unknown)!r}")
    return modes


def _dense(path: str, config: _Config) -> Dense:
    activation = activation_named(config.get("activation_function", "torch.nn.Tanh"))
    sizes = config["in_features"], config["out_features"]
    return Dense(path, *sizes, config.get("bias", True), activation, config.get("use_residual", False))


def _bad_module(module: str, reason: str) -> StartupError:
    return StartupError(f"The module {module} in modules.json is not supported, as {reason}; choose another model.")
