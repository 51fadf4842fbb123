"""Where a LoRA adapter's two files come from."""

import json
import re
from pathlib import Path
from typing import NamedTuple

from tercet.model import checkpoint
from tercet.runtime.errors import StartupError
from tercet.runtime.settings import WorkerSettings

CONFIG, WEIGHTS = checkpoint.ADAPTER_CONFIG, checkpoint.ADAPTER_WEIGHTS
NAME_RULE = "1 to 256 printable characters, with no comma or space"


class Module(NamedTuple):
    name: str
    path: str
    folder: Path


def is_name(name: str) -> bool:
    """Metrics list names with commas between them."""
    return name.isprintable() and bool(re.fullmatch(r"[^,\s]{1,256}", name))


def fetch_modules(settings: WorkerSettings) -> list[Module]:
    """Those of `--lora-modules`, which takes vLLM's two spellings."""
    modules: dict[str, Module] = {}
    for text in settings.lora_modules:
        try:
            given = (
                json.loads(text)
                if text.startswith("{")
                else dict(zip(("name", "path"), text.split("=", 1), strict=True))
            )
            name, path = str(given["name"]), str(given["path"])
        except (ValueError, KeyError):
            raise StartupError(f"--lora-modules holds {text!r}; give each adapter as name=path.") from None
        if not is_name(name) or name in modules or name in settings.names:
            raise StartupError(f"--lora-modules cannot use the name {name!r}; give each its own, of {NAME_RULE}.")
        modules[name] = Module(
            name, path, checkpoint.fetch(path, download_dir=settings.download_dir, parts=("adapter",))
        )
    return list(modules.values())
