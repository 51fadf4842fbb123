"""The model's tokenizer as llguidance sees it. Render checks grammars with the one that workers apply them with."""

import base64
import logging
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from llguidance import LLParserLimits, LLTokenizer

from tercet.checkpoint import read_json

_log = logging.getLogger(__name__)
# Ids past the vocabulary, for tokens that the model lacks and for an end token that is none of the model's own. Which
# tokens may end a reply is then the caller's to say.
_SPARE_IDS = 4096
_STACK_BYTES = 256 << 20

LIMITS = LLParserLimits(verbose_errors=False)


def load(folder: Path, vocab_size: int) -> LLTokenizer | None:
    """None if the model's files are of no kind that llguidance reads."""
    size = vocab_size + _SPARE_IDS
    try:
        if (path := folder / "tokenizer.json").is_file():
            return LLTokenizer(path.read_text(encoding="utf-8"), n_vocab=size, eos_token=size - 1)
        if (path := folder / "tekken.json").is_file():
            return _from_tekken(read_json(path), size)
    except ValueError as error:
        _log.warning("Structured output is off, because llguidance cannot read the tokenizer: %s", error)
    return None


def _from_tekken(tekken: dict[str, Any], size: int) -> LLTokenizer:
    config = tekken["config"]
    first = config["default_num_special_tokens"]
    names = {token["rank"]: token["token_str"] for token in tekken.get("special_tokens") or ()}
    ordinary = tekken["vocab"][: config["default_vocab_size"] - first]
    return LLTokenizer.from_tiktoken(  # type: ignore[attr-defined, no-any-return]
        encoder={base64.b64decode(token["token_bytes"]): first + token["rank"] for token in ordinary},
        special_tokens={names.get(rank, f"<SPECIAL_{rank}>"): rank for rank in range(first)},
        pattern=config["pattern"],
        eos_token=size - 1,
        n_vocab=size,
    )


def compiler_threads(count: int) -> ThreadPoolExecutor:
    """llguidance recurses over a grammar, so a long chain of rules would overflow an ordinary stack."""
    threading.stack_size(_STACK_BYTES)  # of address space; for all threads that start from now on
    return ThreadPoolExecutor(count)
