"""Turns the flags of a command that was written for vLLM into Tercet's settings, by the tables in `vllm_flags`."""

import contextlib
import json
import os
from collections.abc import Collection
from typing import Any, get_args

from tercet.cli import variables, vllm_flags
from tercet.model.media import VIDEO_LOADER_KEYS, VIDEO_SAMPLING_KEYS
from tercet.runtime import keys
from tercet.runtime.argument_types import parse_object, suggestion
from tercet.runtime.parser_names import ReasoningParser, ToolParser

_KEYED = {name.partition(".")[0] for name in vllm_flags.FLAGS if "." in name}
"""JSON flags that are judged key by key."""
_EMPTY: tuple[Any, ...] = (None, "", "None", [], [""], {}, "[]", "{}")
_PLUGINS = {
    "tool_parser_plugin": ("tool_call_parser", ToolParser),
    "reasoning_parser_plugin": ("reasoning_parser", ReasoningParser),
}


class FlagError(Exception):
    def __init__(self, name: str, reason: str) -> None:
        self.name, self.reason = name, reason


def spelling(name: str) -> str:
    """Of a flag, or of `flag.key`."""
    flag, dot, key = name.partition(".")
    return "--" + flag.replace("_", "-") + dot + key


def translate(given: dict[str, Any], fields: Collection[str]) -> tuple[dict[str, Any], list[str]]:
    """The values for a command with these `fields`, and the flags that have no effect on it. Raises `FlagError`.

    Only values that the tables name are ever quoted, since any other could be a secret.
    """
    values = _split_keys(given)
    for name in values.keys() & vllm_flags.MOVED.keys():
        _move(values, name)
    ignored = [*_translate_values(values, fields), *_translate_drafts(values), *_translate_plugins(values)]
    ignored += _drop_repeated_settings(values)
    _refuse_values(values)
    _translate_media(values)
    _export_hf_token(values)

    own: dict[str, Any] = {}
    for name, value in values.items():
        flag, _, key = name.partition(".")
        if (refused := vllm_flags.REFUSED.get(name)) and not _is_harmless(value, refused):
            taken = " or ".join(refused.harmless) if refused.arity == "value" else ""
            raise FlagError(name, refused.refusal + (f" (only {taken} is taken)" if taken else ""))
        if key and name not in vllm_flags.FLAGS and flag not in variables.FIELDS:
            known = [other.partition(".")[2] for other in vllm_flags.FLAGS if other.startswith(f"{flag}.")]
            raise FlagError(name, "there is no such key" + suggestion(key, known))
        if key and flag in fields:
            own.setdefault(flag, {})  # even if every key is ignored, the flag wins over its variable
        if name in vllm_flags.FLAGS or flag not in fields:
            ignored.append(spelling(name))
        elif key:
            own[flag][key] = value
        else:
            own[flag] = value
    return own, sorted(ignored)


def _split_keys(given: dict[str, Any]) -> dict[str, Any]:
    values = {}
    for name, value in given.items():
        if name not in _KEYED or value in _EMPTY:
            values[name] = value
            continue
        try:
            members = parse_object(value)
        except ValueError as error:
            raise FlagError(name, str(error)) from None
        if not isinstance(members, dict):
            raise FlagError(name, "it must be a JSON object")
        values |= {f"{name}.{key}": member for key, member in members.items()}
    return values


def _move(values: dict[str, Any], name: str) -> None:
    value, target = values.pop(name), vllm_flags.MOVED[name]
    if value in _EMPTY:
        return
    if name == "spec_tokens" and str(value).isdecimal():
        value = int(value)
    if values.setdefault(target, value) != value:
        raise FlagError(name, f"{spelling(target)} says otherwise; give one of the two")
    if "." in target:
        values.pop(target.partition(".")[0], None)  # it is there only if it is empty


def _translate_values(values: dict[str, Any], fields: Collection[str]) -> list[str]:
    for name, synonyms in vllm_flags.SYNONYMS.items():
        if (text := str(values.get(name)).lower()) in synonyms:
            values[name] = synonyms[text]
    unused = [name for name, ignored in vllm_flags.IGNORED_VALUES.items() if values.get(name) in ignored]
    reported = [f"{spelling(name)} {values[name]}" for name in unused if name in fields]
    values |= dict.fromkeys(unused, "")  # which asks for the default
    return reported


