"""A pattern for each `format` that JSON Schema or pydantic defines. Any other format is only a comment.

Each takes the spellings that pydantic and Zod also read, which leaves out oddities such as leap seconds.
"""

import ipaddress
import json
import re
import warnings
from collections.abc import Callable

_HEX = "[0-9a-fA-F]"
_LEAP_YEAR = "(?:[0-9]{2}(?:0[48]|[2468][048]|[13579][26])|(?:0[48]|[2468][048]|[13579][26])00)"
_YEAR = "(?:[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_DAY = "(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
_DATE = f"(?:{_YEAR}-{_DAY}|{_LEAP_YEAR}-02-29)"
_CLOCK = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](?:\.[0-9]{{1,9}})?(?:Z|[+-]{_CLOCK})"
_N = "[0-9]{1,6}"
_HOURS = f"T(?:{_N}H(?:{_N}M(?:{_N}S)?)?|{_N}M(?:{_N}S)?|{_N}S)"
_DURATION = f"P(?:(?:{_N}Y(?:{_N}M(?:{_N}D)?)?|{_N}M(?:{_N}D)?|{_N}D)(?:{_HOURS})?|{_HOURS}|{_N}W)"

_OCTET = "(?:25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_IPV4, _GROUP = rf"{_OCTET}(?:\.{_OCTET}){{3}}", f"{_HEX}{{1,4}}"


def _groups(least: int, most: int) -> str:
    return f"(?:{_GROUP}(?::{_GROUP}){{{max(least - 1, 0)},{most - 1}}}){'' if least else '?'}" if most else ""


_SHORTENED = "|".join(f"{_groups(count, count)}::{_groups(0, 7 - count)}" for count in range(8))
_IPV6 = f"(?:{_groups(8, 8)}|{_SHORTENED})"
_IPV4_RANGE, _IPV6_RANGE = f"{_IPV4}(?:/(?:3[0-2]|[12]?[0-9]))?", f"{_IPV6}(?:/(?:12[0-8]|1[01][0-9]|[1-9]?[0-9]))?"

_LABEL = "[A-Za-z0-9](?:[A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_HOST, _ATOM = rf"{_LABEL}(?:\.{_LABEL})*", "[A-Za-z0-9_'+-]+"
_EMAIL = rf"{_ATOM}(?:\.{_ATOM})*@(?:{_LABEL}\.)+(?:[A-Za-z]{{2,63}}|xn--[a-z0-9]{{2,59}})"
_IN_PATH = f"(?:[A-Za-z0-9._~!$&'()*+,;=:@-]|%{_HEX}{{2}})"
_QUERY = rf"(?:\?(?:{_IN_PATH}|[/?])*)?(?:#(?:{_IN_PATH}|[/?])*)?"
_USER = f"(?:[A-Za-z0-9._~!$&'()*+,;=:-]|%{_HEX}{{2}})+@"
_AUTHORITY = rf"//(?:{_USER})?(?:[A-Za-z0-9_-]+(?:\.[A-Za-z0-9_-]+)*|\[{_IPV6}\])?(?::[0-9]{{1,5}})?(?:/{_IN_PATH}*)*"
_URI = f"[A-Za-z][A-Za-z0-9+.-]*:(?:{_AUTHORITY}|/?{_IN_PATH}+(?:/{_IN_PATH}*)*){_QUERY}"


def _uuid(version: str, variant: str) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


def _base64(digit: str) -> str:
    return f"(?:{digit}{{4}})*(?:{digit}[AQgw]==|{digit}{{2}}[AEIMQUYcgkosw048]=)?"


PATTERNS = {
    name: f"^(?:{pattern})$"
    for names, pattern in {
        "date": _DATE,
        "time": _TIME,
        "date-time": f"{_DATE}T{_TIME}",
        "duration": _DURATION,
        "email": _EMAIL,
        "name-email": f"{_EMAIL}|[A-Za-z][A-Za-z ]* <{_EMAIL}>",
        "hostname": _HOST,
        "uri": _URI,
        "ipv4": _IPV4,
        "ipv6": _IPV6,
        "ipvanyaddress": f"{_IPV4}|{_IPV6}",
        "ipv4interface ipv4network": _IPV4_RANGE,
        "ipv6interface ipv6network": _IPV6_RANGE,
        "ipvanyinterface ipvanynetwork": f"{_IPV4_RANGE}|{_IPV6_RANGE}",
        "uuid": _uuid(_HEX, _HEX),
        **{f"uuid{version}": _uuid(str(version), "[89abAB]") for version in range(1, 9)},
        "base64": _base64("[A-Za-z0-9+/]"),
        "base64url": _base64("[A-Za-z0-9_-]"),
        "fraction": r"-?[0-9]+(?:/[1-9][0-9]*|\.[0-9]+)?",
        "json-pointer": "(?:/(?:[^/~]|~[01])*)*",
    }.items()
    for name in names.split()
}
"""By name."""

OVERRULED_BY_PATTERN = frozenset({"time", "date-time", "duration", "uri", "base64url", "hostname"})
"""Zod gives these names to texts of other forms, such as a time with no zone. The pattern beside them is then right."""


def _read_by(read: Callable[[str], object]) -> Callable[[str], bool]:
    def check(text: str) -> bool:
        try:
            with warnings.catch_warnings(action="ignore"):
                read(text)
        except (ValueError, re.error, RecursionError, OverflowError):
            return False
        return True

    return check


CHECKS = {
    **dict.fromkeys(("ipv4network", "ipv6network", "ipvanynetwork"), _read_by(ipaddress.ip_network)),
    "json-string": _read_by(json.loads),
    "regex": _read_by(re.compile),
}
"""For the formats that ask for more than any pattern can."""
