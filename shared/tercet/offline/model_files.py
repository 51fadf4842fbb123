"""What the script's own process reads from the model's folder, since no route gives it."""

import json
from pathlib import Path
from typing import Any

from tercet.offline.params import Json


def load_tokenizer(settings: Json) -> Any:
    from transformers import AutoTokenizer

    folder = _folder(settings, settings["tokenizer"] or settings["model"], "tokenizer")
    return AutoTokenizer.from_pretrained(folder, trust_remote_code=settings["trust_remote_code"])


def max_new_tokens(settings: Json) -> int | None:
    """That of the generation config, which render has checked."""
    source, values = settings["generation_config"], settings["override_generation_config"]
    if source != "vllm" and "max_new_tokens" not in values:
        folder = _folder(settings, settings["model"], "model") if source == "auto" else Path(source).expanduser()
        if (path := folder / "generation_config.json").exists():
            values = json.loads(path.read_bytes())
        else:
            values = json.loads((folder / "config.json").read_bytes()) | settings["hf_overrides"]
    return int(values["max_new_tokens"]) if values.get("max_new_tokens") else None


def _folder(settings: Json, name: str, part: Any) -> Path:
    from tercet.model.fetch import fetch_folder

    revision, downloads = settings["revision"] if name == settings["model"] else None, settings["download_dir"]
    return fetch_folder(name, revision=revision, download_dir=downloads and Path(downloads), parts=(part,))
