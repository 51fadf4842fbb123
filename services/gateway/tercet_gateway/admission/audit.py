"""The log of changes to tenants, and of refused keys. A key appears only by its name."""

import logging
import re
import time
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from tercet_gateway.admission.keys import Key, format_expiry
from tercet_gateway.admission.tenants_file import TenantConfig

_log = logging.getLogger(__name__)
_WINDOW_S, _LINES_PER_WINDOW = 60, 10
_LIKE_A_KEY = re.compile(r"sk-[^']+|[A-Za-z0-9+]{24,}")


class Listing(NamedTuple):
    """What is in force for one tenant."""

    config: TenantConfig
    keys: dict[bytes, Key]


def log_changes(before: Mapping[str, Listing], after: Mapping[str, Listing]) -> None:
    for name in {**before, **after}:
        for change in _changes(before.get(name), after.get(name)):
            _log.info("Tenant %s: %s", name, change)


def log_expiry(tenant: str, key: Key) -> None:
    _log.warning("Tenant %s: key %s expired at %s", tenant, key.name, format_expiry(key.expires))


def _changes(before: Listing | None, after: Listing | None) -> Iterator[str]:
    old, new = before.keys if before else {}, after.keys if after else {}
    yield from (f"key {key.name} removed" for digest, key in old.items() if digest not in new)
    for digest, key in new.items():
        if (was := old.get(digest)) is None:
            yield f"key {key.name} added, expires {format_expiry(key.expires)}"
            continue
        if was.given_name != key.given_name:
            yield f"key {was.name} renamed to {key.name}"
        if was.expires != key.expires:
            yield f"key {key.name} now expires {format_expiry(key.expires)}"
    earlier = before.config if before else TenantConfig()
    for field in TenantConfig.model_fields if after else ():
        assert after
        if (first := getattr(earlier, field)) != (second := getattr(after.config, field)):
            yield f"{field} changed from {_shown(first)} to {_shown(second)}"


def _shown(value: object) -> str:
    """A key can be pasted under `models` by a slip."""
    if value is None:
        return "unset"
    return _LIKE_A_KEY.sub("...", repr(list(value) if isinstance(value, tuple) else value))


class RefusalLog:
    """In each minute, a line for each caller and cause up to a limit, and then one that counts the rest. Keys that the
    gateway knows have a limit of their own, so that a flood of guesses does not hide them."""

    def __init__(self) -> None:
        self._logged = {True: set[tuple[str, str]](), False: set[tuple[str, str]]()}
        self._unlogged, self._ends = 0, 0.0

    def add(self, cause: str, address: str, *, is_known: bool) -> None:
        self.flush()
        if not any(self._logged.values()):
            self._ends = time.monotonic() + _WINDOW_S
        if len(logged := self._logged[is_known]) < _LINES_PER_WINDOW and (cause, address) not in logged:
            logged.add((cause, address))
            _log.warning("Refused a request from %.64r: %s", address, cause)
        else:
            self._unlogged += 1

    def flush(self) -> None:
        if time.monotonic() < self._ends:
            return
        if self._unlogged:
            _log.warning("Refused %d more requests for their keys in the last %d s", self._unlogged, _WINDOW_S)
        self._unlogged = 0
        for logged in self._logged.values():
            logged.clear()
