"""What each dialect supplies: how one generation is written, as events or as one body. A writer needs no connection."""

import asyncio
import logging
import secrets
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Iterable, Iterator

import orjson

from tercet.runtime.errors import RequestError
from tercet_gateway.output.blocks import Block, BlockEvent, Blocks
from tercet_gateway.output.choice import Delta
from tercet_gateway.protocol.error_bodies import ErrorInfo
from tercet_gateway.protocol.schema import Json
from tercet_gateway.serving.generation import Generation

_log = logging.getLogger(__name__)
_DELTAS_PER_WRITE, _MANY_LOGPROBS = 256, 1024


class Writer(ABC):
    def __init__(self, generation: Generation) -> None:
        self.generation, self.plan, self.request = generation, generation.plan, generation.plan.request

    @abstractmethod
    async def body(self) -> Json:
        """Runs the generation to its end."""

    async def stream(self, post: Callable[[bytes], bool] | None = None) -> AsyncIterator[tuple[bytes, bool]]:
        """Runs the generation, and yields its encoded events with whether they are the last. An error is an event.

        Events that need not wait go to `post` instead, in their turn. It returns whether there is room for more.
        """
        interval, has_logprobs = self.request.params.stream_interval, self.request.logprobs is not None
        held = dict[int, Delta]()

        def encode(deltas: list[Delta]) -> bytes:
            return self.events(deltas if interval == 1 else _gather(deltas, held, interval))

        def take(delta: Delta) -> bool:
            assert post
            return post(self.later_events(delta) if interval == 1 else encode([delta]))

        try:
            yield self.opening(), False
            async for batch in self.generation.deltas(take if post and not has_logprobs else None):
                for start in range(0, len(batch), _DELTAS_PER_WRITE):  # it is long only behind a slow reader
                    if start:
                        await asyncio.sleep(0)
                    deltas = batch[start : start + _DELTAS_PER_WRITE]
                    in_thread = has_logprobs and is_large(deltas)
                    yield await asyncio.to_thread(encode, deltas) if in_thread else encode(deltas), False
            await self.finish()
            last = self.closing()
        except RequestError as error:
            last = self.failure(ErrorInfo.of(error))
        except Exception:
            _log.exception("A request failed unexpectedly")
            last = self.failure(ErrorInfo.of(RequestError.unexpected()))
        yield last, True

    async def finish(self) -> None:  # noqa: B027
        """What is to be done between the last token and the reply's end."""

    def opening(self) -> bytes:
        """Most dialects wait for the first token, since only then are the worker and its cache hits known."""
        return b""

    @abstractmethod
    def events(self, deltas: Iterable[Delta]) -> bytes: ...

    def later_events(self, delta: Delta) -> bytes:
        """As `events`, for one delta of a worker whose first has been written."""
        return self.events((delta,))

    @abstractmethod
    def closing(self) -> bytes: ...

    @abstractmethod
    def failure(self, error: ErrorInfo) -> bytes: ...


def is_large(deltas: list[Delta]) -> bool:
    """Then they are written in a thread, so that other requests' tokens keep flowing."""
    lists = (scores for delta in deltas for scores in (delta.logprobs, delta.prompt_logprobs) if scores)
    return sum(len(scores) * len(scores[0].token_ids) for scores in lists) > _MANY_LOGPROBS


def _gather(deltas: list[Delta], held: dict[int, Delta], interval: int) -> Iterator[Delta]:
    """Holds each choice's deltas back until they have `stream_interval` tokens."""
    for delta in deltas:
        (merged := held.setdefault(delta.index, Delta(delta.index))).merge(delta)
        if merged.finish_reason or merged.num_tokens >= interval:
            yield held.pop(delta.index)


def named_events(events: Iterable[Json]) -> bytes:
    return b"".join([b"event: %b\ndata: %b\n\n" % (event["type"].encode(), orjson.dumps(event)) for event in events])


class BlockWriter(Writer):
    """The form that the Responses and Messages APIs share: a list of blocks, streamed as named events."""

    def __init__(self, generation: Generation, stem: str = "") -> None:
        """`stem` is what its blocks' ids share."""
        super().__init__(generation)
        self.blocks, self._stem = Blocks(self.plan.decoding), stem or secrets.token_hex(10)

    @abstractmethod
    def block_events(self, change: BlockEvent) -> Iterable[Json]:
        """The events for one change."""

    @abstractmethod
    def final_body(self) -> Json: ...

    def consume(self, deltas: Iterable[Delta]) -> Iterator[Json]:
        """Adds them to the blocks, as their events are drawn."""
        return (event for delta in deltas for change in self.blocks.add(delta) for event in self.block_events(change))

    def events(self, deltas: Iterable[Delta]) -> bytes:
        return self.encode(self.consume(deltas))

    async def body(self) -> Json:
        """It is the stream with its events left out, so that the two cannot differ."""
        async for deltas in self.generation.deltas():
            for _ in self.consume(deltas):
                pass
        await self.finish()
        return self.final_body()

    def encode(self, events: Iterable[Json]) -> bytes:
        return named_events(events)

    def fingerprint(self) -> Json:
        """Neither API has this field of chat's, but their clients keep fields that they do not know."""
        return {"system_fingerprint": self.generation.fingerprint}

    def block_id(self, prefix: str, block: Block) -> str:
        """Its last nine characters differ too, since Mistral's format keeps only those of a call's id."""
        return f"{prefix}_{self._stem}{block.index:03x}"
