"""Lets a format be written as if the whole reply were at hand.

A format is a generator that pauses whenever it needs input that has not come. It never sees where a piece ends, so
no split of the input can change its result. What it reads stays pending until it either accepts that text as markup
or gives it back as content, so a format that gives up halfway loses nothing.
"""

import re
from collections.abc import Callable, Container, Generator, Iterator
from contextlib import contextmanager
from typing import TypeAlias, TypeVar

from tercet_gateway.output.parsers.base import CallDelta, ParsedDelta

T = TypeVar("T")
Step: TypeAlias = Generator[None, None, T]
Sink: TypeAlias = Callable[[str], None]

END = "<the end>"  # neither a character nor a marker
WHITESPACE = " \t\r\n"
_TEXT = re.compile(r".*", re.DOTALL)
_SPACE = re.compile(f"[{WHITESPACE}]*")


class _Output:
    """Collects what a format makes of one token."""

    def __init__(self) -> None:
        self.num_calls = 0
        self._reasoning: list[str] = []
        self._content: list[str] = []
        self._arguments: list[str] = []
        self._calls: list[CallDelta] = []
        self.add_reasoning = self._reasoning.append
        self.add_content = self._content.append
        self.add_arguments = self._arguments.append

    def open_call(self, name: str) -> None:
        self._settle_arguments()
        self._calls.append(CallDelta(self.num_calls, name, ""))
        self.num_calls += 1

    def move_to(self, out: ParsedDelta) -> None:
        # CPython extends a string in place only when a local is its sole owner. `out.content +=` would copy it all.
        if self._content:
            text, out.content = out.content, ""
            text += "".join(self._content)
            out.content = text
            self._content.clear()
        if self._reasoning:
            text, out.reasoning = out.reasoning, ""
            text += "".join(self._reasoning)
            out.reasoning = text
            self._reasoning.clear()
        if self._arguments or self._calls:
            self._settle_arguments()
            out.calls += self._calls
            self._calls.clear()

    def _settle_arguments(self) -> None:
        if arguments := "".join(self._arguments):
            self._calls.append(CallDelta(self.num_calls - 1, None, arguments))
        self._arguments.clear()


class Reader:
    def __init__(self) -> None:
        self.output = _Output()
        self.reasoning = False  # whether the format is inside the reasoning
        self.saw_reasoning = False  # whether it has been at any point of the current token
        self._text, self._at = "", 0
        self._marker = ""  # END once the reply is over
        self._fence: Container[str] = ()
        self._pending: list[str] = []
        self._sink: Sink = self._pending.append

    def supply(self, text: str, is_marker: bool) -> None:
        """Only while the format is paused, which means that it has read all there was."""
        if is_marker:
            self._marker = text
        else:
            self._text, self._at = text, 0

    def set_reasoning(self, inside: bool) -> None:
        self.reasoning = inside
        self.saw_reasoning |= inside

    def peek(self) -> Step[str]:
        """The next character or marker, or END."""
        while self._at == len(self._text):
            if self._marker:
                return END if self._marker in self._fence else self._marker
            yield
        return self._text[self._at]

    def look(self) -> Step[str]:
        """Reads whitespace, then peeks."""
        yield from self.run(_SPACE)
        return (yield from self.peek())

    def advance(self) -> None:
        """Reads what was just peeked, which must not be END."""
        if self._marker:
            self._sink(self._marker)
            self._marker = ""
        else:
            self._sink(self._text[self._at])
            self._at += 1

    def take(self, expected: str) -> Step[bool]:
        """Reads a character or marker if it is next."""
        if found := (yield from self.peek()) == expected:
            self.advance()
        return found

    def expect(self, expected: str) -> Step[bool]:
        """The same, after any whitespace."""
        yield from self.run(_SPACE)
        return (yield from self.take(expected))

    def run(self, characters: re.Pattern[str]) -> Step[None]:
        """Reads as far as a pattern of the form `[...]*` matches, and never past a marker."""
        while not self._marker:
            if (found := characters.match(self._text, self._at)) and found[0]:
                self._sink(found[0])
                self._at = found.end()
            if self._at < len(self._text):
                return
            yield

    def word(self, characters: re.Pattern[str]) -> Step[str]:
        start = self.position()
        yield from self.run(characters)
        return self.since(start)

    def until(self, markers: Container[str] = ()) -> Step[str]:
        """Reads up to one of these markers or END, and says which. Other markers are read as text."""
        while True:
            yield from self.run(_TEXT)
            if (ahead := (yield from self.peek())) == END or ahead in markers:
                return ahead
            self.advance()

    def content(self, markers: Container[str] = ()) -> Step[str]:
        """Gives back what is pending, and passes on all that `until` would read."""
        self.give_back()
        with self.streaming(self.output.add_content):
            return (yield from self.until(markers))

    def trimmed(self, sink: Sink, edges: str) -> Step[None]:
        """Streams what is pending and all up to END, less these characters at the start of the one and at the end."""
        held: list[str] = []

        def pass_on(text: str) -> None:
            if kept := text.rstrip(edges):
                sink("".join(held) + kept)
                held.clear()
            held.append(text[len(kept) :])

        pass_on(self.since(0).lstrip(edges))
        self.accept()
        with self.streaming(pass_on):
            yield from self.until()

    @contextmanager
    def streaming(self, sink: Sink) -> Iterator[None]:
        """What is read meanwhile goes straight to the sink, and is never pending."""
        before, self._sink = self._sink, sink
        yield
        self._sink = before

    @contextmanager
    def fenced(self, markers: Container[str]) -> Iterator[None]:
        """Meanwhile these markers look like END."""
        before, self._fence = self._fence, markers
        yield
        self._fence = before

    def position(self) -> int:
        """Valid until the pending text is accepted or given back."""
        return len(self._pending)

    def since(self, position: int) -> str:
        return "".join(self._pending[position:])

    def is_blank(self) -> bool:
        """Whether nothing but whitespace is pending."""
        return not self.since(0).strip(WHITESPACE)

    def accept(self) -> None:
        self._pending.clear()

    def give_back(self) -> None:
        self.output.add_content(self.since(0))
        self._pending.clear()

    def open_call(self, name: str) -> None:
        self.accept()
        self.output.open_call(name)
