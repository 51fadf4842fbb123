"""The ways in which a call may open and close, from the one way that its format describes."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tercet.replies import markup
from tercet.replies.arguments.tagged import Tags
from tercet.replies.markup import TAG, TOKENS, Alphabet, is_tag, spelled
from tercet.replies.patterns import GAP, Ahead, Choice, Maybe, Past, Pattern, Run, any_of
from tercet.replies.writer import PLACEHOLDER, preamble_of
from tercet.v1 import reply_format_pb2 as pb

_OBJECT = re.compile(r'\{\s*"')
_FENCE = Maybe(("```", Run(re.compile(r"\w{0,16}")), GAP))
_LIST = Maybe(("[", GAP))
# Some templates show the model doubled braces by mistake, and it copies them.
_ENVELOPE: Pattern = (_FENCE, _LIST, "{", GAP, Maybe(("{", GAP)), Ahead(re.compile(r"""["'\w]""")))


class Envelope(NamedTuple):
    """The keys of a JSON object that holds both a call's name and its arguments."""

    name_keys: frozenset[str] = frozenset({"name", "tool_name", "function", "tool", "recipient_name"})
    argument_keys: frozenset[str] = frozenset({"arguments", "parameters", "args", "params", "input"})
    other_keys: frozenset[str] = frozenset({"id", "type", "tool_call_id", "call_id", "index"})
    name_is_key: bool = False


class Opening(NamedTuple):
    """What a call's opening says about the call."""

    spelling: "Spelling"
    in_envelope: bool
    is_marked: bool  # it has a tag, so it is no ordinary answer
    is_sure: bool  # it lacks nothing that would tell it from text. Otherwise only a whole call counts
    is_exact: bool = False  # it is the one that a grammar holds calls to


Openings = list[tuple[Pattern, Opening]]


class Spelling:
    """One `CallFormat`. Its opening is a lead of tags that models may leave out, and then a core with the name."""

    def __init__(self, described: pb.CallFormat, reply_format: pb.ReplyFormat, alphabet: Alphabet) -> None:
        encode = alphabet.encode
        opening, closing = encode(described.opening), encode(described.closing)
        before = encode(preamble_of(reply_format).closing)
        section = ("" if TAG.search(before) else before) + encode(described.section_opening)
        self._is_first = described == reply_format.calls[0]
        self.is_python = described.syntax == pb.ARGUMENT_SYNTAX_PYTHON
        self.is_listed = section.rstrip().endswith("[")
        self.delimiter, self.envelope = encode(described.string_delimiter), Envelope()

        name_at = max(opening.rfind("{name}"), 0)
        if brace := _OBJECT.search(opening, 0, name_at + 1) if described.syntax == pb.ARGUMENT_SYNTAX_JSON else None:
            lead, cores = opening[: brace.start()], [_ENVELOPE]
            self.envelope = _envelope(opening[brace.start() :] + "\0" + closing)
            closing = PLACEHOLDER.sub("", closing).split("}", len(_OBJECT.findall(opening)))[-1]
        else:
            core_at = max((tag.end() for tag in TAG.finditer(opening) if tag.end() <= name_at), default=0)
            lead = opening[:core_at]
            cores = [core for one in markup.respelled(opening[core_at:]) for core in _cores(one, described, alphabet)]

        after = [closing, encode(described.separator), encode(described.section_closing)]
        self.closings = list(dict.fromkeys(piece for text in after for piece in markup.closing_pieces(text)))
        self.anywhere: Openings = []
        self.at_start: Openings = []
        self.after_call: Openings = []
        self._add_exact(section, lead, cores[0], bool(brace), markup.leading_space(section + opening))
        if section and not TAG.search(section) and not (described.section_opening + lead):  # it only closes a text
            self.at_start.append((cores[0], Opening(self, bool(brace), False, True, self._is_first)))
        self._add_loose(markup.pieces(section + lead), markup.pieces(lead), cores, bool(brace))
        self.tags = None
        if described.syntax == pb.ARGUMENT_SYNTAX_TAGGED:
            ends = [*self.closings, *markup.closing_pieces(encode(reply_format.ending))]
            later = [spelled(piece) for piece in ends if is_tag(piece)] + [pattern for pattern, _ in self.anywhere]
            self.tags = Tags(described.tagged, alphabet, closing, later)

    def _add_exact(self, section: str, lead: str, core: Pattern, in_envelope: bool, space: str) -> None:
        pieces, whole = markup.pieces(section + lead), (*_then(section + lead), *core)
        is_marked = _marks(pieces) or (not pieces and _starts_with_tag(core))
        opening = Opening(self, in_envelope, is_marked, is_marked or not self.is_python, self._is_first)
        if is_marked and isinstance(whole[0], str):
            # The whitespace that the format puts between text and calls is not part of the text.
            self.anywhere += [((space, *whole), opening)] * bool(space) + [(whole, opening)]
        self.at_start.append((whole, opening))
        self.after_call.append(((*_then(lead), *core), opening))

    def _add_loose(self, pieces: list[str], own: list[str], cores: list[Pattern], in_envelope: bool) -> None:
        is_wrapped = any(map(is_tag, pieces))
        for position, piece in enumerate(pieces):
            if is_tag(piece) or (position == 0 and _marks(pieces) and not PLACEHOLDER.search(piece)):
                lead = (*_then(piece), *_any_of_in_turn(pieces[position + 1 :]))
                self.anywhere += [((*lead, *core), Opening(self, in_envelope, True, True)) for core in cores]
                self.anywhere.append(((*lead, *_ENVELOPE), Opening(self, True, True, in_envelope)))
        for core in cores:
            if _starts_with_tag(core):
                self.anywhere.append((core, Opening(self, False, True, not is_wrapped)))
            bare = Opening(self, in_envelope, False, False)
            self.after_call.append(((*_any_of_in_turn(pieces), *core), bare._replace(is_sure=not own)))
            if in_envelope or (self.is_python and self.is_listed):
                self.at_start.append(((_FENCE, "[", GAP, *core) if self.is_python else core, bare))
            elif not pieces:
                self.at_start.append((core, bare._replace(is_sure=not self.is_python)))
        self.at_start += [((_FENCE, *pattern), opening) for pattern, opening in self.anywhere]


