"""The grammar of a whole reply: reasoning, which is free, then an answer or calls, all in the model's own markup."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from tercet.replies.writer import preamble_of
from tercet.schemas.dialect import Schema
from tercet.v1 import reply_format_pb2 as pb
from tercet.v1.render_pb2 import REASONING_ENDED, REASONING_OPEN, Reasoning
from tercet_render.grammars.arguments import arguments_rule
from tercet_render.grammars.lark import Lark, Pattern, Piece, Tokens, concatenation, regex, union

# With no bound, a small model can fill its whole reply with whitespace.
_SPACE, _GAP, _NEW_LINE = regex(r"[ \t\n]{0,8}"), regex(r"\n{1,2}"), regex(r"\n?")
_SLOTS = {"id": regex("[A-Za-z0-9_-]{1,64}"), "index": regex("[0-9]{1,4}")}
_TAG = re.compile(r"<\S|\[[A-Z/]")
_LEXEME = re.compile(r'"[^"]*"|\{\w+\}|\s+|\w+|.')


class Calls(NamedTuple):
    """The calls that a reply may make."""

    schemas: Mapping[str, Schema]  # of each function's arguments, as `for_decoding` writes them
    required: bool
    single: bool


def reply_grammar(
    tokens: Tokens, reply_format: pb.ReplyFormat, state: Reasoning.ValueType, calls: Calls | None, *, has_answer: bool
) -> str:
    """With `has_answer`, the answer is by the grammar `answer`. Otherwise it is free, unless calls are required."""
    lark = Lark(tokens)
    reasons = reply_format.HasField("reasoning") and state != REASONING_ENDED
    gap = f"{lark.sequence(_GAP)}?" if has_answer else ""  # calls and free text have their own
    lead = _reasoning(lark, reply_format.reasoning, state, gap) if reasons else ""
    section = _Section(lark, reply_format, calls) if calls else None
    if section and not (has_answer or section.required):
        # Text that spelled the reasoning's opening would hide where the answer starts.
        opening = tokens.trigger(reply_format.reasoning.opening) if reasons else None
        return lark.source(f"{lead} {_free_reply(lark, reply_format, section, [opening] if opening else [])}")
    replies = [section.at_start(beside_json=has_answer)] if section else []
    if has_answer:
        answer, content = "@answer", reply_format.content
        if opening_rule := lark.markup(content.opening):
            closing = lark.markup((content.closing + reply_format.ending).rstrip())
            answer = lark.rule(answer, f"{opening_rule} @answer {f'({closing})?' if closing else ''}")
        replies.append(answer)
    return lark.source(f"{lead} {lark.rule(*replies)}")


def _reasoning(lark: Lark, reasoning: pb.ReasoningFormat, state: Reasoning.ValueType, gap: str = "") -> str:
    opening, closing = (lark.tokens.pieces(markup.strip()) for markup in (reasoning.opening, reasoning.closing))
    thought = f"{lark.free_text(lark.text_without(lark.tokens.trigger(reasoning.closing)), closing)} {gap}"
    if state == REASONING_OPEN:
        is_repeated = reasoning.always and opening and isinstance(opening[0], int)
        return f"({lark.sequence(*opening)})? {thought}" if is_repeated else thought
    # Some models say that they skip their reasoning by closing it.
    skipped = [f"{lark.sequence(*closing)} {gap}"] if len(closing) == 1 and isinstance(closing[0], int) else []
    before = reasoning.opening.removesuffix(reasoning.opening.lstrip())
    opened = lark.sequence(*([_SPACE] if before or not gap else []), *opening)
    return f"{lark.rule(f'{opened} {thought}', *skipped)}?"


class _Section:
    """The calls of a reply. Their head is all the markup before a function's name."""

    def __init__(self, lark: Lark, reply_format: pb.ReplyFormat, calls: Calls) -> None:
        self._lark, self._format, self.required = lark, reply_format.calls[0], calls.required
        self._ending, self._single = reply_format.ending, calls.single or self._format.single
        self.before_name, _, after_name = self._format.opening.partition("{name}")
        self._after_name = "{name}" + after_name
        self.head = (self._format.section_opening + self.before_name).lstrip()
        head_pieces = self.pieces(self.head)
        self.is_marked = bool(_TAG.search(self.head)) or any(isinstance(piece, int) for piece in head_pieces)
        """Otherwise ordinary text could spell the head, so calls count only at the start of the answer."""
        self._rests = {
            name: f"{arguments_rule(lark, self._format, schema)} {self._markup(self._format.closing, name)}"
            for name, schema in calls.schemas.items()
        }
        self._call = lark.rule(
            *(f"{self._markup(self._after_name, name)} {rest}" for name, rest in self._rests.items())
        )

    def pieces(self, markup: str, name: str = "") -> list[Piece]:
        if self._format.syntax == pb.ARGUMENT_SYNTAX_JSON and '"{name}"' in self._format.opening:
            name = json.dumps(name, ensure_ascii=False)[1:-1]
        return self._lark.tokens.pieces(markup, name=name, **_SLOTS)

    def _markup(self, markup: str, name: str = "") -> str:
        return self._lark.sequence(*self.pieces(markup, name))

    def after_head(self) -> str:
        """Up to the end of the reply."""
        return f"{self._call} {self._to_the_end()}"

    def after_head_and_before_text(self) -> str | None:
        """None if text after the calls could not be told from their markup."""
        form = self._format
        if self._single or self._ending.strip() or not self.is_marked:
            return None
        if form.section_closing.strip():
            return f"{self._call} {self._more()} {self._markup(form.section_closing.rstrip())}"
        return None if (form.section_opening + form.separator).strip() else self._call

    def at_start(self, *, beside_json: bool = False) -> str:
        """All the calls, with no text before them."""
        if beside_json and self.head[:1] in ("{", "[") and all(isinstance(p, str) for p in self.pieces(self.head)):
            return self._with_own_heads(self._in_json_lexemes)
        return f"{self._lark.sequence(_SPACE, *self.pieces(self.head))} {self.after_head()}"

    def unmarked(self) -> tuple[str, list[Pattern]]:
        """The calls at the start of free text, and the starts that the text then cannot have: a head, however it is
        spaced, with the name of a function."""
        parts: list[str | Pattern] = [_SPACE]
        for lexeme in _LEXEME.findall(self.head):
            parts += [piece for piece in self.pieces(lexeme.strip()) if not isinstance(piece, int)]
            parts += [_SPACE] if lexeme in "[{:," or lexeme.isspace() or lexeme[1:].endswith('"') else []
        head = self._lark.terminal(concatenation(*parts))
        calls = self._with_own_heads(lambda name: self._lark.sequence(head, *self.pieces(self._after_name, name)))
        bracket = "(" if self._format.syntax == pb.ARGUMENT_SYNTAX_PYTHON else "{"
        after = [*self.pieces(self._after_name.removeprefix("{name}")), bracket][0]
        if not isinstance(after, str):  # a token ends the text anyway
            return calls, []
        return calls, [concatenation(head, union(self._rests), after[0])]

    def _in_json_lexemes(self, name: str) -> str:
        """An answer in JSON may begin as the call does, and the lexer must split both alike until they part."""
        lexemes = _LEXEME.findall(self.head + self._after_name)
        return " ".join(self._markup(lexeme, name) + ("?" if lexeme.isspace() else "") for lexeme in lexemes)

    def _with_own_heads(self, head: Callable[[str], str]) -> str:
        return (
            f"{self._lark.rule(*(f'{head(name)} {rest}' for name, rest in self._rests.items()))} {self._to_the_end()}"
        )

    def _more(self) -> str:
        return "" if self._single else f"({self._markup(self._format.separator + self.before_name)} {self._call})*"

    def _to_the_end(self) -> str:
        # A model that starts a new line has not yet chosen to call again.
        closing = self.pieces((self._format.section_closing + self._ending).rstrip())
        return f"{self._more()} {self._lark.sequence(*closing, *([] if self._single else [_NEW_LINE]))}"


