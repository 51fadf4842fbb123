"""Command-line flags from settings classes, spelled as vLLM spells them."""

import argparse
import json
from collections.abc import Mapping
from typing import Any, Literal, TypeVar, get_args, get_origin

from pydantic import ValidationError

from tercet.errors import StartupError
from tercet.settings import ServiceSettings

_Settings = TypeVar("_Settings", bound=ServiceSettings)

_POSITIONAL = {"model": "?", "other_models": "*"}
_SHORT = {
    "quantization": "-q",
    "tensor_parallel_size": "-tp",
    "pipeline_parallel_size": "-pp",
    "data_parallel_size": "-dp",
}
_NOT_BUILT = {
    "serving without a tokenizer": ["--tokens-only"],
}


class _Refuse(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, _: Any, __: Any, option_string: str | None = None) -> None:
        parser.exit(2, f"tercet: {option_string} is refused, because Tercet does not support {self.const}.\n")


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
        else:
            options |= {"metavar": "X", "nargs": "+" if get_origin(field.annotation) is list else None}
        parser.add_argument(flag_name(name), *([_SHORT[name]] if name in _SHORT else []), **options)
    for feature, flags in _NOT_BUILT.items():
        parser.add_argument(
            *flags, action=_Refuse, nargs="*", const=feature, default=argparse.SUPPRESS, help=argparse.SUPPRESS
        )


def build(settings: type[_Settings], given: Mapping[str, Any]) -> _Settings:
    """Flags first, then `TERCET_*` variables, then defaults."""
    try:
        return settings(**given)
    except ValidationError as error:
        fault = error.errors()[0]
        flag = flag_name(str(fault["loc"][0]))
        reason = "it is required" if fault["type"] == "missing" else fault["msg"].removeprefix("Value error, ")
        raise StartupError(f"{flag} is refused: {reason[0].lower()}{reason[1:]}.") from None


def to_environment(values: Mapping[str, Any]) -> dict[str, str]:
    """Settings as variables for a child process. Unlike its arguments, these are hidden from other users."""
    return {
        f"TERCET_{name.upper()}": value if isinstance(value, str) else "" if value is None else json.dumps(value)
        for name, value in values.items()
    }
