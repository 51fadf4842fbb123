"""How a transcription is written: as one body in any of its formats, or as events."""

import codecs
import logging
import math
import time
from collections.abc import AsyncIterator

import orjson

from tercet.runtime.errors import RequestError
from tercet_gateway.api.audio import segments
from tercet_gateway.api.audio.transcription import Transcription
from tercet_gateway.output.choice import Delta
from tercet_gateway.protocol.error_bodies import ErrorInfo
from tercet_gateway.protocol.schema import Json

_log = logging.getLogger(__name__)
_DONE = b"data: [DONE]\n\n"


class TranscriptionWriter:
    def __init__(self, transcription: Transcription) -> None:
        self._transcription, self._body, self._created = transcription, transcription.body, int(time.time())
        self._vocabulary, self._speech = transcription.model.vocabulary, transcription.model.description.speech
        self._texts: list[str] = []
        self._logprobs: list[Json] = []

    @property
    def finish_reason(self) -> str:
        return "length" if self._transcription.is_cut else "stop"

    async def body(self) -> Json | str:
        if self._body.is_timed:
            return await self._timed_body()
        async for _ in self._pieces():
            pass
        return self._text() + "\n" if self._body.response_format == "text" else self._whole() | self._duration()

    async def stream(self) -> AsyncIterator[tuple[bytes, bool]]:
        """As `Writer.stream`. It returns once the first text has come, so that an early refusal has its status."""
        first = await anext(pieces := self._pieces(), None)
        return self._events(first, pieces)

    async def _events(self, first: Json | None, pieces: AsyncIterator[Json]) -> AsyncIterator[tuple[bytes, bool]]:
        try:
            while first:
                yield self._event("transcript.text.delta", first, {"delta": {"content": first["delta"]}}), False
                first = await anext(pieces, None)
            used = self._transcription.usage.prompt_tokens, self._transcription.usage.completion_tokens
            usage = {"type": "tokens", "input_tokens": used[0], "output_tokens": used[1], "total_tokens": sum(used)}
            choice = {"delta": {"content": ""}, "finish_reason": self.finish_reason}
            last = self._event("transcript.text.done", self._whole() | {"usage": usage}, choice) + _DONE
        except RequestError as error:
            last = self.failure(ErrorInfo.of(error))
        except Exception:
            _log.exception("A request failed unexpectedly")
            last = self.failure(ErrorInfo.of(RequestError.unexpected()))
        yield last, True

    def failure(self, error: ErrorInfo) -> bytes:
        return _data(error.for_openai()) + _DONE

    def _event(self, kind: str, fields: Json, choice: Json) -> bytes:
        """OpenAI's event is vLLM's chunk too."""
        own = self._transcription
        chunk = "translation.chunk" if own.task == "translate" else "transcription.chunk"
        head = {"id": own.id, "object": chunk, "created": self._created, "model": own.model.name, "choices": [choice]}
        return _data({"type": kind, **fields, **head})

    async def _pieces(self) -> AsyncIterator[Json]:
        utf8, scores = codecs.getincrementaldecoder("utf-8")(errors="replace"), list[Json]()
        async for _, delta in self._transcription.deltas():
            places = [at for at, one in enumerate(delta.token_ids) if one < self._speech.timestamps.eos_token_id]
            spelled = [self._vocabulary.token_bytes[delta.token_ids[at]] for at in places]
            for at, own in zip(places, spelled, strict=True) if self._body.include else ():
                logprob = delta.logprobs[at].logprobs[0]
                scores.append({"token": own.decode(errors="replace"), "bytes": list(own), "logprob": logprob})
            text = utf8.decode(b"".join(spelled), final=bool(delta.finish_reason))
            if text := text if self._texts else text.lstrip():
                self._texts.append(text)
                self._logprobs += scores
                yield {"delta": text, **({"logprobs": scores} if self._body.include else {})}
                scores = []

    def _text(self) -> str:
        return "".join(self._texts)

    def _whole(self) -> Json:
        scores = {"logprobs": self._logprobs} if self._body.include else {}
        return {"text": self._text(), **scores, "finish_reason": self.finish_reason}

    def _duration(self) -> Json:
        return {"usage": {"type": "duration", "seconds": math.ceil(self._transcription.seconds)}}

    async def _timed_body(self) -> Json | str:
        own, found, whole = self._transcription, list[segments.Segment](), Delta(0)
        async for window, delta in own.deltas():
            whole.merge(delta)
            if delta.finish_reason:
                found += segments.find_segments(window, whole, self._speech.timestamps, self._vocabulary)
                whole = Delta(0)
        if self._body.response_format != "verbose_json":
            return (segments.to_srt if self._body.response_format == "srt" else segments.to_vtt)(found)
        self._texts = ["".join(segment.text for segment in found).lstrip()]
        # A translation's language is that of its text, as at OpenAI. Where nobody spoke, none was detected.
        language = self._speech.language_names.get("en" if own.task == "translate" else own.language, "")
        listed = [segment.to_json(number, self._body.temperature or 0.0) for number, segment in enumerate(found)]
        head = {"task": own.task, "language": language, "duration": round(own.seconds, 2)}
        return head | self._whole() | {"segments": listed} | self._duration()


def _data(event: Json) -> bytes:
    return b"data: %b\n\n" % orjson.dumps(event)
