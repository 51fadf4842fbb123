"""Checks a request's constraints, and makes the guide that holds a reply to them."""

import functools
import json
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from llguidance import LLMatcher, LLTokenizer
from llguidance.gbnf_to_lark import any_to_lark

from tercet.model.grammar_tokenizer import LIMITS, TOO_COMPLEX, met_a_limit
from tercet.model.vocabulary import Vocabulary
from tercet.replies.markup import Alphabet, split_markers
from tercet.runtime.errors import InvalidRequest, quoted
from tercet.schemas.dialect import Schema
from tercet.schemas.validation import Validator
from tercet.v1.guide_pb2 import Guide, ThinkingBudget
from tercet.v1.render_pb2 import (
    REASONING_ENDED,
    REASONING_OPEN,
    CallableFunction,
    CallConstraint,
    Constraint,
    DescribeResponse,
    Reasoning,
)
from tercet_render.grammars.arguments import arguments_rule
from tercet_render.grammars.lark import Lark, Tokens
from tercet_render.grammars.replies import Calls, reply_grammar
from tercet_render.grammars.schemas import for_decoding

MAX_CONSTRAINT_BYTES = 256 << 10
_MAX_CALLS_BYTES = 2 << 20  # the gateway holds the tools' schemas to 1 MiB; the rest is their names
_TRIAL_STEPS = 64
_ANY_OBJECT = {"type": "object"}

_Rule = dict[str, Any]
"""One of the grammars that llguidance takes together."""


