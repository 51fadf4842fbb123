"""Finds a model's files from settings, and says what is served in the same words for render and worker."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from tercet.model import checkpoint, pooling, sentence_modules
from tercet.model.pooling import PoolingSpec
from tercet.runtime import speculative_config
from tercet.runtime.settings import ModelSettings, WorkerSettings
from tercet.runtime.speculative_config import Speculation
from tercet.v1 import PROTOCOL_REVISION
from tercet.v1.model_pb2 import TASK_GENERATE, ModelCard, PoolingCard, Task


@dataclass(frozen=True)
class ModelFiles:
    folder: Path
    tokenizer_folder: Path
    config: dict[str, Any]
    card: ModelCard
    pooling: PoolingSpec | None = None

    @classmethod
    def fetch(cls, settings: ModelSettings, *, weights: bool) -> Self:
        other = settings.tokenizer if settings.tokenizer != settings.model else None
        folder = checkpoint.fetch(
            settings.model,
            revision=settings.revision,
            download_dir=(cache := settings.download_dir),
            weights=weights,
            overrides=settings.hf_overrides,
            parts=("model",) if other else ("model", "tokenizer"),
        )
        tokenizer_folder = checkpoint.fetch(other, download_dir=cache, parts=("tokenizer",)) if other else folder
        if settings.runner != "generate":
            sentence_modules.read(folder)  # with some modules there is no config.json, and they are the cause to give
        config = checkpoint.read_config(folder, settings.hf_overrides)
        spec = pooling.describe(folder, config, settings.runner, settings.convert, settings.pooler_config)
        longest = settings.max_model_len
        card = ModelCard(
            task=Task.Value(f"TASK_{spec.task.upper()}") if spec else TASK_GENERATE,
            pooling=_pooling_card(spec) if spec else None,
            names=settings.names,
            root=settings.model,
            context_len=pooling.context_len(spec, config, longest) if spec else checkpoint.context_len(config, longest),
            vocab_size=config["vocab_size"],
            tokenizer_fingerprint=checkpoint.tokenizer_fingerprint(tokenizer_folder),
            protocol_revision=PROTOCOL_REVISION,
        )
        return cls(folder, tokenizer_folder, config, card, spec)


def fetch_draft(settings: WorkerSettings) -> tuple[Speculation | None, Path | None]:
    """What --speculative-config asks for, and the folder of the draft model if it names one."""
    if not ((asked := speculative_config.parse(settings.speculative_config)) and asked.model):
        return asked, None
    cache, weights = settings.download_dir, settings.load_format != "dummy"
    return asked, checkpoint.fetch(asked.model, revision=asked.revision, download_dir=cache, weights=weights)


def _pooling_card(spec: PoolingSpec) -> PoolingCard:
    return PoolingCard(
        output_size=spec.output_size,
        labels=spec.labels,
        matryoshka=spec.matryoshka,
        matryoshka_dimensions=spec.matryoshka_dimensions,
        truncate_prompt_tokens=spec.truncate_prompt_tokens,
        truncation_side=spec.truncation_side,
        similarity=spec.similarity,
        prompts_fingerprint=spec.prompts_fingerprint,
    )
