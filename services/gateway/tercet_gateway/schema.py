"""Pieces that request schemas are made of.

A wrong type or too long a list is a schema error. A value out of range raises `InvalidRequest`, which pydantic lets
through. Its `param` is set for the same fields as in vLLM; the message always names the field.
"""

import math
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    Discriminator,
    Field,
    StrictInt,
    Tag,
    ValidationInfo,
    model_validator,
)

from tercet.runtime.errors import InvalidRequest

Json = dict[str, Any]
INT32, INT64 = (-(2**31), 2**31 - 1), (-(2**63), 2**63 - 1)


def within(low: float, high: float = math.inf, *, open_low: bool = False, param: bool = False) -> AfterValidator:
    allowed = f"{'(' if open_low else '['}{low}, {'infinity)' if high == math.inf else f'{high}]'}"

    def check(value: float, info: ValidationInfo) -> float:
        if not low <= value <= high or value == math.inf or (open_low and value == low):
            message = f"{info.field_name} is {value!s:.40}; the allowed range is {allowed}."
            raise InvalidRequest(message, param=info.field_name if param else None)
        return value

    return AfterValidator(check)


def at_most(count: int) -> Any:
    """For lists. One fault is reported, rather than a million."""
    return Field(max_length=count, fail_fast=True)


def entries_at_most(count: int) -> BeforeValidator:
    """For objects. pydantic would check every entry before their number."""

    def check(value: Any) -> Any:
        if isinstance(value, dict) and len(value) > count:
            raise ValueError(f"it may have at most {count} entries")
        return value

    return BeforeValidator(check)


def by_type(default: str | None = None, **error: Any) -> Discriminator:
    """For a union of objects whose branches have their `type`, in angle brackets, as their tag."""

    def tag(value: Any) -> str | None:
        kind = value.get("type") or default if isinstance(value, dict) else None
        return f"<{kind}>" if isinstance(kind, str) else None

    return Discriminator(tag, **error)


TEXT_OR_LIST = Discriminator(lambda value: "<list>" if isinstance(value, list) else "<text>")
Text = Annotated[str, Tag("<text>")]
ANY_LENGTH = at_most(1 << 30)
"""For lists whose limit is a rule with a message of its own."""
ONE_OR_MANY = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
_LET_THE_LOOP_RUN = AfterValidator(lambda value: value)
"""pydantic holds the GIL until it calls into Python, which it would not do in a list of lists of numbers."""
TokenIds = Annotated[list[StrictInt], ANY_LENGTH, _LET_THE_LOOP_RUN]


class Fields(BaseModel):
    @model_validator(mode="before")
    @classmethod
    def _null_means_absent(cls, body: Any) -> Any:
        return {name: value for name, value in body.items() if value is not None} if isinstance(body, dict) else body
