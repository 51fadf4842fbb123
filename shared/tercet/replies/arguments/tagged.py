"""Reads arguments that are each between tags, as in `<parameter=city>Oslo</parameter>`.

Nothing in such a value is escaped, so it may hold the very tags that would end it. A closing tag ends a value only if
it pairs with no opening tag in the value, and the next argument or the call's end follows. If that never happens, the
model has left a tag out, and the value ends at the first place where it could have.
"""

import enum
import html
import re
from collections.abc import Sequence

from tercet.replies.arguments.literals import to_json, typed
from tercet.replies.arguments.schemas import ANYTHING, Schema
from tercet.replies.markup import Alphabet, closing_pieces, leading_space, respelled, spelled, trailing_space
from tercet.replies.patterns import AT_END, GAP, Choice, Match, Maybe, Pattern, Run, any_of
from tercet.replies.reader import Reader, Sink, Step
from tercet.v1.reply_format_pb2 import TaggedArguments

_MAX_DEPTH = 32
_INDENT = Run(re.compile(r"[ \t]{0,64}"))


class _Mark(enum.Enum):
    OPENING = enum.auto()
    LINE_OPENING = enum.auto()  # where the format would put the next argument
    CLOSING = enum.auto()
    CALL_END = enum.auto()
    PARTIAL_CALL_END = enum.auto()
    REPLY_END = enum.auto()


class Tags:
    """The patterns of one format. `call_closing` and `later`, what may follow it, have been encoded."""

    def __init__(self, tags: TaggedArguments, alphabet: Alphabet, call_closing: str, later: Sequence[Pattern]) -> None:
        opening, closing, separator = map(alphabet.encode, (tags.opening, tags.closing, tags.separator))
        self.item_key, self.string_name = tags.item_key, tags.type_names.get("string")
        openings, closes = [spelled(markup) for markup in respelled(opening)], spelled(closing)
        joined = [(Maybe((*spelled(separator), GAP)), *one) for one in openings]
        self.opening, self.padding = any_of(joined), any_of([(space,) for space in [trailing_space(opening)] if space])
        self.child = any_of((GAP, *one) for one in joined)

        space, ends = leading_space(closing), [spelled(piece) for piece in closing_pieces(call_closing)]
        closings = [(space, _INDENT, *closes), closes] if space else [closes]
        self.closing = any_of(closings)
        on_own_line = closing.startswith("\n<")  # then a grammar lets a value hold the tag anywhere else
        self.exact_closing = any_of([(space, *closes)]) if on_own_line else self.closing
        self.call_end = any_of([*ends, *later])
        whole_ends = [spelled(call_closing), *((*end, GAP, AT_END) for end in ends)] if ends else []
        line = ("\n", _INDENT) if "\n" in leading_space(opening) + closing + separator else ()
        self.marks = Choice(
            [
                *((one, _Mark.CLOSING) for one in closings),
                *(((*line, *one), _Mark.LINE_OPENING) for one in openings),
                *((one, _Mark.OPENING) for one in openings),
                *(((*before, *one), _Mark.CALL_END) for one in whole_ends for before in (line, ())),
            ]
        )
        self.after_closing = Choice(
            [
                *(((GAP, *one), _Mark.OPENING) for one in joined),
                *(((GAP, *one), _Mark.CALL_END) for one in whole_ends or later),
                *(((GAP, *one), _Mark.PARTIAL_CALL_END) for one in (*ends, *later)),
                ((GAP, AT_END), _Mark.REPLY_END),
            ]
        )
        verbatim = [alphabet.encode(markup) for markup in (tags.verbatim.opening, tags.verbatim.closing)]
        self.verbatim_opening = any_of([(verbatim[0],)] if all(verbatim) else [])
        self.verbatim_closing = any_of([(verbatim[1], GAP, *closes)] if all(verbatim) else [])