def _refuse_values(values: dict[str, Any]) -> None:
    if (mode := values.get("tokenizer_mode")) in vllm_flags.TOKENIZER_MODES_IN_CODE:
        advice = "drop it, and give --chat-template if the model has none"
        raise FlagError("tokenizer_mode", f"{mode} is vLLM's own code for that family's prompts; {advice}")
    if values.get("kv_cache_dtype") not in ("auto", "fp8", *_EMPTY):
        cause = "Tercet's only quantized cache is FP8 in E4M3"
        raise FlagError("kv_cache_dtype", f"{cause}; set fp8, or drop it for a cache in 16 bits")
    for name, cause in vllm_flags.FP8_CACHE_FLAGS.items():
        if values.get("kv_cache_dtype") == "fp8" and values.get(name) not in (False, *_EMPTY):
            raise FlagError(name, f"{cause}; drop it, or drop --kv-cache-dtype")


def _translate_drafts(values: dict[str, Any]) -> list[str]:
    if (method := values.get("speculative_config.method")) not in vllm_flags.IGNORED_DRAFT_METHODS:
        return []
    for name in [name for name in values if name.startswith("speculative_config.")]:
        if name not in vllm_flags.REFUSED:
            del values[name]
    values["speculative_config"] = {}
    return [f"--speculative-config with the method {method}"]


def _translate_plugins(values: dict[str, Any]) -> list[str]:
    """Many checkpoints come with a parser for the versions of vLLM that lack it. Tercet's own stands in for that."""
    given = [plugin for plugin in _PLUGINS if plugin in values]
    for plugin in given:
        parser, names = _PLUGINS[plugin]
        if values.pop(plugin) not in _EMPTY and values.get(parser) not in (*get_args(names), *_EMPTY):
            advice = f"drop it and {spelling(parser)}, and the format is found from the chat template"
            raise FlagError(plugin, f"Tercet cannot run code that is written for vLLM; {advice}")
    return list(map(spelling, given))


def _drop_repeated_settings(values: dict[str, Any]) -> list[str]:
    """These are harmless only while they say what another flag does."""
    revision = _current(values, "revision") or "main"
    has_own_tokenizer = _current(values, "tokenizer") not in ("", _current(values, "model"))
    expected = {
        "code_revision": (revision, "a model's code comes from its --revision"),
        "tokenizer_revision": (
            "main" if has_own_tokenizer else revision,
            "download that revision, and give its folder to --tokenizer",
        ),
        "data_parallel_size_local": (
            _current(values, "data_parallel_size") or "1",
            "it differs from --data-parallel-size; on each other machine, start `tercet worker` behind one gateway",
        ),
    }
    given = [name for name in expected if name in values]
    for name in given:
        if values.pop(name) not in (expected[name][0], *_EMPTY):
            raise FlagError(name, expected[name][1])
    return list(map(spelling, given))


def _current(values: dict[str, Any], name: str) -> str:
    value = values.get(name, variables.from_environment().get(variables.variable_name(name)))
    return "" if value in _EMPTY else str(value)


def _translate_media(values: dict[str, Any]) -> None:
    for name in (names := [f"limit_mm_per_prompt.{kind}" for kind in ("image", "video", "audio")]):
        if isinstance(options := values.get(name), dict):  # its other keys size vLLM's trial item
            del values[name]
            values |= {name: options["count"]} if "count" in options else {}
    if values.pop("language_model_only", False):
        values.pop("limit_mm_per_prompt", None)  # it is there only if it is empty
        values |= dict.fromkeys(names, 0)
    if isinstance(loading := values.get("media_io_kwargs.video"), dict):
        for key, value in loading.items():
            if key in VIDEO_SAMPLING_KEYS:
                values |= {} if value == -1 else {f"mm_processor_kwargs.{key}": value}  # -1 leaves it to the model
            elif key not in VIDEO_LOADER_KEYS:
                raise FlagError("media_io_kwargs.video", "only its num_frames and fps can be applied")
        del values["media_io_kwargs.video"]


def _export_hf_token(values: dict[str, Any]) -> None:
    """To where Hugging Face's libraries look for it, in this process and its children. True is for the saved login."""
    token = str(values.pop("hf_token", True))
    if token.lower() not in ("true", "false", "none"):
        try:
            os.environ["HF_TOKEN"] = keys.clean_key(token)
        except ValueError as error:
            raise FlagError("hf_token", str(error)) from None


def _is_harmless(value: Any, flag: vllm_flags.Flag) -> bool:
    if value in _EMPTY:
        return True
    text = value if isinstance(value, str) else json.dumps(value)
    with contextlib.suppress(ValueError):
        text = f"{float(text):g}"
    return text.lower() in flag.harmless
