"""A generation as a completion, for OpenAI's, vLLM's and ktransformers' clients at once."""

from collections.abc import Iterable, Iterator
from typing import Any

from tercet.v1.worker_pb2 import TokenLogprobs
from tercet_gateway.api.openai.chunks import ChoiceFormat
from tercet_gateway.output.choice import Delta
from tercet_gateway.output.offsets import TextOffsets, prompt_offsets
from tercet_gateway.protocol.error_bodies import ErrorInfo
from tercet_gateway.protocol.schema import Json
from tercet_gateway.serving.planning import Plan


class CompletionFormat(ChoiceFormat):
    """Only a prompt's first sample scores it, and the others show the same scores."""

    chunk_object = body_object = "text_completion"

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self._offsets: dict[int, TextOffsets] = {}  # by choice, once it has begun
        self._text_lens: dict[int, int] = {}
        self._prompt_scores: dict[int, list[TokenLogprobs]] = {}  # by prompt, as are the next two
        self._echoed: dict[int, dict[str, list[Any]]] = {}
        self._waiting: dict[int, list[Delta]] = {}

    def in_order(self, deltas: Iterable[Delta]) -> Iterator[Delta]:
        for delta in deltas:
            number, sample = divmod(delta.index, self.plan.n)
            if not self.request.prompt_logprobs or number in self._prompt_scores:
                yield delta
            elif sample:
                self._waiting.setdefault(number, []).append(delta)
            else:
                self._prompt_scores[number] = delta.prompt_logprobs
                yield from (delta, *self._waiting.pop(number, ()))

    def chunk(self, delta: Delta) -> Json | None:
        choice = self._choice(delta)
        if not (choice["text"] or delta.finish_reason or delta.logprobs or self.params.return_token_ids):
            return None
        choice["delta"] = {"content": choice["text"]}  # where ktransformers' clients look
        return {"choices": [choice]}

    def body(self, choices: list[Delta]) -> Json:
        one_of_each = {choice.index // self.plan.n: choice for choice in reversed(choices)}
        self._prompt_scores = {number: choice.prompt_logprobs for number, choice in one_of_each.items()}
        scores = {number: self.prompt_logprobs(choice) for number, choice in one_of_each.items()}
        return {
            "choices": [self._choice(one) | {"prompt_logprobs": scores[one.index // self.plan.n]} for one in choices]
        }

    def error(self, error: ErrorInfo) -> Json:
        return error.for_completions()

    def _choice(self, delta: Delta) -> Json:
        number, decoding, first = delta.index // self.plan.n, self.plan.decoding, delta.index not in self._offsets
        echo = self._prompt_text(number) if first and self.params.echo else None
        if first:
            skipped, start = decoding.vocabulary.special_ids if decoding.skip_special_tokens else (), len(echo or "")
            self._offsets[delta.index] = TextOffsets(decoding.vocabulary, skipped, start)
            self._text_lens[delta.index] = start
        return {
            "index": delta.index,
            "text": (echo or "") + delta.parsed.content,
            "logprobs": self._logprobs(delta, echo) if self.request.logprobs else None,
            "finish_reason": delta.finish_reason,
            "stop_reason": delta.stop_reason,
            "token_ids": delta.token_ids if self.params.return_token_ids else None,
            "prompt_token_ids": self.prompt_token_ids(number) if first else None,
        }

    def _logprobs(self, delta: Delta, echo: str | None) -> Json:
        # `prompt_logprobs` may have asked for more than `logprobs` did.
        most = None if self.params.logprob_token_ids else self.plan.common.sampling.logprobs
        number = delta.index // self.plan.n
        self._text_lens[delta.index] += len(delta.parsed.content)
        offsets = self._offsets[delta.index].of(position.token_ids[0] for position in delta.logprobs)
        if delta.finish_reason:  # a stop string's tokens are not in the text
            offsets = [min(offset, self._text_lens[delta.index]) for offset in offsets]
        own = self.logprobs.completion(delta.logprobs, most) | {"text_offset": offsets}
        if echo is None:
            return own
        if number not in self._echoed:
            prompt = self.plan.prompts[number]
            scores = self.logprobs.completion(self._prompt_scores[number], most, prompt.token_ids[0])
            self._echoed[number] = scores | {"text_offset": prompt_offsets(prompt, echo, self.plan.decoding.vocabulary)}
        return {name: self._echoed[number][name] + values for name, values in own.items()}

    def _prompt_text(self, number: int) -> str:
        if self.params.return_token_ids:
            return ""
        source, prompt = self.request.prompts[number], self.plan.prompts[number]
        return (
            source
            if isinstance(source, str) and not prompt.truncated
            else self.plan.decoding.vocabulary.decode(prompt.token_ids)
        )
