"""Chooses a model's tokenizer and prompt format. Each library is imported only if it is used, to start sooner."""

from collections.abc import Sequence
from pathlib import Path

from tercet.model.config import ModelConfig
from tercet.runtime.errors import StartupError
from tercet.runtime.settings import RenderSettings
from tercet_render.formats.base import ChatFormat
from tercet_render.templates.sources import templates_from_folder
from tercet_render.tokenizers.base import Tokenizer


def load(
    model: ModelConfig, settings: RenderSettings, eos_token_ids: Sequence[int] = (), *, save_tokenizer: bool = False
) -> tuple[Tokenizer, ChatFormat]:
    folder = model.tokenizer_folder
    if (path := _mistral_file(folder, settings)) is not None:
        from tercet_render.formats.mistral import MistralFormat
        from tercet_render.tokenizers.mistral import MistralTokenizer

        _refuse_template(settings, "Mistral's tokenizer", "remove it, or set --tokenizer-mode hf")
        mistral = MistralTokenizer(path)
        return mistral, MistralFormat(mistral, settings)

    from tercet_render.tokenizers.hf import HfTokenizer

    lowercase = bool(model.pooling and model.pooling.lowercase)
    tokenizer = HfTokenizer(
        folder, trust_remote_code=settings.trust_remote_code, lowercase=lowercase, save=save_tokenizer
    )
    if model.hf_config.get("model_type") == "gpt_oss":
        from tercet_render.formats.harmony import HarmonyFormat

        _refuse_template(settings, "Harmony", "remove it")
        return tokenizer, HarmonyFormat(tokenizer, settings)

    from tercet_render.formats.jinja import JinjaFormat

    return tokenizer, JinjaFormat(tokenizer, settings, pooling=model.pooling is not None, eos_token_ids=eos_token_ids)


def _refuse_template(settings: RenderSettings, name: str, advice: str) -> None:
    if settings.chat_template:
        raise StartupError(f"{name} builds prompts without --chat-template; {advice}.")


def _mistral_file(folder: Path, settings: RenderSettings) -> Path | None:
    paths = [*folder.glob("tekken.json"), *sorted(folder.glob("tokenizer.model.v*"), reverse=True)]
    if settings.tokenizer_mode == "mistral":
        if not paths:
            raise StartupError("--tokenizer-mode mistral needs tekken.json or tokenizer.model.v*; set it to auto.")
        return paths[0]
    if settings.tokenizer_mode == "hf" or not paths:
        return None
    has_tokenizer = any((folder / name).exists() for name in ("tokenizer.json", "tokenizer.model"))
    return None if has_tokenizer and (settings.chat_template or templates_from_folder(folder)) else paths[0]
