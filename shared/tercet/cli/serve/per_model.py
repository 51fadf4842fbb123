"""Each model's own settings, where one `tercet serve` has several."""

import contextlib
from collections.abc import Iterator
from typing import Any

from tercet.cli import flags
from tercet.runtime.errors import StartupError
from tercet.runtime.settings import HttpSettings, ServeSettings

_FIRST_MODEL_ONLY = (
    *("served_model_name", "revision", "tokenizer", "tokenizer_mode", "hf_overrides", "max_model_len", "dtype"),
    *("runner", "convert", "pooler_config", "io_processor_plugin", "mm_processor_kwargs", "enable_prompt_embeds"),
    *("chat_template", "chat_template_content_format", "default_chat_template_kwargs", "generation_config"),
    *("override_generation_config", "tool_call_parser", "enable_auto_tool_choice", "reasoning_parser"),
    *("enable_lora", "lora_modules", "lora_dir", "num_workers", "tensor_parallel_size", "max_num_batched_tokens"),
    *("kv_cache_memory_bytes", "num_gpu_blocks_override", "speculative_config", "quantization"),
    *("pipeline_parallel_size", "pipeline_layers", "nnodes", "node_rank", "headless"),
    *("enable_expert_parallel", "cpu_experts", "num_prefill_workers", "kv_offloading_size", "kv_cache_dir"),
)
"""These flags go to the first model alone. The rest go to all."""


def settings_per_model(settings: ServeSettings) -> list[ServeSettings]:
    models = [settings.model, *settings.other_models]
    if unknown := settings.per_model.keys() - set(models):
        raise StartupError(f"--per-model names {min(unknown)!r}, which is not among the models; spell it as MODEL is.")
    per_model: list[ServeSettings] = []
    for model in models:
        own = per_model_flags(settings, model)
        if refused := own.keys() - per_model_fields():
            raise StartupError(f"--per-model cannot set {min(refused)!r}; it takes the flags of render and worker.")
        with prefix_errors(model, len(models)):
            per_model.append(model_settings(settings, model, own, is_first=not per_model))
    names = [name for one in per_model for name in one.names]
    if repeated := {name for name in names if names.count(name) > 1}:
        raise StartupError(f"Two models have the name {min(repeated)}; give each its own.")
    return per_model


def per_model_fields() -> set[str]:
    of_server = {*HttpSettings.model_fields, "model", "other_models", "per_model", "allow_model_updates"}
    return ServeSettings.model_fields.keys() - of_server


def model_settings(settings: ServeSettings, model: str, own: dict[str, Any], *, is_first: bool) -> ServeSettings:
    defaults = {name: ServeSettings.model_fields[name].default for name in _FIRST_MODEL_ONLY}
    defaults["pipeline_layers"] = None  # its default comes from a variable, which is for the first model too
    values = dict(settings) | ({} if is_first else defaults) | own
    return flags.build(ServeSettings, values | {"model": model, "per_model": {model: own}})


def per_model_flags(settings: ServeSettings, model: str) -> dict[str, Any]:
    if not isinstance(values := settings.per_model.get(model, {}), dict):
        raise StartupError(f"--per-model needs an object of flags for {model}.")
    return by_field(values)


def by_field(values: dict[str, Any]) -> dict[str, Any]:
    return {name.removeprefix("--").replace("-", "_"): value for name, value in values.items()}


def roles(settings: ServeSettings) -> list[str]:
    """Of a model's workers."""
    if settings.role != "both":
        raise StartupError("--role is for `tercet worker`; give `tercet serve` --num-prefill-workers.")
    prefill = ["prefill"] * settings.num_prefill_workers
    return ["decode" if prefill else "both"] * settings.num_workers + prefill


@contextlib.contextmanager
def prefix_errors(model: str, num_models: int) -> Iterator[None]:
    """Where there are several models, a start-up error says whose it is."""
    try:
        yield
    except StartupError as error:
        raise StartupError(f"{model}: {error}" if num_models > 1 else str(error)) from None
