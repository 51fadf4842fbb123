"""Reads one call, from its opening to the end of its closing markup."""

import enum
import html
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tercet.replies.arguments.literals import LiteralReader, parses, to_json
from tercet.replies.arguments.schemas import ANYTHING, Schema
from tercet.replies.arguments.strings import AFTER_KEYWORD, AFTER_KEYWORD_IN_LIST, QUOTES, read_text
from tercet.replies.arguments.tagged import TaggedReader
from tercet.replies.patterns import Match
from tercet.replies.reader import Reader, Step
from tercet.replies.spellings import Opening, Spelling, Spellings
from tercet.schemas.validation import validator_for

_WORD = re.compile(r"\w*")
_DECORATED = re.compile(r"(?:(?:functions?|tools?|default_api)[.:])?(.*?)(?::\d+)?", re.DOTALL)


class Outcome(enum.Enum):
    WHOLE = enum.auto()
    UNFINISHED = enum.auto()  # it has been reported, but its arguments were cut off
    UNDECLARED = enum.auto()  # it has been given back as content
    NO_CALL = enum.auto()  # what was read is pending


class Tools:
    """The functions that a request declares."""

    def __init__(self, functions: Sequence[Mapping[str, Any]], enforced: Mapping[str, str]) -> None:
        self._functions, self.enforced = {function["name"]: function for function in functions}, enforced
        self._schemas: dict[str, Schema] = {}

    def resolve(self, written: str) -> str | None:
        """The declared name that a model means by `functions.f:0`, say."""
        bare = written.strip(" \t\"'")
        plain = found[1] if (found := _DECORATED.fullmatch(bare)) else bare
        candidates = (written, bare, bare.removeprefix("functions."), plain, html.unescape(plain))
        return next((name for name in candidates if name in self._functions), None)

    def accepts(self, name: str | None, arguments: str) -> bool:
        schema = self.enforced.get(name or "")
        return parses(arguments) and not (schema and validator_for(schema).fault(arguments))

    def schema(self, name: str | None) -> Schema:
        if name is None:
            return ANYTHING
        if name not in self._schemas:
            self._schemas[name] = Schema(self._functions[name].get("parameters"))
        return self._schemas[name]


