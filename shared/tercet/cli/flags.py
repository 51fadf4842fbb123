"""Command-line flags from settings classes, spelled as vLLM spells them."""

import argparse
import json
import os
from collections.abc import Mapping
from typing import Any, Literal, TypeVar, get_args, get_origin

from pydantic import ValidationError

from tercet.cli import variables, vllm_flags
from tercet.runtime.argument_types import is_json_list
from tercet.runtime.errors import StartupError
from tercet.runtime.settings import SECURITY_FIELDS, ServiceSettings

_Settings = TypeVar("_Settings", bound=ServiceSettings)

_POSITIONAL = {"model": "?", "other_models": "*"}
_MODEL_FLAG = "model_flag"  # where `--model` is kept apart from MODEL
_SHORT = {
    "quantization": "-q",
    "tensor_parallel_size": "-tp",
    "pipeline_parallel_size": "-pp",
    "data_parallel_size": "-dp",
    "enable_expert_parallel": "-ep",
    "nnodes": "-n",
    "node_rank": "-r",
}
_ADVICE = {
    "data_parallel_size": "use --num-workers",
}
_VLLM_VARIABLES = {
    "api_key": "VLLM_API_KEY",
    "max_stop_strings": "VLLM_MAX_STOP_STRINGS",
    "keep_alive_timeout": "VLLM_HTTP_TIMEOUT_KEEP_ALIVE",
    "pipeline_layers": "VLLM_PP_LAYER_PARTITION",
}


def flag_name(field: str) -> str:
    return "MODEL" if field in _POSITIONAL else "--" + field.replace("_", "-")


def add_flags(parser: argparse.ArgumentParser, settings: type[ServiceSettings]) -> None:
    for name, field in settings.model_fields.items():
        shown = "" if field.is_required() or field.default_factory or not field.default else f" ({field.default})"
        options: dict[str, Any] = {"default": argparse.SUPPRESS, "help": f"{field.description}{shown}"}
        if name in _POSITIONAL:
            parser.add_argument(name, nargs=_POSITIONAL[name], metavar="MODEL", **options)
            continue
        if field.annotation is bool:
            options |= {"action": argparse.BooleanOptionalAction, "help": field.description}
        elif get_origin(field.annotation) is Literal:
            options["metavar"] = "|".join(get_args(field.annotation))
        elif get_origin(field.annotation) is list:
            options |= {"metavar": "X", "nargs": "+", "action": "extend"}
        else:
            options["metavar"] = "X"
        parser.add_argument(flag_name(name), *([_SHORT[name]] if name in _SHORT else []), **options)
    if "model" in settings.model_fields:
        parser.add_argument(
            "--model", dest=_MODEL_FLAG, default=argparse.SUPPRESS, metavar="X", help="The same as MODEL"
        )


def read(parser: argparse.ArgumentParser, arguments: list[str], settings: type[_Settings]) -> _Settings:
    """`arguments` start with the command, whose flags are those of `settings`."""
    arguments, objects = vllm_flags.take_dotted_keys(arguments)
    parsed, unknown = parser.parse_known_args(arguments)
    values = vars(parsed)
    unknown += ["--" + name.replace("_", "-") for name in objects if name not in settings.model_fields]
    command = values.pop("command")
    if unknown:
        switches = [f"no_{name}" for name, field in settings.model_fields.items() if field.annotation is bool]
        raise vllm_flags.unknown(unknown[0], command, [flag_name(name) for name in (*settings.model_fields, *switches)])
    if _MODEL_FLAG in values:
        objects["model"] = values.pop(_MODEL_FLAG)
    if twice := values.keys() & objects.keys():
        raise StartupError(f"{flag_name(min(twice))} is given in two ways; choose one.")
    if any("," in key and not is_json_list(key) for key in values.get("api_key", ())):
        advice = """put spaces between keys, or give a JSON list, as in '["KEY", "KEY"]'"""
        raise StartupError(f"--api-key is refused: a comma could part two keys or belong to one; {advice}.")
    values = _without_blanks(values, settings) | objects
    variables.check(settings.model_fields.keys() - values.keys())
    return build(settings, values)


def _without_blanks(values: Mapping[str, Any], settings: type[ServiceSettings]) -> dict[str, Any]:
    """An empty value asks for the default, as an empty variable does; and so, as in vLLM, does `None`."""
    kept = dict(values)
    for name, value in values.items():
        field = settings.model_fields[name]
        if value in ("", [""]) or (value == "None" and field.default in (None, {})):
            if name in SECURITY_FIELDS or field.is_required():
                raise StartupError(f"{flag_name(name)} is empty, as an unset variable leaves it; give it a value.")
            kept[name] = field.get_default(call_default_factory=True)
    return kept


def build(settings: type[_Settings], values: Mapping[str, Any]) -> _Settings:
    """Flags first, then `TERCET_*` variables, then defaults."""
    try:
        return settings(**values)
    except ValidationError as error:
        first = error.errors()[0]
        name = str(first["loc"][0])
        reason = "it is required" if first["type"] == "missing" else first["msg"].removeprefix("Value error, ")
        reason = _ADVICE.get(name, reason[0].lower() + reason[1:])
        raise StartupError(f"{_source(name, values)} is refused: {reason}.") from None


def _source(name: str, values: Mapping[str, Any]) -> str:
    if name not in values:
        if (variable := variables.variable_name(name)) in variables.from_environment():
            return f"{variable} ({flag_name(name)})"
        if name in _VLLM_VARIABLES:
            return f"{_VLLM_VARIABLES[name]} ({flag_name(name)})"
    return flag_name(name)


def to_environment(values: Mapping[str, Any]) -> dict[str, str]:
    """The environment of a child process with these settings. Unlike its arguments, it is hidden from other users."""
    inherited = {name: value for name, value in os.environ.items() if not name.upper().startswith(variables.PREFIX)}
    inherited.pop("VLLM_API_KEY", None)
    return inherited | {
        variables.variable_name(name): value if isinstance(value, str) else json.dumps(value)
        for name, value in values.items()
        if value not in (None, [])
    }
