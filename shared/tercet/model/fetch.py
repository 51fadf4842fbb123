"""Fetches the models that the settings name."""

from pathlib import Path

from tercet.model import checkpoint
from tercet.model.config import ModelConfig
from tercet.runtime import speculative_config
from tercet.runtime.settings import ModelSettings, WorkerSettings
from tercet.runtime.speculative_config import Speculation


def fetch_model(settings: ModelSettings, *, weights: bool) -> ModelConfig:
    other = settings.tokenizer if settings.tokenizer != settings.model else None
    folder = checkpoint.fetch(
        settings.model,
        revision=settings.revision,
        download_dir=(cache := settings.download_dir),
        weights=weights,
        overrides=settings.hf_overrides,
        parts=("model",) if other else ("model", "tokenizer"),
    )
    return ModelConfig.from_folder(
        folder,
        name=settings.model,
        served_names=settings.names,
        tokenizer_folder=checkpoint.fetch(other, download_dir=cache, parts=("tokenizer",)) if other else folder,
        hf_overrides=settings.hf_overrides,
        max_model_len=settings.max_model_len,
        runner=settings.runner,
        convert=settings.convert,
        pooler_config=settings.pooler_config,
        trust_remote_code=settings.trust_remote_code,
    )


def fetch_draft(settings: WorkerSettings) -> tuple[Speculation | None, Path | None]:
    """What --speculative-config asks for, and the folder of the draft model if it names one."""
    if not ((asked := speculative_config.parse(settings.speculative_config)) and asked.model):
        return asked, None
    cache, weights = settings.download_dir, settings.load_format != "dummy"
    return asked, checkpoint.fetch(asked.model, revision=asked.revision, download_dir=cache, weights=weights)
