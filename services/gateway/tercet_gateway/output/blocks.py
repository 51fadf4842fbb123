"""A choice as a list of blocks (reasoning, text and calls), in the order in which the model wrote them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import pydantic_core

from tercet.v1.worker_pb2 import TokenLogprobs
from tercet_gateway.output.arguments import is_object
from tercet_gateway.output.choice import Delta, TextRules
from tercet_gateway.output.held_scores import HeldScores

Kind = Literal["reasoning", "text", "call"]


@dataclass
class Block:
    index: int
    kind: Kind
    name: str = ""  # a call's
    pieces: list[str] = field(default_factory=list)
    state: Literal["open", "whole", "cut", "malformed"] = "open"  # only a call can be malformed

    @property
    def text(self) -> str:
        """For a call, its arguments."""
        return "".join(self.pieces)


class Opened(NamedTuple):
    block: Block


class Grew(NamedTuple):
    block: Block
    text: str
    logprobs: Sequence[TokenLogprobs] = ()  # only for a text block


class Closed(NamedTuple):
    block: Block


Change = Opened | Grew | Closed


class Blocks:
    """One block is open at a time. The deltas must come from a `StepwiseDecoder`."""

    def __init__(self, rules: TextRules) -> None:
        self.all: list[Block] = []
        self.finish_reason: str | None = None
        self.stop_reason: str | int | None = None
        self._scores = HeldScores(rules)

    def add(self, delta: Delta) -> Iterator[Change]:
        """Each change is yielded as it is made."""
        for step in delta.steps or (delta,):
            yield from self._step(step)
        if delta.finish_reason:
            self.finish_reason, self.stop_reason = delta.finish_reason, delta.stop_reason
            if not self.all and delta.num_tokens:  # clients expect a first block, even where it is empty
                yield from self._open("text")
            yield from self._close(at_limit=delta.finish_reason == "length")

    def _step(self, step: Delta) -> Iterator[Change]:
        parsed, calls = step.parsed, step.parsed.calls
        self._scores.add(step.token_ids, step.logprobs)
        first_new = next((place for place, call in enumerate(calls) if call.name is not None), len(calls))
        for call in calls[:first_new]:
            yield from self._extend("call", call.arguments)
        yield from self._extend("reasoning", parsed.reasoning)
        yield from self._extend("text", parsed.content)
        for call in calls[first_new:]:
            if call.name is not None:
                yield from self._open("call", call.name)
            yield from self._extend("call", call.arguments)
        if calls or step.num_reasoning:
            self._scores.clear()

    def _extend(self, kind: Kind, text: str) -> Iterator[Change]:
        if text:
            if not self.all or self.all[-1].kind != kind:
                yield from self._open(kind)
            self.all[-1].pieces.append(text)
            yield Grew(self.all[-1], text, self._scores.take(text) if kind == "text" else ())

    def _open(self, kind: Kind, name: str = "") -> Iterator[Change]:
        yield from self._close()
        self.all.append(Block(len(self.all), kind, name))
        yield Opened(self.all[-1])

    def _close(self, *, at_limit: bool = False) -> Iterator[Change]:
        if self.all:
            block = self.all[-1]
            block.state = _state_of_call(block.text) if block.kind == "call" else "cut" if at_limit else "whole"
            yield Closed(block)


def _state_of_call(arguments: str) -> Literal["whole", "cut", "malformed"]:
    if is_object(arguments):
        return "whole"
    try:
        pydantic_core.from_json(arguments)
    except ValueError as error:
        if str(error).startswith("EOF"):
            return "cut"
    return "malformed"
