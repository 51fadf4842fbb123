"""What GGUF files' names say: which quantization each holds, and which are the parts of one model."""

import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from tercet.runtime.errors import StartupError

_PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.I)
_LABEL = re.compile(r"(?<![a-z\d])(?:UD-)?(?:[IT]?Q\d|B?F16|FP16|FP?32|MXFP4|NVFP4)\w*", re.I)
_NO_MODEL = re.compile(r"mmproj|^imatrix|imatrix\.gguf$", re.I)
_MAX_LISTED = 40


def is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def in_folder(folder: Path) -> list[str]:
    """Large quantizations are published in a subfolder each."""
    paths = (path for pattern in ("*", "*/*") for path in folder.glob(pattern) if is_gguf(path.name))
    return [path.relative_to(folder).as_posix() for path in paths]


def parts_of(name: str) -> list[str]:
    """All of a model's files, in order, from the name of any one."""
    if not (part := _PART.search(name)) or not 1 <= int(part[1]) <= int(part[2]):
        return [name]
    return [_PART.sub(f"-{number:05}-of-{part[2]}", name) for number in range(1, int(part[2]) + 1)]


def models_among(names: Iterable[str]) -> list[str]:
    """The first part of each, without vision projectors and importance matrices."""
    files = (name for name in names if is_gguf(name) and not _NO_MODEL.search(PurePosixPath(name).name))
    return sorted({_PART.sub(r"-00001-of-\2", name) for name in files})


def _label(name: str) -> str:
    return next(reversed(_LABEL.findall(name)), "").upper()


def choose(model: str, names: Iterable[str], quantization: str) -> str:
    """The first part of the one model with this quantization. `model` is the repository or folder that has `names`."""
    if not (models := models_among(names)):
        raise StartupError(f"{model} has no GGUF files; leave out :{quantization}.")
    word = re.compile(rf"(?<![a-z\d]){re.escape(quantization)}(?!\w)", re.I)
    found = [name for name in models if _label(name) == quantization.upper()] or list(filter(word.search, models))
    if len(found) == 1:
        return found[0]
    if found:
        files = _listed([f"{model}/{name}" for name in found])
        raise StartupError(f"{model} has several files for {quantization}; give one of: {files}.")
    raise StartupError(f"{model} has no {quantization}; {_choices(model, models)}.")


def require_choice(model: str, names: Iterable[str]) -> None:
    """For a repository or folder that was named alone, and whose only weights may be GGUF files."""
    names = list(names)
    if (models := models_among(names)) and not any(name.endswith(".safetensors") for name in names):
        raise StartupError(f"{model} holds GGUF files; {_choices(model, models)}.")


def _choices(model: str, models: list[str]) -> str:
    labels = list(map(_label, models))
    by_label = sorted(label for label in labels if label and labels.count(label) == 1)
    files = [f"{model}/{name}" for name, label in zip(models, labels, strict=True) if label not in by_label]
    ways = [f"{model}:QUANT, where QUANT is one of {_listed(by_label)}"] if by_label else []
    return "give " + "; or ".join(ways + ([f"one of {_listed(files)}"] if files else []))


def _listed(words: list[str]) -> str:
    return ", ".join(words[:_MAX_LISTED]) + (", ..." if len(words) > _MAX_LISTED else "")
