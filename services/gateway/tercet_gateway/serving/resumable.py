"""A generation of one choice that another gateway can go on with."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from tercet.v1 import worker_pb2 as pb
from tercet_gateway.output.choice import Delta
from tercet_gateway.serving.generation import Choice, Generation


class Origin(NamedTuple):
    """What is known of a reply from its first token on, beside its tokens."""

    weights: str
    numerics: str
    fingerprint: str | None
    cached_tokens: int
    cache_write_tokens: int


class ResumableGeneration(Generation):
    @cached_property
    def _steps(self) -> list[pb.SequenceUpdate]:
        return []

    def receive(self, update: pb.SequenceUpdate) -> None:
        super().receive(update)
        if update.token_ids and not self._error:
            self._steps.append(pb.SequenceUpdate(token_ids=update.token_ids, logprobs=update.logprobs))

    def take_steps(self) -> Sequence[pb.SequenceUpdate]:
        """Called as a batch of deltas arrives, it gives the tokens that they were made of."""
        steps, self._steps = self._steps, []
        return steps

    @property
    def origin(self) -> Origin:
        routing, usage = self._placement.routing, self.usage
        counts = usage.cached_tokens, usage.cache_write_tokens
        return Origin(routing.model_key.weights, routing.numerics, self.fingerprint, *counts)

    def replay(self, steps: Sequence[pb.SequenceUpdate], origin: Origin) -> Iterator[Delta]:
        """Once these deltas have been drawn, it is as if the worker had been lost after the last of them."""
        routing, usage, choice = self._placement.routing, self.usage, Choice(self.plan, 0, self._stats)
        model_key = routing.model_key._replace(weights=origin.weights)
        self._placement.routing = replace(routing, model_key=model_key, numerics=origin.numerics, is_failover=True)
        self.fingerprint, usage.cached_tokens, usage.cache_write_tokens = origin[2:]
        self._stats.prefilled(choice.prompt_tokens, origin.cached_tokens)
        self._to_resume.append(choice)
        self._started, self._unread_prompts = 1, 0
        return self._decoded(choice, steps)

    def _decoded(self, choice: Choice, steps: Sequence[pb.SequenceUpdate]) -> Iterator[Delta]:
        for step in steps:
            choice.output.extend(step.token_ids)
            if delta := choice.decoder.decode(step):
                self.usage.count(delta)
                yield delta
