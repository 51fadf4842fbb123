"""Loads the Harmony encoding, with no download where the model's own tokenizer has the same vocabulary."""

import base64
import hashlib
import os
import tempfile
from pathlib import Path

from openai_harmony import HarmonyEncoding, HarmonyEncodingName, load_harmony_encoding

from tercet.runtime.errors import StartupError
from tercet_render.hf_tokenizer import HfTokenizer, byte_level_alphabet

_VARIABLE = "TIKTOKEN_ENCODINGS_BASE"
_FILE = "o200k_base.tiktoken"
_SHA256 = "446a9538cb6c348e3516120d7c08b09f57c36495e2acfffe59a5bf8b0cfb1a2d"  # openai-harmony takes no other file
_NUM_RANKS = 199_998


def load_encoding(tokenizer: HfTokenizer) -> HarmonyEncoding:
    if os.environ.get(_VARIABLE):
        return _load(f"check that {_VARIABLE} names a folder that holds {_FILE}")
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "tercet" / "harmony"
    if _is_cached(cache / _FILE):
        return _load_from(cache)
    if (ranks := _ranks(tokenizer)) is None:
        return _load(f"on a closed network, set {_VARIABLE} to a folder that holds {_FILE}")
    try:
        _write(cache, ranks)
    except OSError:  # containers often have no home that can be written to
        try:
            with tempfile.TemporaryDirectory() as folder:
                _write(Path(folder), ranks)
                return _load_from(Path(folder))
        except OSError:
            raise StartupError(
                f"Cannot save Harmony's vocabulary; make {cache} writable, or set {_VARIABLE}."
            ) from None
    return _load_from(cache)


def _is_cached(path: Path) -> bool:
    try:
        return hashlib.sha256(path.read_bytes()).hexdigest() == _SHA256
    except OSError:
        return False


def _ranks(tokenizer: HfTokenizer) -> bytes | None:
    """The vocabulary in tiktoken's format, if it is Harmony's."""
    alphabet = byte_level_alphabet()
    ranks = b"".join(
        b"%s %d\n" % (base64.b64encode(bytes(alphabet.get(letter, 0) for letter in piece)), rank)
        for rank, piece in enumerate(tokenizer.pieces(range(_NUM_RANKS)))
    )
    return ranks if hashlib.sha256(ranks).hexdigest() == _SHA256 else None


def _write(folder: Path, ranks: bytes) -> None:
    """By renaming, since other replicas may be starting too."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        (draft := Path(scratch) / _FILE).write_bytes(ranks)
        draft.replace(folder / _FILE)


def _load_from(folder: Path) -> HarmonyEncoding:
    os.environ[_VARIABLE] = str(folder)  # the library's only way of being told
    try:
        return _load(f"set {_VARIABLE} to a folder that holds {_FILE}")
    finally:
        del os.environ[_VARIABLE]


def _load(advice: str) -> HarmonyEncoding:
    try:
        return load_harmony_encoding(HarmonyEncodingName.HARMONY_GPT_OSS)
    except Exception:
        raise StartupError(f"Cannot load Harmony's vocabulary; {advice}.") from None
