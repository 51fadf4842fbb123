"""The ids that callers see hold their records' names."""

import hashlib
import re
import secrets
import time

_NAME = "[0-9a-f]{32}"


def new_name() -> str:
    """Names sort by the time of their making, so a list can go on after one that has been deleted."""
    return f"{time.time_ns() // 1000:014x}{secrets.token_hex(9)}"


def derived_name(name: str, role: str) -> str:
    return name[:14] + hashlib.sha256(f"{name} {role}".encode()).hexdigest()[:18]


def name_in(public_id: str, prefix: str, suffix: str = "") -> str:
    """Empty if the id is not of that form. `prefix` and `suffix` are patterns."""
    return found[1] if (found := re.fullmatch(f"{prefix}({_NAME}){suffix}", public_id, re.DOTALL)) else ""
