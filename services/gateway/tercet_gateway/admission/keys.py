"""An API key, as a gateway holds it."""

import functools
import hashlib
from dataclasses import dataclass, field
from datetime import datetime


@dataclass(frozen=True)
class Key:
    digest: bytes = field(repr=False)
    given_name: str | None = None
    expires: datetime | None = None

    @property
    def fingerprint(self) -> str:
        """The same in every gateway, and whether the file has the key or its hash."""
        return _fingerprint(self.digest)

    @property
    def name(self) -> str:
        return self.given_name or f"key-{self.fingerprint[:8]}"


@functools.cache
def _fingerprint(digest: bytes) -> str:
    """Logs and Redis see it, so it is costly to guess a key from."""
    return hashlib.pbkdf2_hmac("sha256", digest, b"tercet key fingerprint", 10_000, 16).hex()
