"""One choice's tokens, turned into the deltas that every dialect is made from."""

import codecs
from dataclasses import dataclass, field

from tercet.v1 import worker_pb2 as pb
from tercet_gateway.output.stops import StopMatcher
from tercet_gateway.output.vocabulary import Vocabulary

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


@dataclass(slots=True)
class Delta:
    """More of one choice. A whole choice is its deltas, merged."""

    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[pb.TokenLogprobs] = field(default_factory=list)
    prompt_logprobs: list[pb.TokenLogprobs] = field(default_factory=list)  # all of them, in a choice's first delta
    finish_reason: str | None = None
    stop_reason: str | int | None = None

    def merge(self, later: "Delta") -> None:
        self.text += later.text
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


class ChoiceDecoder:
    def __init__(self, index: int, rules: TextRules) -> None:
        self.index, self._rules = index, rules
        self._utf8 = _Utf8Decoder(errors="replace")
        self._stops = StopMatcher(rules.stop, include_stop=rules.include_stop) if rules.stop else None
        self._prompt_logprobs: list[pb.TokenLogprobs] = []
        self.num_tokens = 0

    def decode(self, update: pb.SequenceUpdate) -> Delta | None:
        """None while the prompt is still being scored. Tokens after a stop string are dropped, and not counted."""
        token_ids, finish = update.token_ids[:], update.finish_reason
        if self.num_tokens == 0:
            self._prompt_logprobs += update.prompt_logprobs
            if not token_ids and not finish:
                return None
        delta, rules = Delta(self.index, "", token_ids, update.logprobs[:], self._prompt_logprobs), self._rules
        self._prompt_logprobs = []

        for count, token_id in enumerate(token_ids, 1):
            self.num_tokens += 1
            last = finish and count == len(token_ids)
            hidden = (rules.skip_special_tokens and token_id in rules.vocabulary.special_ids) or (
                last and finish == pb.FINISH_REASON_STOP and not rules.include_stop
            )
            text = self._utf8.decode(b"" if hidden else rules.vocabulary.token_bytes[token_id], final=bool(last))
            if self._stops is None:
                delta.text += text
                continue
            delta.text += self._stops.feed(text, armed=self.num_tokens > rules.min_tokens)
            if self._stops.matched is not None:
                del delta.token_ids[count:], delta.logprobs[count:]
                delta.finish_reason, delta.stop_reason = "stop", self._stops.matched
                return delta

        if finish:
            delta.text += self._stops.flush() if self._stops else ""
            delta.finish_reason = "stop" if finish == pb.FINISH_REASON_STOP else "length"
            if finish == pb.FINISH_REASON_STOP and token_ids[-1] not in rules.eos_token_ids:
                delta.stop_reason = token_ids[-1]
        return delta
