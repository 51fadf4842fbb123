"""Random walks of a grammar: what a model that knows nothing would write under it."""

import functools
import json
from decimal import Decimal
from random import Random
from typing import Any

import jsonschema
import numpy as np
import regex
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from tercet.model.grammar_tokenizer import LIMITS
from tercet.schemas.dialect import WHITESPACE
from tercet.schemas.validation import Validator
from tercet_render.grammars.schemas import for_decoding

_END = 256
_WORDS = [list(word) for word in (b"abc", b" cat ", b" ok ", b'-z"', b"x+y")]
"""Patterns look for these, and chance alone would never spell them."""


class _Bytes:
    eos_token_id, bos_token_id, special_token_ids = _END, None, [_END]
    tokens = [*(bytes([byte]) for byte in range(_END)), b"<end>"]

    def __call__(self, text):
        return list(text if isinstance(text, bytes) else text.encode())


@functools.cache
def byte_tokenizer():
    return LLTokenizer(TokenizerWrapper(_Bytes()))


def _weight(token, *, is_late):
    if len(token) > 1 or token in b'"]})':
        return (400 if is_late else 4) * (4 if token == b'"' else 1)
    return (
        0.1
        if token[0] > 127
        else 0.3
        if token.isspace()
        else 2
        if token.isdigit()
        else 4
        if token in b",.:@/-[{"
        else 1
    )


@functools.cache
def _weights(token_bytes, is_late):
    return np.array([_weight(token or b"<unused>", is_late=is_late) for token in token_bytes])


def walk(matcher, random, token_bytes, words=(), max_tokens=600):
    """Token ids, or None if it was cut off. After 60 it leans towards ending. At times it writes one of `words`."""
    token_ids, token_bytes = [], tuple(token_bytes)
    while len(token_ids) < max_tokens:
        is_late = len(token_ids) >= 60
        if matcher.is_accepting() and (matcher.is_stopped() or random.random() < (0.9 if is_late else 0.3)):
            return token_ids
        if words and random.random() < 0.1 and matcher.validate_tokens(chosen := random.choice(words)) == len(chosen):
            matcher.consume_tokens(chosen)
            token_ids += chosen
            continue
        mask = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
        assert not matcher.is_error(), (token_ids, matcher.get_error())
        sums = (mask[: len(token_bytes)] * _weights(token_bytes, is_late)).cumsum()
        if not sums[-1]:
            return token_ids
        matcher.consume_token(token := int(sums.searchsorted(random.random() * sums[-1], "right")))
        token_ids.append(token)
    return None


class Grammar:
    def __init__(self, schema):
        """Raises ValueError if the schema is refused."""
        self.validator = Validator(json.dumps(schema))
        rewritten = for_decoding(self.validator.schema) | {"x-guidance": {"whitespace_pattern": WHITESPACE}}
        grammar = json.dumps({"grammars": [{"json_schema": rewritten}]})
        self._start = LLMatcher(byte_tokenizer(), grammar, log_level=0, limits=LIMITS)
        if self._start.is_error():
            raise ValueError(self._start.get_error())

    def allows(self, text):
        matcher, data = self._start.deep_copy(), list(text.encode())
        return matcher.try_consume_tokens(data) == len(data) and matcher.is_accepting()

    def walk(self, random):
        token_ids = walk(self._start.deep_copy(), random, _Bytes.tokens[:_END], _WORDS)
        return None if token_ids is None else bytes(token_ids).decode()


def successes(schema: dict[str, Any], random: Random, num_walks: int) -> list[str]:
    """The walks that end, and pass the check of a finished value."""
    grammar = Grammar(schema)
    texts = (grammar.walk(random) for _ in range(num_walks))
    return [text for text in texts if text is not None and grammar.validator.fault(text) is None]


def _pattern(validator, pattern, value, schema):
    """With JavaScript's meanings of `\\d`, `\\w` and `[^]`, and with Unicode's properties."""
    flags = 0 if r"\p{" in pattern else regex.ASCII
    pattern = pattern.replace("[^]", r"[\s\S]").replace(r"\s", r"(?u:\s)" if "[" not in pattern else r"\s")
    if isinstance(value, str) and not regex.search(pattern, value, flags):
        yield jsonschema.ValidationError(pattern)


def is_valid(schema: dict[str, Any], text: str) -> bool:
    """By another validator, on the schema as it was given."""
    is_openapi = '"nullable"' in json.dumps(schema) or regex.search(r'"exclusiveM\w+": true', json.dumps(schema))
    is_draft_7 = "draft-07" in schema.get("$schema", "") or '"items": [' in json.dumps(schema)
    draft = jsonschema.Draft7Validator if is_draft_7 else jsonschema.Draft202012Validator
    schema, value = (json.loads(one, parse_float=Decimal) for one in (json.dumps(schema), text))
    draft = jsonschema.Draft4Validator if is_openapi else draft
    validator = jsonschema.validators.extend(draft, {"pattern": _pattern})
    schema.pop("$schema", None)
    return validator(_without_nullable(schema)).is_valid(value)


def _without_nullable(node):
    if isinstance(node, list):
        return list(map(_without_nullable, node))
    if not isinstance(node, dict):
        return node
    own = {key: _without_nullable(value) for key, value in node.items()}
    return {"anyOf": [own, {"type": "null"}]} if node.get("nullable") is True else own
