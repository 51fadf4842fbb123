"""One choice's tokens, turned into the deltas that every dialect is made from."""

import codecs
from collections.abc import Sequence
from dataclasses import dataclass, field

from tercet.model.vocabulary import Vocabulary
from tercet.replies.parser import ReplyParser
from tercet.replies.reply import ParsedDelta
from tercet.v1 import worker_pb2 as pb
from tercet_gateway.output.checks import SchemaChecks
from tercet_gateway.output.parsed_output import ParsedOutput
from tercet_gateway.output.stops import StopMatcher


@dataclass(slots=True)
class Delta:
    """More of one choice. A whole choice is its deltas, merged."""

    index: int
    parsed: ParsedDelta = field(default_factory=ParsedDelta)
    num_tokens: int = 0  # also counts reasoning that is hidden
    num_reasoning: int = 0
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[pb.TokenLogprobs] = field(default_factory=list)
    prompt_logprobs: list[pb.TokenLogprobs] = field(default_factory=list)  # all of them, in a choice's first delta
    finish_reason: str | None = None
    stop_reason: str | int | None = None
    steps: "Sequence[Delta]" = ()  # the same, token by token, where a `StepwiseDecoder` had several at once

    def merge(self, later: "Delta") -> None:
        self.parsed.content += later.parsed.content
        self.parsed.reasoning += later.parsed.reasoning
        self.parsed.calls += later.parsed.calls
        self.num_tokens += later.num_tokens
        self.num_reasoning += later.num_reasoning
        self.token_ids += later.token_ids
        self.logprobs += later.logprobs
        self.prompt_logprobs += later.prompt_logprobs
        self.finish_reason, self.stop_reason = later.finish_reason, later.stop_reason


@dataclass(frozen=True, slots=True)
class DecodeParams:
    vocabulary: Vocabulary
    eos_token_ids: frozenset[int] = frozenset()
    stop: tuple[str, ...] = ()
    include_stop: bool = False
    skip_special_tokens: bool = True
    min_tokens: int = 0
    include_reasoning: bool = True
    parallel_calls: bool = True
    stepwise: bool = False


