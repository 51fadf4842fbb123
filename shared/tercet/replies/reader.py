"""Lets a format be read as if the whole reply were at hand.

A step is a generator that pauses whenever it needs input that has not come. It never sees where a piece ends, so no
split of the input can change its result. What it reads stays pending until it either accepts that text as markup or
gives it back as content, so a step that gives up halfway loses nothing.
"""

import json
import re
from collections.abc import Callable, Generator
from typing import TypeAlias, TypeVar

from tercet.replies.markup import Alphabet
from tercet.replies.patterns import Choice, Match, Undecided
from tercet.replies.reply import CallDelta, ParsedDelta

T = TypeVar("T")
Step: TypeAlias = Generator[None, None, T]
Sink: TypeAlias = Callable[[str], None]

SPACE = re.compile(r"[ \t\r\n]*")


class Output:
    """Collects what the steps make of one token."""

    def __init__(self, alphabet: Alphabet) -> None:
        self._decode, self._num_calls = alphabet.decode, 0
        self._reasoning: list[str] = []
        self._content: list[str] = []
        self._arguments: list[str] = []
        self._calls: list[CallDelta] = []
        self.add_reasoning = self._reasoning.append
        self.add_content = self._content.append
        self.add_arguments = self._arguments.append

    def open_call(self, name: str) -> None:
        self._settle_arguments()
        self._calls.append(CallDelta(self._num_calls, name, ""))
        self._num_calls += 1

    def move_to(self, out: ParsedDelta) -> None:
        # CPython extends a string in place only when a local is its sole owner. `out.content +=` would copy it all.
        if self._content:
            text, out.content = out.content, ""
            text += self._decode("".join(self._content))
            out.content = text
            self._content.clear()
        if self._reasoning:
            text, out.reasoning = out.reasoning, ""
            text += self._decode("".join(self._reasoning))
            out.reasoning = text
            self._reasoning.clear()
        if self._arguments or self._calls:
            self._settle_arguments()
            out.calls += self._calls
            self._calls.clear()

    def _settle_arguments(self) -> None:
        if arguments := "".join(self._arguments):
            self._calls.append(CallDelta(self._num_calls - 1, None, arguments))
        self._arguments.clear()


class Reader:
    def __init__(self, alphabet: Alphabet, *, keeps_history: bool = False) -> None:
        self.alphabet, self.output = alphabet, Output(alphabet)
        self.has_all = False
        self.is_cut = False  # the model did not choose to end, so nothing that is open may pass for finished
        self.in_arguments = False
        self.history: list[str] = []  # if kept: all that was accepted or given back
        self._keeps_history = keeps_history
        self._text, self._at = "", 0
        self._pending: list[str] = []

    def supply(self, text: str) -> None:
        self._text, self._at = self._text[self._at :] + text, 0

    def end(self, *, is_cut: bool = False) -> None:
        self.has_all, self.is_cut = True, is_cut

    def peek(self, count: int = 1) -> Step[str]:
        """The next characters, which are fewer only at the end of the reply."""
        while self._at + count > len(self._text) and not self.has_all:
            yield
        return self._text[self._at : self._at + count]

    def skip(self, text: str) -> None:
        """Reads what was just peeked or found."""
        self._pending.append(text)
        self._at += len(text)

    def unread(self, text: str) -> None:
        """Undoes the reading of the last characters, which must be pending."""
        self._pending[:] = [self.pending().removesuffix(text)]
        self._text, self._at = text + self._text[self._at :], 0

    def stream(self, characters: re.Pattern[str], sink: Sink) -> Step[None]:
        """Reads as far as an expression of the form `[...]*` matches."""
        while True:
            if (found := characters.match(self._text, self._at)) and found[0]:
                self.skip(found[0])
                sink(found[0])
            if self._at < len(self._text) or self.has_all:
                return
            yield

    def run(self, characters: re.Pattern[str]) -> Step[str]:
        parts: list[str] = []
        yield from self.stream(characters, parts.append)
        return "".join(parts)

    def look(self) -> Step[str]:
        """Reads whitespace, then peeks."""
        yield from self.run(SPACE)
        return self._text[self._at : self._at + 1]

    def expect(self, character: str) -> Step[bool]:
        """Reads whitespace, and this character if it is next."""
        if found := (yield from self.look()) == character:
            self.skip(character)
        return found

    def find(self, choice: Choice[T], offset: int = 0) -> Step[Match[T] | None]:
        """What is next, or `offset` characters on, without reading it."""
        while isinstance(found := choice.match(self._text, self._at + offset, self.has_all), Undecided):
            yield
        return found

    def take(self, choice: Choice[T]) -> Step[Match[T] | None]:
        if found := (yield from self.find(choice)):
            self.skip(found.text)
        return found

    def until(self, choice: Choice[T], sink: Sink, *, accepts: bool = False) -> Step[Match[T] | None]:
        """Streams all up to the next match, which it does not read. With `accepts`, that text is never pending."""
        search = choice.starts.search
        while True:
            text, start = self._text, self._at
            found: Match[T] | Undecided | None = None
            end = start
            while candidate := search(text, end):
                if found := choice.match(text, end := candidate.start(), self.has_all):
                    break
                end += 1
            else:
                end = len(text)
            if end > start:
                self._at = end
                sink(passed := text[start:end])
                if not accepts:
                    self._pending.append(passed)
            if isinstance(found, Match):
                return found
            if self.has_all:
                return None
            yield

    def pending(self) -> str:
        return "".join(self._pending)

    def accept(self) -> None:
        if self._keeps_history:
            self.history += self._pending
        self._pending.clear()

    def give_back(self) -> None:
        self.output.add_content(self.pending())
        self.accept()

    def quote(self, text: str) -> str:
        """Some of the reply as a JSON string."""
        return json.dumps(self.alphabet.decode(text), ensure_ascii=False)


def completed(step: Step[T]) -> T:
    """The result of a step whose reader has all of its input."""
    try:
        next(step)
    except StopIteration as stop:
        result: T = stop.value
        return result
    raise AssertionError("a step waited for input after the end")
