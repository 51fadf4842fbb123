"""A model's configuration, resolved once from its files and flags. It needs no pydantic, protobuf or torch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from tercet.model import checkpoint, media
from tercet.model.media import MediaSpec
from tercet.model.pooling import sentence_modules
from tercet.model.pooling.spec import PoolingSpec, pooling_context_len, resolve_pooling


@dataclass(frozen=True)
class ModelConfig:
    name: str
    """MODEL, as the user gave it."""
    served_names: tuple[str, ...]
    folder: Path
    tokenizer_folder: Path
    tokenizer_fingerprint: str
    hf_config: dict[str, Any]
    """config.json after --hf-overrides, with a wrapper's `text_config` brought to the top."""
    max_model_len: int
    max_model_len_given: bool
    """If the user did not give it, a worker may cut it to what its cache holds."""
    pooling: PoolingSpec | None
    media: MediaSpec | None
    trust_remote_code: bool

    @property
    def vocab_size(self) -> int:
        return int(self.hf_config["vocab_size"])

    @property
    def transcribes(self) -> bool:
        return self.media is not None and self.media.family == media.WHISPER

    @property
    def task(self) -> str:
        return self.pooling.task if self.pooling else "transcribe" if self.transcribes else "generate"

    @classmethod
    def from_folder(
        cls,
        folder: Path,
        *,
        name: str = "",
        served_names: Sequence[str] = (),
        tokenizer_folder: Path | None = None,
        hf_overrides: Mapping[str, Any] | None = None,
        max_model_len: int | None = None,
        runner: str = "auto",
        convert: str = "auto",
        pooler_config: Mapping[str, Any] | None = None,
        trust_remote_code: bool = False,
        limit_mm_per_prompt: Mapping[str, Any] | None = None,
    ) -> Self:
        # First, since with some modules there is no config.json, and they are the cause to give.
        modules = None if runner == "generate" else sentence_modules.read(folder)
        hf_config = checkpoint.read_config(folder, hf_overrides or {})
        media_spec = media.describe(folder, hf_config, limit_mm_per_prompt or {})
        if pooling := resolve_pooling(hf_config, modules, runner, convert, pooler_config or {}):
            context_len = pooling_context_len(pooling, hf_config, max_model_len)
        else:
            context_len = checkpoint.context_len(hf_config, max_model_len)
            if media_spec and media_spec.family == media.WHISPER:  # a sequence holds its window's rows too
                context_len += media_spec.audio["max_source_positions"]
        name, tokenizer_folder = name or str(folder), tokenizer_folder or folder
        return cls(
            name=name,
            served_names=tuple(served_names) or (name,),
            folder=folder,
            tokenizer_folder=tokenizer_folder,
            tokenizer_fingerprint=checkpoint.tokenizer_fingerprint(tokenizer_folder),
            hf_config=hf_config,
            max_model_len=context_len,
            max_model_len_given=max_model_len is not None,
            pooling=pooling,
            media=None if pooling else media_spec,
            trust_remote_code=trust_remote_code,
        )