class _Call:
    """Its arguments are held until it is known to be a call, and streamed from then on."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self.name: str | None = None  # only a declared one
        self.is_named = self.has_arguments = self.is_reported = False
        self.held: list[str] = []

    def add(self, text: str) -> None:
        (self._reader.output.add_arguments if self.is_reported else self.held.append)(text)

    def report(self) -> None:
        if self.name is not None and not self.is_reported:
            self.is_reported = True
            self._reader.output.open_call(self.name)
            self.add("".join(self.held))


class CallReader:
    """For the calls of one reply."""

    def __init__(self, reader: Reader, spellings: Spellings, tools: Tools, *, exact: bool) -> None:
        self._reader, self._spellings, self._tools, self._exact = reader, spellings, tools, exact
        self._tagged: dict[tuple[Spelling, bool], TaggedReader] = {}
        self._is_held = False  # whether a grammar holds the call that is being read
        self._unclosed: set[str] = set()  # the closings that lists and fences around calls still need

    def read(self, found: Match[Opening]) -> Step[Outcome]:
        """`found` is next. Whitespace after the call stays pending."""
        reader, call = self._reader, _Call(self._reader)
        self._is_held = self._exact and found.meaning.is_exact
        if self._is_held or self._tools.enforced:  # one that no grammar has seen open counts only if it is valid
            found = found._replace(meaning=found.meaning._replace(is_sure=self._is_held))
        reader.skip(found.text)
        self._unclosed |= {closing for opening, closing in (("[", "]"), ("```", "```")) if opening in found.text}
        if found.meaning.in_envelope:
            is_whole = yield from self._read_envelope(call, found.meaning)
        else:
            is_whole = yield from self._read_named(call, found)
        if is_whole and not call.is_reported and self._tools.accepts(call.name, "".join(call.held)):
            call.report()
        if call.is_reported:
            reader.accept()
            yield from self._read_closings(found.meaning.spelling, reader.accept)
            return Outcome.WHOLE if is_whole else Outcome.UNFINISHED
        if not is_whole:
            return Outcome.NO_CALL
        reader.give_back()
        yield from self._read_closings(found.meaning.spelling, reader.give_back)
        return Outcome.UNDECLARED

    def _read_closings(self, spelling: Spelling, settle: Callable[[], None]) -> Step[None]:
        """Any may be missing. Punctuation counts once, since the text that follows may begin with it."""
        reader, spellings = self._reader, self._spellings
        due = {*spelling.closings, *self._unclosed, "}", ",", ";"}
        while (yield from reader.look()) and not (yield from reader.find(spellings.anywhere)):
            if not (yield from reader.take(spellings.closing_tags)):
                if not (found := (yield from reader.find(spellings.closing_text))) or found.meaning not in due:
                    return
                reader.skip(found.text)
                due.remove(found.meaning)
                self._unclosed.discard(found.meaning)
            settle()

    def _read_named(self, call: _Call, found: Match[Opening]) -> Step[bool]:
        """The name was in the opening."""
        reader, (spelling, _, is_marked, is_sure, _) = self._reader, found.meaning
        call.name = self._tools.resolve(found.groups.get("name", ""))
        if call.name is None and not is_marked:
            return False
        if is_sure:
            call.report()
        schema, ahead = self._tools.schema(call.name), (yield from reader.look())
        if spelling.tags and ahead not in ("{", "(", ""):
            if (key := (spelling, self._is_held)) not in self._tagged:
                self._tagged[key] = TaggedReader(reader, spelling.tags, exact=key[1])
            return (yield from self._tagged[key].read(call.add, schema, is_wrapped=is_sure))
        if ahead in ("{", "(", *QUOTES):
            return (yield from self._read_arguments(call, spelling))
        if not ahead and (reader.is_cut or not is_sure):
            return False
        spellings = self._spellings
        if ahead and not (
            (yield from reader.find(spellings.closing_tags)) or (yield from reader.find(spellings.anywhere))
        ):
            return False
        call.add("{}")
        return True

    def _read_arguments(self, call: _Call, spelling: Spelling) -> Step[bool]:
        """An object, or what models write in its place: nothing, or the object inside a string."""
        reader, sink = self._reader, call.add
        has_right_types = self._is_held and call.name in self._tools.enforced
        schema = ANYTHING if has_right_types else self._tools.schema(call.name)
        if (ahead := (yield from reader.look())) in ("{", "("):
            after = AFTER_KEYWORD_IN_LIST if spelling.is_listed else AFTER_KEYWORD
            literal = LiteralReader(reader, sink, delimiter=spelling.delimiter, after_keyword=after)
            return (yield from literal.read_arguments(schema))
        if ahead in QUOTES:
            if (text := (yield from read_text(reader))) is not None:
                sink(to_json(text, schema) or text.strip() or "{}")
            return text is not None
        parts: list[str] = []
        yield from LiteralReader(reader, parts.append).read(ANYTHING)
        if is_empty := "".join(parts) in ("null", "[]"):
            sink("{}")
        return is_empty

    def _read_envelope(self, call: _Call, opening: Opening) -> Step[bool]:
        """From after the brace. Its keys may come in any order, and OpenAI's `function` object may be among them."""
        reader, keys, depth = self._reader, opening.spelling.envelope, 1
        inline: list[str] = []  # arguments that the model has put beside the name
        while depth:
            if call.is_reported:
                reader.accept()
            key = (
                (yield from read_text(reader))
                if (yield from reader.look()) in QUOTES
                else (yield from reader.run(_WORD))
            )
            if not key or not (yield from reader.expect(":")):
                break
            is_object, schema = (yield from reader.look()) == "{", self._tools.schema(call.name)
            if is_object and not call.is_named and self._is_name(key, opening):
                call.name, call.is_named = self._tools.resolve(key), True
                if not (yield from self._read_enclosed(call, opening)):
                    return False
            elif is_object and key == "function" and depth == 1:
                reader.skip("{")
                depth += 1
                continue
            elif key in keys.name_keys and not call.is_named:
                if (name := (yield from read_text(reader))) is None:
                    return False
                call.name, call.is_named = self._tools.resolve(name), True
                if call.name is None and not opening.is_marked:
                    return False
                held = "".join(call.held)  # only now can their types be known
                call.held = [to_json(held, self._tools.schema(call.name)) or held]
            elif key in keys.argument_keys and not call.has_arguments and not inline:
                if not (yield from self._read_enclosed(call, opening)):
                    return False
            elif opening.is_marked and not call.has_arguments and key != "id" and schema.member(key).is_declared:
                inline.append(f"{', ' if inline else ''}{reader.quote(key)}: ")
                if not (yield from LiteralReader(reader, inline.append).read(schema.member(key))):
                    return False
            elif key not in keys.other_keys or not (
                yield from LiteralReader(reader, list[str]().append).read(ANYTHING)
            ):
                break
            while depth and (yield from reader.expect("}")):
                depth -= 1
            if depth and (yield from reader.expect(",")):
                depth -= yield from reader.expect("}")
        if call.is_named and not call.has_arguments and not depth and (opening.is_sure or inline):
            call.add("{" + "".join(inline) + "}")
            return True
        if call.is_reported and depth:
            reader.unread(reader.pending().lstrip("} \n"))  # what follows the arguments is no part of the call
        return call.is_named and call.has_arguments and (opening.is_sure or not depth)

    def _is_name(self, key: str, opening: Opening) -> bool:
        """As in `{"get_weather": {...}}`."""
        keys = opening.spelling.envelope
        if keys.name_is_key:
            return opening.is_marked or self._tools.resolve(key) is not None
        is_known = key in keys.argument_keys or key in keys.name_keys
        return opening.is_marked and not is_known and self._tools.resolve(key) is not None

    def _read_enclosed(self, call: _Call, opening: Opening) -> Step[bool]:
        """A name alone proves little, so a call is reported only once its arguments begin."""
        call.has_arguments = True
        if opening.is_sure and (yield from self._reader.look()) == "{":
            call.report()
        is_whole = yield from self._read_arguments(call, opening.spelling)
        if is_whole and opening.is_sure:
            call.report()
        if call.is_reported:
            self._reader.accept()
        return is_whole
