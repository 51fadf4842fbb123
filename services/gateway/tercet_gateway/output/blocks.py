"""A choice as a list of blocks (reasoning, text and calls), in the order in which the model wrote them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from tercet.v1.worker_pb2 import TokenLogprobs
from tercet_gateway.output.choice import Delta

Kind = Literal["reasoning", "text", "call"]


@dataclass
class Block:
    index: int
    kind: Kind
    name: str = ""  # a call's
    pieces: list[str] = field(default_factory=list)
    state: Literal["open", "whole", "cut"] = "open"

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

    def __init__(self) -> None:
        self.all: list[Block] = []
        self.finish_reason: str | None = None
        self.stop_reason: str | int | None = None
        self._logprobs: list[TokenLogprobs] = []  # of tokens whose text is still held back

    def add(self, delta: Delta) -> Iterator[Change]:
        """Each change is yielded as it is made."""
        for step in delta.steps or (delta,):
            yield from self._step(step)
        if delta.finish_reason:
            self.finish_reason, self.stop_reason = delta.finish_reason, delta.stop_reason
            if not self.all and delta.num_tokens:  # clients expect a first block, even where it is empty
                yield from self._open("text")
            yield from self._close("cut" if delta.finish_reason == "length" else "whole")

    def _step(self, step: Delta) -> Iterator[Change]:
        parsed, calls = step.parsed, step.parsed.calls
        self._logprobs += step.logprobs
        first_new = next((place for place, call in enumerate(calls) if call.name is not None), len(calls))
        for call in calls[:first_new]:
            yield from self._extend("call", call.arguments)
        yield from self._extend("reasoning", parsed.reasoning)
        yield from self._extend("text", parsed.content)
        for call in calls[first_new:]:
            if call.name is not None:
                yield from self._open("call", call.name)
            yield from self._extend("call", call.arguments)
        if parsed.content or calls or step.num_reasoning:
            self._logprobs = []

    def _extend(self, kind: Kind, text: str) -> Iterator[Change]:
        if text:
            if not self.all or self.all[-1].kind != kind:
                yield from self._open(kind)
            self.all[-1].pieces.append(text)
            yield Grew(self.all[-1], text, self._logprobs if kind == "text" else ())

    def _open(self, kind: Kind, name: str = "") -> Iterator[Change]:
        yield from self._close("whole")
        self.all.append(Block(len(self.all), kind, name))
        yield Opened(self.all[-1])

    def _close(self, state: Literal["whole", "cut"]) -> Iterator[Change]:
        if self.all:
            self.all[-1].state = state
            yield Closed(self.all[-1])
