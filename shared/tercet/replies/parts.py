"""Reads a reply as a run of parts: reasoning, text and calls."""

import enum
import re

from tercet.replies import markup
from tercet.replies.calls import CallReader, Outcome, Tools
from tercet.replies.markup import Alphabet, is_control, is_tag, spelled
from tercet.replies.patterns import AT_END, GAP, Choice, Match, Maybe, Pattern, any_of
from tercet.replies.reader import Output, Reader, Sink, Step
from tercet.replies.reply import ParsedDelta
from tercet.replies.spellings import Opening, Spellings
from tercet.replies.writer import preamble_of
from tercet.v1.reply_format_pb2 import ReplyFormat

_NEWLINES = re.compile(r"\n*")


class _Part(enum.Enum):
    REASONING = enum.auto()
    CONTENT = enum.auto()
    CLOSING = enum.auto()


class Syntax:
    """A format's patterns, for one vocabulary. Replies share them."""

    def __init__(self, described: ReplyFormat, alphabet: Alphabet) -> None:
        self.alphabet, self.calls = alphabet, Spellings(described, alphabet)
        encode, around_text = alphabet.encode, (described.content, preamble_of(described))
        opening, closing = encode(described.reasoning.opening).rstrip("\n"), encode(described.reasoning.closing)
        openings = [encode(around.opening) for around in around_text]
        closings = [*(encode(around.closing) for around in around_text), encode(described.ending)]

        self.reasoning_opening = any_of([markup.part_opening(opening)])
        self.reasoning_closing = [any_of([spelled(piece)]) for piece in markup.closing_pieces(closing)]
        # In a format of messages, a header ends the message before it, even if the model left that unclosed.
        headers = [markup.part_opening(one) for one in openings if is_control(one.lstrip())]
        reasoning_ends = any_of([*_ends(closing), *headers])
        text_ends = [end for one in closings if any(map(is_tag, markup.pieces(one))) for end in _ends(one)]
        text_ends += [*headers, markup.part_opening(opening)] if headers else []
        self.reasoning_ends, self.text_ends = reasoning_ends, any_of(text_ends)
        # A constrained answer may hold text that spells its closing, which counts only if the reply ends with it.
        rest = Maybe((GAP, *spelled(encode(described.ending)))), GAP, AT_END
        self.answer_ends = any_of(end if _has_token(end) else (*end, *rest) for end in text_ends if end)
        self.reasoning_ends_or_calls = _or_calls(reasoning_ends, self.calls.anywhere)
        self.text_ends_or_calls = _or_calls(self.text_ends, self.calls.anywhere)

        text = [(markup.part_opening(one), _Part.CONTENT) for one in openings if one.strip()]
        stray = [piece for one in closings for piece in markup.closing_pieces(one) if is_tag(piece)]
        text += [(spelled(piece), _Part.CLOSING) for piece in stray]
        reasoning = [(markup.part_opening(opening), _Part.REASONING)] if opening.strip() else []
        reasoning += [(spelled(piece), _Part.CLOSING) for piece in markup.closing_pieces(closing) if is_tag(piece)]
        self.first_parts = Choice(sorted(reasoning + text, key=lambda option: option[1] is _Part.CLOSING))
        self.later_parts = self.first_parts if headers else Choice(text)


def _ends(closing: str) -> list[Pattern]:
    """Its first piece, and any other that shows that the model left the first out."""
    pieces, space = markup.closing_pieces(closing), markup.leading_space(closing)
    if pieces and not is_tag(pieces[0]):
        pieces[0] = closing
    ends = [spelled(piece) for position, piece in enumerate(pieces) if position == 0 or is_control(piece)]
    return [(space, *ends[0]), *ends] if space and ends else ends


def _has_token(pattern: Pattern) -> bool:
    return any(isinstance(atom, str) and re.search(f"[{markup.TOKENS}]", atom) for atom in pattern)


def _or_calls(ends: Choice[None], calls: Choice[Opening]) -> Choice[Opening | None]:
    return Choice([*calls.options, *ends.options])


