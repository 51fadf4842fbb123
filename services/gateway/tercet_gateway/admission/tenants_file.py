"""Reads the tenants file. An error is named by its tenant and field. No message quotes a value, which may be a key."""

import difflib
import hashlib
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from datetime import datetime
from decimal import Decimal
from typing import Annotated, Any, NamedTuple

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainValidator, ValidationError, model_validator
from pydantic_core import ErrorDetails

from tercet.runtime.keys import check_key
from tercet.runtime.yaml_files import REPEATED, by_field, load_as_text
from tercet_gateway.admission.keys import Key, parse_expiry

DEFAULT_TENANT = "default"
MAX_BYTES = 4 << 20

_NAME = r"^[\w.@-]{1,64}$"
_NULL = ("null", "~")
_NONE = (*_NULL, "none", "nil", "no", "false", "off", "-")
EVERY_MODEL = (*_NULL, "all")
_MULTIPLES = {"k": 10**3, "m": 10**6, "g": 10**9}
_GUESSABLE = ("", "\n", "none", "null", "$KEY", "KEY", *(f"replace-me-{number}" for number in range(1, 5)))


def digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()


_GUESSABLE_DIGESTS = {digest(key.encode()) for key in _GUESSABLE}


def key_digest(key: Any) -> bytes:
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


def _key_name(value: Any) -> str | None:
    if value in ("", *_NULL):
        return None
    if not (isinstance(value, str) and re.fullmatch(_NAME, value)):
        raise ValueError("a name is 1 to 64 letters, digits and `_.@-`")
    if re.search(r"(?i)[0-9a-f]{32}", value):
        raise ValueError("it looks like a key, and names are logged")
    return value


def _model_name(value: Any) -> str:
    if not (isinstance(value, str) and value.strip()):
        raise ValueError("a model's name must be plain text")
    if "," in value or "*" in value or value.startswith("-"):
        raise ValueError("give each model's whole name an entry of its own, as in [first, second]")
    return value


def _model_list(value: Any) -> Any:
    """Taking out a list's last entry leaves it blank, which must not open every model."""
    if value == "":
        raise ValueError("it is blank; write `all`, or `[]` for none")
    if isinstance(value, dict):
        raise ValueError("it should be a list of names, as in [first, second]")
    return (None if value.lower() in EVERY_MODEL else [value]) if isinstance(value, str) else value


def _key_list(value: Any) -> Any:
    if isinstance(value, dict):
        raise ValueError("it should be a list; put a dash and a space before each key's first field")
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
    models: Annotated[tuple[Annotated[str, BeforeValidator(_model_name)], ...] | None, BeforeValidator(_model_list)] = (
        None
    )


class _KeyEntry(BaseModel):
    model_config = ConfigDict(extra="forbid")

    key: Annotated[bytes, BeforeValidator(key_digest)]
    name: Annotated[str | None, BeforeValidator(_key_name)] = None
    expires: Annotated[datetime | None, BeforeValidator(parse_expiry)] = None


def _key(value: Any) -> Key:
    if not isinstance(value, dict):
        return Key(key_digest(value))
    if not (fields := by_field(value)).keys() & _KeyEntry.model_fields:
        raise ValueError("a key is plain text with no space after `sha256:`, or has the fields key, name and expires")
    entry = _KeyEntry.model_validate(fields)
    return Key(entry.key, entry.name, entry.expires)


class TenantEntry(TenantConfig):
    """A tenant, as the file has it."""

    keys: Annotated[list[Annotated[Key, PlainValidator(_key)]], BeforeValidator(_key_list)] = []

    @model_validator(mode="before")
    @classmethod
    def _normalize(cls, raw: dict[str, Any]) -> dict[str, Any]:
        """A field that is blank has its default. So has one that is null, unless null means something there."""
        blank = {name: ("", *_NULL) if name in ("weight", "admin") else ("",) for name in cls.model_fields}
        del blank["models"]
        return {
            name: value
            for name, value in by_field(raw).items()
            if not (isinstance(value, str) and value.lower() in blank.get(name, ()))
        }


