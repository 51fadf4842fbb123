"""Writes the ordinary model's folder that a GGUF file stands for, since transformers and llguidance read files.

    CACHE/v1/NAME-DIGEST/   config.json, generation_config.json, the tokenizer's files, and `checkpoint.GGUF_SOURCE`

The files are derived at every start, and the digest is of their content, so a folder is never out of date.
"""

import contextlib
import hashlib
import json
import os
import re
import secrets
import tempfile
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from tercet.model import checkpoint
from tercet.model.gguf import config, tokenizer
from tercet.model.gguf.file import GgufFile
from tercet.model.gguf.tensors import ModelTensor, by_hf_name
from tercet.model.gguf.vocabulary import Vocabulary, generation_config
from tercet.runtime.errors import StartupError

_VERSION = 1


def derive(file: GgufFile, parts: Collection[checkpoint.Part]) -> dict[str, Any]:
    """Each file's text, or its content as JSON."""
    paths = [str(part.path) for part in file.parts]
    files: dict[str, Any] = {checkpoint.GGUF_SOURCE: {"version": _VERSION, "files": paths, "digest": file.digest}}
    if "model" in parts:
        files["config.json"] = config.derive(file)
    vocabulary = Vocabulary(file)
    files["generation_config.json"] = generation_config(file, vocabulary)
    return files | (tokenizer.derive(file, vocabulary) if "tokenizer" in parts else {})


def write(file: GgufFile, parts: Collection[checkpoint.Part], download_dir: Path | None) -> Path:
    files, digest = dict[str, bytes](), hashlib.sha256()
    for name, content in derive(file, parts).items():
        files[name] = (content if isinstance(content, str) else json.dumps(content)).encode()
        digest.update(name.encode() + hashlib.sha256(files[name]).digest())
    name = f"{re.sub(r'[^A-Za-z0-9_.-]', '_', file.path.stem)[:64]}-{digest.hexdigest()[:24]}"
    failures = []
    for cache in _caches(download_dir):
        try:
            _fill(folder := cache / f"v{_VERSION}" / name, files)
        except OSError as error:
            failures.append(f"{cache} ({error.strerror})")
        else:
            return folder
    raise StartupError(f"Cannot write {file.path.name}'s tokenizer to {' or '.join(failures)}; set XDG_CACHE_HOME.")


def _caches(download_dir: Path | None) -> Iterator[Path]:
    if download_dir:
        yield download_dir.expanduser().absolute() / ".tercet-gguf"
    if (home := Path(os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache"))).is_absolute():
        yield home / "tercet" / "gguf"
    with contextlib.suppress(OSError):
        (private := Path(tempfile.gettempdir(), f"tercet-gguf-{os.getuid()}")).mkdir(0o700, exist_ok=True)
        # Anyone may have taken that name.
        yield private if private.lstat().st_uid == os.getuid() else Path(tempfile.mkdtemp(prefix="tercet-gguf-"))


def _fill(folder: Path, files: Mapping[str, bytes]) -> None:
    """Each file is replaced in one step, so that services may start at once, and one that is damaged is mended."""
    for name, content in files.items():
        if not ((path := folder / name).is_file() and path.read_bytes() == content):
            path.parent.mkdir(parents=True, exist_ok=True)
            temporary = path.with_name(f".{secrets.token_hex(8)}")
            try:
                temporary.write_bytes(content)
                temporary.replace(path)
            finally:
                temporary.unlink(missing_ok=True)


def read_tensors(folder: Path) -> dict[str, ModelTensor]:
    """Those of the file that `folder` was written for, by transformers' names."""
    source = checkpoint.read_json(folder / checkpoint.GGUF_SOURCE)
    if (file := GgufFile.open(Path(source["files"][0]))).digest != source["digest"]:
        raise file.error("was replaced while Tercet started; start it again")
    return by_hf_name(file, config.derive(file))