def _free_reply(lark: Lark, reply_format: pb.ReplyFormat, section: _Section, starts: Sequence[Pattern]) -> str:
    """Any text that has none of these starts, in which a call that opens is held to its end."""
    tokens, content, preamble = lark.tokens, reply_format.content, preamble_of(reply_format)
    ending = (content.closing + reply_format.ending).strip()
    heads = [section.head] if section.is_marked else []
    if preamble.closing.strip():
        heads.append(preamble.closing.lstrip() + reply_format.calls[0].section_opening + section.before_name)
    text = lark.text_without(*(tokens.trigger(markup, **_SLOTS) for markup in (ending, *heads)))
    replies = []
    if not section.is_marked:
        calls, own_starts = section.unmarked()
        replies, starts = [calls], [*starts, *own_starts]

    def before_calls(starts: Sequence[Pattern]) -> str:
        return lark.rule(*(lark.free_text(text, section.pieces(head), not_starting=starts) for head in heads))

    def to_the_end(starts: Sequence[Pattern]) -> str:
        return lark.rule(*(lark.free_text(text, tokens.pieces(markup), not_starting=starts) for markup in ("", ending)))

    # A model that was only told of its format would go on to invent the calls' results.
    calls_in_text = None if reply_format.built_in else section.after_head_and_before_text()
    after_head = f"{calls_in_text} ({before_calls(())} {calls_in_text})* {to_the_end(())}" if calls_in_text else ""

    def body(starts: Sequence[Pattern]) -> str:
        calls = [f"{before_calls(starts)} {after_head or section.after_head()}"] if heads else []
        return lark.rule(to_the_end(starts), *calls)

    replies.append(body(starts))
    for opening in dict.fromkeys((content.opening.strip(), preamble.opening.strip())):
        if any(isinstance(piece, int) for piece in tokens.pieces(opening)):  # any other is among the text
            replies.append(f"{lark.sequence(_SPACE, *tokens.pieces(opening))} {body(())}")
    return lark.rule(*replies)
