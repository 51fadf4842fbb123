"""The step: plan, compute, settle. A failure ends the request that caused it, never the loop."""

import logging

from tercet_worker.engine.messages import Finish, Request, Sampling, Update
from tercet_worker.engine.runner import Runner
from tercet_worker.engine.scheduler import Scheduler, SchedulerConfig
from tercet_worker.engine.sequence import Chunk, Sequence
from tercet_worker.models.base import CausalModel

_log = logging.getLogger(__name__)


class Engine:
    """Every request that is added and not aborted ends in exactly one update with `finish` set."""

    def __init__(self, model: CausalModel, config: SchedulerConfig, *, eager: bool = False) -> None:
        self.model = model
        self.scheduler = Scheduler(config)
        self._runner = Runner(model, config, eager=eager)
        self._answered: list[Update] = []

    @property
    def idle(self) -> bool:
        return self.scheduler.idle and not self._answered

    def warm_up(self) -> None:
        """Run one token before any request, so that the first neither pays for lazy set-up nor finds a broken model."""
        sequence = Sequence(Request(0, [0], Sampling(max_tokens=1, temperature=1.0, logprobs=1)), rank=(0, 0))
        sequence.blocks.append(0)
        self._runner.run([Chunk(sequence, 0, 1)])

    def add(self, request: Request) -> None:
        if fault := request.fault(self.model.vocab_size, self.model.hidden_size, self.scheduler.config.context_len):
            self.refuse(request.id, fault)
        elif request.sampling.max_tokens == 0 and request.sampling.prompt_logprobs is None:
            self._answered.append(Update(request.id, finish=Finish.LENGTH))
        else:
            self.scheduler.add(request)

    def refuse(self, request_id: int, reason: str) -> None:
        """End a request that was never added."""
        self._answered.append(Update(request_id, finish=Finish.ERROR, error=reason))

    def abort(self, request_id: int) -> None:
        self.scheduler.abort(request_id)

    def step(self) -> list[Update]:
        updates, self._answered = self._answered, []
        if chunks := self.scheduler.plan():
            try:
                results = self._runner.run(chunks)
            except Exception:
                _log.exception("A step failed; looking for the sequence at fault")
                return updates + self._recover(chunks)
            updates += self.scheduler.settle(chunks, results)
        return updates

    def _recover(self, chunks: list[Chunk]) -> list[Update]:
        """Run each chunk alone, in order, since a later one may read blocks that an earlier one writes."""
        results = []
        for chunk in chunks:
            try:
                results += self._runner.run([chunk])
            except Exception:
                request_id = chunk.sequence.request.id
                self.scheduler.abort(request_id)
                self.scheduler.restart()
                return [Update(request_id, finish=Finish.ERROR, error="the model failed on this sequence")]
        return self.scheduler.settle(chunks, results)
