"""For commands written for `vllm serve`: its dotted keys, and advice on the flags that Tercet lacks."""

import difflib
import json
import re
from collections.abc import Collection
from typing import Any

from tercet.runtime.argument_types import size
from tercet.runtime.errors import StartupError, quoted

_NEEDLESS = "it tunes a part of vLLM that Tercet does not have, so leave it out"
_ADVICE = {
    "config": "give flags, or their TERCET_* variables",
    "data-parallel-size-local": "use --num-workers",
    "task": "use --runner and --convert",
    "hf-token": "set HF_TOKEN",
    "uvicorn-log-level": "use --log-level",
    "tokens-only": "Tercet does not serve without a tokenizer",
    "enable-sleep-mode": "Tercet has no sleep mode",
    "kv-transfer-config": "Tercet does not move the cache between workers",
    "cpu-offload-gb": "only experts can stay in main memory, with --cpu-experts",
    "swap-space": "Tercet does not move the cache to main memory",
    **dict.fromkeys(("disable-log-requests", "disable-uvicorn-access-log"), "requests are not logged unless you ask"),
    **dict.fromkeys(("compilation-config", "async-scheduling", "disable-custom-all-reduce"), _NEEDLESS),
    **dict.fromkeys(("distributed-executor-backend", "attention-backend", "api-server-count"), _NEEDLESS),
}


def take_dotted_keys(arguments: list[str]) -> tuple[list[str], dict[str, dict[str, Any]]]:
    """Takes out each `--flag.key value`, which sets one key of a JSON flag. Returns the rest, and the objects."""
    rest: list[str] = []
    objects: dict[str, dict[str, Any]] = {}
    remaining = iter(arguments)
    for argument in remaining:
        if not (match := re.fullmatch(r"--([\w-]+)\.([^=]+)(?:=(.*))?", argument, re.DOTALL)):
            rest.append(argument)
            continue
        value: Any = next(remaining, "--") if match[3] is None else match[3]
        if match[3] is None and value.startswith("--"):
            raise StartupError(f"{argument} needs a value.")
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):  # what is neither JSON nor a size is text
            value = size(value)
        *parents, key = f"{match[1].replace('-', '_')}.{match[2]}".split(".")
        target: Any = objects
        for parent in parents:
            if not isinstance(target := target.setdefault(parent, {}), dict):
                raise StartupError(f"--{match[1]}.{match[2]} is refused: {parent} has a value already.")
        if key in target or key.endswith("+"):
            raise StartupError(f"--{match[1]}.{match[2]} is refused: give each key once, and a list whole, as JSON.")
        target[key] = value
    return rest, objects


def unknown(argument: str, command: str, known: Collection[str]) -> StartupError:
    if not argument.startswith("-"):
        return StartupError(f"{quoted(argument)} belongs to no flag of `tercet {command}`.")
    flag = argument.partition("=")[0]
    alike = [name for name in known if _is_negative(name) == _is_negative(flag)]
    near = difflib.get_close_matches(flag, alike, n=1, cutoff=0.85)
    suggestion = f"try {near[0]}" if near else "--help lists those that it has"
    advice = _ADVICE.get(flag.removeprefix("--").removeprefix("no-"), suggestion)
    return StartupError(f"`tercet {command}` has no flag {flag}: {advice}.")


def _is_negative(flag: str) -> bool:
    return flag.startswith(("--no-", "--disable-")) and not flag.startswith("--no-disable-")
