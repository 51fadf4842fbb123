"""Pieces that request schemas are made of.

A wrong type or too long a list is a schema error. A value out of range raises `InvalidRequest`, which pydantic lets
through. Its `param` is set for the same fields as in vLLM; the message always names the field.
"""

import math
import warnings
from collections.abc import Callable, Mapping
from typing import Annotated, Any

import pydantic
from pydantic.warnings import UnsupportedFieldAttributeWarning

from tercet.model.prompts import prefix_errors
from tercet.runtime.errors import InvalidRequest, quoted

# FastAPI gives each body an alias, and silences this only for validators that are built at once.
warnings.filterwarnings("ignore", "The 'alias' attribute with value 'body'", UnsupportedFieldAttributeWarning)

Json = dict[str, Any]
INT32, INT64 = (-(2**31), 2**31 - 1), (-(2**63), 2**63 - 1)


def within(
    low: float, high: float = math.inf, *, open_low: bool = False, param: bool = False
) -> pydantic.AfterValidator:
    allowed = f"{'(' if open_low else '['}{low}, {'infinity)' if high == math.inf else f'{high}]'}"

    def check(value: float, info: pydantic.ValidationInfo) -> float:
        if not low <= value <= high or value == math.inf or (open_low and value == low):
            message = f"{info.field_name} is {value!s:.40}; the allowed range is {allowed}."
            raise InvalidRequest(message, param=info.field_name if param else None)
        return value

    return pydantic.AfterValidator(check)


def at_most(count: int) -> Any:
    """For lists. One error is reported, rather than a million."""
    return pydantic.Field(max_length=count, fail_fast=True)


def entries_at_most(count: int) -> pydantic.BeforeValidator:
    """For objects. pydantic would check every entry before their number."""

    def check(value: Any) -> Any:
        if isinstance(value, dict) and len(value) > count:
            raise ValueError(f"it may have at most {count} entries")
        return value

    return pydantic.BeforeValidator(check)


def by_type(default: str | None = None, **error: Any) -> pydantic.Discriminator:
    """For a union of objects whose branches have their `type`, in angle brackets, as their tag."""

    def tag(value: Any) -> str | None:
        kind = value.get("type") or default if isinstance(value, dict) else None
        return f"<{kind}>" if isinstance(kind, str) else None

    return pydantic.Discriminator(tag, **error)


def shape_of(value: Any) -> str:
    """The tag of a prompt or an input, which may be text or token ids, and one or many."""
    if not isinstance(value, list):
        return "<text>"
    first = value[0] if value else ""
    return "<texts>" if isinstance(first, str) else "<id lists>" if isinstance(first, list) else "<ids>"


TEXT_OR_LIST = pydantic.Discriminator(lambda value: "<list>" if isinstance(value, list) else "<text>")
Text = Annotated[str, pydantic.Tag("<text>")]
ANY_LENGTH = at_most(1 << 30)
"""For lists whose limit is a rule with a message of its own."""
ONE_OR_MANY = pydantic.BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
_LET_THE_LOOP_RUN = pydantic.AfterValidator(lambda value: value)
"""pydantic holds the GIL until it calls into Python, which it would not do in a list of lists of numbers."""
TokenIds = Annotated[list[pydantic.StrictInt], ANY_LENGTH, _LET_THE_LOOP_RUN]


def naming_items(name: Callable[[str | None, int, int], str]) -> pydantic.WrapValidator:
    """For lists. A schema error has its path already. A broken rule does not, so the item that breaks it is sought.
    `name` takes the field, the item's index and the list's length."""

    def check(items: Any, validate: pydantic.ValidatorFunctionWrapHandler, info: pydantic.ValidationInfo) -> Any:
        try:
            return validate(items)
        except InvalidRequest:
            for index, item in enumerate(items):
                with prefix_errors(name(info.field_name, index, len(items))):
                    validate([item])
            raise

    return pydantic.WrapValidator(check)


def refuse(tests: Mapping[str, Callable[[Any], object] | None], why: str = "is not supported by this server.") -> Any:
    """A model's validator for fields that Tercet cannot honour. Each has a test of its value, or None for any."""

    def check(body: Any) -> Any:
        for name, matters in tests.items() if isinstance(body, dict) else ():
            if (value := body.get(name)) is not None and (matters is None or matters(value)):
                raise InvalidRequest(f"{name} {why}", param=name)
        return body

    return pydantic.model_validator(mode="before")(staticmethod(check))


def check_type(allowed: Callable[[str], bool], message: str, param: str | None = None) -> pydantic.BeforeValidator:
    """For objects, of which some types are known and not supported. `message` has a place for the type."""

    def check(value: Any) -> Any:
        if isinstance(value, dict) and isinstance(kind := value.get("type"), str) and not allowed(kind):
            raise InvalidRequest(message.format(quoted(kind)), param=param)
        return value

    return pydantic.BeforeValidator(check)


class RequestModel(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(defer_build=True)  # so a start does not wait for every route's validator

    @pydantic.model_validator(mode="before")
    @classmethod
    def _null_means_absent(cls, body: Any) -> Any:
        return {name: value for name, value in body.items() if value is not None} if isinstance(body, dict) else body
