"""Command-line flags from settings classes, spelled as vLLM spells them."""

import argparse
import json
import logging
import os
from collections.abc import Collection, Mapping
from typing import Any, Literal, NamedTuple, TypeVar, get_args, get_origin

from pydantic import ValidationError
from pydantic.fields import FieldInfo

from tercet.cli import dotted_keys, variables, vllm_flags, vllm_translation
from tercet.runtime.argument_types import is_json_list, nearest, suggestion
from tercet.runtime.errors import StartupError, quoted
from tercet.runtime.settings import SECURITY_FIELDS, ServeSettings, ServiceSettings

_Settings = TypeVar("_Settings", bound=ServiceSettings)

_log = logging.getLogger(__name__)
_POSITIONAL = {"model": "?", "other_models": "*"}
_MODEL_FLAG = "model_flag"  # where `--model` is kept apart from MODEL
_ARITY_OPTIONS: dict[vllm_flags.Arity, dict[str, Any]] = {
    "switch": {"action": argparse.BooleanOptionalAction},
    "value": {"metavar": "X"},
    "list": {"metavar": "X", "nargs": "+", "action": "extend"},
}
_FEW_CHOICES = 8  # more are not listed if one of them is nearly what was typed
_ADVICE = {
    "data_parallel_size": "a worker is one replica, and `tercet serve` starts one or more",
}
_VLLM_VARIABLES = {
    "api_key": "VLLM_API_KEY",
    "max_stop_strings": "VLLM_MAX_STOP_STRINGS",
    "keep_alive_timeout": "VLLM_HTTP_TIMEOUT_KEEP_ALIVE",
    "pipeline_layers": "VLLM_PP_LAYER_PARTITION",
}


class CommandLine(NamedTuple):
    command: str
    settings: ServiceSettings
    ignored: list[str]  # the flags that were taken and have no effect

    def log_ignored(self) -> None:
        if self.ignored:
            _log.warning("These flags have no effect on `tercet %s`: %s", self.command, ", ".join(self.ignored))


def flag_name(field: str) -> str:
    return "MODEL" if field in _POSITIONAL else vllm_translation.spelling(field)


def add_flags(parser: argparse.ArgumentParser, settings: type[ServiceSettings]) -> None:
    def add(name: str, arity: vllm_flags.Arity, **options: Any) -> None:
        short = [vllm_flags.SHORT[name]] if name in vllm_flags.SHORT else []
        parser.add_argument(flag_name(name), *short, default=argparse.SUPPRESS, **_ARITY_OPTIONS[arity] | options)

    add("config", "value", action="append", metavar="FILE", help="A YAML file of flags; those given here win")
    for name, field in settings.model_fields.items():
        has_default = not (field.is_required() or field.default_factory or field.annotation is bool) and field.default
        described = f"{field.description} ({field.default})" if has_default else field.description
        if name in _POSITIONAL:
            parser.add_argument(
                name, nargs=_POSITIONAL[name], metavar="MODEL", default=argparse.SUPPRESS, help=described
            )
        elif get_origin(field.annotation) is Literal:
            add(name, "value", metavar="|".join(get_args(field.annotation)), help=described)
        else:
            add(name, _arity(field), help=described)
    if "model" in settings.model_fields:
        parser.add_argument(
            "--model", dest=_MODEL_FLAG, default=argparse.SUPPRESS, metavar="X", help="The same as MODEL"
        )
    for alias, name in vllm_flags.ALIASES.items():
        if name in settings.model_fields or name not in variables.FIELDS:
            add(alias, "value", dest=name, help=argparse.SUPPRESS)
    for name, arity in vllm_flags.ARITIES.items():
        if name not in variables.FIELDS:
            add(name, arity, help=argparse.SUPPRESS, **({"nargs": "?", "const": True} if name == "hf_token" else {}))


def _arity(field: FieldInfo) -> vllm_flags.Arity:
    return "switch" if field.annotation is bool else "list" if get_origin(field.annotation) is list else "value"


def _arities(fields: Mapping[str, FieldInfo]) -> dict[str, vllm_flags.Arity]:
    """Of these fields' flags, and of those that only vLLM has."""
    others = {name: arity for name, arity in vllm_flags.ARITIES.items() if name not in variables.FIELDS}
    return others | {name: _arity(field) for name, field in fields.items()}


def read(
    parser: argparse.ArgumentParser,
    arguments: list[str],
    settings: type[ServiceSettings],
    skipped_lines: Collection[int],
) -> CommandLine:
    """`arguments` start with the command, whose flags are those of `settings`. They win over those of --config."""
    command, fields = arguments[0], settings.model_fields
    values, objects = _parse(parser, arguments, _arities(fields))
    # Services that run apart may share one file, so each lets the others' flags pass.
    in_file = _arities(fields if settings is ServeSettings else variables.FIELDS)
    places: dict[str, str] = {}
    if path := _config_path(values.pop("config", [])):
        from tercet.cli import config_file  # only now, as every service would wait for YAML's import

        config = config_file.read(path, in_file, skipped_lines)
        places = {name: place for name, place in config.places.items() if name not in values and name not in objects}
        objects = {name: dotted_keys.merged(config.objects.get(name), keys) for name, keys in objects.items()}
        values = config.values | config.objects | values
    try:
        values, ignored = vllm_translation.translate(values | objects, fields)
    except vllm_translation.FlagError as error:
        raise StartupError(f"{_located(error.name, places)} is refused: {error.reason}.") from None
    if any("," in key and not is_json_list(key) for key in values.get("api_key", ())):
        advice = """put spaces between keys, or give a JSON list, as in '["KEY", "KEY"]'"""
        cause = "a comma could part two keys or belong to one"
        raise StartupError(f"{_located('api_key', places)} is refused: {cause}; {advice}.")
    values = _without_blanks(values, fields, places)
    variables.check(fields.keys() - values.keys())
    return CommandLine(command, build(settings, values, places), ignored)


