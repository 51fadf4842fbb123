"""Keeps what transformers makes of a folder's tokenizer, so that later starts need not import transformers.

Its classes do not take `tokenizer.json` as it is: many build their own steps around the vocabulary. Once built, most
only pass each text to the `tokenizers` library. Those are saved, one file for each folder.
"""

import contextlib
import gzip
import hashlib
import importlib.metadata
import json
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tokenizers

from tercet.model.checkpoint import write_atomically
from tercet.runtime.resources import cache_folder

_log = logging.getLogger(__name__)
_ATTRIBUTES = (
    *("eos_token_id", "pad_token_id", "unk_token_id", "all_special_ids", "all_special_tokens", "special_tokens_map"),
    *("chat_template", "model_input_names", "split_special_tokens"),
)
_METHODS = (
    *("__call__", "encode", "_encode_plus", "_convert_encoding", "_switch_to_input_mode", "set_truncation_and_padding"),
    *("get_vocab", "added_tokens_decoder", "convert_ids_to_tokens", "convert_tokens_to_string"),
)
"""A class that has its own version of one of these is not saved."""
_NOT_CONFIGURATION = {"vocab", "merges", "token", "is_local", "local_files_only", "post_processor"}


class SavedTokenizer:
    """The part of a tokenizer of transformers that render uses, under the same names."""

    is_fast = True

    def __init__(self, content: bytes) -> None:
        attributes, _, backend = content.partition(b"\n")
        self.configuration: dict[str, Any]
        self.model_input_names: list[str]
        self.split_special_tokens: bool
        vars(self).update(json.loads(attributes))
        self.backend_tokenizer = tokenizers.Tokenizer.from_buffer(backend)
        self.backend_tokenizer.encode_special_tokens = self.split_special_tokens
        self.get_vocab = self.backend_tokenizer.get_vocab
        self.added_tokens_decoder = self.backend_tokenizer.get_added_tokens_decoder()

    def __call__(self, text: str, pair: str = "", *, add_special_tokens: bool = True, **_: bool) -> dict[str, Any]:
        """It returns the offsets and the mask of special tokens unasked."""
        found = self._encode((text, pair) if pair else text, add_special_tokens)
        types = {"token_type_ids": found.type_ids} if "token_type_ids" in self.model_input_names else {}
        places = {"offset_mapping": found.offsets, "special_tokens_mask": found.special_tokens_mask}
        return {"input_ids": found.ids} | types | places

    def encode(self, text: str, *, add_special_tokens: bool) -> Any:
        return self._encode(text, add_special_tokens).ids

    def _encode(self, item: str | tuple[str, str], add_special_tokens: bool) -> Any:
        """As a batch, which lets other threads run meanwhile."""
        return self.backend_tokenizer.encode_batch([item], add_special_tokens=add_special_tokens)[0]

    def convert_ids_to_tokens(self, token_id: int) -> Any:
        return self.backend_tokenizer.id_to_token(token_id)

    def convert_tokens_to_string(self, pieces: list[str]) -> Any:
        return " ".join(pieces) if (decoder := self.backend_tokenizer.decoder) is None else decoder.decode(pieces)


def configuration_of(hf: Any) -> dict[str, Any]:
    """What it was made with, as JSON that a caller may see."""
    if isinstance(hf, SavedTokenizer):
        return hf.configuration
    config = {
        key: value
        for key, value in hf.init_kwargs.items()
        if not key.endswith(("_file", "_path", "_dir")) and key not in _NOT_CONFIGURATION
    }
    plain: dict[str, Any] = json.loads(json.dumps(config, default=lambda value: getattr(value, "content", None)))
    return plain | {"tokenizer_class": type(hf).__name__}


def read_or_load(folder: Path, load: Callable[[], Any]) -> Any:
    """A `SavedTokenizer`; or transformers' own from `load`, if that cannot be saved."""
    cache = cache_folder() / "tokenizers"
    path, stamp = cache / f"{hashlib.sha256(bytes(folder.absolute())).hexdigest()[:32]}.gz", _stamp(folder)
    with contextlib.suppress(Exception):  # damaged bytes can raise anything
        if (content := gzip.decompress(path.read_bytes())).startswith(stamp):
            return SavedTokenizer(content.removeprefix(stamp))
    hf = load()
    try:
        if cache.is_absolute() and _is_plain(hf):
            cache.mkdir(parents=True, exist_ok=True)  # before the work
            if _are_equal(saved := SavedTokenizer(content := _serialize(hf)), hf):
                write_atomically(path, gzip.compress(stamp + content, compresslevel=1))
                return saved
    except Exception as error:  # the library has no type for a step that is written in Python
        _log.debug("The tokenizer is not saved in %s: %r", cache, error)
    return hf


def _stamp(folder: Path) -> bytes:
    """It changes with the folder's files, with the libraries, and with the code that loads and saves."""
    files = sorted(filter(Path.is_file, [*folder.glob("*"), *Path(__file__).parent.glob("*.py")]))
    states = [(path.name, (stat := path.stat()).st_size, stat.st_mtime_ns, stat.st_ctime_ns) for path in files]
    versions = importlib.metadata.version("transformers"), tokenizers.__version__
    return hashlib.sha256(repr((states, versions)).encode()).digest()


def _is_plain(hf: Any) -> bool:
    from transformers import PreTrainedTokenizerFast as Base

    return all(getattr(type(hf), name, None) is getattr(Base, name, None) for name in _METHODS)


def _serialize(hf: Any) -> bytes:
    hf.backend_tokenizer.no_truncation()
    hf.backend_tokenizer.no_padding()
    attributes = {name: getattr(hf, name) for name in _ATTRIBUTES} | {"configuration": configuration_of(hf)}
    return f"{json.dumps(attributes)}\n{hf.backend_tokenizer.to_str()}".encode()


def _are_equal(saved: SavedTokenizer, hf: Any) -> bool:
    """Saving can round a piece's score, or drop one of two pieces that share an id."""
    same_steps: bool = saved.backend_tokenizer.to_str() == hf.backend_tokenizer.to_str()
    return same_steps and saved.get_vocab() == hf.get_vocab()
