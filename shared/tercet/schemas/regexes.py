"""The patterns of schemas, which come from JavaScript, Python and Rust, in Rust's syntax with lookarounds added."""

import re
from collections.abc import Iterator

_ESCAPE = r"\\(?:[pPux]\{[^}]*\}|u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|u\w{4}|x\w\w|c[A-Za-z]|k<\w+>|[1-9][0-9]*|.)"
# A `]` that comes first is a member in Python and Rust. In JavaScript it ends the class, as in `[^]`.
_CLASS = r"\[\^?(?:\](?=[^\[\]]*\]))?(?:\[:\^?[a-z]+:\]|\\.|[^\]\\])*\]"
_INNER = r"(?:\\.|[^\[\]\\])"
_NESTED_CLASS = rf"\[(?:{_INNER}*\[(?!:){_INNER}+\])+\]"  # only Rust has these, as in `[a-z&&[^aeiou]]`
_GROUP = r"\(\?P=\w+\)|\(\?[a-zA-Z-]+\)|\((?:\?(?:<?[=!]|P?<\w+>|[a-zA-Z-]*:))?"
_REPEAT = r"(?:[*+?]|\{(?:[0-9]+,?[0-9]*|,[0-9]+)\})\??"
_TOKEN = re.compile(f"{_ESCAPE}|{_NESTED_CLASS}|{_CLASS}|{_GROUP}|{_REPEAT}|.", re.DOTALL)
_MEMBER = re.compile(rf"{_ESCAPE}|\[:\^?[a-z]+:\]|.", re.DOTALL)
_IS_REPEAT, _IS_SET = re.compile(_REPEAT).fullmatch, re.compile(r"\\[dDwWsSpP]|\[:").match
_LOOKAROUNDS = ("(?=", "(?!", "(?<=", "(?<!")
_SPELLINGS = {r"\Z": r"\z", r"\0": r"\x00", r"\<": "<", r"\>": ">", "{": r"\{", "}": r"\}", "]": r"\]"}
_CLASSES = {"[^]": r"[\s\S]", "[]": r"[^\s\S]"}
_POSIX = {
    "alpha": "A-Za-z",
    "digit": "0-9",
    "alnum": "A-Za-z0-9",
    "upper": "A-Z",
    "lower": "a-z",
    "word": "A-Za-z0-9_",
    "xdigit": "0-9A-Fa-f",
    "space": r"\t-\r ",
    "blank": r"\t ",
    "punct": r"!-/:-@\[-`{-\~",
    "print": r" -\~",
}
_ASCII = {r"\d": "0-9", r"\w": "A-Za-z0-9_", r"\D": "\\x00-/:-\U0010ffff", r"\W": "\\x00-/:-@\\[-\\^`{-\U0010ffff"}
_ANYTHING = r"[\s\S]*"


def portable(pattern: str) -> str:
    tokens = (f"[{token}]" if token in _ASCII else token for token in _TOKEN.findall(pattern))
    return "".join(_class(token) if token[0] == "[" else _atom(token) for token in tokens)


def written_out(pattern: str) -> int:
    """Its size once each repetition that must happen is written out, as the `regex` package does."""
    sizes = [[0]]
    for token in _TOKEN.findall(pattern):
        if _opens(token):
            sizes.append([0])
        elif token == ")" and len(sizes) > 1:
            sizes[-2].append(sum(sizes.pop()))
        elif least := re.match(r"\{([0-9]+)", token):
            sizes[-1][-1] *= max(int(least[1]), 1)
        else:
            sizes[-1].append(1)
    return sum(map(sum, sizes))


def for_python(pattern: str) -> str:
    """A portable pattern, for version 1 of the `regex` package."""
    ends = {r"\z": r"\Z", "$": "$" if re.search(r"\(\?[a-z]*m", pattern) else r"\Z"}
    spelled = "".join(ends.get(token) or re.sub(r"^\\k<", r"\\g<", token) for token in _TOKEN.findall(pattern))
    return re.sub(r"\\(?:[ux]\{([0-9a-fA-F]+)\}|.)", lambda one: rf"\U{one[1]:0>8}" if one[1] else one[0], spelled)