class ChoiceDecoder:
    def __init__(
        self,
        index: int,
        decoding: DecodeParams,
        parser: ReplyParser | None = None,
        checks: "SchemaChecks | ChoiceDecoder | None" = None,
    ) -> None:
        """Where this one's content is not the bare answer, `checks` is another decoder that has them."""
        self.index, self._decoding, self._checks = index, decoding, checks
        self._open_character = b""
        self._stops = StopMatcher(decoding.stop, include_stop=decoding.include_stop) if decoding.stop else None
        self._parsed = ParsedOutput(parser, self._stops) if parser else None
        self._is_plain = not (self._stops or self._parsed or checks)
        self._added_ids, self._token_bytes = decoding.vocabulary.added_ids, decoding.vocabulary.token_bytes
        self._prompt_logprobs: list[pb.TokenLogprobs] = []
        self.num_tokens = 0

    def decode(self, update: pb.SequenceUpdate) -> Delta | None:
        """None while the prompt is still being scored. Tokens after a stop string are dropped, and not counted.

        Raises a `RequestError` where an answer or a call turns out to break its schema.
        """
        token_ids, finish = update.token_ids[:], update.finish_reason
        if self._is_plain and self.num_tokens and not finish and self._added_ids.isdisjoint(token_ids):
            # Most updates are of this kind, for which all that follows comes to the same.
            text = ""
            for token_id in token_ids:
                text += self._text(self._token_bytes[token_id])
            self.num_tokens += len(token_ids)
            return Delta(self.index, ParsedDelta("", text, []), len(token_ids), 0, token_ids, [], [])
        if logprobs := update.logprobs:  # then every token has them
            self._is_plain = False
        if self.num_tokens == 0:
            self._prompt_logprobs += update.prompt_logprobs
            if not token_ids and not finish:
                return None
        delta, decoding = Delta(self.index, prompt_logprobs=self._prompt_logprobs), self._decoding
        self._prompt_logprobs = []

        for position, token_id in enumerate(token_ids):
            self.num_tokens += 1
            delta.num_tokens += 1
            stops_here = finish == pb.FINISH_REASON_STOP and position == len(token_ids) - 1
            if decoding.include_stop or not stops_here:
                self._take(token_id, delta.parsed)
            reasoning = self._parsed is not None and self._parsed.parser.in_reasoning
            delta.num_reasoning += reasoning
            if decoding.include_reasoning or not reasoning:
                delta.token_ids.append(token_id)
                delta.logprobs += logprobs[position : position + 1] if logprobs else ()
            if self._stops and self._stops.matched is not None:
                break
        else:
            if finish:
                self._finish(delta, token_ids[-1] if finish == pb.FINISH_REASON_STOP else None)

        if self._stops and self._stops.matched is not None:
            delta.finish_reason, delta.stop_reason = "stop", self._stops.matched
        if self._parsed:
            if delta.finish_reason:
                self._parsed.flush(delta.parsed)
            if not decoding.include_reasoning:
                delta.parsed.reasoning = ""
            if not decoding.parallel_calls:
                delta.parsed.calls = [call for call in delta.parsed.calls if call.number == 0]
        elif self._stops and delta.finish_reason:
            delta.parsed.content += self._stops.flush()
        if isinstance(self._checks, ChoiceDecoder):
            self._checks.decode(update)
        elif self._checks:
            self._checks.add(delta.parsed, is_whole=delta.finish_reason == "stop" and delta.stop_reason is None)
        return delta

    def _text(self, data: bytes, *, final: bool = False) -> str:
        """As an incremental decoder, which would take twice as long."""
        data = self._open_character + data
        text, used = codecs.utf_8_decode(data, "replace", final)
        self._open_character = data[used:]
        return text

    def _finish(self, delta: Delta, stop_token_id: int | None) -> None:
        self._show(None, self._text(b"", final=True), delta.parsed)
        is_cut = stop_token_id not in self._decoding.eos_token_ids
        delta.finish_reason = "length" if stop_token_id is None else "stop"
        delta.stop_reason = stop_token_id if is_cut else None
        if self._parsed:
            self._parsed.finish(delta.parsed, is_cut=is_cut, armed=self.num_tokens > self._decoding.min_tokens)

    def _take(self, token_id: int, out: ParsedDelta) -> None:
        vocabulary = self._decoding.vocabulary
        if token_id not in vocabulary.added_ids:
            self._show(token_id, self._text(vocabulary.token_bytes[token_id]), out)
            return
        text = vocabulary.token_text(token_id)
        if not (self._decoding.skip_special_tokens and token_id in vocabulary.special_ids):
            self._show(None, self._text(b"", final=True), out)
            self._show(token_id, text, out)
        elif self._parsed:  # it may be markup, and the parser skips it otherwise
            self._show(token_id, text, out)
        in_reasoning = self._parsed and self._parsed.parser.in_reasoning
        if self._stops and in_reasoning and self.num_tokens > self._decoding.min_tokens:
            self._stops.match_marker(text)

    def _show(self, token_id: int | None, text: str, out: ParsedDelta) -> None:
        if not text or (self._stops and self._stops.matched is not None):
            return
        armed = self.num_tokens > self._decoding.min_tokens
        if self._parsed:
            self._parsed.feed(token_id, text, out, armed=armed)
        else:
            out.content += self._stops.feed(text, armed=armed) if self._stops else text


class StepwiseDecoder(ChoiceDecoder):
    """For replies that show the order of their reasoning, text and calls. One delta does not keep that order, and how
    many tokens arrive together depends on speculation."""

    def decode(self, update: pb.SequenceUpdate) -> Delta | None:
        if (count := len(update.token_ids)) <= 1:
            return super().decode(update)
        whole, steps = Delta(self.index), []
        for position, token_id in enumerate(update.token_ids):
            finish = update.finish_reason if position == count - 1 else pb.FINISH_REASON_UNSPECIFIED
            one = pb.SequenceUpdate(
                token_ids=[token_id], logprobs=update.logprobs[position : position + 1], finish_reason=finish
            )
            step = super().decode(one)
            assert step is not None
            whole.merge(step)
            steps.append(step)
            if step.finish_reason:
                break
        whole.steps = steps
        return whole
