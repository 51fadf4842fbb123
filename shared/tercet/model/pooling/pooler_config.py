"""Checks --pooler-config, whose keys are vLLM's and the two that set a default for truncation."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from tercet.runtime.errors import StartupError

MODES = {"CLS": "cls", "LAST": "lasttoken", "MEAN": "mean"}
"""sentence-transformers' name for each pooling type."""

_Rule = tuple[Callable[[Any], bool], str]


def _one_of(*values: str) -> _Rule:
    return (lambda value: value in values), f"one of: {', '.join(values)}"


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)


_RULES: dict[str, _Rule] = {
    "task": _one_of("embed", "classify", "token_embed", "token_classify"),
    "pooling_type": _one_of(*MODES, "ALL"),
    "seq_pooling_type": _one_of(*MODES),
    "tok_pooling_type": _one_of("ALL"),
    "use_activation": (lambda value: isinstance(value, bool), "true or false"),
    "dimensions": (lambda value: type(value) is int and value > 0, "a positive integer"),
    "logit_bias": (_is_number, "a number"),
    "logit_mean": (_is_number, "a number"),
    "logit_sigma": (lambda value: _is_number(value) and value > 0, "a positive number"),
    "truncate_prompt_tokens": (lambda value: type(value) is int and (value > 0 or value == -1), "-1 or a length"),
    "truncation_side": _one_of("left", "right"),
}
_SYNONYMS = {"logit_bias": "logit_mean"}
_NO_EFFECT = {"enable_flash_late_interaction"}  # it chooses one of vLLM's kernels


def parse_pooler_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Without nulls, and with each setting under one name: no `pooling_type` or `logit_bias` is left."""
    settings: dict[str, Any] = {}
    for key, value in config.items():
        if value is None or key in _NO_EFFECT or (key == "enable_chunked_processing" and value is False):
            continue
        if key not in _RULES:
            raise StartupError(f"--pooler-config does not support {key}; its keys are: {', '.join(_RULES)}.")
        allows, wanted = _RULES[key]
        if not allows(value):
            raise StartupError(f"--pooler-config does not support {value!r} as {key}; give {wanted}.")
        name = _SYNONYMS.get(key, key)
        if key == "pooling_type":
            name = "tok_pooling_type" if value == "ALL" else "seq_pooling_type"
        if settings.setdefault(name, value) != value:
            raise StartupError(f"--pooler-config sets {name} twice, once as {key}; keep one.")
    return settings
