"""Reads the tenants file. An error is named by its tenant and field. No message quotes a value, which may be a key."""

import contextlib
import difflib
import hashlib
import re
from collections import Counter
from collections.abc import Collection, Hashable, Mapping
from decimal import Decimal
from typing import Annotated, Any, NamedTuple

import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from tercet.runtime import yaml_errors
from tercet.runtime.keys import check_key

DEFAULT_TENANT = "default"
MAX_BYTES = 4 << 20

_NAME = r"^[\w.@-]{1,64}$"
_NULL = ("null", "~")
_NONE = (*_NULL, "none", "nil", "no", "false", "off", "-")
_MULTIPLES = {"k": 10**3, "m": 10**6, "g": 10**9}
_GUESSABLE = ("", "\n", "none", "null", "$KEY", "KEY", *(f"replace-me-{number}" for number in range(1, 5)))
_REPEATED, _TAGGED = object(), object()


class _Loader(yaml.BaseLoader):
    """Every scalar stays text, so that the key `0123` is no number. PyYAML would pass over a tag or a repeated name;
    each leaves a marker here, which only its own tenant fails on."""

    def construct_scalar(self, node: yaml.ScalarNode | yaml.MappingNode) -> Any:
        return node.value if node.tag == self.DEFAULT_SCALAR_TAG else _TAGGED

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        entries: dict[Hashable, Any] = {}
        for label, value in self.construct_pairs(node, deep):
            name = label if isinstance(label, str) else ""
            entries[name] = _REPEATED if name in entries else value
        return entries


def digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()


_GUESSABLE_DIGESTS = {digest(key.encode()) for key in _GUESSABLE}


def _key_digest(key: Any) -> bytes:
    if not isinstance(key, str):
        raise ValueError("a key must be plain text, with no tag, and no space after `sha256:`")
    if key.lower().startswith("sha256:"):
        if not re.fullmatch(r"(?i)sha256:[0-9a-f]{64}", key):
            raise ValueError("`sha256:` must be followed by 64 hexadecimal digits")
        if (raw := bytes.fromhex(key.partition(":")[2])) in _GUESSABLE_DIGESTS:
            raise ValueError("this is the hash of an empty key or a placeholder, which anyone could guess")
        return raw
    check_key(key)
    hashed = 'list it as `sha256:` and its hash, from `printf %s "$KEY" | sha256sum`'
    if "," in key:
        raise ValueError(f"a key has a comma; give each key its own entry, or if this is one key, {hashed}")
    if re.fullmatch(r"(?i)[0-9a-f]{64}|sha[-_]?\d+\W?[0-9a-f]{40,}", key):
        raise ValueError(f"a key looks like a hash; put `sha256:` before it, or if this is the key itself, {hashed}")
    return digest(key.encode())


