"""The model's tokenizer as llguidance sees it. Render checks grammars with the one that workers apply them with."""

import base64
import json
import logging
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from tercet.model.checkpoint import read_json

_log = logging.getLogger(__name__)
_END = "<|tercet_end|>"
_STACK_BYTES = 256 << 20

LIMITS = LLParserLimits(step_max_items=50_000, max_items_in_row=5_000, verbose_errors=False)
"""Masks are made inside a step, which every request waits for. These count work, not time, so all ranks agree."""
TOO_COMPLEX = "the grammar allows too many alternatives at one place to be followed in time"
_LIMIT_WORDS = re.compile(r"too many|too complex|max is|fuel|limit", re.IGNORECASE)


def met_a_limit(matcher: LLMatcher) -> bool:
    """As opposed to a dead end, or a token that the grammar forbids. llguidance tells them apart only in words."""
    return bool(_LIMIT_WORDS.search(matcher.get_error().partition("\n")[0]))


def load(folder: Path, vocab_size: int) -> LLTokenizer | None:
    """None if the model's files are of no kind that llguidance reads.

    Its end token is one of its own, after all the tokenizer's, so that which tokens end a reply is the caller's to say.
    """
    try:
        if (path := folder / "tokenizer.json").is_file():
            return _from_tokenizers(read_json(path), vocab_size)
        if (path := folder / "tekken.json").is_file():
            return _from_tekken(read_json(path), vocab_size)
    except (ValueError, KeyError) as error:
        _log.warning("Structured output is off, because llguidance cannot read the tokenizer: %s", error)
    return None


def _from_tokenizers(tokenizer: dict[str, Any], vocab_size: int) -> LLTokenizer:
    added = tokenizer.get("added_tokens") or []
    end = max([len(tokenizer["model"]["vocab"]), *(token["id"] + 1 for token in added)])
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    tokenizer |= {"added_tokens": [*added, {"id": end, "content": _END, "special": True, **flags}]}
    return LLTokenizer(json.dumps(tokenizer | {"truncation": None, "padding": None}), max(vocab_size, end + 1), end)


def _from_tekken(tekken: dict[str, Any], vocab_size: int) -> LLTokenizer:
    config = tekken["config"]
    first, end = config["default_num_special_tokens"], config["default_vocab_size"]
    names = {token["rank"]: token["token_str"] for token in tekken.get("special_tokens") or ()}
    return LLTokenizer.from_tiktoken(  # type: ignore[attr-defined, no-any-return]
        encoder={
            base64.b64decode(token["token_bytes"]): first + token["rank"] for token in tekken["vocab"][: end - first]
        },
        special_tokens={names.get(rank, f"<SPECIAL_{rank}>"): rank for rank in range(first)} | {_END: end},
        pattern=config["pattern"],
        eos_token=end,
        n_vocab=max(vocab_size, end + 1),
    )


def compiler_threads(count: int) -> ThreadPoolExecutor:
    """llguidance recurses over a grammar, so a long chain of rules would overflow an ordinary stack."""
    threading.stack_size(_STACK_BYTES)  # of address space; for all threads that start from now on
    return ThreadPoolExecutor(count)
