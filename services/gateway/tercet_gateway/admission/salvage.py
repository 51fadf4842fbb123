"""What a tenants file with a mistake still takes away. It goes by the text, since the file may not be YAML at all.

Nothing here can grant anything: the results only narrow what the last good file allowed.
"""

import contextlib
import json
import re
from collections.abc import Collection
from dataclasses import replace
from datetime import datetime

from tercet_gateway.admission.keys import Key, parse_expiry
from tercet_gateway.admission.tenants_file import EVERY_MODEL, key_digest

_KEY_ENTRY_EDGE = re.compile(r"(?im)^[ \t]*-\s|[{}]|\bkeys['\"]?[ \t]*:")
_EXPIRY = re.compile(r"""(?i)(?<![^\s,'"])expir[a-z_-]{0,9}['"]?(?:[ \t]*[:=]\s*|[ \t]+)([^\n,\]]*)""")
_MODELS = re.compile(r"""(?i)(?<![^\s,{'"])(?:allowed[_-])?models?['"]?(?:[ \t]*[:=]|[ \t]+\[|\s*\n\s*-\s)""")
_LABEL = re.compile(
    r"(?<![\w.@-])([\w.@-]{1,64})['\"]?[ \t]*:(?![ \t]*(?i:true|false|yes|no)\b)"
)  # a tenant may be named `admin`


class Salvage:
    def __init__(self, content: bytes, tenants: Collection[str]) -> None:
        """`tenants` are the names that the last good file had."""
        text = content.decode(json.detect_encoding(content), "replace")
        text = re.sub(r"\r\n?", "\n", text.replace("\0", ""))
        self._text = re.sub(r"(?:^|(?<=[^!-~]|[\[,]))#[^\n]*", "", text)
        self._mentioned, self._expiries = _digests(self._text), dict[bytes, list[datetime]]()
        for entry in _KEY_ENTRY_EDGE.split(self._text):
            self._read_expiries(entry)
        labels = [label for label in _LABEL.finditer(self._text) if label[1] in tenants]
        self._sections = dict[str, str]()
        for label, end in zip(labels, [*(label.start() for label in labels), len(self._text)][1:], strict=True):
            self._sections[label[1]] = self._sections.get(label[1], "") + self._section(label, end)

    def key(self, key: Key) -> Key | None:
        """With the earliest of its expiries. None if it has left the file, or has an expiry that cannot be read."""
        if key.digest not in self._mentioned:
            return None
        return replace(key, expires=min(filter(None, [key.expires, *self._expiries.get(key.digest, ())]), default=None))

    def models(self, tenant: str, last_good: tuple[str, ...] | None) -> tuple[str, ...] | None:
        """Those that its part of the file still names, if that has a list."""
        if (section := self._sections.get(tenant)) is None:
            return None if last_good is None else ()
        if not (label := _MODELS.search(section)):
            return last_good
        words = re.findall(r"""[^\s,\[\]{}'"]+""", rest := section[label.end() :])
        if words and words[0].lower() in EVERY_MODEL and "[" not in label[0] + rest.partition(words[0])[0]:
            return last_good
        names = [word for word in words if word != "-"]
        return tuple(names if last_good is None else (name for name in last_good if _is_named(name, rest)))

    def _read_expiries(self, entry: str) -> None:
        if not (written := _EXPIRY.findall(entry)):
            return
        digests = _digests(entry)
        try:
            expiries = list(filter(None, (parse_expiry(_value(one)) for one in written)))
        except ValueError:
            self._mentioned -= digests
            return
        for digest in digests:
            self._expiries.setdefault(digest, []).extend(expiries)

    def _section(self, label: re.Match[str], end: int) -> str:
        """It ends at `end`, or at a name that is indented no further than its own: a tenant that is new."""
        before = self._text[max(0, label.start() - 80) : label.start()].rpartition("\n")[2].rstrip("'\"")
        section = self._text[label.end() : end]
        if before.strip():
            return section
        return re.split(rf"\n {{0,{len(before)}}}(?!(?i:models?|keys)\b)['\"]?[\w.@-]+['\"]?:", section, maxsplit=1)[0]


def _value(written: str) -> str:
    """After a blank value, the next field was matched in its place."""
    return "" if re.match(r"[A-Za-z_][\w.@-]*:(\s|$)", written) else written.strip(" \t'\"")


def _is_named(name: str, text: str) -> bool:
    return bool(re.search(rf"""(?<![^\s,\['"]){re.escape(name)}(?![^\s,\]}}'"])""", text))


def _digests(text: str) -> set[bytes]:
    """Of all that could be a key."""
    words = set(re.findall(r"[!-+\--~]+", text))
    words |= {word.strip("[]{}'\"") for word in words}
    words |= {part for word in words for part in re.split(r"""[][{}'"]""", word)}
    found = set()
    for word in words:
        with contextlib.suppress(ValueError):
            found.add(key_digest(word))
    return found
