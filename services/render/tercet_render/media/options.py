"""The keys of `mm_processor_kwargs`, and what each may hold."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from tercet.runtime.errors import InvalidRequest, quoted

Options = Mapping[str, Any]
_FIELD = "mm_processor_kwargs"


class Rule(NamedTuple):
    holds: Callable[[Any], bool]
    wanted: str


def whole_number(least: int, most: int) -> Rule:
    return Rule(lambda value: type(value) is int and least <= value <= most, f"a whole number from {least} to {most}")


def one_of(*values: int) -> Rule:
    return Rule(lambda value: type(value) is int and value in values, f"one of {', '.join(map(str, values))}")


def edges(*names: str, most: int, least: int = 1) -> Rule:
    """An object with some of these sizes."""
    number = whole_number(least, most)

    def holds(value: Any) -> bool:
        return isinstance(value, dict) and set() < value.keys() <= set(names) and all(map(number.holds, value.values()))

    return Rule(holds, "{" + ", ".join(f'"{name}": N' for name in names) + f"}}, with N from {least} to {most}")


SWITCH = Rule(lambda value: isinstance(value, bool), "true or false")
FILTER = whole_number(0, 5)._replace(wanted="one of Pillow's filters, from 0 to 5")
SAMPLING = {
    "fps": Rule(lambda value: type(value) in (int, float) and 0 < value <= 1000, "a number above 0, up to 1000"),
    "num_frames": whole_number(1, 1 << 16),
    "do_sample_frames": Rule(lambda value: value is True, "true"),
}
"""Any model takes these, since they can change nothing where there is no video."""


def check_options(options: Options, rules: Sequence[Mapping[str, Rule]]) -> Options:
    """`rules` has those of each of the model's processors. A key goes to all that know it."""
    known = sorted({key for own in rules for key in own})
    for key, value in options.items():
        if not (applying := [own[key] for own in (*rules, SAMPLING) if key in own]):
            raise InvalidRequest(
                f"{_FIELD} cannot set {quoted(key)}; it takes {', '.join(known) or 'none'}.", param=_FIELD
            )
        if broken := next((rule for rule in applying if not rule.holds(value)), None):
            raise InvalidRequest(f"{_FIELD}.{key} must be {broken.wanted}.", param=_FIELD)
    return options
