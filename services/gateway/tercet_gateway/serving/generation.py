"""A request that is running: its sequences on a worker, and the deltas that they yield.

All that a worker needs to go on with a sequence is kept here, so losing the worker loses only its cache.
"""

import asyncio
import math
import time
from array import array
from collections import deque
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, replace

from tercet.runtime.errors import InvalidRequest, RequestError
from tercet.v1 import worker_pb2 as pb
from tercet_gateway.admission.controller import Permit
from tercet_gateway.fleet.placement import Placement
from tercet_gateway.fleet.worker_state import Reservation
from tercet_gateway.fleet.worker_stream import WorkerStream
from tercet_gateway.output.choice import Delta
from tercet_gateway.protocol.schema import Json
from tercet_gateway.serving.planning import Plan
from tercet_gateway.telemetry.stats import ChoiceStats, RequestStats

_IDS_PER_START = 1 << 18
"""Copied in one turn of the event loop. A request's other sequences follow with its next tokens."""
_FAILURES = frozenset({pb.FINISH_REASON_ERROR, pb.FINISH_REASON_IMPASSE})


@dataclass(slots=True)
class Usage:
    prompt_tokens: int = 0
    cached_tokens: int = 0
    cache_write_tokens: int = 0  # of the prompts, newly put in the prefix cache
    completion_tokens: int = 0
    reasoning_tokens: int | None = None  # None for a model that does not reason

    def count(self, delta: Delta) -> None:
        self.completion_tokens += delta.num_tokens
        if self.reasoning_tokens is not None:
            self.reasoning_tokens += delta.num_reasoning

    def for_chat(self) -> Json:
        usage: Json = {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "total_tokens": self.prompt_tokens + self.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self.cached_tokens},
        }
        if self.reasoning_tokens is not None:
            usage["completion_tokens_details"] = {"reasoning_tokens": self.reasoning_tokens}
        return usage

    def for_responses(self) -> Json:
        """As OpenAI's newer APIs name the same counts."""
        cache = {"cached_tokens": self.cached_tokens, "cache_write_tokens": self.cache_write_tokens}
        return {
            "input_tokens": self.prompt_tokens,
            "input_tokens_details": cache,
            "output_tokens": self.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": self.reasoning_tokens or 0},
            "total_tokens": self.prompt_tokens + self.completion_tokens,
        }


