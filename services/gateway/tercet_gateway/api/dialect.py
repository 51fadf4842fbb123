"""What a dialect is: the JSON that one reply's deltas are written as."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import ClassVar

import orjson

from tercet.v1.render_pb2 import Prompt
from tercet_gateway.api.logprobs import LogprobWriter
from tercet_gateway.inputs import shown_ids
from tercet_gateway.output.choice import Delta
from tercet_gateway.planning import Plan
from tercet_gateway.request import GenerationRequest
from tercet_gateway.schema import Json


class Dialect(ABC):
    """Chunks and bodies are given without their head and their usage."""

    chunk_object: ClassVar[str]
    body_object: ClassVar[str]
    reports_load: ClassVar[bool] = True

    def __init__(self, request: GenerationRequest, plan: Plan) -> None:
        self.request, self.fields, self.plan = request, request.fields, plan
        self.logprobs = LogprobWriter(plan.rules.vocabulary, tokens_as_ids=self.fields.return_tokens_as_token_ids)
        self.created = int(time.time())

    def head(self, *, streamed: bool) -> Json:
        kind = self.chunk_object if streamed else self.body_object
        return {"id": self.request.id, "object": kind, "created": self.created, "model": self.plan.model.name}

    @property
    def only_text_varies(self) -> bool:
        """Among the chunks of deltas that have only text, other than a choice's first and last."""
        return self.request.logprobs is None and not self.fields.return_token_ids

    def opening_chunks(self) -> Iterable[Json]:
        return ()

    def in_order(self, deltas: Iterable[Delta]) -> Iterable[Delta]:
        """Those that can be written now. One that needs another choice's prompt logprobs waits for them."""
        return deltas

    @abstractmethod
    def chunk(self, delta: Delta) -> Json | None:
        """None if the delta has nothing that the caller asked for."""

    @abstractmethod
    def body(self, choices: list[Delta]) -> Json: ...

    def prompt_token_ids(self, prompt: Prompt) -> list[int] | None:
        """A prompt with embeddings in it has none."""
        if not self.fields.return_token_ids or (min(prompt.token_ids) < 0 and not self.plan.encoded.tiles):
            return None
        return shown_ids(prompt, self.plan.model)

    def prompt_logprobs(self, choice: Delta) -> list[orjson.Fragment | None] | None:
        most = self.fields.prompt_logprobs
        return None if most is None else self.logprobs.prompt(choice.prompt_logprobs, most)
