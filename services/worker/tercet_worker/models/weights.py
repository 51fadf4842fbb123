"""Reads a safetensors checkpoint one tensor at a time, so that loading never holds a second copy of the model."""

import hashlib
import math
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from tercet.checkpoint import read_json
from tercet.errors import StartupError

_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
_SAMPLED_VALUES = 1024


def _open(path: Path) -> Any:
    try:
        return safe_open(path, "pt")
    except (OSError, SafetensorError):
        raise StartupError(f"{path} is missing or cut off; download it again.") from None


class Weights:
    def __init__(self, folder: Path) -> None:
        if (index := folder / "model.safetensors.index.json").exists():
            paths = sorted({folder / name for name in read_json(index).get("weight_map", {}).values()})
        else:
            paths = sorted(folder.glob("model*.safetensors"))
        if not paths:
            raise StartupError(f"{folder} has no model.safetensors; Tercet loads weights in that format only.")
        self._paths: dict[str, Path] = {}
        self.on_read: Callable[[int], object] = lambda _: None  # told the size of each tensor that is taken
        self._digests: dict[str, bytes] = {}
        formats = Counter[str]()
        for path in paths:
            with _open(path) as file:
                for name in file.keys():  # noqa: SIM118 (not a dict)
                    self._paths[name] = path
                    tensor = file.get_slice(name)
                    formats[tensor.get_dtype()] += math.prod(tensor.get_shape())
        if unknown := formats.keys() - _DTYPES.keys():
            raise StartupError(f"The weights hold {', '.join(sorted(unknown))} values; give an unquantized checkpoint.")
        self.num_values = formats.total()
        self.dtype = _DTYPES[formats.most_common(1)[0][0]]

    def take(self, name: str, *shape: int) -> Tensor:
        """The tensor may be a view of the file, to be copied and dropped."""
        if name not in self._paths:
            raise StartupError(f"The checkpoint lacks {name}; check that its config.json belongs to its weights.")
        # Opened anew each time: pages of a file that stays mapped would count towards the process's memory.
        with _open(self._paths.pop(name)) as file:
            tensor: Tensor = file.get_tensor(name)
        if tensor.shape != shape:
            raise StartupError(
                f"{name} is {list(tensor.shape)}, but config.json makes it {list(shape)}; mend one of them."
            )
        values = tensor.flatten()
        self._digests[name] = values[:: len(values) // _SAMPLED_VALUES + 1].float().numpy().tobytes()
        self.on_read(len(values))
        return tensor

    def discard(self, suffix: str) -> None:
        self._paths = {name: path for name, path in self._paths.items() if not name.endswith(suffix)}

    def finish(self) -> str:
        """Check that every tensor was used, and return a fingerprint made from a sample of each."""
        if self._paths:
            raise StartupError(f"The model has no use for {min(self._paths)}; check that config.json belongs to it.")
        digest = hashlib.sha256()
        for name, sample in sorted(self._digests.items()):
            digest.update(name.encode() + sample)
        return digest.hexdigest()[:32]