def _atom(token: str) -> str:
    if re.fullmatch(r"\\u[dD][89a-fA-F][0-9a-fA-F]{2}(\\u[0-9a-fA-F]{4})?", token):
        return bytes.fromhex(token.replace("\\u", "")).decode("utf-16-be", "replace")
    if re.fullmatch(r"\\c[A-Za-z]", token):
        return rf"\x{ord(token[2]) % 32:02x}"
    return "{0" + token[1:] if token.startswith("{,") else _SPELLINGS.get(token, token)


def _class(token: str) -> str:
    """Rust gives `[`, `&&`, `~~` and `--` meanings inside a class, and takes a dash beside `\\w` for a range."""
    if token in _CLASSES or len(token) == 1 or re.fullmatch(_NESTED_CLASS, token):
        return _CLASSES.get(token, token)
    opening = "[^" if token.startswith("[^") else "["
    members, written = _MEMBER.findall(token[len(opening) : -1]), []
    range_end = -1
    for place, member in enumerate(members):
        around = members[place - 1 : place + 2 : 2] if place > range_end + 1 else []
        if member == "-" and len(around) == 2 and not any(map(_IS_SET, around)):
            range_end = place + 1
            written.append(member)
        elif _IS_SET(member):
            written.append(_POSIX.get(member[2:-2]) or _ASCII.get(member, member))
        else:
            written.append("\\" + member if member in "[&~-" else r"\x08" if member == r"\b" else _atom(member))
    return opening + "".join(written) + "]"


def _opens(token: str) -> bool:
    return token[0] == "(" and token[-1] != ")"


def _items(pattern: str) -> Iterator[list[str]]:
    """The tokens at the top level one by one, and those of each group together."""
    item, depth = [], 0
    for token in _TOKEN.findall(pattern):
        item.append(token)
        depth += _opens(token) - (token == ")")
        if depth <= 0:
            yield item
            item, depth = [], 0
    if item:
        yield item


def regular_parts(pattern: str) -> list[str]:
    """Patterns with no assertions or back references. A text that matches `pattern` matches every one of them."""
    parts, items = [_loosened(pattern)], list(_items(pattern))
    if items[:1] == [["^"]] and ["|"] not in items:
        for item in items[1:]:
            if item[0] not in _LOOKAROUNDS:
                break
            if item[0] == "(?=":
                parts.append(f"^(?:{_loosened(''.join(item[1:-1]))})")
    return parts


def _loosened(pattern: str) -> str:
    kept: list[str] = []
    hidden_depth, was_dropped = 0, False
    for token in _TOKEN.findall(pattern):
        if hidden_depth or token in _LOOKAROUNDS:
            hidden_depth += _opens(token) - (token == ")")
        elif re.match(r"\\[1-9k]|\(\?P=", token):
            kept.append(f"(?:{_ANYTHING})")
        elif token not in (r"\b", r"\B") and not (was_dropped and _IS_REPEAT(token)):
            kept.append(token)
            was_dropped = False
            continue
        was_dropped = not re.match(r"\\[1-9k]|\(\?P=", token)
    return "".join(kept)


def as_whole_match(pattern: str) -> str:
    """A schema's pattern may match anywhere in a text. This matches the whole of the same texts, with no anchors."""
    items = ["".join(item) for item in _items(pattern)]
    flags = items.pop(0) if items and re.fullmatch(r"\(\?[a-zA-Z-]+\)", items[0]) else ""
    options: list[list[str]] = [[]]
    for item in items:
        options.append([]) if item == "|" else options[-1].append(item)
    for option in options:
        option[:1] = [] if option[:1] in (["^"], [r"\A"]) else [_ANYTHING, *option[:1]]
        option[-1:] = [] if option[-1:] in (["$"], [r"\z"]) else [*option[-1:], _ANYTHING]
    return flags + "|".join(map("".join, options))
