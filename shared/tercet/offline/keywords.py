"""The constructor's keywords, and the forms in which scripts gather them: objects, and flags of their own."""

import argparse
import contextlib
import dataclasses
import json
import re
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self, TypeVar, get_origin

from tercet.cli import dotted_keys, variables, vllm_flags
from tercet.runtime.errors import StartupError
from tercet.runtime.settings import HttpSettings, RenderSettings, WorkerSettings

_Parser = TypeVar("_Parser", bound=argparse.ArgumentParser)

_GATEWAY_KEYWORDS = {
    *("log_level", "log_format", "log_error_stack", "enable_log_requests", "seed", "max_logprobs", "max_stop_strings"),
    *("max_body_bytes", "max_media_bytes", "worker_timeout", "failover_timeout", "max_failovers", "routing"),
    *("remote_prefill_tokens", "num_workers", "num_prefill_workers"),
}
_MODEL_KEYWORDS = {*RenderSettings.model_fields, *WorkerSettings.model_fields} - {
    *HttpSettings.model_fields,
    *("lora_dir", "allow_runtime_lora_updating", "nnodes", "node_rank", "headless", "master_addr", "master_port"),
}
SERVER_ONLY = {"config", *variables.FIELDS} - _GATEWAY_KEYWORDS - _MODEL_KEYWORDS
"""These could open the server to others, or tie it to a deployment. A new flag of the gateway is among them."""

ARITIES: dict[str, vllm_flags.Arity] = vllm_flags.ARITIES | {
    name: "switch" if field.annotation is bool else "list" if get_origin(field.annotation) is list else "value"
    for name, field in variables.FIELDS.items()
}
_DEFAULTS = {"model": None} | dict.fromkeys(sorted(ARITIES.keys() - SERVER_ONLY)) | {"seed": 0}

if TYPE_CHECKING:
    _Keywords = Any
else:
    _Keywords = dataclasses.make_dataclass("_Keywords", [(name, Any, value) for name, value in _DEFAULTS.items()])


class EngineArgs(_Keywords):  # type: ignore[misc]
    """A dataclass with a field for each keyword of `LLM`. None stands for the default."""

    @staticmethod
    def add_cli_args(parser: _Parser) -> _Parser:
        """A flag of the script's own wins over one of these, whether it is added before them or after."""
        parser.conflict_handler = "resolve"
        group = parser.add_argument_group("The model", "The flags of `tercet serve`, and those of vLLM")
        for name, default in _DEFAULTS.items():
            names = [name, *(alias for alias, meant in vllm_flags.ALIASES.items() if meant == name)]
            flags = [*("--" + one.replace("_", "-") for one in names), *filter(None, [vllm_flags.SHORT.get(name)])]
            if flags[0] not in parser._option_string_actions:
                free = [flag for flag in flags if flag not in parser._option_string_actions]
                group.add_argument(*free, default=default, **_flag_options(name))
        return parser

    @classmethod
    def from_cli_args(cls, args: argparse.Namespace) -> Self:
        return cls(**{name: value for name, value in vars(args).items() if name in _DEFAULTS})

    def __repr__(self) -> str:
        given = (f"{name}={value!r}" for name, value in vars(self).items() if value != _DEFAULTS.get(name))
        return f"EngineArgs({', '.join(given)})"


def _flag_options(name: str) -> dict[str, Any]:
    field = variables.FIELDS.get(name)
    options: dict[str, Any] = {"help": field.description if field else argparse.SUPPRESS}
    if ARITIES[name] == "switch":
        return options | {"action": argparse.BooleanOptionalAction}
    if ARITIES[name] == "list":
        return options | {"metavar": "X", "nargs": "+"}
    if name == "hf_token":
        return options | {"nargs": "?", "const": True}
    return options | {"metavar": "X", "type": str if field and field.annotation in (str, str | None) else _value}


def _value(text: str) -> Any:
    """Numbers and objects, for a script that looks at them. The server checks every value."""
    with contextlib.suppress(ValueError):
        if type(value := json.loads(text)) in (int, float, dict):
            return value
    return text


class FlexibleArgumentParser(argparse.ArgumentParser):
    """It also takes `--max_model_len` for `--max-model-len`, and an object key by key, as in `--flag.key value`."""

    def __init__(self, *args: Any, add_json_tip: bool = True, **options: Any) -> None:
        super().__init__(*args, **options)

    def parse_known_args(self, args: Sequence[str] | None = None, namespace: Any = None) -> Any:  # type: ignore[override]
        def with_dashes(flag: re.Match[str]) -> str:
            return flag[0] if flag[0] in self._option_string_actions else flag[0].replace("_", "-")

        try:
            words, objects = dotted_keys.take(sys.argv[1:] if args is None else list(args))
        except StartupError as error:
            self.error(str(error))
        whole = [f"--{name}={json.dumps(value)}" for name, value in objects.items()]
        words = [re.sub(r"^--[\w-]+", with_dashes, word) for word in (*whole, *words)]
        if "--config" not in self._option_string_actions and any(re.match("--config(=|$)", word) for word in words):
            self.error("--config is for `tercet serve`; give the flags themselves")
        return super().parse_known_args(words, namespace)


@dataclasses.dataclass(kw_only=True)
class PoolerConfig:
    """For the keyword `pooler_config`, which also takes a dict."""

    task: str | None = None
    pooling_type: str | None = None
    seq_pooling_type: str | None = None
    tok_pooling_type: str | None = None
    use_activation: bool | None = None
    dimensions: int | None = None
    logit_bias: float | None = None
    logit_mean: float | None = None
    logit_sigma: float | None = None
    truncate_prompt_tokens: int | None = None
    truncation_side: str | None = None
    enable_flash_late_interaction: bool | None = None
    enable_chunked_processing: bool | None = None