class TenantsFile(NamedTuple):
    entries: dict[str, TenantEntry]  # those with no error, by name
    errors: dict[str, list[str]]  # by tenant; under "" are those that belong to none


def parse(content: bytes, taken: Collection[bytes] = (), owners: Mapping[bytes, str] | None = None) -> TenantsFile:
    """`taken` are the digests of the keys of --api-key. A key that two tenants list is no error of its `owners`."""
    try:
        sections = load_as_text(content, MAX_BYTES)
    except ValueError as error:
        return TenantsFile({}, {"": [str(error)]})
    entries, errors = dict[str, TenantEntry](), dict[str, list[str]]()
    if not isinstance(sections, dict) or not isinstance(listed := sections.get("tenants") or {}, dict):
        sections = listed = {}
    if sections.keys() != {"tenants"}:
        errors[""] = ["the file must have one section, `tenants`, which maps names to tenants"]
    for number, (name, fields) in enumerate(listed.items(), 1):
        try:
            entries[name] = _entry(number, name, fields or {}, has_api_keys=bool(taken))
        except ValidationError as error:
            errors[name] = list(dict.fromkeys(_described(name, detail) for detail in error.errors()))
        except ValueError as error:
            errors.setdefault(name, []).append(str(error))
    uses = Counter([*taken, *(key.digest for entry in entries.values() for key in entry.keys)])
    for name, entry in list(entries.items()):
        if clashes := list(_clashes(name, entry.keys, uses, owners or {})):
            errors[name] = clashes
            del entries[name]
    return TenantsFile(entries, errors)


def _clashes(tenant: str, keys: list[Key], uses: Counter[bytes], owners: Mapping[bytes, str]) -> Iterator[str]:
    own, names = Counter(key.digest for key in keys), dict[str, int]()
    for position, key in enumerate(keys, 1):
        place = f"tenant {tenant}, keys, entry {position}"
        if uses[key.digest] > 1 and (own[key.digest] > 1 or owners.get(key.digest) != tenant):
            yield f"{place}: this key is given twice, here or in --api-key"
        if key.given_name and digest(key.given_name.encode()) in uses:
            yield f"{place}, name: it is also a key, and names are logged"
        elif key.given_name and (first := names.setdefault(key.given_name, position)) != position:
            yield f"{place}, name: entry {first} has it too; give each of a tenant's keys its own"


def _entry(number: int, name: str, fields: Any, *, has_api_keys: bool) -> TenantEntry:
    """What stands in a name's place is quoted only once the entry has a tenant's shape."""
    if not re.fullmatch(_NAME, name):
        raise ValueError(f"tenant number {number}: a name is 1 to 64 letters, digits and `_.@-`")
    if fields is REPEATED:
        raise ValueError(f"tenant {name} is given twice")
    if not isinstance(fields, dict):
        raise ValueError(f"tenant number {number} must be a mapping of fields, such as `keys`")
    if name == DEFAULT_TENANT and has_api_keys:
        raise ValueError(f"tenant {name}: this name belongs to the keys of --api-key")
    return TenantEntry.model_validate(fields)


def _described(tenant: str, detail: ErrorDetails) -> str:
    place, path = [f"tenant {tenant}"], detail["loc"]
    if detail["type"] == "extra_forbidden":
        fields = (_KeyEntry if len(path) > 1 else TenantEntry).model_fields
        alike = difflib.get_close_matches(str(path[-1]), fields, 1, 0.7)
        unknown = f"{path[-1]}: did you mean {alike[0]}?" if alike else "an unknown field."
        path, problem = path[:-1], f", {unknown} The fields are {', '.join(fields)}"
    elif detail["input"] is REPEATED:
        problem = ": it is given twice"
    elif detail["type"] == "missing":
        problem = ": it is missing"
    else:
        problem = ": " + detail["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    return ", ".join(place + [f"entry {part + 1}" if isinstance(part, int) else part for part in path]) + problem