class Spellings:
    """All of a format's spellings, by where in a reply they count."""

    def __init__(self, reply_format: pb.ReplyFormat, alphabet: Alphabet) -> None:
        spellings = [Spelling(one, reply_format, alphabet) for one in reply_format.calls]
        anywhere = [option for one in spellings for option in one.anywhere]
        at_start = anywhere + [option for one in spellings for option in one.at_start]
        self.anywhere, self.at_start = Choice(anywhere), Choice(at_start)
        after_call = [option for one in spellings for option in one.after_call]
        self.after_call = Choice(
            [option for option in after_call if option[1].is_exact] + anywhere + after_call + at_start
        )
        self.exact_at_start = Choice(option for option in at_start if option[1].is_exact)
        closings = [piece for one in spellings for piece in one.closings]
        self.closing_tags = any_of(spelled(piece) for piece in closings if is_tag(piece))
        self.closing_text = Choice(
            (spelled(piece), piece) for piece in (*closings, "```", "]", "}", ",", ";") if not is_tag(piece)
        )


def _cores(core: str, described: pb.CallFormat, alphabet: Alphabet) -> Iterator[Pattern]:
    """From the tag with the name to where the arguments begin."""
    core = core.replace("functions.{name}", "{name}")  # every name may have that prefix
    first = "{("
    if described.syntax == pb.ARGUMENT_SYNTAX_TAGGED:
        first += "".join(alphabet.encode(text).strip()[:1] for text in (described.tagged.opening, described.closing))
    arguments = (GAP, Ahead(re.compile(rf"[{re.escape(first)}<{TOKENS}]|\Z")))
    named = (GAP, Ahead(re.compile(r"\(" if described.syntax == pb.ARGUMENT_SYNTAX_PYTHON else r"\{")))
    head, name, tail = core.rpartition("{name}")
    last = markup.pieces(core)[-1:]
    if last and is_tag(last[0]) and tail.rstrip().endswith(last[0]) and not PLACEHOLDER.search(last[0]):
        # Between the name and the last tag come ids, numbers and content types, which vary.
        is_quoted = tail.startswith('"')
        yield (*spelled(head + name + '"' * is_quoted), Past(last[0], "{\n"))
    elif tail.strip() or described.syntax == pb.ARGUMENT_SYNTAX_TAGGED:
        yield (*spelled(core), *(arguments if described.syntax == pb.ARGUMENT_SYNTAX_TAGGED else ()))
    if described.syntax != pb.ARGUMENT_SYNTAX_TAGGED:
        yield (*spelled(head + name), *named)
        yield (*spelled(head + name), GAP, _FENCE, *named)


def _envelope(text: str) -> Envelope:
    """`text` is the object as the format writes it, with a NUL for the arguments."""
    usual = Envelope()
    name_keys = re.findall(r'"([^"]+)"\s*:\s*"[^"]*\{name\}', text)
    argument_keys = re.findall(r'"([^"]+)"\s*:\s*\0', text)
    return Envelope(
        usual.name_keys.union(name_keys),
        usual.argument_keys.union(argument_keys),
        usual.other_keys.union(re.findall(r'"([^"]+)"\s*:', text)),
        name_is_key=not name_keys,
    )


def _marks(pieces: Sequence[str]) -> bool:
    """Whether a lead is unlike ordinary text: it has a tag, or a word such as `functools`."""
    return any(map(is_tag, pieces)) or any(len(PLACEHOLDER.sub("", piece)) > 2 for piece in pieces[:1])


def _starts_with_tag(core: Pattern) -> bool:
    return isinstance(core[0], str) and core[0].startswith("<")


def _then(text: str) -> Pattern:
    return (*pattern, GAP) if (pattern := spelled(text)) else ()


def _any_of_in_turn(pieces: Sequence[str]) -> Pattern:
    return tuple(Maybe(_then(piece)) for piece in pieces)
