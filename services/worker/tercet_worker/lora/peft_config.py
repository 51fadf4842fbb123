"""Reads `adapter_config.json`. Only settings that are known to leave LoRA plain are taken; PEFT adds variants often."""

import json
import math
from collections.abc import Mapping
from functools import lru_cache
from typing import Annotated, Any, Literal, TypeVar

import regex
from pydantic import BaseModel, BeforeValidator, PositiveInt, StrictBool, ValidationError

from tercet.model.checkpoint import ADAPTER_CONFIG, locate_errors
from tercet.runtime.errors import quoted
from tercet_worker.lora.errors import BadAdapter

_Value = TypeVar("_Value")
_WITHOUT_EFFECT = {
    *("auto_mapping", "base_model_name_or_path", "revision", "peft_version", "inference_mode", "runtime_config"),
    *("lora_dropout", "megatron_config", "megatron_core", "merge_weights"),
    "fan_in_fan_out",  # PEFT turns it off for linear layers
    *("bias", "ensure_weight_tying"),  # the tensors show what these did
    # Each of these is read only under a choice that is checked.
    *("qalora_group_size", "loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config"),
    # Notes that training tools leave.
    *("lora_dtype", "lorap_lr_ratio", "lorap_emb_lr", "unsloth_fixed", "unsloth_version", "unsloth_training_method"),
}
_PLAIN_INITIALIZATIONS = ("gaussian", "eva", "orthogonal", "mica", "nora")
_TASKS_WITH_A_HEAD = ("SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS")
_USUAL_TARGETS = ["q_proj", "v_proj"]
_PATTERN_TIMEOUT_S = 0.05


def _listed(value: object) -> object:
    return [] if value is None else value if isinstance(value, list) else [value]


class LoraConfig(BaseModel, extra="allow", frozen=True):
    """Each field means what it does to PEFT. A `path` is a module's name in the model that was trained."""

    peft_type: Literal["LORA"] = "LORA"
    task_type: str | None = None  # older releases of PEFT saved any text
    init_lora_weights: StrictBool | str | None = True
    r: PositiveInt = 8
    rank_pattern: dict[str, int] | None = None
    lora_alpha: float = 8
    alpha_pattern: dict[str, float] | None = None
    use_rslora: StrictBool | None = False
    target_modules: list[str] | str | None = None
    exclude_modules: list[str] | str | None = None
    layers_to_transform: Annotated[list[int], BeforeValidator(_listed)] = []
    layers_pattern: Annotated[list[str], BeforeValidator(_listed)] = []
    modules_to_save: list[str] | None = None
    target_parameters: list[str] | None = None  # how PEFT reaches stacks of experts, and routers

    def targets(self, path: str) -> bool:
        if self.exclude_modules and _names(self.exclude_modules, path, "exclude_modules"):
            return False
        if any(_match(rf"(.*\.)?{module}(\..*)?", path, "modules_to_save") for module in self.modules_to_save or ()):
            return False
        targets = _USUAL_TARGETS if self.target_modules is None else self.target_modules
        if isinstance(targets, str):
            return targets.lower() == "all-linear" or _names(targets, path, "target_modules")
        return path in targets or (_names(targets, path, "target_modules") and self._in_a_chosen_layer(path))

    def _in_a_chosen_layer(self, path: str) -> bool:
        if not self.layers_to_transform:
            return True
        for pattern in self.layers_pattern or ["[^.]*"]:
            if found := _match(rf"(?:.*?\.)??{pattern}\.(?P<index>\d+)\..*", path, "layers_pattern"):
                return int(found["index"]) in self.layers_to_transform
        return False

    def rank(self, path: str) -> int:
        return _for_module(self.rank_pattern, path, self.r, "rank_pattern")

    def scale(self, path: str) -> float:
        alpha, rank = _for_module(self.alpha_pattern, path, self.lora_alpha, "alpha_pattern"), self.rank(path)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)


@lru_cache(4096)  # a pattern for each module of a large model would overflow the library's own cache
def _compiled(pattern: str) -> regex.Pattern[str]:
    return regex.compile(pattern)


def _match(pattern: str, path: str, field: str) -> regex.Match[str] | None:
    try:
        return _compiled(pattern).fullmatch(path, timeout=_PATTERN_TIMEOUT_S, concurrent=True)
    except (TimeoutError, RecursionError, regex.error):
        raise BadAdapter(f"its {field} is not valid") from None


def _names(modules: list[str] | str, path: str, field: str) -> bool:
    """A string is a regular expression for the whole path, and a list holds ends of paths."""
    if isinstance(modules, str):
        return bool(_match(modules, path, field))
    return any(f".{path}".endswith(f".{module}") for module in modules)


def _for_module(patterns: Mapping[str, _Value] | None, path: str, default: _Value, field: str) -> _Value:
    """A key is a regular expression for the end of a path."""
    return next((value for key, value in (patterns or {}).items() if _match(rf"(.*\.)?({key})", path, field)), default)


def _is_off(value: Any) -> bool:
    return value is None or value is False or value in ("", [], {})


def read(content: bytes) -> LoraConfig:
    with locate_errors(ADAPTER_CONFIG, BadAdapter, end=""):
        settings = json.loads(content)
    if not isinstance(settings, dict):
        raise BadAdapter(f"{ADAPTER_CONFIG} must hold a JSON object")
    try:
        config = LoraConfig.model_validate(settings)
    except ValidationError as error:
        first = error.errors()[0]
        raise BadAdapter(f"its {first['loc'][0]} cannot be {quoted(json.dumps(first['input']))}") from None
    if config.target_parameters:
        raise BadAdapter(
            f"its target_parameters names {quoted(config.target_parameters[0])}, and only attention and MLP modules "
            "take an adapter; merge it into the model"
        )
    if config.task_type in _TASKS_WITH_A_HEAD:
        raise BadAdapter(f"its task_type is {config.task_type}, which needs a head that a language model lacks")
    if isinstance(method := config.init_lora_weights, str) and method.lower() not in _PLAIN_INITIALIZATIONS:
        raise BadAdapter(
            f"its init_lora_weights is {quoted(method)}, which is not known to leave the base model as it is; "
            "have PEFT convert it to plain LoRA"
        )
    for key, value in (config.model_extra or {}).items():
        if key not in _WITHOUT_EFFECT and not _is_off(value):
            raise BadAdapter(f"{quoted(key)} is set in {ADAPTER_CONFIG}, and is not known to leave it plain LoRA")
    return config
