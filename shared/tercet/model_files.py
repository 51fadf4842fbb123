"""Finds a model's files from settings, and says what is served in the same words for render and worker."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from tercet import checkpoint
from tercet.settings import ModelSettings
from tercet.v1.model_pb2 import ModelCard


@dataclass(frozen=True)
class ModelFiles:
    folder: Path
    tokenizer_folder: Path
    config: dict[str, Any]
    card: ModelCard

    @classmethod
    def fetch(cls, settings: ModelSettings, *, weights: bool) -> Self:
        cache = settings.download_dir
        folder = checkpoint.fetch(settings.model, revision=settings.revision, download_dir=cache, weights=weights)
        tokenizer_folder = checkpoint.fetch(settings.tokenizer, download_dir=cache) if settings.tokenizer else folder
        config = checkpoint.read_config(folder, settings.hf_overrides)
        card = ModelCard(
            names=settings.names,
            root=settings.model,
            context_len=checkpoint.context_len(config, settings.max_model_len),
            vocab_size=config["vocab_size"],
            tokenizer_fingerprint=checkpoint.tokenizer_fingerprint(tokenizer_folder),
        )
        return cls(folder, tokenizer_folder, config, card)
