"""What `tercet serve` runs for its models, and how they divide the machine."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from tercet.cli import flags
from tercet.runtime import resources
from tercet.runtime.errors import StartupError
from tercet.runtime.settings import HttpSettings, ServeSettings

_OF_ONE_MODEL = (
    *("served_model_name", "revision", "tokenizer", "tokenizer_mode", "hf_overrides", "max_model_len", "dtype"),
    *("runner", "convert", "pooler_config", "io_processor_plugin", "mm_processor_kwargs", "enable_prompt_embeds"),
    *("chat_template", "chat_template_content_format", "default_chat_template_kwargs", "generation_config"),
    *("override_generation_config", "tool_call_parser", "enable_auto_tool_choice", "reasoning_parser"),
    *("enable_lora", "lora_modules", "lora_dir", "num_workers", "tensor_parallel_size", "max_num_batched_tokens"),
    *("kv_cache_memory_bytes", "num_gpu_blocks_override", "speculative_config", "quantization"),
)
"""These flags go to the first model alone. The rest go to all."""
_LEAST_WEIGHT = 0.1
"""A small model still needs room for a step, so it counts as at least this share of the largest on its device."""


class Share(NamedTuple):
    settings: dict[str, Any]
    environment: dict[str, str]


@contextlib.contextmanager
def naming(model: str, *, among: int) -> Iterator[None]:
    """Where there are several models, a start-up error says whose it is."""
    try:
        yield
    except StartupError as error:
        raise StartupError(f"{model}: {error}" if among > 1 else str(error)) from None


def for_each_model(settings: ServeSettings) -> list[ServeSettings]:
    models = [settings.model, *settings.other_models]
    if unknown := settings.per_model.keys() - set(models):
        raise StartupError(f"--per-model names {min(unknown)!r}, which is not among the models; spell it as MODEL is.")
    defaults = {name: ServeSettings.model_fields[name].default for name in _OF_ONE_MODEL}
    allowed = ServeSettings.model_fields.keys() - {*HttpSettings.model_fields, "model", "other_models", "per_model"}
    each: list[ServeSettings] = []
    for model in models:
        own = _own_flags(settings, model)
        if refused := own.keys() - allowed:
            raise StartupError(f"--per-model cannot set {min(refused)!r}; it takes the flags of render and worker.")
        given = dict(settings) | (defaults if each else {}) | own | {"model": model}
        with naming(model, among=len(models)):
            each.append(flags.build(ServeSettings, given))
    names = [name for one in each for name in one.names]
    if repeated := {name for name in names if names.count(name) > 1}:
        raise StartupError(f"Two models have the name {min(repeated)}; give each its own.")
    return each


def _own_flags(settings: ServeSettings, model: str) -> dict[str, Any]:
    if not isinstance(given := settings.per_model.get(model, {}), dict):
        raise StartupError(f"--per-model needs an object of flags for {model}.")
    return {name.removeprefix("--").replace("-", "_"): value for name, value in given.items()}


def divide_machine(each: Sequence[ServeSettings], sizes: Sequence[int]) -> list[Share]:
    """For every worker of every model, given the sizes of their checkpoints.

    Workers get GPUs of their own, and share one by size where they must. A model's workers divide the cores, but
    models do not: idle threads sleep, so each may use what the others leave.
    """
    workers = [(one, size) for one, size in zip(each, sizes, strict=True) for _ in range(one.num_workers)]
    gpus = resources.gpus() if len(workers) > 1 else []
    places, first = [], 0
    for one, _ in workers:
        ranks = one.tensor_parallel_size if one.kernels != "cpu" and one.tensor_parallel_size <= len(gpus) else 0
        first = first if first + ranks <= len(gpus) else 0
        places.append(gpus[first : first + ranks])
        first += ranks

    def portion(size: int, place: list[str]) -> float:
        beside = [
            other for (_, other), its in zip(workers, places, strict=True) if its == place or set(its) & set(place)
        ]
        least = max(1, _LEAST_WEIGHT * max(beside))
        return max(size, least) / sum(max(other, least) for other in beside)

    shares = []
    for (one, size), place in zip(workers, places, strict=True):
        stated = "gpu_memory_utilization" in _own_flags(one, one.model)
        own = {
            "num_threads": one.num_threads or max(1, resources.cores() // one.num_workers),
            "gpu_memory_utilization": one.gpu_memory_utilization * (1 if stated else portion(size, place)),
        }
        shares.append(Share(own, {"CUDA_VISIBLE_DEVICES": ",".join(place)} if place else {}))
    return shares
