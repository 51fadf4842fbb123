"""A reply's parts, whole and in pieces."""

from dataclasses import dataclass, field
from typing import NamedTuple


class Call(NamedTuple):
    name: str
    arguments: str  # a JSON object, unless the model wrote none or was cut off


class Reply(NamedTuple):
    reasoning: str = ""
    content: str = ""
    calls: tuple[Call, ...] = ()


class CallDelta(NamedTuple):
    number: int  # 0 for a reply's first call
    name: str | None  # whole, in a call's first delta and no other
    arguments: str


@dataclass(slots=True)
class ParsedDelta:
    """A parser appends to this."""

    reasoning: str = ""
    content: str = ""
    calls: list[CallDelta] = field(default_factory=list)

    def whole(self) -> Reply:
        """For all the pieces of a reply."""
        calls: list[tuple[str, list[str]]] = []
        for number, name, arguments in self.calls:
            if name is not None:
                calls.append((name, []))
            calls[number][1].append(arguments)
        return Reply(self.reasoning, self.content, tuple(Call(name, "".join(pieces)) for name, pieces in calls))
