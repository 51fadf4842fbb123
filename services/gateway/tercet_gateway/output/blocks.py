"""A choice as a list of blocks (reasoning, text and calls), in the order in which the model wrote them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import pydantic_core

from tercet.v1.worker_pb2 import TokenLogprobs
from tercet_gateway.output.arguments import is_object
from tercet_gateway.output.choice import DecodeParams, Delta

_UNSEEN = b"\xff"  # is in no text
BlockKind = Literal["reasoning", "text", "call"]


@dataclass
class Block:
    index: int
    kind: BlockKind
    name: str = ""  # a call's
    pieces: list[str] = field(default_factory=list)
    state: Literal["open", "whole", "cut", "malformed"] = "open"  # only a call can be malformed

    @property
    def text(self) -> str:
        """For a call, its arguments."""
        return "".join(self.pieces)


class BlockStart(NamedTuple):
    block: Block


class BlockDelta(NamedTuple):
    block: Block
    text: str
    logprobs: Sequence[TokenLogprobs] = ()  # only for a text block


class BlockStop(NamedTuple):
    block: Block


BlockEvent = BlockStart | BlockDelta | BlockStop


class _LogprobBuffer:
    """Pairs text with the logprobs of the tokens that spell it, among tokens that are markup or still held back."""

    def __init__(self, decoding: DecodeParams) -> None:
        self._spellings = decoding.vocabulary.token_bytes
        self._skipped = decoding.vocabulary.special_ids if decoding.skip_special_tokens else frozenset()
        self._bytes = b""
        self._tokens: list[tuple[int, int, TokenLogprobs]] = []  # with where each starts and ends in `_bytes`

    def add(self, token_ids: Sequence[int], logprobs: Sequence[TokenLogprobs]) -> None:
        for token_id, scores in zip(token_ids, logprobs, strict=False):
            start = len(self._bytes)
            self._bytes += _UNSEEN if token_id in self._skipped else self._spellings[token_id]
            if token_id not in self._skipped:
                self._tokens.append((start, len(self._bytes), scores))

    def take(self, text: str) -> list[TokenLogprobs]:
        """Those of the tokens that overlap `text`, which has just been let go. What came before it was markup."""
        if not self._bytes:  # as in every request that wants no logprobs
            return []
        wanted = text.encode()
        if (start := 0 if self._bytes.startswith(wanted) else self._bytes.rfind(wanted)) < 0:
            start, wanted = 0, self._bytes  # it has a broken character, or a skipped token within it
        end = start + len(wanted)
        taken = [scores for first, last, scores in self._tokens if first < end and last > start]
        self._bytes = self._bytes[end:]
        self._tokens = [(first - end, last - end, scores) for first, last, scores in self._tokens if first >= end]
        return taken

    def clear(self) -> None:
        self._bytes, self._tokens = b"", []


class Blocks:
    """One block is open at a time. The deltas must come from a `StepwiseDecoder`."""

    def __init__(self, decoding: DecodeParams) -> None:
        self.all: list[Block] = []
        self.finish_reason: str | None = None
        self.stop_reason: str | int | None = None
        self._scores = _LogprobBuffer(decoding)

    def add(self, delta: Delta) -> Iterator[BlockEvent]:
        """Each change is yielded as it is made."""
        for step in delta.steps or (delta,):
            yield from self._step(step)
        if delta.finish_reason:
            self.finish_reason, self.stop_reason = delta.finish_reason, delta.stop_reason
            if not self.all and delta.num_tokens:  # clients expect a first block, even where it is empty
                yield from self._open("text")
            yield from self._close(at_limit=delta.finish_reason == "length")

    def _step(self, step: Delta) -> Iterator[BlockEvent]:
        parsed, calls = step.parsed, step.parsed.calls
        self._scores.add(step.token_ids, step.logprobs)
        first_new = next((position for position, call in enumerate(calls) if call.name is not None), len(calls))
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

    def _extend(self, kind: BlockKind, text: str) -> Iterator[BlockEvent]:
        if text:
            if not self.all or self.all[-1].kind != kind:
                yield from self._open(kind)
            self.all[-1].pieces.append(text)
            yield BlockDelta(self.all[-1], text, self._scores.take(text) if kind == "text" else ())

    def _open(self, kind: BlockKind, name: str = "") -> Iterator[BlockEvent]:
        yield from self._close()
        self.all.append(Block(len(self.all), kind, name))
        yield BlockStart(self.all[-1])

    def _close(self, *, at_limit: bool = False) -> Iterator[BlockEvent]:
        if self.all:
            block = self.all[-1]
            block.state = _state_of_call(block.text) if block.kind == "call" else "cut" if at_limit else "whole"
            yield BlockStop(block)


def _state_of_call(arguments: str) -> Literal["whole", "cut", "malformed"]:
    if is_object(arguments):
        return "whole"
    try:
        pydantic_core.from_json(arguments)
    except ValueError as error:
        if str(error).startswith("EOF"):
            return "cut"
    return "malformed"
