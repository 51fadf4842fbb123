"""A request that is running: its sequences on a worker, and the deltas that they yield."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass

from tercet.errors import RequestError
from tercet.v1 import worker_pb2 as pb
from tercet.v1.render_pb2 import Prompt
from tercet_gateway.fleet.worker_link import WorkerStream
from tercet_gateway.output.choice import ChoiceDecoder, Delta, TextRules


@dataclass(frozen=True)
class Plan:
    """A request that has passed every check. Choice `i` is sample `i % n` of prompt `i // n`."""

    model_name: str
    context_len: int
    prompts: Sequence[Prompt]
    n: int
    scored_samples: int  # how many of each prompt's samples report its logprobs
    common: pb.Sequence  # what all the sequences share
    seeds: Sequence[int]  # one for each prompt
    rules: TextRules

    @property
    def num_choices(self) -> int:
        return len(self.prompts) * self.n

    @property
    def prompt_tokens(self) -> int:
        return sum(len(prompt.token_ids) for prompt in self.prompts)

    def sequence(self, index: int) -> pb.Sequence:
        prompt, sample = divmod(index, self.n)
        sequence = pb.Sequence(
            prompt_token_ids=self.prompts[prompt].token_ids, seed=self.seeds[prompt], choice_index=sample
        )
        sequence.MergeFrom(self.common)
        if sample >= self.scored_samples:
            sequence.sampling.ClearField("prompt_logprobs")
        room = self.context_len - len(sequence.prompt_token_ids)
        sequence.sampling.max_tokens = min(sequence.sampling.max_tokens, room)
        return sequence


class Generation:
    """A request has at most half of a step's sequences on the worker at once. So others run beside a request for
    thousands of choices, and one whose client stops reading stops taking new work."""

    def __init__(self, plan: Plan, worker: WorkerStream, on_progress: Callable[[int, int], None]) -> None:
        """`on_progress` is told of each change in the unfinished choices or in the prompt tokens not yet read."""
        self.plan = plan
        self.prompt_tokens, self.cached_tokens, self.completion_tokens = plan.prompt_tokens, 0, 0
        self._worker, self._on_progress = worker, on_progress
        self._unfinished, self._unread_tokens, self._started = plan.num_choices, self.prompt_tokens, 0
        self._live: dict[int, ChoiceDecoder] = {}  # by sequence id
        self._deltas: list[Delta] = []
        self._error: RequestError | None = None
        self._news = asyncio.Event()

    async def deltas(self) -> AsyncIterator[list[Delta]]:
        """In batches: all that has arrived since the last."""
        while self._unfinished or self._deltas:
            if not self._deltas:
                if self._error:
                    raise self._error
                self._start_more()
                self._news.clear()
                await self._news.wait()
            batch, self._deltas = self._deltas, []
            if batch:
                self._start_more()
                yield batch

    def close(self) -> None:
        for sequence_id in self._live:
            self._worker.abort(sequence_id)
        self._live.clear()

    def receive(self, update: pb.SequenceUpdate) -> None:
        """Runs as tokens arrive, so a stop string frees the worker at once, however slow the client is."""
        if update.finish_reason == pb.FINISH_REASON_ERROR:
            self.fail(RequestError(f"Generation failed: {update.error}."))
            return
        decoder = self._live[update.id]
        opens_prompt = decoder.num_tokens == 0 and decoder.index % self.plan.n == 0
        if opens_prompt:
            self.cached_tokens += update.cached_tokens
        if (delta := decoder.decode(update)) is None:
            return
        self.completion_tokens += len(delta.token_ids)
        if opens_prompt:
            self._unread_tokens -= len(self.plan.prompts[decoder.index // self.plan.n].token_ids)
        if delta.finish_reason:
            self._unfinished -= 1
            del self._live[update.id]
            self._worker.abort(update.id)
        if opens_prompt or delta.finish_reason:
            self._on_progress(self._unfinished, self._unread_tokens)
        self._deltas.append(delta)
        self._news.set()

    def fail(self, error: RequestError) -> None:
        self._error = self._error or error
        self.close()
        self._news.set()

    def _start_more(self) -> None:
        most = max(1, self._worker.info.max_num_seqs // 2)
        while self._started < self.plan.num_choices and len(self._live) < most and not self._error:
            sequence_id = self._worker.start(self.plan.sequence(self._started), self)
            self._live[sequence_id] = ChoiceDecoder(self._started, self.plan.rules)
            self._started += 1
