"""Loads each adapter that a call names into the server, once."""

import os
import shutil
import tempfile
import threading
from pathlib import Path

from tercet.offline.client import Client
from tercet.offline.params import LoRARequest

_FILES = "adapter_config.json", "adapter_model.safetensors"


class Adapters:
    def __init__(self, client: Client, lora_dir: str | None) -> None:
        self._client, self._lora_dir = client, lora_dir
        self._names: dict[tuple[int, str], str] = {}
        self._lock = threading.Lock()

    def name(self, request: LoRARequest) -> str:
        """What a request gives as its `model`. A script's own name may be one that the server does not allow."""
        if not self._lora_dir:
            raise ValueError("lora_request needs an LLM that was made with enable_lora=True.")
        key = request.lora_int_id, os.fspath(request.lora_path)
        with self._lock:
            name = self._names.get(key, f"adapter-{os.getpid()}-{len(self._names)}")
            if key not in self._names or request.load_inplace:
                try:
                    self._load(name, key[1])
                except (ValueError, RuntimeError) as error:
                    raise ValueError(f"The adapter {request.lora_name!r} cannot be loaded: {error}") from None
                self._names[key] = name
        return name

    def _load(self, name: str, path: str) -> None:
        """Workers read only what is under their own folder, and keep a copy of it."""
        with tempfile.TemporaryDirectory(dir=self._lora_dir) as copy:
            if (folder := Path(path).expanduser()).is_dir():
                for file in _FILES:
                    if not (folder / file).is_file():
                        raise ValueError(f"{folder} has no {file}.")
                    shutil.copyfile(folder / file, Path(copy, file))
                path = Path(copy).name
            self._client.ask("/v1/load_lora_adapter", {"lora_name": name, "lora_path": path, "load_inplace": True})
