"""A request that is running: its sequences on a worker, and the deltas that they yield."""

import asyncio
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass

from tercet.errors import InvalidRequest, RequestError
from tercet.v1 import worker_pb2 as pb
from tercet_gateway.fleet.worker_link import WorkerStream
from tercet_gateway.output.choice import ChoiceDecoder, Delta
from tercet_gateway.planning import Plan


@dataclass
class Usage:
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    reasoning_tokens: int | None = None  # None without a reasoning parser

    def count(self, delta: Delta) -> None:
        self.completion_tokens += delta.num_tokens
        if self.reasoning_tokens is not None:
            self.reasoning_tokens += delta.num_reasoning

    def to_json(self) -> dict[str, object]:
        usage: dict[str, object] = {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "total_tokens": self.prompt_tokens + self.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self.cached_tokens},
        }
        if self.reasoning_tokens is not None:
            usage["completion_tokens_details"] = {"reasoning_tokens": self.reasoning_tokens}
        return usage


class Generation:
    """A request has at most half of a step's sequences on the worker at once. So others run beside a request for
    thousands of choices, and one whose client stops reading stops taking new work."""

    def __init__(self, plan: Plan, worker: WorkerStream, on_progress: Callable[[int, int], None]) -> None:
        """`on_progress` is told of each change in the unfinished choices or in the prompt tokens not yet read."""
        self.plan = plan
        self.usage = Usage(plan.prompt_tokens, reasoning_tokens=0 if plan.reasons else None)
        self._worker, self._on_progress = worker, on_progress
        self._unfinished, self._unread_tokens, self._started = plan.num_choices, plan.prompt_tokens, 0
        self._live: dict[int, ChoiceDecoder] = {}  # by sequence id
        self._deltas: list[Delta] = []
        self._error: RequestError | None = None
        self._news = asyncio.Event()

    @property
    def worker_load(self) -> pb.Load:
        return self._worker.load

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
        if update.finish_reason == pb.FINISH_REASON_IMPASSE:
            self.fail(InvalidRequest(f"The reply cannot go on within the request's constraints: {update.error}."))
            return
        decoder = self._live[update.id]
        opens_prompt = decoder.num_tokens == 0 and decoder.index % self.plan.n == 0
        if opens_prompt:
            self.usage.cached_tokens += update.cached_tokens
        if (delta := decoder.decode(update)) is None:
            return
        self.usage.count(delta)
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
            self._live[sequence_id] = self.plan.decoder(self._started)
            self._started += 1
