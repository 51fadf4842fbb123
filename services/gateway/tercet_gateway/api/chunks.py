"""Replies in the form that chat, completions and generate share: choices, streamed as chunks that end with [DONE]."""

import asyncio
import copy
import secrets
from collections.abc import Iterable
from functools import partial

import orjson
from fastapi import Request, Response

from tercet.runtime.errors import RequestError
from tercet_gateway.api.dialect import Dialect
from tercet_gateway.fields import StreamOptions
from tercet_gateway.generation import Generation, Usage
from tercet_gateway.output.choice import Delta
from tercet_gateway.output.parsers.base import Parsed
from tercet_gateway.pipeline import Pipeline
from tercet_gateway.request import GenerationRequest
from tercet_gateway.schema import Json
from tercet_gateway.web import errors, headers
from tercet_gateway.web.reply import Reply
from tercet_gateway.web.writer import Writer, is_large

_BLANK = secrets.token_hex(16)  # no caller can know it, so it is nowhere else in an event
_DONE = b"data: [DONE]\n\n"


def reply(request: GenerationRequest, dialect: type[Dialect]) -> Response:
    return Reply(request, partial(_ChunkWriter, dialect))


async def whole_body(dialect: Dialect, choices: list[Delta], usage: Usage, fingerprint: str | None = None) -> Json:
    body = await asyncio.to_thread(dialect.body, choices) if is_large(choices) else dialect.body(choices)
    rest = {"system_fingerprint": fingerprint, "service_tier": None, "kv_transfer_params": None}
    return {**dialect.head(streamed=False), **body, "usage": usage.to_json(), **rest}


def _event(content: Json) -> bytes:
    return b"data: %b\n\n" % orjson.dumps(content)


class _ChunkWriter(Writer):
    """Most of a choice's events differ in their text alone. The dialect writes one with a blank, to be filled in."""

    def __init__(
        self, dialect: type[Dialect], http: Request, request: GenerationRequest, generation: Generation
    ) -> None:
        super().__init__(http, request, generation)
        self._dialect = dialect(request, generation.plan)
        self._head = self._dialect.head(streamed=True)
        self._fingerprint: str | None = None  # the one that is in the head, and so in the forms
        forced = Pipeline.of(http).settings.enable_force_include_usage
        options = request.fields.stream_options or StreamOptions()
        self._final_usage = forced or options.include_usage
        self._running_usage = forced or (options.include_usage and options.continuous_usage_stats)
        self._opening_usage = copy.copy(generation.usage)  # before any token
        self._fills_blanks = self._dialect.only_text_varies and not self._running_usage
        self._begun: set[int] = set()
        # By choice, for content and for reasoning: what goes around the text.
        self._forms: tuple[dict[int, list[bytes]], ...] = {}, {}

    async def whole(self) -> Response:
        choices = await self.generation.choices()
        body = await whole_body(self._dialect, choices, self.generation.usage, self.generation.fingerprint)
        orca = headers.load_metrics(self.http, self.generation.worker_load) if self._dialect.reports_load else None
        return errors.json_response(body, headers=orca)

    def opening(self) -> bytes:
        """The opening chunks wait for the first tokens, since only then is it known which worker makes them."""
        return b""

    def events(self, deltas: Iterable[Delta]) -> bytes:
        if self.generation.fingerprint is not self._fingerprint:
            return self._change_worker() + self.events(deltas)
        if self._fills_blanks:
            return b"".join(map(self._delta, deltas))
        return self._chunks(map(self._dialect.chunk, self._dialect.in_order(deltas)))

    def closing(self) -> bytes:
        usage = {"choices": [], "usage": self.generation.usage.to_json()}
        return _event(self._head | usage) + _DONE if self._final_usage else _DONE

    def failure(self, error: RequestError) -> bytes:
        return _event(errors.envelope(self.http, error)) + _DONE

    def _change_worker(self) -> bytes:
        is_first = self._fingerprint is None
        self._head["system_fingerprint"] = self._fingerprint = self.generation.fingerprint
        self._forms = {}, {}
        return self._chunks(self._dialect.opening_chunks(), self._opening_usage) if is_first else b""

    def _chunks(self, chunks: Iterable[Json | None], usage: Usage | None = None) -> bytes:
        shared = self._head
        if self._running_usage:
            shared = shared | {"usage": (usage or self.generation.usage).to_json()}
        return b"".join([_event(shared | chunk) for chunk in chunks if chunk])

    def _delta(self, delta: Delta) -> bytes:
        parsed, index = delta.parsed, delta.index
        if not (delta.finish_reason or parsed.calls) and (not parsed.content) != (not parsed.reasoning):
            forms = self._forms[not parsed.content]
            if index not in forms and index in self._begun:
                blank = Parsed(content=_BLANK) if parsed.content else Parsed(reasoning=_BLANK)
                forms[index] = self._chunks([self._dialect.chunk(Delta(index, blank))]).split(orjson.dumps(_BLANK))
            if form := forms.get(index):
                return orjson.dumps(parsed.content or parsed.reasoning).join(form)
        self._begun.add(index)
        if delta.finish_reason:
            for forms in self._forms:
                forms.pop(index, None)
        return self._chunks([self._dialect.chunk(delta)])
