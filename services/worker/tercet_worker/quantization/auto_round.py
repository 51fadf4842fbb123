"""auto-round's own `quant_method`: GPTQ's or AWQ's tensors, under settings that have other names."""

import re
from collections.abc import Mapping
from typing import Any

from tercet_worker.quantization.awq import find_awq
from tercet_worker.quantization.base import FileTensors, Packed, unsupported
from tercet_worker.quantization.gptq import find_gptq

_PACKINGS = {
    "auto_round:auto_awq": "awq",
    "auto_round:auto_gptq": "gptq",
    "auto_round:gptqmodel": "gptq_v2",
    "auto_round": "gptq_v2",
}


class AutoRound:
    name = "auto-round"

    def __init__(self, settings: Mapping[str, Any]) -> None:
        backend = settings.get("backend", "auto")  # where early releases named the packing
        packing = settings.get("packing_format") or ("auto_round:auto_gptq" if backend == "auto" else backend)
        if packing not in _PACKINGS:
            raise unsupported(f"auto-round's {packing} packing")
        self._packing, self._settings = _PACKINGS[packing], settings
        self._overrides = {key: {**changes} for key, changes in (settings.get("extra_config") or {}).items()}
        self._patterns = [re.compile(key) for key in self._overrides if not re.fullmatch(r"[\w.]+", key)]

    def find(self, name: str, files: FileTensors) -> Packed | None:
        if (module := name.removesuffix(".qweight")) == name:
            return None
        key = next((pattern.pattern for pattern in self._patterns if pattern.search(module)), module)
        settings = {**self._settings, **self._overrides.get(module, self._overrides.get(key, {}))}
        if not str(number := settings.get("data_type") or "int").startswith("int"):
            raise unsupported(f"auto-round's {number} (such as {name})")
        if self._packing == "awq":
            return find_awq(module, settings, files)
        return find_gptq(module, settings, files, v1=self._packing == "gptq")
