"""Who is calling: the tenants of the file, and the one that the keys of --api-key stand for."""

import asyncio
import contextlib
import errno
import hashlib
import hmac
import itertools
import logging
import secrets
from collections.abc import AsyncIterator, Iterable, Mapping
from dataclasses import dataclass, replace
from datetime import datetime
from typing import NamedTuple

from tercet.runtime.errors import InvalidRequest, RequestError, StartupError
from tercet.runtime.lifecycle import first_of
from tercet.runtime.settings import HttpSettings
from tercet_gateway.admission import audit, tenants_file
from tercet_gateway.admission.keys import Key
from tercet_gateway.admission.salvage import Salvage
from tercet_gateway.admission.tenants_file import DEFAULT_TENANT, TenantConfig

_log = logging.getLogger(__name__)
_POLL_S, _REVIEW_S = 0.5, 0.25
_MAX_REMOVED = 10_000
_MAX_ERRORS_LOGGED = 10
_TRANSIENT_ERRORS = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EIO, errno.ESTALE)
"""These are the machine's, and say nothing of what the file holds."""


class KeyRevoked(RequestError):
    status = 401
    type = "AuthenticationError"

    def __init__(self) -> None:
        super().__init__("The API key that began this request has been revoked or has expired.")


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
    def key_fingerprint(self) -> str:
        return self.key.fingerprint if self.key else ""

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
        self._by_key: dict[bytes, Tenant] = {}  # by its key's keyed hash
        self._removed: dict[bytes, Tenant] = {}  # likewise, the keys that this gateway has seen go
        self._running: dict[tuple[str, bytes], tuple[Tenant, set[asyncio.Timeout]]] = {}  # by owner and digest
        self._expired, self._refusals = set[tuple[str, Key]](), audit.RefusalLog()
        self._install({}, stale=False)
        if self._path:
            try:
                content = self._read()
            except OSError as error:
                raise StartupError(f"{self._unreadable(error)}; check --tenants-file.") from None
            if errors := self._load(content):
                raise StartupError(f"{self._path}: {errors[0]}.")
            self._version = self._seen = hashlib.sha256(content).digest()

    def find(self, key: bytes) -> Tenant | None:
        if not self.requires_key:
            return ANONYMOUS
        tenant = self._by_key.get(self._keyed_hash(tenants_file.digest(key)))
        return None if tenant and tenant.key and tenant.key.has_expired else tenant

    def log_refusal(self, keys: Iterable[bytes], address: str) -> None:
        """Of a request that offered these. An unknown one gets no label, since it may be a secret of something else."""
        cause, is_known = "it has no key", False
        for hashed in (self._keyed_hash(tenants_file.digest(key)) for key in keys if key):
            if is_known := bool(tenant := self._by_key.get(hashed) or self._removed.get(hashed)):
                assert tenant
                fate = "has expired" if hashed in self._by_key else "has been removed"
                cause = f"key {tenant.key_name} of tenant {tenant.name} {fate}"
                break
            cause = "its key is unknown"
        self._refusals.add(cause, address, is_known=is_known)

    def by_owner(self, owner: str, fingerprint: str = "") -> Tenant | None:
        """Who began a job, whether or not that key still works. With no fingerprint, the job is all of the owner's."""
        current = self._by_owner.get(owner, [])
        if not fingerprint:
            return next((one if one.key_id or not one.key else replace(one, key=None) for one in current), None)
        removed = (one for one in self._removed.values() if one.owner == owner)
        return next((one for one in itertools.chain(current, removed) if one.key_fingerprint == fingerprint), None)

    def works(self, tenant: Tenant) -> bool:
        """Whether the key that it called with would still be taken, and as that tenant's."""
        if tenant.key is None:
            return any(not (one.key and one.key.has_expired) for one in self._by_owner.get(tenant.owner, ()))
        now = self._by_key.get(self._keyed_hash(tenant.key.digest))
        return bool(now and now.key and now.name == tenant.name and not now.key.has_expired)

    def is_revoked(self, tenant: Tenant) -> bool:
        """For good, as far as can be told: a key that a mistake has put out of use may soon be back."""
        return not (self.stale or self.works(tenant))

    @contextlib.asynccontextmanager
    async def while_key_works(self, tenant: Tenant) -> AsyncIterator[None]:
        """Cancels the block once the key is removed or expires, and then raises `KeyRevoked`."""
        holder = tenant.owner, tenant.key.digest if tenant.key else b""
        if (running := self._running.get(holder)) is None:
            running = self._running[holder] = tenant, set()
        try:
            async with asyncio.timeout(None) as deadline:
                running[1].add(deadline)
                yield
        except TimeoutError:
            if deadline.expired():
                raise KeyRevoked from None
            raise
        finally:
            running[1].discard(deadline)

    def listed_keys(self) -> list[ListedKey]:
        """Those of the file and of --api-key, expired or not."""
        return [ListedKey(one.name, one.key.name, one.key.expires) for one in self._by_key.values() if one.key]

    async def follow(self) -> None:
        await (first_of(self._follow_file(), self._follow_keys()) if self.requires_key else asyncio.Future())

    async def _follow_file(self) -> None:
        while self._path:
            await asyncio.sleep(_POLL_S)
            await asyncio.to_thread(self.poll)
        await asyncio.Future()

    async def _follow_keys(self) -> None:
        """Apart from the file, so that keys expire even while a read hangs."""
        while True:
            await asyncio.sleep(_REVIEW_S)
            self.review()

    def review(self) -> None:
        """Ends the work of keys that no longer work."""
        for holder, (tenant, deadlines) in list(self._running.items()):
            if not (deadlines and self.works(tenant)):
                del self._running[holder]
                for deadline in deadlines:
                    deadline.reschedule(0)
        expired = {(one.name, one.key) for one in self._expiring if one.key and one.key.has_expired}
        for name, key in expired - self._expired:
            audit.log_expiry(name, key)
        self._expired = expired
        self._refusals.flush()

    def poll(self) -> None:
        """A change applies when it is seen twice, since half of a file can be valid."""
        try:
            content = self._read()
        except OSError as error:
            if self._is_new(str(error.errno).encode()):
                before = self._listings()
                if not (is_transient := error.errno in _TRANSIENT_ERRORS):
                    self._install({}, stale=True)
                self.stale = True
                _log.error("%s, so its keys %s", self._unreadable(error), "stand" if is_transient else "are refused")
                audit.log_changes(before, self._listings())
            return
        if self._is_new(hashlib.sha256(content).digest()):
            before = self._listings()
            if errors := self._load(content):
                outcome = "Keys that have left the file are refused, and tenants with no mistake are up to date"
                _log.error("%s: %s. %s", self._path, ". Also, ".join(errors[:_MAX_ERRORS_LOGGED]), outcome)
            else:
                _log.info("Read the tenants file again")
            audit.log_changes(before, self._listings())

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
        """Returns the errors. A tenant that cannot be read keeps its config and keys, less what the file is seen to
        take away. If the error is its own it is no admin meanwhile, since the edit may have been meant to say so."""
        owners = {digest: tenant.name for digest, tenant in self._last_good.items()}
        entries, errors = tenants_file.parse(content, self._api_keys, owners)
        fresh = {key.digest: Tenant(name, entry, key=key) for name, entry in entries.items() for key in entry.keys}
        unread = {digest: tenant for digest, tenant in self._last_good.items() if errors and tenant.name not in entries}
        kept = {}
        if unread:
            salvage, configs = Salvage(content, {*owners.values(), *entries}), {}
            for name, config in {tenant.name: tenant.config for tenant in unread.values()}.items():
                narrowed = {"admin": config.admin and name not in errors, "models": salvage.models(name, config.models)}
                configs[name] = config.model_copy(update=narrowed)
            for digest, tenant in unread.items():
                if tenant.key and (key := salvage.key(tenant.key)):
                    kept[digest] = Tenant(tenant.name, configs[tenant.name], key=key)
        self._install(kept | fresh, stale=bool(errors))
        self._last_good = unread | fresh
        return [error for own in errors.values() for error in own]

    def _install(self, listed: Mapping[bytes, Tenant], *, stale: bool) -> None:
        """It runs in a thread, so each table is replaced whole."""
        by_key = {self._keyed_hash(digest): tenant for digest, tenant in {**listed, **self._api_keys}.items()}
        by_owner = dict[str, list[Tenant]]()
        for tenant in by_key.values() if self.requires_key else [ANONYMOUS]:
            by_owner.setdefault(tenant.owner, []).append(tenant)
        gone = {
            hashed: tenant
            for hashed, tenant in (self._removed | self._by_key).items()
            if hashed not in by_key or by_key[hashed].name != tenant.name
        }
        self.stale |= stale
        self._by_key, self._by_owner, self._removed = by_key, by_owner, dict(list(gone.items())[-_MAX_REMOVED:])
        self.stale = stale
        self._expiring = [tenant for tenant in listed.values() if tenant.key and tenant.key.expires]
        self.names = {tenant.name for tenant in by_key.values()} if self.requires_key else {DEFAULT_TENANT}
        self.several = len(self.names) > 1

    def _listings(self) -> dict[str, audit.Listing]:
        return {
            own[0].name: audit.Listing(own[0].config, {one.key.digest: one.key for one in own if one.key})
            for own in self._by_owner.values()
            if not own[0].key_id
        }

    def _keyed_hash(self, digest: bytes) -> bytes:
        """Keys are compared only under a secret hash, so the time that it takes says nothing about them."""
        return hmac.digest(self._secret, digest, "sha256")


def _key_id(key: str) -> str:
    """The same in every gateway. Workers see it, so it is costly to guess a key from."""
    return hashlib.pbkdf2_hmac("sha256", key.encode(), b"tercet cache scope", 10_000, 16).hex()
