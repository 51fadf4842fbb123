"""Reads a streamed reply: when its output came, and whether the server did the work."""

from itertools import pairwise
from typing import Any, NamedTuple

import orjson

from tercet.cli.bench.workloads import SampleRequest
from tercet.runtime.errors import quoted

_OUTPUT_KEYS = "content", "reasoning", "reasoning_content", "tool_calls"


class RequestFailure(Exception):
    """A request failed. Failures are counted by `kind`, and `detail` says more about this one."""

    def __init__(self, kind: str, detail: str) -> None:
        super().__init__(f"{kind}: {detail}")
        self.kind, self.detail = kind, detail


class RequestMetrics(NamedTuple):
    first_token_s: float
    gaps_s: list[float]  # between the chunks that had output
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int


def error_message(body: bytes) -> str:
    try:
        error = orjson.loads(body)
        error = error.get("error", error)
        message = error.get("message", error) if isinstance(error, dict) else error
    except (ValueError, AttributeError):
        message = body.decode(errors="replace")
    return quoted(str(message).strip(), 300)


class EventReader:
    def __init__(self, started: float) -> None:
        self._started = started
        self.arrivals: list[float] = []
        self._usage: Any = None
        self._finished = False
        self._partial = b""

    def feed(self, data: bytes, now: float) -> None:
        *lines, self._partial = (self._partial + data).split(b"\n")
        for line in lines:
            if line.startswith(b"data:") and (payload := line[5:].strip()) not in (b"", b"[DONE]"):
                try:
                    self._read(payload, now)
                except (ValueError, AttributeError, TypeError):
                    raise RequestFailure("malformed event", quoted(payload.decode(errors="replace"))) from None

    def _read(self, payload: bytes, now: float) -> None:
        event = orjson.loads(payload)
        if event.get("error"):
            raise RequestFailure("error event", error_message(payload))
        self._usage = event.get("usage") or self._usage
        for choice in event.get("choices") or ():
            self._finished = self._finished or bool(choice.get("finish_reason"))
            # A chat opens with a chunk that has only a role. A reply of special tokens has only its end to show.
            has_output = choice.get("text") or any(map((choice.get("delta") or {}).get, _OUTPUT_KEYS))
            if has_output or (self._finished and not self.arrivals):
                self.arrivals.append(now)

    def answer(self, sample: SampleRequest) -> RequestMetrics:
        """Call when the stream has ended."""
        if not self._finished:
            raise RequestFailure("cut off", f"the reply ended after {len(self.arrivals)} chunks, with no finish_reason")
        try:
            prompt, output = int(self._usage["prompt_tokens"]), int(self._usage["completion_tokens"])
            cached = int((self._usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0)
        except (LookupError, ValueError, AttributeError, TypeError):
            raise RequestFailure("no usage", "the server must honour stream_options.include_usage") from None
        if output != (expected := sample.output_tokens):
            advice = "; the server must honour ignore_eos and have room for them" if output < expected else ""
            raise RequestFailure("wrong output length", f"asked for {expected} tokens and got {output}{advice}")
        if prompt < (sent := sample.prompt_tokens) or (prompt > sent and not isinstance(sample.prompt, str)):
            raise RequestFailure("wrong prompt length", f"sent {sent} tokens, and the server read {prompt}")
        gaps_s = [later - earlier for earlier, later in pairwise(self.arrivals)]
        return RequestMetrics(self.arrivals[0] - self._started, gaps_s, prompt, cached, output)
