"""Finds how a template writes calls, by what stands before, between and after their arguments."""

import re
from dataclasses import dataclass
from typing import Self

from tercet.v1.reply_format_pb2 import CallFormat
from tercet_render.derivation.alignment import split_repetition
from tercet_render.derivation.arguments import ONE_ARGUMENT, derive_arguments
from tercet_render.derivation.samples import CALL_STYLES, IDS, NAMES, CallStyle, Sampler, with_placeholders


@dataclass(frozen=True)
class CallSamples:
    """A turn of calls, in pieces. The names and ids in them are placeholders."""

    sampler: Sampler
    style: CallStyle
    syntax: CallFormat
    arguments: re.Pattern[str]
    head: str  # from the user's question to the first call's arguments
    gap: str | None  # between two calls' arguments; None if the template shows only one call
    tail: str

    @classmethod
    def find(cls, sampler: Sampler) -> Self | None:
        """None if the template shows no call, however it is asked."""
        if "tool_calls" not in sampler.template.source.text:
            return None
        return next(filter(None, (cls._in_style(sampler, style) for style in CALL_STYLES)), None)

    @classmethod
    def _in_style(cls, sampler: Sampler, style: CallStyle) -> Self | None:
        # Some templates write an empty answer for "", and others print None.
        shown = {
            each: sample
            for each in (style, style._replace(no_content=None))
            if "qza" in (sample := sampler.calls(each, [ONE_ARGUMENT]) or "")
        }
        if not shown:
            return None
        style, one = min(shown.items(), key=lambda item: len(item[1]))
        if NAMES[0] not in one.partition("qza")[0] and IDS[0] in one:
            style = style._replace(name_in_id=True)
            one = sampler.calls(style, [ONE_ARGUMENT]) or ""
        if NAMES[0] not in one or not (found := derive_arguments(one, lambda values: sampler.calls(style, [values]))):
            return None
        syntax, arguments = found
        two = _split(sampler.calls(style, [ONE_ARGUMENT] * 2) or "", arguments)
        if len(two) == 3:
            return cls(sampler, style, syntax, arguments, *two)
        pieces = _split(one, arguments)
        return cls(sampler, style, syntax, arguments, pieces[0], None, pieces[1]) if len(pieces) == 2 else None

    def head_with(self, *, reasoning: str = "", content: str = "") -> str:
        """As `head`, in a turn that has more than the call."""
        sample = self.sampler.calls(self.style, [ONE_ARGUMENT], reasoning=reasoning, content=content)
        return _split(sample or "", self.arguments)[0]

    def tail_before_results(self) -> str:
        return _split(self.sampler.calls(self.style._replace(answered=True), [ONE_ARGUMENT]) or "", self.arguments)[-1]

    def call_format(self, head: str, tail: str) -> CallFormat:
        """`head` and `tail` are this sample's, less all that belongs to the turn rather than to its calls."""
        result = CallFormat(single=self.gap is None)
        result.MergeFrom(self.syntax)
        if self.gap is None:
            result.opening, result.closing = head, tail
            return result
        (head, gap, tail), result.first_index = _mark_indices(head, self.gap, tail)
        found = split_repetition(head, gap, tail)
        space = found.closing[len(found.closing.rstrip()) :]
        result.section_opening, result.opening, result.closing = found.before, found.opening, found.closing.rstrip()
        result.separator, result.section_closing = space + found.separator, space + found.after
        return result


def _split(sample: str, arguments: re.Pattern[str]) -> list[str]:
    return arguments.split(with_placeholders(sample))[:: arguments.groups + 1]


def _mark_indices(head: str, gap: str, tail: str) -> tuple[tuple[str, str, str], int]:
    """A number that grows by one from call to call is the call's index. Also gives the first."""

    def mark(text: str, number: int) -> str:
        return re.sub(rf"(?<![^\W_]){number}(?![^\W_])", "{index}", text)

    for first in (0, 1):
        if mark(head, first) != head and mark(gap, first + 1) != gap:
            return (mark(head, first), mark(mark(gap, first), first + 1), mark(tail, first + 1)), first
        if mark(gap, first) != gap and mark(tail, first + 1) != tail:
            return (head, mark(gap, first), mark(tail, first + 1)), first
    return (head, gap, tail), 0
