"""One choice's tokens, turned into the deltas that every dialect is made from."""

import codecs
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from tercet.v1 import worker_pb2 as pb
from tercet.vocabulary import Vocabulary
from tercet_gateway.output.parsers.base import Parsed, ReplyParser
from tercet_gateway.output.stops import StopMatcher

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


@dataclass(slots=True)
class Delta:
    """More of one choice. A whole choice is its deltas, merged."""

    index: int
    parsed: Parsed = field(default_factory=Parsed)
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
class TextRules:
    vocabulary: Vocabulary
    eos_token_ids: frozenset[int] = frozenset()
    stop: tuple[str, ...] = ()
    include_stop: bool = False
    skip_special_tokens: bool = True
    min_tokens: int = 0
    include_reasoning: bool = True
    parallel_calls: bool = True
    stepwise: bool = False


class _Feeder:
    """Gives a parser its pieces as the stop matcher lets their text go. A marker goes whole, or waits."""

    def __init__(self, parser: ReplyParser, vocabulary: Vocabulary) -> None:
        self.parser, self._added_ids = parser, vocabulary.added_ids
        self._waiting: deque[tuple[int | None, str, int]] = deque()
        self._released = 0

    def add(self, token_id: int | None, text: str, visible: int) -> None:
        """`visible` is how many of its characters the stop matcher sees."""
        self._waiting.append((token_id, text, visible))

    def release(self, count: int, out: Parsed, *, last: bool = False) -> None:
        self._released += count
        while self._waiting:
            token_id, text, visible = self._waiting[0]
            if visible <= self._released:
                self.parser.feed(token_id, text, out)
                self._waiting.popleft()
                self._released -= visible
                continue
            if self._released and (last or token_id not in self._added_ids):
                self.parser.feed(None, text[: self._released], out)
                self._waiting[0], self._released = (None, text[self._released :], visible - self._released), 0
            break
        if last:
            self.parser.finish(out)


class ChoiceDecoder:
    def __init__(self, index: int, rules: TextRules, parser: ReplyParser | None = None) -> None:
        self.index, self._rules = index, rules
        self._utf8 = _Utf8Decoder(errors="replace")
        self._stops = StopMatcher(rules.stop, include_stop=rules.include_stop) if rules.stop else None
        self._feeder = _Feeder(parser, rules.vocabulary) if parser else None
        self._is_plain = not (self._stops or self._feeder)
        self._added_ids, self._bytes_of = rules.vocabulary.added_ids, rules.vocabulary.token_bytes.__getitem__
        self._prompt_logprobs: list[pb.TokenLogprobs] = []
        self.num_tokens = 0

    def decode(self, update: pb.SequenceUpdate) -> Delta | None:
        """None while the prompt is still being scored. Tokens after a stop string are dropped, and not counted."""
        token_ids, finish, rules = update.token_ids[:], update.finish_reason, self._rules
        logprobs = update.logprobs
        if self._is_plain and self.num_tokens and not (finish or logprobs) and self._added_ids.isdisjoint(token_ids):
            # Most updates are of this kind, for which all that follows comes to the same.
            text = self._utf8.decode(b"".join(map(self._bytes_of, token_ids)))
            self.num_tokens += len(token_ids)
            return Delta(self.index, Parsed("", text, []), len(token_ids), 0, token_ids, [], [])
        if self.num_tokens == 0:
            self._prompt_logprobs += update.prompt_logprobs
            if not token_ids and not finish:
                return None
        delta = Delta(self.index, prompt_logprobs=self._prompt_logprobs)
        self._prompt_logprobs = []

        for place, token_id in enumerate(token_ids):
            self.num_tokens += 1
            delta.num_tokens += 1
            stops_here = finish == pb.FINISH_REASON_STOP and place == len(token_ids) - 1
            if rules.include_stop or not stops_here:
                self._take(token_id, delta.parsed)
            reasoning = self._feeder is not None and self._feeder.parser.in_reasoning
            delta.num_reasoning += reasoning
            if rules.include_reasoning or not reasoning:
                delta.token_ids.append(token_id)
                delta.logprobs += logprobs[place : place + 1] if logprobs else ()
            if self._stops and self._stops.matched is not None:
                break
        else:
            if finish:
                self._show(None, self._utf8.decode(b"", final=True), delta.parsed)

        if self._stops and self._stops.matched is not None:
            delta.finish_reason, delta.stop_reason = "stop", self._stops.matched
        elif finish:
            delta.finish_reason = "stop" if finish == pb.FINISH_REASON_STOP else "length"
            if finish == pb.FINISH_REASON_STOP and token_ids[-1] not in rules.eos_token_ids:
                delta.stop_reason = token_ids[-1]
        if delta.finish_reason:
            self._emit(self._stops.flush() if self._stops else "", delta.parsed, last=True)
        if self._feeder and not rules.include_reasoning:
            delta.parsed.reasoning = ""
        if self._feeder and not rules.parallel_calls:
            delta.parsed.calls = [call for call in delta.parsed.calls if call.number == 0]
        return delta

    def _take(self, token_id: int, out: Parsed) -> None:
        vocabulary = self._rules.vocabulary
        if token_id not in vocabulary.added_ids:
            self._show(token_id, self._utf8.decode(vocabulary.token_bytes[token_id]), out)
        elif self._rules.skip_special_tokens and token_id in vocabulary.special_ids:
            if self._feeder:  # it may be markup
                self._feeder.add(token_id, vocabulary.token_text(token_id), 0)
                self._feeder.release(0, out)
        else:
            self._show(None, self._utf8.decode(b"", final=True), out)
            self._show(token_id, vocabulary.token_text(token_id), out)

    def _show(self, token_id: int | None, text: str, out: Parsed) -> None:
        if not text or (self._stops and self._stops.matched is not None):
            return
        if self._feeder:
            self._feeder.add(token_id, text, len(text))
        self._emit(self._stops.feed(text, armed=self.num_tokens > self._rules.min_tokens) if self._stops else text, out)

    def _emit(self, text: str, out: Parsed, *, last: bool = False) -> None:
        if self._feeder:
            self._feeder.release(len(text), out, last=last)
        else:
            out.content += text


class StepwiseDecoder(ChoiceDecoder):
    """For replies that show the order of their reasoning, text and calls. One delta does not keep that order, and how
    many tokens arrive together depends on speculation."""

    def decode(self, update: pb.SequenceUpdate) -> Delta | None:
        if (count := len(update.token_ids)) <= 1:
            return super().decode(update)
        whole, steps = Delta(self.index), []
        for place, token_id in enumerate(update.token_ids):
            finish = update.finish_reason if place == count - 1 else pb.FINISH_REASON_UNSPECIFIED
            one = pb.SequenceUpdate(
                token_ids=[token_id], logprobs=update.logprobs[place : place + 1], finish_reason=finish
            )
            step = super().decode(one)
            assert step is not None
            whole.merge(step)
            steps.append(step)
            if step.finish_reason:
                break
        whole.steps = steps
        return whole
