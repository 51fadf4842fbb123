"""Rewrites a JSON schema into the keywords that llguidance enforces."""

from typing import Any


def for_decoding(schema: dict[str, Any] | bool) -> dict[str, Any]:
    return schema if isinstance(schema, dict) else {"allOf": [schema]}
