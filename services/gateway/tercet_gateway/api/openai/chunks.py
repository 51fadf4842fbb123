"""Replies in the form that chat, completions and generate share: choices, streamed as chunks that end with [DONE]."""

import asyncio
import copy
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import ClassVar

import orjson

from tercet.model.prompts import public_token_ids
from tercet.replies.reply import ParsedDelta
from tercet.runtime.settings import HttpSettings
from tercet_gateway.api.openai.logprobs import LogprobWriter
from tercet_gateway.api.writer import Writer, is_large
from tercet_gateway.output.choice import Delta
from tercet_gateway.protocol.error_bodies import ErrorInfo
from tercet_gateway.protocol.fields import StreamOptions
from tercet_gateway.protocol.schema import Json
from tercet_gateway.serving.generation import Generation, Usage
from tercet_gateway.serving.planning import Plan

_PLACEHOLDER = secrets.token_hex(16)  # no caller can know it, so it is nowhere else in an event
_DONE = b"data: [DONE]\n\n"


class ChoiceFormat(ABC):
    """The JSON that a route writes its choices as. `chunk` and `body` leave out the head and the usage."""

    chunk_object: ClassVar[str]
    body_object: ClassVar[str]

    def __init__(self, plan: Plan) -> None:
        self.request, self.params, self.plan = plan.request, plan.request.params, plan
        self.logprobs = LogprobWriter(plan.decoding.vocabulary, tokens_as_ids=self.params.return_tokens_as_token_ids)
        self.created = int(time.time())
        # Among the chunks of deltas that have only text, other than a choice's first and last.
        self.only_text_varies = self.request.logprobs is None and not self.params.return_token_ids

    def head(self, *, streamed: bool) -> Json:
        kind = self.chunk_object if streamed else self.body_object
        return {"id": self.request.id, "object": kind, "created": self.created, "model": self.plan.model.name}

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

    def prompt_token_ids(self, number: int) -> list[int] | None:
        """A prompt with embeddings in it has none."""
        prompt = self.plan.prompts[number]
        if not self.params.return_token_ids or (min(prompt.token_ids) < 0 and not self.plan.encoded.media):
            return None
        return public_token_ids(prompt.token_ids, self.plan.encoded.media)

    def prompt_logprobs(self, choice: Delta) -> list[orjson.Fragment | None] | None:
        most = self.params.prompt_logprobs
        return None if most is None else self.logprobs.prompt(choice.prompt_logprobs, most)

    def error(self, error: ErrorInfo) -> Json:
        return error.for_openai()

    async def whole_body(self, choices: list[Delta], usage: Usage, fingerprint: str | None = None) -> Json:
        body = await asyncio.to_thread(self.body, choices) if is_large(choices) else self.body(choices)
        rest = {"system_fingerprint": fingerprint, "service_tier": None, "kv_transfer_params": None}
        return {**self.head(streamed=False), **body, "usage": usage.for_chat(), **rest}


def _event(content: Json) -> bytes:
    return b"data: %b\n\n" % orjson.dumps(content)


class ChunkWriter(Writer):
    """Most of a choice's events differ in their text alone. The format writes one as a template for the rest."""

    def __init__(self, choice_format: type[ChoiceFormat], generation: Generation, settings: HttpSettings) -> None:
        super().__init__(generation)
        self._format = choice_format(self.plan)
        self._head = self._format.head(streamed=True)
        self._fingerprint: str | None = None  # the one that is in the head, and so in the templates
        forced = settings.enable_force_include_usage
        options = self.request.params.stream_options or StreamOptions()
        self._final_usage = forced or options.include_usage
        self._running_usage = forced or (options.include_usage and options.continuous_usage_stats)
        self._opening_usage = copy.copy(generation.usage)  # before any token
        self._uses_templates = self._format.only_text_varies and not self._running_usage
        self._begun: set[int] = set()  # the choices that may have templates
        self._content_templates: dict[int, list[bytes]] = {}  # by choice: what goes around the text
        self._reasoning_templates: dict[int, list[bytes]] = {}

    async def body(self) -> Json:
        choices = await self.generation.choices()
        return await self._format.whole_body(choices, self.generation.usage, self.generation.fingerprint)

    def events(self, deltas: Iterable[Delta]) -> bytes:
        if self.generation.fingerprint is not self._fingerprint:
            return self._change_worker() + self.events(deltas)
        return b"".join(map(self.later_events, deltas))

    def later_events(self, delta: Delta) -> bytes:
        parsed, index = delta.parsed, delta.index
        if not (delta.finish_reason or parsed.calls) and (not parsed.content) != (not parsed.reasoning):
            templates = self._content_templates if parsed.content else self._reasoning_templates
            if (template := templates.get(index)) is None and index in self._begun:
                template = templates[index] = self._template(index, of_reasoning=not parsed.content)
            if template:
                return orjson.dumps(parsed.content or parsed.reasoning).join(template)
        if not self._uses_templates:
            return self._chunks(map(self._format.chunk, self._format.in_order((delta,))))
        self._begun.add(index)
        if delta.finish_reason:
            self._content_templates.pop(index, None)
            self._reasoning_templates.pop(index, None)
        return self._chunks([self._format.chunk(delta)])

    def closing(self) -> bytes:
        usage = {"choices": [], "usage": self.generation.usage.for_chat()}
        return _event(self._head | usage) + _DONE if self._final_usage else _DONE

    def failure(self, error: ErrorInfo) -> bytes:
        return _event(self._format.error(error)) + _DONE

    def _change_worker(self) -> bytes:
        is_first = self._fingerprint is None
        self._head["system_fingerprint"] = self._fingerprint = self.generation.fingerprint
        self._content_templates, self._reasoning_templates = {}, {}
        return self._chunks(self._format.opening_chunks(), self._opening_usage) if is_first else b""

    def _chunks(self, chunks: Iterable[Json | None], usage: Usage | None = None) -> bytes:
        shared = self._head
        if self._running_usage:
            shared = shared | {"usage": (usage or self.generation.usage).for_chat()}
        return b"".join([_event(shared | chunk) for chunk in chunks if chunk])

    def _template(self, index: int, *, of_reasoning: bool) -> list[bytes]:
        placeholder = ParsedDelta(reasoning=_PLACEHOLDER) if of_reasoning else ParsedDelta(content=_PLACEHOLDER)
        return self._chunks([self._format.chunk(Delta(index, placeholder))]).split(orjson.dumps(_PLACEHOLDER))
