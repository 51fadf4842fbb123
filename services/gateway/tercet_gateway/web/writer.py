"""What each API supplies: how one generation is written, as events or as one body."""

from abc import ABC, abstractmethod
from collections.abc import Iterable

from fastapi import Request, Response

from tercet.runtime.errors import RequestError
from tercet_gateway.generation import Generation
from tercet_gateway.output.choice import Delta
from tercet_gateway.request import GenerationRequest

_MANY_LOGPROBS = 1024


class Writer(ABC):
    """A stream is `opening`, then `events` any number of times, then `closing` or `failure`."""

    def __init__(self, http: Request, request: GenerationRequest, generation: Generation) -> None:
        self.http, self.request, self.generation = http, request, generation

    @abstractmethod
    async def whole(self) -> Response: ...

    @abstractmethod
    def opening(self) -> bytes: ...

    @abstractmethod
    def events(self, deltas: Iterable[Delta]) -> bytes: ...

    @abstractmethod
    def closing(self) -> bytes: ...

    @abstractmethod
    def failure(self, error: RequestError) -> bytes: ...


def is_large(deltas: list[Delta]) -> bool:
    """Then they are written in a thread, so that other requests' tokens keep flowing."""
    lists = (scores for delta in deltas for scores in (delta.logprobs, delta.prompt_logprobs) if scores)
    return sum(len(scores) * len(scores[0].token_ids) for scores in lists) > _MANY_LOGPROBS