def _key_list(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if value.startswith("-"):
        raise ValueError("a list's dash needs a space after it")
    return [] if value.lower() in _NULL else [value]


def _or_none(*words: str) -> BeforeValidator:
    return BeforeValidator(lambda value: None if isinstance(value, str) and value.lower() in words else value)


def _whole_number(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if short := re.fullmatch(r"(\d{1,12}(?:\.\d{1,9})?) ?([kmg])", value.lower()):
        return Decimal(short[1]) * _MULTIPLES[short[2]]
    if "." in value or "," in value:  # 100.000 would be taken for 100
        raise ValueError("write a whole number with no point or comma, such as 200000 or 200k")
    return value


_Limit = Annotated[
    Annotated[int, Field(ge=1, le=10**12), BeforeValidator(_whole_number)] | None,
    _or_none(*_NULL, "none", "no limit", "unlimited"),
]


class TenantConfig(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    max_concurrent_requests: _Limit = None
    requests_per_minute: _Limit = None
    tokens_per_minute: _Limit = None
    tokens_per_day: _Limit = None
    tokens_per_month: _Limit = None
    highest_priority: Annotated[Annotated[int, Field(ge=-(2**31), lt=2**31)] | None, _or_none(*_NULL)] = 0
    weight: Annotated[float, Field(ge=0.001, le=1000)] = 1
    cache_group: Annotated[Annotated[str, Field(pattern=_NAME)] | None, _or_none(*_NONE)] = None
    admin: bool = False


class TenantEntry(TenantConfig):
    """A tenant, as the file has it. `keys` are digests."""

    keys: Annotated[list[Annotated[bytes, BeforeValidator(_key_digest)]], BeforeValidator(_key_list)] = []

    @model_validator(mode="before")
    @classmethod
    def _normalize(cls, raw: dict[str, Any]) -> dict[str, Any]:
        """A field that is blank has its default. So has one that is null, unless null means something there."""
        fields: dict[str, Any] = {}
        for spelling, value in raw.items():
            name = spelling.lower().replace("-", "_")
            fields[name] = _REPEATED if name in fields else value
        blank = {name: ("", *_NULL) if name in ("weight", "admin") else ("",) for name in cls.model_fields}
        return {
            name: value
            for name, value in fields.items()
            if not (isinstance(value, str) and value.lower() in blank.get(name, ()))
        }


class TenantsFile(NamedTuple):
    entries: dict[str, TenantEntry]  # those with no error, by name
    errors: dict[str, str]  # by tenant; under "" is one that belongs to none


def parse(content: bytes, taken: Collection[bytes] = (), owners: Mapping[bytes, str] | None = None) -> TenantsFile:
    """`taken` are the digests of the keys of --api-key. A key that two tenants list is no error of its `owners`."""
    try:
        sections = _load(content)
    except ValueError as error:
        return TenantsFile({}, {"": str(error)})
    entries, errors = dict[str, TenantEntry](), dict[str, str]()
    if not isinstance(sections, dict) or not isinstance(listed := sections.get("tenants") or {}, dict):
        sections = listed = {}
    if sections.keys() != {"tenants"}:
        errors[""] = "the file must have one section, `tenants`, which maps names to tenants"
    for number, (name, fields) in enumerate(listed.items(), 1):
        try:
            entries[name] = _entry(number, name, fields or {}, has_api_keys=bool(taken))
        except ValueError as error:
            errors[name] = str(error)
    uses = Counter([*taken, *(key for entry in entries.values() for key in entry.keys)])
    for name, entry in list(entries.items()):
        own = Counter(entry.keys)
        for position, key in enumerate(entry.keys, 1):
            if uses[key] > 1 and (own[key] > 1 or (owners or {}).get(key) != name):
                errors[name] = f"tenant {name}, keys, entry {position}: this key is given twice, here or in --api-key"
                del entries[name]
                break
    return TenantsFile(entries, errors)


def mentioned_keys(content: bytes) -> set[bytes]:
    """The digests of all that could be a key outside the comments, for a file that cannot be taken as a whole."""
    # Keys are ASCII, which UTF-16 pads with zeros.
    text = re.sub(rb"(?:^|[^!-~]|[\[,])#[^\r\n]*", b" ", content.replace(b"\0", b""))
    words = set(re.findall(rb"[!-+\--~]+", text))
    words |= {word.strip(b"[]{}'\"") for word in words}
    words |= {part for word in words for part in re.split(rb"""[][{}'"]""", word)}
    found = set()
    for word in words:
        with contextlib.suppress(ValueError):
            found.add(_key_digest(word.decode()))
    return found


def _load(content: bytes) -> Any:
    if len(content) > MAX_BYTES:
        raise ValueError(f"the file is larger than {MAX_BYTES >> 20} MiB")
    with yaml_errors.described(content):
        return yaml.load(content, _Loader)


def _entry(number: int, name: str, fields: Any, *, has_api_keys: bool) -> TenantEntry:
    """What stands in a name's place is quoted only once the entry has a tenant's shape."""
    if not re.fullmatch(_NAME, name):
        raise ValueError(f"tenant number {number}: a name is 1 to 64 letters, digits and `_.@-`")
    if fields is _REPEATED:
        raise ValueError(f"tenant {name} is given twice")
    if not isinstance(fields, dict):
        raise ValueError(f"tenant number {number} must be a mapping of fields, such as `keys`")
    if name == DEFAULT_TENANT and has_api_keys:
        raise ValueError(f"tenant {name}: this name belongs to the keys of --api-key")
    try:
        return TenantEntry.model_validate(fields)
    except ValidationError as error:
        first = error.errors()[0]
    field, *places = first["loc"] or ("",)
    if field not in TenantEntry.model_fields:
        alike = difflib.get_close_matches(str(field), TenantEntry.model_fields, 1, 0.7)
        unknown = f"{field}: did you mean {alike[0]}?" if alike else "an unknown field."
        raise ValueError(f"tenant {name}, {unknown} The fields are {', '.join(TenantEntry.model_fields)}")
    where = "".join(f", entry {position + 1}" for position in places if isinstance(position, int))
    problem = first["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    raise ValueError(
        f"tenant {name}, {field}{where}: {'it is given twice' if first['input'] is _REPEATED else problem}"
    )