class Choice:
    __slots__ = ("cached_tokens", "decoder", "index", "output", "prompt_tokens", "stats", "unread_tokens")

    def __init__(self, plan: Plan, index: int, stats: RequestStats) -> None:
        self.index, self.decoder = index, plan.decoder(index)
        self.prompt_tokens = len(plan.prompts[index // plan.n].token_ids)
        self.output = array("I")
        self.cached_tokens = 0
        self.unread_tokens = 0  # by its present worker
        self.stats = ChoiceStats(stats, self.prompt_tokens, plan.common.sampling.max_tokens)


class Generation:
    """A request whose client stops reading starts no more sequences, and does not look for a new worker."""

    def __init__(
        self,
        plan: Plan,
        placement: Placement,
        permit: Permit,
        stats: RequestStats,
        observe: Callable[[Delta], None] | None = None,
    ) -> None:
        self.plan, self._observe = plan, observe
        self.usage = Usage(plan.prompt_tokens, reasoning_tokens=0 if plan.reasons else None)
        self.worker_load = pb.Load()
        # Of the worker that made the latest batch of deltas. A batch never mixes two, since a new worker is sought
        # only once the last one's deltas have been taken.
        self.fingerprint: str | None = None
        self._placement, self._permit, self._stats = placement, permit, stats
        self._is_metered = permit.reserved_tokens < math.inf
        self._unfinished, self._unread_prompts, self._started = plan.num_choices, plan.prompt_tokens, 0
        self._live: dict[int, Choice] = {}  # by sequence id
        self._to_resume: deque[Choice] = deque()  # whose worker was lost
        self._unread_on_worker = 0
        self._fingerprinted: Reservation[WorkerStream] | None = None
        self._deltas: list[Delta] = []
        self._error: RequestError | None = None
        self._loop = asyncio.get_running_loop()
        self._wakeup: asyncio.Future[None] = self._loop.create_future()
        self._take: Callable[[Delta], bool] | None = None

    async def deltas(self, take: Callable[[Delta], bool] | None = None) -> AsyncIterator[list[Delta]]:
        """In batches: all that has arrived since the last.

        Waking the caller's task costs more than writing a token does. So while it waits, and has nothing else to do,
        deltas go to `take` instead, in the task that reads the worker. It returns whether it can take the next too.
        """
        while self._unfinished or self._deltas:
            if not self._deltas:
                if len(self._live) < self._unfinished:
                    await self._place_remaining()
                self._take = take if len(self._live) == self._unfinished else None
                self._wakeup = self._loop.create_future()
                await self._wakeup
            batch, self._deltas = self._deltas, []
            if batch:
                if len(self._live) < self._unfinished:
                    self._start_more()
                yield batch

    async def choices(self) -> list[Delta]:
        """Each one whole."""
        choices = [Delta(index) for index in range(self.plan.num_choices)]

        def take(delta: Delta) -> bool:
            choices[delta.index].merge(delta)
            return True

        async for deltas in self.deltas(take):
            for delta in deltas:
                take(delta)
        return choices

    def close(self) -> None:
        if reservation := self._placement.reservation:
            self.worker_load = reservation.worker.load
            for sequence_id in self._live:
                reservation.worker.abort(sequence_id)
        self._live.clear()
        self._take = None
        self._placement.leave()
        self._permit.release(self.usage.prompt_tokens + self.usage.completion_tokens if self._started else 0)
        self._stats.output_tokens = self.usage.completion_tokens
        if self._error or not self._unfinished:  # or else the pipeline knows why it ends
            self._stats.end(self._error)

    def receive(self, update: pb.SequenceUpdate) -> None:
        """Runs as tokens arrive, so a stop string frees the worker at once, however slow the client is."""
        if update.finish_reason in _FAILURES:
            self.fail(self._failure(update))
            return
        choice, token_ids = self._live[update.id], update.token_ids[:]  # a slice is far quicker than iterating
        if self._is_metered:
            tokens = self.usage.prompt_tokens + self.usage.completion_tokens + len(token_ids)
            if tokens > self._permit.reserved_tokens and not self._permit.reserve(tokens):
                self._cut_short()
                return
        if opens := not choice.output:
            choice.cached_tokens += update.cached_tokens
        choice.output.fromlist(token_ids)
        try:
            delta = choice.decoder.decode(update)
        except RequestError as error:
            self.usage.completion_tokens += len(token_ids)
            self.fail(error)
            return
        choice.stats.observe(update, delta, time.monotonic())
        if delta is None:
            return
        self.usage.count(delta)
        if self._observe:
            self._observe(delta)
        opens_or_ends = choice.unread_tokens or delta.finish_reason
        if self._take and not opens_or_ends:
            if not self._take(delta):
                self._take = None
            return
        self._deltas.append(delta)
        self._wake()
        if opens_or_ends:
            self._account(update.id, choice, opens=opens, ends=bool(delta.finish_reason))

    def fail(self, error: RequestError) -> None:
        self._error = self._error or error
        self.close()
        self._wake()

    def lose_worker(self) -> None:
        self._to_resume.extendleft(reversed(self._live.values()))
        self._live.clear()
        self._unread_on_worker = 0
        self._placement.lose()
        self._wake()

    def _failure(self, update: pb.SequenceUpdate) -> RequestError:
        which = f"Prompt {self._live[update.id].index // self.plan.n}: " if len(self.plan.prompts) > 1 else ""
        if update.finish_reason == pb.FINISH_REASON_ERROR:
            return RequestError(f"{which}Generation failed: {update.error}.")
        return InvalidRequest(f"{which}The reply cannot go on within the request's constraints: {update.error}.")

    def _cut_short(self) -> None:
        """Its tenant has no tokens left in this minute, so every choice ends as it would at `max_tokens`."""
        unstarted = (Choice(self.plan, index, self._stats) for index in range(self._started, self.plan.num_choices))
        last = pb.SequenceUpdate(finish_reason=pb.FINISH_REASON_LENGTH)
        for choice in (*self._live.values(), *self._to_resume, *unstarted):
            delta = choice.decoder.decode(last)
            assert delta is not None
            choice.stats.observe(last, delta, time.monotonic())
            self._deltas.append(delta)
        self._stats.prefilled(self._unread_prompts, 0)
        self._unfinished = 0
        self.close()
        self._wake()

    def _wake(self) -> None:
        self._take = None
        if not self._wakeup.done():
            self._wakeup.set_result(None)

    async def _place_remaining(self) -> None:
        """The sequences that have not started, have lost their worker, or have failed."""
        if self._error:
            raise self._error
        reservation = self._placement.reservation
        if reservation and reservation.worker.broken:  # while none of this request's sequences were on it
            self.lose_worker()
        if self._placement.reservation is None:
            replayed = sum(choice.prompt_tokens + len(choice.output) for choice in self._to_resume if choice.output)
            tokens = self._unread_prompts + replayed
            routing = replace(self._placement.routing, sequences=self._unfinished, prompt_tokens=tokens)
            lengths = (choice.prompt_tokens + len(choice.output) for choice in self._to_resume if choice.output)
            self._placement.routing = replace(routing, remote_tokens=max([routing.remote_tokens, *lengths]))
            try:
                await self._placement.take()
            except RequestError as error:
                self.fail(error)
                raise
        self._start_more()

    def _account(self, sequence_id: int, choice: Choice, *, opens: bool, ends: bool) -> None:
        """At a sequence's first delta from a worker, and at its last."""
        reservation = self._placement.reservation
        assert reservation is not None
        if not self._placement.routing.model_key.weights:
            self._placement.pin()
        info = reservation.worker.info
        if reservation is not self._fingerprinted:
            numerics = source.numerics_fingerprint if (source := self._placement.source) else ""
            self._fingerprinted, self.fingerprint = reservation, self.plan.model.fingerprint(info, numerics)
        reservation.answered()
        self._unread_on_worker -= choice.unread_tokens
        choice.unread_tokens = 0
        if opens and choice.index % self.plan.n == 0:
            self._unread_prompts -= choice.prompt_tokens
            self.usage.cached_tokens += choice.cached_tokens
            if info.prefix_caching:  # which holds whole blocks only
                cacheable = choice.prompt_tokens - choice.prompt_tokens % info.block_size
                self.usage.cache_write_tokens += max(0, cacheable - choice.cached_tokens)
            self._stats.prefilled(choice.prompt_tokens, choice.cached_tokens)
        if ends:
            self._unfinished -= 1
            del self._live[sequence_id]
            reservation.worker.abort(sequence_id)
        if not self._unfinished:
            self.close()  # now, so that the reply's headers, and the client's next request, find its permit released
            return
        if not self._unread_on_worker and len(self._live) == self._unfinished:
            self._placement.release_source()
        self._permit.resize(self._unfinished, self._unread_prompts)
        reservation.resize(len(self._live), self._unread_on_worker, self._unfinished - len(self._live))

    def _start_more(self) -> None:
        if (reservation := self._placement.reservation) is None or reservation.worker.broken:
            return
        most = min(self._unfinished, reservation.worker.max_parallel, self._placement.max_parallel)
        if len(self._live) >= most:
            return
        ids_left = _IDS_PER_START
        while len(self._live) < most and ids_left > 0:
            if self._to_resume:
                choice = self._to_resume.popleft()
                self._stats.resumed(len(choice.output))
            else:
                choice, self._started = Choice(self.plan, self._started, self._stats), self._started + 1
            self._live[reservation.worker.start(self._sequence(choice), self)] = choice
            choice.unread_tokens = choice.prompt_tokens + len(choice.output)
            self._unread_on_worker += choice.unread_tokens
            ids_left -= choice.unread_tokens + len(self.plan.common.sampling.allowed_token_ids)
        reservation.resize(len(self._live), self._unread_on_worker, self._unfinished - len(self._live))

    def _sequence(self, choice: Choice) -> pb.Sequence:
        sequence = self.plan.sequence(choice.index)
        if staged := self._placement.staged:
            sequence.staged_id = staged.id
        if (source := self._placement.source) and (source.prefills or choice.index < self.plan.n):
            sequence.source.CopyFrom(source)  # what it has cached is of the first prompt
        if choice.output:
            sequence.output_token_ids.extend(choice.output)
            sequence.sampling.ClearField("prompt_logprobs")  # they came with its first token
        elif choice.unread_tokens:  # it was lost part of the way through its prompt, and starts afresh
            choice.decoder, choice.cached_tokens = self.plan.decoder(choice.index), 0
        return sequence