def _parse(
    parser: argparse.ArgumentParser, arguments: list[str], arities: Mapping[str, vllm_flags.Arity]
) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
    """The flags that are given whole, and those that are given by their keys."""
    arguments, objects = dotted_keys.take(arguments)
    parsed, unknown = parser.parse_known_args(arguments)
    values = vars(parsed)
    command = values.pop("command")
    if unknown := unknown + [flag_name(name) for name in objects if name not in arities]:
        raise _unknown(unknown[0], command, arities)
    twice = (values.keys() & objects.keys()) - vllm_flags.IGNORED.keys()
    if _MODEL_FLAG in values:
        twice |= values.keys() & {"model"}
        values["model"] = values.pop(_MODEL_FLAG)
    if twice:
        raise StartupError(f"{flag_name(min(twice))} is given in two ways; choose one.")
    return values, objects


def _unknown(argument: str, command: str, arities: Mapping[str, vllm_flags.Arity]) -> StartupError:
    if not argument.startswith("-"):
        return StartupError(f"{quoted(argument)} belongs to no flag of `tercet {command}`.")

    def is_negative(flag: str) -> bool:
        return flag.startswith(("--no-", "--disable-")) and not flag.startswith("--no-disable-")

    flag = argument.partition("=")[0]
    names = ["config", *arities, *(f"no_{name}" for name, arity in arities.items() if arity == "switch")]
    alike = [known for known in map(flag_name, names) if is_negative(known) == is_negative(flag)]
    if (meant := flag.replace("--disable-", "--no-enable-", 1)) not in alike:
        meant = nearest(flag, alike) or ""
    advice = f"try {meant}" if meant else "--help lists those that it has"
    return StartupError(f"`tercet {command}` has no flag {flag}: {advice}.")


def _config_path(paths: list[str]) -> str | None:
    if len(paths) > 1:
        raise StartupError("--config is given twice; put all the flags in one file.")
    variable = variables.variable_name("config")
    path = paths[0] if paths else variables.from_environment().get(variable)
    if path is not None and not path.strip():  # the file may hold the keys, so doing without it is not safe
        source = "--config" if paths else variable
        raise StartupError(f"{source} is empty, as an unset variable leaves it; name a file.")
    return path


def _without_blanks(
    values: Mapping[str, Any], fields: Mapping[str, FieldInfo], places: Mapping[str, str]
) -> dict[str, Any]:
    """An empty value asks for the default, as an empty variable does; and so, as in vLLM, does `None`."""
    kept = dict(values)
    for name, value in values.items():
        field = fields[name]
        if value in ("", [""]) or (value == "None" and field.default in (None, {})):
            if name in SECURITY_FIELDS or field.is_required():
                flag = _located(name, places)
                raise StartupError(f"{flag} is empty, as an unset variable leaves it; give it a value.")
            kept[name] = field.get_default(call_default_factory=True)
    return kept


def build(settings: type[_Settings], values: Mapping[str, Any], places: Mapping[str, str] | None = None) -> _Settings:
    """Flags first, then `TERCET_*` variables, then defaults. `places` says where a file has each of its flags."""
    try:
        return settings(**values)
    except ValidationError as error:
        first = error.errors()[0]
        name = str(first["loc"][0])
        reason = "it is required" if first["type"] == "missing" else first["msg"].removeprefix("Value error, ")
        reason = _ADVICE.get(name, reason[0].lower() + reason[1:])
        choices = first["ctx"]["expected"].split("'")[1::2] if first["type"] == "literal_error" else []
        if len(choices) > _FEW_CHOICES and (advice := suggestion(str(first["input"]), choices)):
            reason = f"there is no such value{advice}"
        source = _located(name, places or {}) if name in values else _variable_of(name)
        raise StartupError(f"{source} is refused: {reason}.") from None


def _located(name: str, places: Mapping[str, str]) -> str:
    place = places.get(name.partition(".")[0])
    return f"{place}: {flag_name(name)}" if place else flag_name(name)


def _variable_of(name: str) -> str:
    """For a setting that no flag gave."""
    if (variable := variables.variable_name(name)) in variables.from_environment():
        return f"{variable} ({flag_name(name)})"
    return f"{_VLLM_VARIABLES[name]} ({flag_name(name)})" if name in _VLLM_VARIABLES else flag_name(name)


def to_environment(values: Mapping[str, Any]) -> dict[str, str]:
    """The environment of a child process with these settings. Unlike its arguments, it is hidden from other users."""
    inherited = {name: value for name, value in os.environ.items() if not name.upper().startswith(variables.PREFIX)}
    inherited.pop("VLLM_API_KEY", None)
    return inherited | {
        variables.variable_name(name): value if isinstance(value, str) else json.dumps(value)
        for name, value in values.items()
        if value not in (None, [])
    }