class GuideBuilder:
    def __init__(self, tokenizer: LLTokenizer, vocabulary: Vocabulary, model: DescribeResponse) -> None:
        self._tokenizer, self._vocabulary, self._eos_token_ids = tokenizer, vocabulary, model.eos_token_ids
        self._format = model.reply_format
        markup = Alphabet(self._format, vocabulary.markers).by_id
        self._tokens = Tokens(tokenizer, vocabulary, {*markup, *model.eos_token_ids})
        self._small, self._large = (functools.lru_cache(size)(self._grammar) for size in (256, 8))
        self._byte_tokens = [token for token, text in enumerate(vocabulary.token_bytes) if len(text) == 1]
        self._quotes = [token for token in self._byte_tokens if vocabulary.token_bytes[token] == b'"']

    def build(
        self, constraint: Constraint, calls: CallConstraint, budget: int | None, reasoning: Reasoning.ValueType
    ) -> Guide:
        guide = Guide(eos_token_ids=self._eos_token_ids)
        reasoning = reasoning if self._format.HasField("reasoning") else REASONING_ENDED
        for field, given, limit in (
            (constraint.field, constraint, MAX_CONSTRAINT_BYTES),
            ("tools", calls, _MAX_CALLS_BYTES),
        ):
            if given.ByteSize() > limit:
                raise _invalid(field, f"it is larger than {limit} bytes")
        if constraint.WhichOneof("rule") or calls.functions:
            cache = self._small if calls.ByteSize() <= MAX_CONSTRAINT_BYTES // 4 else self._large
            guide.grammar = cache(constraint.SerializeToString(), calls.SerializeToString(), reasoning)
        if budget is not None and reasoning != REASONING_ENDED:
            guide.budget.CopyFrom(self._budget(budget, reasoning))
        return guide

    def _budget(self, max_tokens: int, reasoning: Reasoning.ValueType) -> ThinkingBudget:
        closing, markers = self._format.reasoning.closing.strip(), self._vocabulary.markers
        pieces = split_markers(closing, self._vocabulary)
        spelled = ([markers[piece]] if piece in markers else self._tokenizer.tokenize_str(piece) for piece in pieces)
        return ThinkingBudget(
            max_tokens=max_tokens,
            opening="" if reasoning == REASONING_OPEN else self._format.reasoning.opening.strip(),
            closing=pieces[0],
            closing_token_ids=[token for tokens in spelled for token in tokens],
        )

    def _grammar(self, constraint_bytes: bytes, calls_bytes: bytes, reasoning: Reasoning.ValueType) -> str:
        constraint, given = Constraint.FromString(constraint_bytes), CallConstraint.FromString(calls_bytes)
        rules, calls = [], None
        if kind := constraint.WhichOneof("rule"):
            with _blaming(constraint.field):
                rules.append({"name": "answer", **_answer(kind, getattr(constraint, kind))})
                self._check(rules, trial=True)
        if given.functions:
            calls = Calls({one.name: self._arguments(one) for one in given.functions}, given.required, given.single)
        if calls or reasoning != REASONING_ENDED:
            with _blaming("tools" if calls else constraint.field):
                source = reply_grammar(self._tokens, self._format, reasoning, calls, has_answer=bool(rules))
                rules.insert(0, {"lark_grammar": source})
                self._check(rules, trial=given.required and reasoning != REASONING_OPEN)
        return _joined(rules)

    def _arguments(self, function: CallableFunction) -> Schema:
        """Each is compiled alone first, so that an error can name its function."""
        if not function.json_schema:
            return _ANY_OBJECT
        try:
            schema, lark = for_decoding(Validator(function.json_schema).schema), Lark(self._tokens)
            source = lark.source(arguments_rule(lark, self._format.calls[0], schema))
            self._matcher([{"lark_grammar": source}])
        except (ValueError, RecursionError) as error:
            if function.strict:
                raise _invalid("tools", f"in the parameters of {quoted(function.name)}, {_cause(error)}") from error
            return _ANY_OBJECT
        return schema

    def _matcher(self, rules: list[_Rule]) -> LLMatcher:
        matcher = LLMatcher(self._tokenizer, _joined(rules), log_level=0, limits=LIMITS)
        if matcher.is_error():
            raise ValueError(matcher.get_error())
        return matcher

    def _check(self, rules: list[_Rule], *, trial: bool) -> None:
        matcher = self._matcher(rules)
        possible = any(matcher.compute_bitmask()[: len(self._vocabulary) // 8]) or matcher.is_accepting()
        if not possible and not met_a_limit(matcher):
            raise ValueError("no text satisfies it")
        if trial:
            self._trial_run(matcher)
        if met_a_limit(matcher):
            raise ValueError(TOO_COMPLEX)

    def _trial_run(self, matcher: LLMatcher) -> None:
        """Write the start of an answer, since a grammar's cost shows only in use. It is the same answer each time."""
        choices = random.Random(0)
        for _ in range(_TRIAL_STEPS):
            matcher.consume_tokens(matcher.compute_ff_tokens())
            mask = matcher.compute_bitmask()
            quotes, others = (
                [t for t in ids if mask[t // 8] >> t % 8 & 1] for ids in (self._quotes, self._byte_tokens)
            )
            if matcher.is_stopped() or not others:
                return
            matcher.consume_token(choices.choice(quotes or others))  # a quote opens a key, or leaves a string


def _answer(kind: str, source: str) -> _Rule:
    if kind == "json_schema":
        schema, given = for_decoding(Validator(source).schema), json.loads(source)
        options = {key: given[key] for key in ("x-guidance",) if isinstance(given, dict) and key in given}
        return {"json_schema": schema | options}
    if kind == "regex":
        return {"lark_grammar": json.loads(LLMatcher.grammar_from_regex(source))["grammars"][0]["lark_grammar"]}
    try:
        return {"lark_grammar": any_to_lark(source)}
    except Exception as error:  # the GBNF reader raises plain exceptions
        raise ValueError(f"it is neither Lark with a `start` rule nor GBNF ({error})") from error


def _joined(rules: list[_Rule]) -> str:
    return json.dumps({"grammars": rules})


@contextmanager
def _blaming(field: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, RecursionError) as error:
        raise _invalid(field, _cause(error)) from error


def _cause(error: Exception) -> str:
    return "it is nested too deeply" if isinstance(error, RecursionError) else str(error)


def _invalid(field: str, reason: str) -> InvalidRequest:
    message = f"{field} cannot be used: {' '.join(reason.split())[:400]}"
    return InvalidRequest(message, param=field if field in ("response_format", "tools") else None)
