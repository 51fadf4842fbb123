"""Checks a constraint, and makes the guide that holds a reply to it once the reasoning has ended."""

import functools
import json
import random
from collections.abc import Sequence
from typing import NamedTuple

from llguidance import LLMatcher, LLTokenizer
from llguidance.gbnf_to_lark import any_to_lark

from tercet.model.grammar_tokenizer import LIMITS, TOO_COMPLEX, met_a_limit
from tercet.model.reasoning import MARKERS, Markers
from tercet.model.vocabulary import Vocabulary
from tercet.runtime.errors import InvalidRequest
from tercet.v1.guide_pb2 import Guide, ThinkingBudget
from tercet.v1.render_pb2 import REASONING_ENDED, REASONING_OPEN, Constraint, DescribeResponse, Reasoning

MAX_CONSTRAINT_BYTES = 256 << 10
_MAX_FORCED_CALL_BYTES = 4 << 20  # the gateway holds the tools' schemas to 1 MiB; the rest is its rules around them
_TRIAL_STEPS = 64


class _CallMarkup(NamedTuple):
    opening: tuple[str, ...]
    inside: tuple[str, ...]  # the markers that may follow


_TAGGED = _CallMarkup(("<tool_call>",), ("<tool_call>", "</tool_call>"))
_CALL_MARKUPS = {
    **dict.fromkeys(("hermes", "qwen3_coder", "qwen3_xml"), _TAGGED),
    "mistral": _CallMarkup(("[TOOL_CALLS]",), ("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]")),
    "openai": _CallMarkup(("<|channel|>", "commentary to=functions."), ("<|constrain|>", "<|message|>")),
}
"""By tool parser. The calls of the others begin as JSON may, so a grammar could not tell them from the answer."""


class GuideBuilder:
    def __init__(self, tokenizer: LLTokenizer, vocabulary: Vocabulary, model: DescribeResponse) -> None:
        self._tokenizer, self._vocabulary, self._eos_token_ids = tokenizer, vocabulary, model.eos_token_ids
        self._markers, self._calls = MARKERS.get(model.reasoning_parser), _CALL_MARKUPS.get(model.tool_parser)
        self._checked = functools.lru_cache(256)(self._check)
        self._checked_large = functools.lru_cache(8)(self._check)
        self._byte_tokens = [token for token, text in enumerate(vocabulary.token_bytes) if len(text) == 1]
        self._quotes = [token for token in self._byte_tokens if vocabulary.token_bytes[token] == b'"']

    def build(self, constraint: Constraint, budget: int | None, reasoning: Reasoning.ValueType) -> Guide:
        kind = constraint.WhichOneof("rule")
        guide = Guide(eos_token_ids=self._eos_token_ids)
        markers = None if reasoning == REASONING_ENDED else self._markers
        if kind:
            limit = _MAX_FORCED_CALL_BYTES if constraint.field == "tools" else MAX_CONSTRAINT_BYTES
            if constraint.ByteSize() > limit:
                raise _invalid(constraint, f"it is larger than {limit} bytes")
            check = self._checked if constraint.ByteSize() <= MAX_CONSTRAINT_BYTES else self._checked_large
            try:
                grammars = [check(kind, getattr(constraint, kind))]
            except (ValueError, RecursionError) as error:
                raise _invalid(constraint, str(error)) from error
            if markers or constraint.or_calls:
                grammars.insert(0, json.dumps({"lark_grammar": self._around_answer(constraint, markers, reasoning)}))
            guide.grammar = _joined(grammars)
        if markers and budget is not None:
            closing = (markers.closing, *markers.after_closing, *markers.before_answer)
            guide.budget.CopyFrom(
                ThinkingBudget(
                    max_tokens=budget,
                    opening="" if reasoning == REASONING_OPEN else "".join(markers.opening),
                    closing=markers.closing,
                    closing_token_ids=[token for piece in closing for token in self._token_ids(piece)],
                )
            )
        return guide

    def _check(self, kind: str, source: str) -> str:
        """The grammar of the answer alone, as JSON."""
        if kind == "json_schema":
            rule = {"json_schema": json.loads(source)}
        elif kind == "regex":
            rule = {"lark_grammar": json.loads(LLMatcher.grammar_from_regex(source))["grammars"][0]["lark_grammar"]}
        else:
            try:
                rule = {"lark_grammar": any_to_lark(source)}
            except Exception as error:  # the GBNF reader raises plain exceptions
                raise ValueError(f"it is neither Lark with a `start` rule nor GBNF ({error})") from error
        grammar = json.dumps({"name": "answer", **rule})
        matcher = LLMatcher(self._tokenizer, _joined([grammar]), log_level=0, limits=LIMITS)
        if matcher.is_error():
            raise ValueError(matcher.get_error())
        possible = any(matcher.compute_bitmask()[: len(self._vocabulary) // 8]) or matcher.is_accepting()
        if not possible and not met_a_limit(matcher):
            raise ValueError("no text satisfies it")
        self._trial_run(matcher)
        if met_a_limit(matcher):
            raise ValueError(TOO_COMPLEX)
        return grammar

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

    def _around_answer(self, constraint: Constraint, markers: Markers | None, reasoning: Reasoning.ValueType) -> str:
        lead, thought = self._reasoning(markers, reasoning) if markers else ("", "")
        reply = f"{self._symbols(markers.before_answer if markers else ())} @answer"
        if constraint.or_calls:
            if self._calls is None:
                raise _invalid(constraint, "this model's tool calls cannot go with a schema; set tool_choice to none")
            # Markers that are no tokens of their own are among the text already.
            inside = [symbol for piece in self._calls.inside if (symbol := self._symbols([piece])).startswith("<[")]
            rest = f"(({' | '.join(inside)}) TEXT)*" if inside else ""
            reply = f"({reply} | {self._symbols(self._calls.opening)} TEXT {rest})"
        return f"start: {lead} {reply}\n{thought}\nTEXT: /(?s:.*)/\nGAP: /\\n{{1,2}}/\n"

    def _reasoning(self, markers: Markers, reasoning: Reasoning.ValueType) -> tuple[str, str]:
        """What comes before the reply, and the rule `thought` that it uses."""
        closing = self._symbols([markers.closing])
        # A closing marker that is text could also be read as more reasoning, so the shortest match must win.
        thought = f"thought: TEXT {closing}" if closing.startswith("<[") else f"thought[lazy]: TEXT {closing}"
        opening, gap = self._symbols(markers.opening), "" if markers.before_answer else "GAP?"
        rest = f"thought {self._symbols(markers.after_closing)} {gap}"
        if reasoning != REASONING_OPEN:
            return f"({opening} {rest})?", thought
        return f"{f'{opening}?' if markers.always and opening.startswith('<[') else ''} {rest}", thought

    def _symbols(self, pieces: Sequence[str]) -> str:
        tokens = [self._vocabulary.markers.get(piece) for piece in pieces]
        return " ".join(
            f"<[{token}]>" if token is not None and self._tokenizer.is_special_token(token) else json.dumps(piece)
            for piece, token in zip(pieces, tokens, strict=True)
        )

    def _token_ids(self, piece: str) -> list[int]:
        token = self._vocabulary.markers.get(piece)
        return self._tokenizer.tokenize_str(piece) if token is None else [token]


def _joined(grammars: list[str]) -> str:
    return f'{{"grammars": [{", ".join(grammars)}]}}'


def _invalid(constraint: Constraint, reason: str) -> InvalidRequest:
    message = f"{constraint.field} cannot be used: {' '.join(reason.split())[:400]}"
    return InvalidRequest(message, param="response_format" if constraint.field == "response_format" else None)
