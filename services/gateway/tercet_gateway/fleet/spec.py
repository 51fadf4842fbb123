"""What a gateway is told of its fleet while it runs, and the file that says it."""

import functools
import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, ValidationError

from tercet.runtime.argument_types import suggestion, word_list
from tercet.runtime.errors import quoted
from tercet.runtime.settings import Addresses
from tercet.runtime.yaml_files import REPEATED, by_field, field_name, load_as_text

MAX_BYTES = 1 << 20
_MAX_NAME, _MAX_WEIGHT = 1024, 10**9

Weights = Mapping[str, float]
"""By the name under which a version's own services serve it. Only their ratios count."""


def _check_name(name: str) -> str:
    if not (0 < len(name) <= _MAX_NAME and name.isprintable() and name == name.strip()):
        raise ValueError(f"a name is 1 to {_MAX_NAME} printable characters, with no space at either end")
    return name


def _weight(value: Any) -> float:
    try:
        weight = float(value.removesuffix("%") if isinstance(value, str) else value)
    except (TypeError, ValueError):
        weight = math.nan
    if not 0 <= weight <= _MAX_WEIGHT:
        raise ValueError("a weight is a number that is 0 or more, such as 90 or 0.5")
    return weight


def _check_total(weights: dict[str, float]) -> dict[str, float]:
    if not any(weights.values()):
        raise ValueError("at least one version needs a weight above 0")
    return weights


def _check_percentages(weights: Any) -> Any:
    """`10%` beside `90` is plain. Beside `1`, or `100%`, it would not get a tenth."""
    is_percent = isinstance(weights, dict) and any(isinstance(one, str) and "%" in one for one in weights.values())
    if is_percent and not math.isclose(total := sum(map(_weight, weights.values())), 100, abs_tol=1):
        raise ValueError(f"the percentages add up to {total:g}")
    return weights


Name = Annotated[str, AfterValidator(_check_name)]
CheckedWeights = Annotated[
    dict[Name, Annotated[float, BeforeValidator(_weight)]],
    AfterValidator(_check_total),
    BeforeValidator(_check_percentages),
]


class FleetSpec(BaseModel):
    """Its lists add to the gateway's flags of the same names."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    render: Addresses = []
    workers: Addresses = []
    expected_models: Annotated[list[Name], BeforeValidator(word_list)] = []
    weights: dict[Name, CheckedWeights] = {}  # by the name that requests give
    hidden: frozenset[str] = frozenset()  # served names that take no new request: they are loading, or draining


class _File(FleetSpec):
    version: Literal["1"] = "1"


_SECTIONS = [name for name in _File.model_fields if name != "hidden"]


@functools.lru_cache(maxsize=1)  # the file is read twice a second, and seldom changes
def parse(content: bytes) -> FleetSpec:
    """Raises `ValueError`."""
    if not isinstance(sections := load_as_text(content, MAX_BYTES), dict):
        raise ValueError(f"the file must have one of the sections {', '.join(_SECTIONS)}")
    if sections.get("version", "1") != "1":
        raise ValueError("version: this gateway reads version 1 of the format")
    for label in sections:
        if (name := field_name(label)) not in _SECTIONS:
            raise ValueError(f"there is no section {quoted(label)}{suggestion(name, _SECTIONS)}")
    stated = {name: value for name, value in by_field(sections).items() if value not in ("", "null", "~")}
    try:
        return _File.model_validate(stated)
    except ValidationError as error:
        detail = error.errors()[0]
        problem = detail["msg"].removeprefix("Value error, ").replace("Input should", "it should")
        if detail["input"] is REPEATED:
            problem = "it is given twice"
        elif detail["type"] == "dict_type":
            problem = "it should hold lines that each have a name, a colon, a space and a value"
        place = (f"entry {part + 1}" if isinstance(part, int) else part for part in detail["loc"] if part != "[key]")
        raise ValueError(
            f"{', '.join(one if one.isprintable() else quoted(one) for one in place)}: {problem}"
        ) from None