class TaggedReader:
    """For the calls of one reply. With `exact`, a value ends at its first closing tag."""

    def __init__(self, reader: Reader, tags: Tags, *, exact: bool) -> None:
        self._reader, self._tags, self._exact = reader, tags, exact
        self._has_looked_to_the_end = False  # looking again for each later value would take quadratic time
        self._arguments = Schema()
        self._seen: set[str] = set()
        self._is_wrapped = True

    def read(self, sink: Sink, schema: Schema, *, is_wrapped: bool) -> Step[bool]:
        """Says whether the call ended. If not, its object stays open, so that it cannot pass for a whole one."""
        reader = self._reader
        self._arguments, self._seen, self._is_wrapped = schema, set(), is_wrapped
        reader.in_arguments = True
        count = yield from self._read_members(sink, schema, 0, is_array=False)
        reader.in_arguments = False
        if count is None:
            return False
        ends = (yield from reader.find(self._tags.call_end)) or (
            is_wrapped and not (yield from reader.peek()) and not reader.is_cut
        )
        sink("" if not ends else "}" if count else "{}")
        return bool(ends)

    def _read_members(self, sink: Sink, schema: Schema, depth: int, *, is_array: bool) -> Step[int | None]:
        """All but the closing bracket. Gives their number, or None if one was cut off."""
        reader, count = self._reader, 0
        while (yield from reader.look()) and (found := (yield from reader.take(self._tags.opening))):
            key = _key(found, schema)
            sink(", " if count else "[" if is_array else "{")
            sink("" if is_array else f"{reader.quote(key)}: ")
            self._seen.add(key)
            place = schema.item(count) if is_array else schema.member(key)
            if not (yield from self._read_value(sink, place, found, depth)):
                return None
            count += 1
        return count

    def _read_value(self, sink: Sink, schema: Schema, opening: Match[None], depth: int) -> Step[bool]:
        reader, tags, types = self._reader, self._tags, schema.types
        may_nest = tags.item_key and depth < _MAX_DEPTH and types != {"string"}
        if may_nest and (child := (yield from reader.find(tags.child))):
            is_array = child.groups["key"] == tags.item_key and ("array" in types or "object" not in types)
            if (yield from self._read_members(sink, schema, depth + 1, is_array=is_array)) is None:
                return False
            if closed := bool((yield from reader.take(tags.closing))):
                sink("]" if is_array else "}")
            return closed

        yield from reader.take(tags.padding)
        is_verbatim = bool((yield from reader.take(tags.verbatim_opening)))
        stated = opening.groups.get("type")
        if is_verbatim or (stated is not None and stated == tags.string_name):
            is_string = "string" in types or not types
        else:
            is_string = stated is None and (types == {"string"} or not (schema.is_declared or depth))
        parts: list[str] = []
        sink('"' if is_string else "")
        add = (lambda text: sink(reader.quote(text)[1:-1])) if is_string else parts.append
        if is_verbatim:
            yield from reader.until(tags.verbatim_closing, add)
            ended = bool((yield from reader.take(tags.verbatim_closing)))
        elif (self._exact and "string" in types) or tags.item_key:
            ended = yield from self._read_to_closing(add, opening.groups["key"])
        else:
            ended = yield from self._read_loosely(add)
        if ended:
            sink('"' if is_string else self._convert(reader.alphabet.decode("".join(parts)), schema, stated))
        return ended

    def _convert(self, text: str, schema: Schema, stated: str | None) -> str:
        if self._tags.item_key and not text and "string" not in schema.types and schema.types & {"array", "object"}:
            return "[]" if "array" in schema.types else "{}"
        is_literal = stated is not None and stated != self._tags.string_name
        inside = ANYTHING if self._exact else schema
        return (to_json(text, inside) if is_literal else None) or typed(text, schema, inside)

    def _read_to_closing(self, sink: Sink, key: str) -> Step[bool]:
        while found := (
            yield from self._reader.until(self._tags.exact_closing if self._exact else self._tags.closing, sink)
        ):
            self._reader.skip(found.text)
            if found.groups.get("key", key) == key:
                return True
            sink(found.text)
        return False

    def _read_loosely(self, sink: Sink) -> Step[bool]:
        reader, tags = self._reader, self._tags
        held: list[str] = []  # all since the first place where the value could have ended
        closing = ""  # the tag at that place, if it has one
        num_open, may_be_outside = 0, False

        def add(text: str) -> None:
            (held.append if held else sink)(text)

        while found := (yield from reader.until(tags.marks, add)):
            if found.meaning is _Mark.CLOSING:
                after = yield from reader.find(tags.after_closing, len(found.text))
                if after and not num_open and self._settles(after.meaning):
                    sink("".join(held))
                    reader.skip(found.text)
                    return True
                could_end = after is not None
                # Once the value has probably ended, a stray tag is in a later value, and pairs with nothing here.
                num_open -= bool(num_open and (could_end or not may_be_outside))
                may_be_outside |= after is not None and (after.meaning is not _Mark.OPENING or self._is_due(after))
            elif found.meaning is _Mark.CALL_END:
                could_end = True
            else:
                num_open += 1
                could_end = found.meaning is _Mark.LINE_OPENING and self._is_due(found)
            if could_end and not held:
                closing = found.text if found.meaning is _Mark.CLOSING else ""
                if self._has_looked_to_the_end:
                    reader.skip(closing)
                    return True
                held.append("")
            reader.skip(found.text)
            add(found.text)
        if not held or reader.is_cut:
            return False
        self._has_looked_to_the_end = True
        reader.unread("".join(held).removeprefix(closing))
        return True

    def _settles(self, after: _Mark) -> bool:
        """A call that opened without its wrapper is not expected to close it."""
        return after in (_Mark.OPENING, _Mark.CALL_END) or (after is _Mark.PARTIAL_CALL_END and not self._is_wrapped)

    def _is_due(self, opening: Match[_Mark]) -> bool:
        key = _key(opening, self._arguments)
        return key not in self._seen and self._arguments.member(key).is_declared


def _key(opening: Match[None] | Match[_Mark], schema: Schema) -> str:
    """Models add quotes and spaces, and some templates escape what an attribute cannot hold."""
    written = opening.groups.get("key", "")
    bare = written.strip(" \t\"'")
    return next((key for key in (written, bare, html.unescape(bare)) if schema.member(key).is_declared), bare)