class PartReader:
    def __init__(self, reader: Reader, syntax: Syntax, tools: Tools, *, constrained: bool, exact: bool) -> None:
        self._reader, self._syntax, self._tools, self._constrained = reader, syntax, tools, constrained
        self._calls = CallReader(reader, syntax.calls, tools, exact=exact)
        self.in_reasoning = False
        self.saw_reasoning = False  # at any point of the current token

    def read(self, *, in_reasoning: bool) -> Step[None]:
        """Whitespace that touches only markup is markup. Next to text it is part of the text."""
        reader, syntax = self._reader, self._syntax
        if in_reasoning:
            self.in_reasoning = True
            yield from reader.look()
            if (yield from reader.take(syntax.reasoning_opening)):
                reader.accept()
            yield from self._read_reasoning()
        # An answer in JSON may look like a call that is written loosely.
        at_start = syntax.calls.exact_at_start if self._constrained else syntax.calls.at_start
        parts, openings, after_markup = syntax.first_parts, at_start, in_reasoning
        while (yield from reader.look()):
            if call := (yield from reader.find(openings)):
                outcome = yield from self._calls.read(call)
            elif (part := (yield from reader.take(parts))) and part.meaning is not _Part.CONTENT:
                reader.accept()
                if part.meaning is _Part.REASONING:
                    yield from self._read_reasoning()
                elif parts is syntax.first_parts:
                    yield from self._skip_gap()
                after_markup = True
                continue
            else:
                (reader.accept if part else reader.give_back)()
                outcome = Outcome.NO_CALL
            while outcome is Outcome.NO_CALL and (call := (yield from self._read_text())):
                outcome = yield from self._calls.read(call)
            parts, after_markup = syntax.later_parts, outcome is not Outcome.UNDECLARED
            openings = at_start if outcome is Outcome.NO_CALL else syntax.calls.after_call
        if not after_markup:
            reader.give_back()

    def _read_text(self) -> Step[Match[Opening] | None]:
        """Up to a call, which it gives, or to the end of the part."""
        reader, syntax = self._reader, self._syntax
        reader.give_back()
        if self._constrained:  # the answer may hold a call's markup in a string
            yield from reader.until(syntax.answer_ends, reader.output.add_content, accepts=True)
            return None
        found = yield from reader.until(syntax.text_ends_or_calls, reader.output.add_content, accepts=True)
        return Match(found.meaning, found.text, found.groups) if found and found.meaning else None

    def _read_reasoning(self) -> Step[None]:
        reader, syntax = self._reader, self._syntax
        self.in_reasoning = self.saw_reasoning = True
        sink = _trimming_newlines(reader.output)
        sink(reader.pending())
        reader.accept()
        found = yield from reader.until(syntax.reasoning_ends_or_calls, sink, accepts=True)
        if found and found.meaning:
            yield from self._read_reasoning_with_calls(sink)
        for closing in syntax.reasoning_closing:
            if (yield from reader.look()):
                yield from reader.take(closing)
            self.in_reasoning = False
        yield from self._skip_gap()

    def _read_reasoning_with_calls(self, sink: Sink) -> Step[None]:
        """A second reader takes the rest of the reasoning, so that the reasoning's end ends any call in it."""
        reader, inner = self._reader, Reader(self._syntax.alphabet, keeps_history=True)
        last_calls = ParsedDelta()
        steps = self._hold_calls(inner, sink, last_calls)

        def forward(text: str) -> None:
            inner.supply(text)
            next(steps, None)

        is_closed = yield from reader.until(self._syntax.reasoning_ends, forward, accepts=True)
        inner.end(is_cut=reader.is_cut)
        next(steps, None)
        if is_closed:
            sink("".join(inner.history))
            return
        for name, arguments in last_calls.whole().calls:
            reader.output.open_call(name)
            reader.output.add_arguments(arguments)

    def _hold_calls(self, inner: Reader, sink: Sink, last_calls: ParsedDelta) -> Step[None]:
        """Whole calls that nothing follows go to `last_calls`, and their text stays in the reader's history."""
        spellings, alphabet = self._syntax.calls, self._syntax.alphabet
        calls = CallReader(inner, spellings, self._tools, exact=False)
        while found := (yield from inner.until(spellings.anywhere, sink, accepts=True)):
            while found and (yield from calls.read(found)) is Outcome.WHOLE:
                if not (yield from inner.look()):
                    inner.accept()
                    inner.output.move_to(last_calls)
                    return
                found = yield from inner.find(spellings.after_call)
            inner.accept()
            sink("".join(inner.history))
            inner.history, inner.output = [], Output(alphabet)

    def _skip_gap(self) -> Step[None]:
        """Between the reasoning and the answer. A constraint may ask for an answer that begins with a space."""
        yield from self._reader.run(_NEWLINES) if self._constrained else self._reader.look()
        self._reader.accept()


def _trimming_newlines(output: Output) -> Sink:
    """Passes reasoning on, less the newlines at either end."""
    num_held, has_begun = 0, False

    def add(text: str) -> None:
        nonlocal num_held, has_begun
        text = text if has_begun else text.lstrip("\n")
        if kept := text.rstrip("\n"):
            output.add_reasoning("\n" * num_held + kept)
            num_held, has_begun = 0, True
        num_held += len(text) - len(kept)

    return add
