"""vLLM's way to give a JSON flag key by key: `--flag.key.key value`, and `--flag.key+ a,b` to add to a list."""

import json
import re
from typing import Any

from tercet.cli import vllm_flags
from tercet.runtime.argument_types import size
from tercet.runtime.errors import StartupError

_DOTTED = re.compile(r"(?P<flag>--[\w-]+|-[a-z]+)\.(?P<keys>[^=]+)(?:=(?P<text>.*))?", re.DOTALL)
_LONG = {short: name for name, short in vllm_flags.SHORT.items()}
_MAX_DEPTH = 32


def take(arguments: list[str]) -> tuple[list[str], dict[str, dict[str, Any]]]:
    """The other arguments, and the object of each flag that is given by its keys."""
    rest: list[str] = []
    objects: dict[str, dict[str, Any]] = {}
    remaining = iter(arguments)
    for argument in remaining:
        if not (match := _DOTTED.fullmatch(argument)):
            rest.append(argument)
            continue
        if (text := match["text"]) is None and (text := next(remaining, "--")).startswith("--"):
            raise StartupError(f"{argument} needs a value.")
        name = _LONG.get(match["flag"]) or match["flag"].lstrip("-").replace("-", "_")
        objects = merged(objects, {name: nested(match["keys"], text)})
    return rest, objects


def nested(keys: str, value: Any) -> Any:
    """The object that has `value` under these dotted keys. Text is read as JSON or as a size, if it is one."""
    if keys.endswith("+"):
        value = value if isinstance(value, list) else str(value).split(",")
    elif isinstance(value, str):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            value = size(value)
    for key in reversed(keys.removesuffix("+").split(".", _MAX_DEPTH)):
        value = {key: value}
    return value


def merged(first: Any, second: Any) -> Any:
    """Objects are merged and lists are joined. Of anything else, the second wins."""
    if isinstance(first, dict) and isinstance(second, dict):
        return first | {key: merged(first.get(key), value) for key, value in second.items()}
    return first + second if isinstance(first, list) and isinstance(second, list) else second
