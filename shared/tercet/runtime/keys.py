"""What may serve as an API key or a token. No message quotes the text, which could be a real one."""

import re
from typing import Any

from tercet.runtime.argument_types import is_json_list, word_list

_SHORTEST_PIECE = 8
_UNEXPANDED = re.compile(r"^\$[A-Za-z_]\w*$|\$[A-Z][A-Z_]{2,}$|\$\{|\$\(|\{\{|^%\w+%$|^\{[\w.-]*\}$|<[\w.-]*>$")
_REFERENCE = re.compile(r"(\w*API_)?(KEY|TOKEN)|(\$\d|\$[A-Z]\w*)+|(os\.environ/|env:|file:|/(var/)?run/secrets/).+")
"""A variable that has lost its `$`, or another program's way to say where a key is kept."""
_PLACEHOLDER = re.compile(
    r"(sk-)?(none|null|nil|undefined|true|false|todo|tbd|fixme|redacted|placeholder|x{3,}|[^a-z\d]+"
    r"|(replace|change)[-_]?(me|this|it)([-_]?\d+)?|(your|insert|put)[-_][a-z_-]*(key|token|secret)([-_]here)?)",
    re.IGNORECASE,
)


def check_key(text: str) -> None:
    """Raises `ValueError` for what an example, a template or a shell left in a key's place. Anyone could guess it."""
    if not text:
        raise ValueError("a key cannot be empty")
    if _UNEXPANDED.search(text) or _REFERENCE.fullmatch(text):
        raise ValueError("a key looks like a variable or a blank that was never filled in; give the key itself")
    if _PLACEHOLDER.fullmatch(text):
        raise ValueError("a key is a placeholder that anyone could guess; make one with `openssl rand -hex 24`")
    if not re.fullmatch(r"[!-~]+", text):
        raise ValueError("a key is visible ASCII, with no spaces")
    if text[0] == text[-1] and text[0] in "'\"":
        raise ValueError("a key has quotes around it, which would be part of it; take them away")


def clean_key(text: str) -> str:
    """Of a flag or a variable. One that was read from a file ends in a line break, which no client can send."""
    check_key(key := text.strip())
    if key.lower().startswith("sha256:"):
        raise ValueError("only the tenants file takes a key's hash; give the key itself")
    return key


def key_list(value: Any) -> Any:
    """A variable's text, or a flag's words. A comma may part two keys, or belong to one."""
    if not isinstance(value, str | list):
        return value
    keys, as_json = word_list(value), """give a JSON list, as in '["KEY", "KEY"]'"""
    if value != [] and not keys:
        raise ValueError("it holds no key")
    if keys and str(keys[0]).startswith("[") and str(keys[-1]).strip().endswith("]"):
        raise ValueError(f"it is in brackets but is not JSON, as when a shell has taken its quotes; {as_json}")
    if isinstance(value, str) and not is_json_list(value) and "," in value and min(map(len, keys)) < _SHORTEST_PIECE:
        raise ValueError(f"commas part its keys, and one has fewer than {_SHORTEST_PIECE} characters; {as_json}")
    return keys
