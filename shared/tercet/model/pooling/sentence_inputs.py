"""Reads how sentence-transformers turns a text into a model's input: prompts, the chat template, case and length."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tercet.model.checkpoint import read_json
from tercet.runtime.errors import StartupError

_Config = Mapping[str, Any]

_FILES = [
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


def read_transformer(folder: Path) -> dict[str, Any]:
    """The settings of the first module, without nulls. Any that Tercet would not follow stops start-up."""
    found = (read_json(folder / name) for name in _FILES if (folder / name).exists())
    saved = next(filter(None, found), {})
    config = {_OLD_NAMES.get(key, key): value for key, value in saved.items() if value is not None}
    if unknown := config.keys() - _KNOWN:
        raise _unsupported(min(unknown), config[min(unknown)])
    for key, allowed in _LOADER_OPTIONS.items():
        if unknown := config.get(key, {}).keys() - allowed - {"trust_remote_code"}:
            raise _unsupported(f"{key}.{min(unknown)}", config[key][min(unknown)])

    if (task := config.get("transformer_task", "feature-extraction")) not in _OUTPUTS:
        raise _unsupported("transformer_task", task)
    output, name = _OUTPUTS[task]
    if (modalities := config.get("modality_config")) is not None:
        used = modalities.get("message") or modalities.get("text")
        if not used or used["method"] != "forward" or used["method_output_name"] not in (output, [output]):
            raise _unsupported("modality_config", modalities)
        if config["module_output_name"] != name:
            raise _unsupported("module_output_name", config["module_output_name"])
    return config | {"module_output_name": name}


def read(folder: Path, transformer: _Config, model_config: _Config) -> Inputs:
    """`model_config` is what config_sentence_transformers.json holds."""
    prompts = {name: text or "" for name, text in (model_config.get("prompts") or {}).items()}
    if not all(isinstance(text, str) for text in prompts.values()):
        raise _unsupported("prompts", prompts)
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
            raise _unsupported(f"{key} in processing_kwargs", value)

    tokenizer = read_json(path) if (path := folder / "tokenizer_config.json").exists() else {}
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


def _unsupported(setting: str, value: Any) -> StartupError:
    return StartupError(
        f"The sentence-transformers setting {setting} is not supported as {value!r:.200}; "
        "save the model without it, or choose another."
    )
