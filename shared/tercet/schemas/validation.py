"""Checks a finished value against its schema, for the rules that no grammar can hold it to."""

import functools
import json
import math
import threading
from decimal import Decimal
from typing import Any

import jsonschema_rs

from tercet.schemas.dialect import ONE_SCHEMA, SCHEMA_LISTS, SCHEMA_MAPS, normalize
from tercet.schemas.formats import CHECKS

_PATTERNS = jsonschema_rs.FancyRegexOptions(backtrack_limit=100_000, size_limit=64 << 20)
# References can double the work at each level, so following them is counted.
_STEP, _STEPS, _STEPS_PER_CHARACTER = "x-tercet-step", 10_000, 4
_MAX_VALUE_DEPTH = 256
_budget = threading.local()


class _Step:
    def __init__(self, *_: Any) -> None:
        pass

    def validate(self, _: Any) -> None:
        _budget.steps -= 1
        if _budget.steps < 0:
            raise ValueError("out of steps")


class Validator:
    def __init__(self, schema_text: str) -> None:
        """Raises ValueError or RecursionError if it is not a schema."""
        self.schema = normalize(json.loads(schema_text))
        try:
            self._compiled = jsonschema_rs.Draft202012Validator(
                _counted(self.schema),
                keywords={_STEP: _Step},
                formats=CHECKS,
                validate_formats=True,
                pattern_options=_PATTERNS,
                offline=True,
            )
        except jsonschema_rs.ValidationError as error:
            raise ValueError(error.message) from None

    def fault(self, text: str) -> str | None:
        """What is wrong with this JSON text, if anything is."""
        try:
            value = json.loads(text, parse_float=_number)
        except ArithmeticError:
            return "it has a number that no double can hold"
        except (ValueError, RecursionError):
            return "it is not JSON"
        if _is_too_deep(value):
            return f"it is nested more than {_MAX_VALUE_DEPTH} deep"
        _budget.steps = _STEPS + _STEPS_PER_CHARACTER * len(text)
        try:
            self._compiled.validate(value)
        except jsonschema_rs.ValidationError as error:
            if _budget.steps >= 0:
                path = "".join(f"/{step}" for step in error.instance_path)
                return error.message[-200:] + (f", at {path[:200]}" if path else "")
        except ValueError as error:
            return str(error)[:200]
        return None if _budget.steps >= 0 else "the schema's references take too many steps to check"


validator_for = functools.lru_cache(64)(Validator)


def _number(text: str) -> Decimal:
    """Exact, so that no bound is met by rounding."""
    if (number := Decimal(text)) and not 0 < abs(float(text)) < math.inf:
        raise OverflowError
    return number or Decimal(0)


def _counted(node: Any) -> Any:
    if isinstance(node, bool):
        return node
    result = node | {key: _counted(node[key]) for key in ONE_SCHEMA if key in node}
    result |= {key: list(map(_counted, node[key])) for key in SCHEMA_LISTS if key in node}
    result |= {key: {k: _counted(v) for k, v in node[key].items()} for key in (*SCHEMA_MAPS, "$defs") if key in node}
    if "$ref" in result:
        result["allOf"] = [{_STEP: True}, {"$ref": result.pop("$ref")}, *result.get("allOf", ())]
    return result


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(_MAX_VALUE_DEPTH):
        nested = (one.values() if isinstance(one, dict) else one for one in level if isinstance(one, dict | list))
        if not (level := [item for items in nested for item in items]):
            return False
    return True
