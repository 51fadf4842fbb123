"""Who is calling: the tenants of the file, and the one that the keys of --api-key stand for."""

import asyncio
import errno
import hashlib
import hmac
import logging
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import datetime
from typing import NamedTuple

from tercet.runtime.errors import InvalidRequest, StartupError
from tercet.runtime.settings import HttpSettings
from tercet_gateway.admission import tenants_file
from tercet_gateway.admission.keys import Key
from tercet_gateway.admission.tenants_file import DEFAULT_TENANT, TenantConfig

_log = logging.getLogger(__name__)
_POLL_S = 0.5
_MAX_ERRORS_LOGGED = 10
_TRANSIENT_ERRORS = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EIO, errno.ESTALE)
"""These are the machine's, and say nothing of what the file holds."""


@dataclass(frozen=True)
class Tenant:
    name: str
    config: TenantConfig
    key_id: str = ""  # tells apart the keys of --api-key, whose holders may be strangers to each other
    key: Key | None = None  # the one that it called with

    @property
    def key_name(self) -> str:
        return self.key.name if self.key else ""

    @property
    def owner(self) -> str:
        """Of what it stores."""
        return f"{self.name} {self.key_id}"

    def cache_scope(self, salt: str | None) -> bytes:
        owner = f"group {self.config.cache_group}" if self.config.cache_group else f"tenant {self.name} {self.key_id}"
        return f"{owner}\0{salt or ''}".encode()

    def priority(self, requested: int) -> int:
        """0 is what a request has that names none."""
        if (highest := self.config.highest_priority) is None or requested >= highest:
            return requested
        if requested:
            raise InvalidRequest(f"priority is {requested}; this key may use {highest} and above.", param="priority")
        return highest


ANONYMOUS = Tenant(DEFAULT_TENANT, TenantConfig(highest_priority=None, admin=True))


class ListedKey(NamedTuple):
    tenant: str
    name: str
    expires: datetime | None


class Tenants:
    def __init__(self, settings: HttpSettings) -> None:
        self._path, self._secret = settings.tenants_file, secrets.token_bytes(32)
        digests = {key: tenants_file.digest(key.encode()) for key in settings.api_key}
        self._api_keys = {one: replace(ANONYMOUS, key_id=_key_id(key), key=Key(one)) for key, one in digests.items()}
        self.requires_key = bool(self._api_keys or self._path)
        self.stale = False  # what is in force is not all that the file says
        self._last_good: dict[bytes, Tenant] = {}  # by its key's digest, each tenant as it last was with no error
        self._install({})
        if self._path:
            try:
                content = self._read()
            except OSError as error:
                raise StartupError(f"{self._unreadable(error)}; check --tenants-file.") from None
            if errors := self._load(content):
                raise StartupError(f"{self._path}: {errors[0]}.")
            self._version = self._seen = hashlib.sha256(content).digest()

    def find(self, key: bytes) -> Tenant | None:
        return self._by_key.get(self._keyed_hash(tenants_file.digest(key))) if self.requires_key else ANONYMOUS

    def by_owner(self, owner: str) -> Tenant | None:
        return self._by_owner.get(owner)

    def listed_keys(self) -> list[ListedKey]:
        """Those of the file and of --api-key, expired or not."""
        return [ListedKey(one.name, one.key.name, one.key.expires) for one in self._by_key.values() if one.key]

    async def follow(self) -> None:
        while self._path:
            await asyncio.sleep(_POLL_S)
            await asyncio.to_thread(self.poll)
        await asyncio.Future()

    def poll(self) -> None:
        """A change applies when it is seen twice, since half of a file can be valid."""
        try:
            content = self._read()
        except OSError as error:
            if self._is_new(str(error.errno).encode()):
                if not (is_transient := error.errno in _TRANSIENT_ERRORS):
                    self._install({})
                self.stale = True
                _log.error("%s, so its keys %s", self._unreadable(error), "stand" if is_transient else "are refused")
            return
        if self._is_new(hashlib.sha256(content).digest()):
            if errors := self._load(content):
                outcome = "Keys that have left the file are refused, and tenants with no mistake are up to date"
                _log.error("%s: %s. %s", self._path, ". Also, ".join(errors[:_MAX_ERRORS_LOGGED]), outcome)
            else:
                _log.info("Read the tenants file again")

    def _read(self) -> bytes:
        assert self._path
        with self._path.open("rb") as file:
            return file.read(tenants_file.MAX_BYTES + 1)

    def _unreadable(self, error: OSError) -> str:
        return f"Cannot read the tenants file {self._path} ({error.strerror})"

    def _is_new(self, version: bytes) -> bool:
        is_new, self._seen = self._seen == version != self._version, version
        if is_new:
            self._version = version
        return is_new

    def _load(self, content: bytes) -> list[str]:
        """Returns the errors. A tenant that cannot be read keeps its config, and those of its keys that are still in
        the file. If the error is its own it is no admin meanwhile, since the edit may have been meant to say so."""
        owners = {digest: tenant.name for digest, tenant in self._last_good.items()}
        entries, errors = tenants_file.parse(content, self._api_keys, owners)
        fresh = {
            digest: Tenant(name, entry, key=Key(digest)) for name, entry in entries.items() for digest in entry.keys
        }
        unread = {digest: tenant for digest, tenant in self._last_good.items() if errors and tenant.name not in entries}
        mentioned = tenants_file.mentioned_keys(content) if unread else ()
        kept = {
            digest: replace(tenant, config=tenant.config.model_copy(update={"admin": False}))
            if tenant.name in errors
            else tenant
            for digest, tenant in unread.items()
            if digest in mentioned
        }
        self._install(kept | fresh)
        self._last_good, self.stale = unread | fresh, bool(errors)
        return list(errors.values())

    def _install(self, listed: Mapping[bytes, Tenant]) -> None:
        self._by_key = {self._keyed_hash(digest): tenant for digest, tenant in {**listed, **self._api_keys}.items()}
        self.names = {tenant.name for tenant in self._by_key.values()} if self.requires_key else {DEFAULT_TENANT}
        self._by_owner = {one.owner: one for one in (self._by_key.values() if self.requires_key else [ANONYMOUS])}
        self.several = len(self.names) > 1

    def _keyed_hash(self, digest: bytes) -> bytes:
        """Keys are compared only under a secret hash, so the time that it takes says nothing about them."""
        return hmac.digest(self._secret, digest, "sha256")


def _key_id(key: str) -> str:
    """The same in every gateway. Workers see it, so it is costly to guess a key from."""
    return hashlib.pbkdf2_hmac("sha256", key.encode(), b"tercet cache scope", 10_000, 16).hex()
