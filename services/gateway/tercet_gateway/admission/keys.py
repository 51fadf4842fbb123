"""An API key, as a gateway holds it."""

import functools
import hashlib
import re
import time
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta

_NEVER = ("", "null", "~", "never", "none")
_TIME = re.compile(
    r"([1-9]\d{3})[-/.](\d\d?)[-/.](\d\d?)(?:(?:t| +)(\d\d?):(\d\d)(?::(\d\d)(?:\.\d+)?)?)?"
    r" *(?:z|(?:utc|gmt)? *(?:([+-])(\d\d?)(?::?([0-5]\d))?)?)",
    re.IGNORECASE | re.ASCII,
)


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

    @property
    def has_expired(self) -> bool:
        return self.expires is not None and time.time() >= self.expires.timestamp()


def parse_expiry(text: object) -> datetime | None:
    """The first moment at which the key is refused. A date alone lasts to its end, and no offset means UTC."""
    if isinstance(text, str) and text.strip().lower() in _NEVER:
        return None
    match = _TIME.fullmatch(text.strip()) if isinstance(text, str) else None
    if not match or (match[7] and not match[4]):  # 2027-01-31-18 may have been meant for an hour
        raise ValueError("write the year first and any zone as an offset: 2027-01-31, or 2027-01-31 18:00 +01:00")
    year, month, day, hour, minute, second = (int(part or 0) for part in match.groups()[:6])
    offset = timedelta(hours=int(match[8] or 0), minutes=int(match[9] or 0)) * (-1 if match[7] == "-" else 1)
    if abs(offset) > timedelta(hours=14):
        raise ValueError("there is no such offset from UTC")
    try:
        return datetime(year, month, day, hour, minute, second, tzinfo=UTC) - offset + timedelta(0 if match[4] else 1)
    except ValueError:
        raise ValueError("there is no such date or time; the order is year, month, day") from None
    except OverflowError:  # 9999-12-31
        return None


def format_expiry(expires: datetime | None) -> str:
    return f"{expires:%Y-%m-%d %H:%M:%S} UTC" if expires else "never"


@functools.cache
def _fingerprint(digest: bytes) -> str:
    """Logs and Redis see it, so it is costly to guess a key from."""
    return hashlib.pbkdf2_hmac("sha256", digest, b"tercet key fingerprint", 10_000, 16).hex()
