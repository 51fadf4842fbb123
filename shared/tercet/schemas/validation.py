"""Checks a finished value against its schema, for the rules that no grammar can hold it to."""

import functools
import json
import math
import threading
import time
from collections.abc import Container
from decimal import Decimal
from typing import Any

import jsonschema_rs
import regex

from tercet.schemas.dialect import DEFINITIONS, ONE_SCHEMA, SCHEMA_LISTS, SCHEMA_MAPS, normalize
from tercet.schemas.formats import CHECKS
from tercet.schemas.regexes import for_python, written_out

_KEY_PATTERNS = jsonschema_rs.FancyRegexOptions(backtrack_limit=100_000)
_STEP, _PATTERN = "x-tercet-step", "x-tercet-pattern"
_STEPS, _STEPS_PER_CHARACTER = 10_000, 16
_MATCH_S, _MATCH_S_PER_CHARACTER = 0.25, 2e-6
_MAX_VALUE_DEPTH, _MAX_WRITTEN_OUT = 256, 200_000
_budget = threading.local()


class _Step:
    """References can double the work at each level, so following those that lead to more is counted."""

    def __init__(self, *_: Any) -> None:
        pass

    def validate(self, _: Any) -> None:
        _budget.steps -= 1
        if _budget.steps < 0:
            raise ValueError("out of steps")


class _Pattern:
    """The validator's own engine writes out every repetition, which takes seconds for `\\p{L}{1,1000}`."""

    def __init__(self, _: Any, pattern: str, *__: Any) -> None:
        self._source = pattern
        try:
            self._compiled = regex.compile(for_python(pattern), regex.VERSION1)
        except regex.error as error:
            raise ValueError(f"the pattern {pattern!r:.100} is no regex: {error}") from None

    def validate(self, value: Any) -> None:
        if not isinstance(value, str):
            return
        started = time.process_time()
        try:
            found = _budget.steps >= 0 and self._compiled.search(value, timeout=max(_budget.match_s, 1e-3))
        except TimeoutError:
            _budget.steps, found = -1, None
        _budget.match_s -= time.process_time() - started
        if not found:
            raise ValueError(f"{value!r:.80} does not match {self._source!r:.80}")


class Validator:
    def __init__(self, schema_text: str) -> None:
        """Raises ValueError or RecursionError if it is not a schema."""
        self.schema = normalize(json.loads(schema_text))
        definitions = self.schema.get("$defs", {}).items()
        branching = {DEFINITIONS + name for name, node in definitions if '"$ref"' in json.dumps(node)}
        patterns: set[str] = set()
        bounded = _bounded(self.schema, branching, patterns)
        if sum(map(written_out, patterns)) > _MAX_WRITTEN_OUT:
            raise ValueError(f"its patterns ask for more than {_MAX_WRITTEN_OUT} characters")
        try:
            self._compiled = jsonschema_rs.Draft202012Validator(
                bounded,
                keywords={_STEP: _Step, _PATTERN: _Pattern},
                formats=CHECKS,
                validate_formats=True,
                pattern_options=_KEY_PATTERNS,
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
        _budget.match_s = _MATCH_S + _MATCH_S_PER_CHARACTER * len(text)
        try:
            self._compiled.validate(value)
        except jsonschema_rs.ValidationError as error:
            if _budget.steps >= 0:
                path = "".join(f"/{step}" for step in error.instance_path)
                return error.message[-200:] + (f", at {path[:200]}" if path else "")
        except ValueError as error:
            return str(error)[:200]
        return None if _budget.steps >= 0 else "the schema's references or patterns take too many steps to check"


validator_for = functools.lru_cache(256)(Validator)


def _number(text: str) -> Decimal:
    """Exact, so that no bound is met by rounding."""
    if (number := Decimal(text)) and not 0 < abs(float(text)) < math.inf:
        raise OverflowError
    return number or Decimal(0)


def _bounded(node: Any, branching: Container[str], patterns: set[str]) -> Any:
    """With the keywords above in the places where a check could take long. It adds to `patterns`."""
    if isinstance(node, bool):
        return node
    result = node | {key: _bounded(node[key], branching, patterns) for key in ONE_SCHEMA if key in node}
    result |= {key: [_bounded(item, branching, patterns) for item in node[key]] for key in SCHEMA_LISTS if key in node}
    for key in node.keys() & {*SCHEMA_MAPS, "$defs"}:
        result[key] = {name: _bounded(item, branching, patterns) for name, item in node[key].items()}
    if "pattern" in result:
        patterns.add(result.setdefault(_PATTERN, result.pop("pattern")))
    if result.get("$ref") in branching:
        result["allOf"] = [{_STEP: True}, {"$ref": result.pop("$ref")}, *result.get("allOf", ())]
    return result


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(_MAX_VALUE_DEPTH):
        nested = (one.values() if isinstance(one, dict) else one for one in level if isinstance(one, dict | list))
        if not (level := [item for items in nested for item in items]):
            return False
    return True
