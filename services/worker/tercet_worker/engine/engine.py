"""The step: plan, compute, settle. A failure ends the request that caused it, never the loop."""

import contextlib
import logging

import torch

from tercet_worker.engine import profiling
from tercet_worker.engine.messages import FinishReason, Request, RequestOutput, SamplingParams
from tercet_worker.engine.model_runner import Launched, ModelRunner
from tercet_worker.engine.pooling_runner import PoolingRunner
from tercet_worker.engine.scheduler import Result, Scheduler, SchedulerConfig
from tercet_worker.engine.sequence import Chunk, Sequence
from tercet_worker.engine.speculation.planner import SpeculationPlanner
from tercet_worker.models.base import CausalModel, PoolingModel

_log = logging.getLogger(__name__)


class Engine:
    """Every request that is added and not aborted ends in exactly one update with `finish` set."""

    def __init__(
        self,
        model: CausalModel | PoolingModel,
        config: SchedulerConfig,
        *,
        enforce_eager: bool = False,
        async_scheduling: bool = False,
        isolate_failures: bool = True,
        speculation: SpeculationPlanner | None = None,
    ) -> None:
        """`async_scheduling` is for a device that runs behind the host: steps overlap, and decodes replay as graphs."""
        self.model = model
        self.scheduler = Scheduler(config)
        self._isolate_failures = isolate_failures
        self._runner = (
            PoolingRunner(model, config, record=not enforce_eager)
            if isinstance(model, PoolingModel)
            else ModelRunner(model, config, record=not enforce_eager, graphs=async_scheduling and not enforce_eager)
        )
        self._overlap, self._speculation = async_scheduling, speculation
        self._in_flight = Launched()
        self._updates: list[RequestOutput] = []

    @property
    def idle(self) -> bool:
        return self.scheduler.idle and not self._updates

    def warm_up(self) -> None:
        """Call it while nothing is cached, so that no request pays for lazy set-up. Only a GPU has much of that."""
        self._run_smallest_steps()
        if self._overlap or self.model.kernels.device.type == "cuda":
            self.profile_run()

    def profile_run(self) -> None:
        profiling.profile_run(self._runner, self.model, self.scheduler.config)

    def _run_smallest_steps(self) -> None:
        config = self.scheduler.config
        length = max(1, min(config.block_size, config.max_num_batched_tokens, config.context_len) - 1)
        sequence = Sequence(
            Request(0, [0] * length, SamplingParams(max_tokens=1, temperature=1.0, logprobs=1)), (0, 0, 0)
        )
        sequence.blocks.append(0)
        for start in (0,) if isinstance(self.model, PoolingModel) else (0, length - 1):
            self._run_alone(Chunk(sequence, start, length, samples=True))
        kernels, width = self.model.kernels, self.model.vocab_size
        kernels.apply_token_bitmask(torch.zeros(1, width, device=kernels.device), [0], bytearray(-(-width // 8)))

    def add(self, request: Request) -> None:
        if fault := request.fault(self.model.vocab_size, self.model.hidden_size, self.scheduler.config.context_len):
            self.refuse(request.id, fault)
        elif (request.pooling is not None) != isinstance(self.model, PoolingModel):
            self.refuse(request.id, "the model is served for another task")
        elif not (request.sampling.max_tokens or request.pooling or request.sampling.prompt_logprobs is not None):
            self._updates.append(RequestOutput(request.id, finish_reason=FinishReason.LENGTH))
        else:
            self.scheduler.add(request)

    def refuse(self, request_id: int, reason: str) -> None:
        """End a request that is not, or no longer, scheduled."""
        self._updates.append(RequestOutput(request_id, finish_reason=FinishReason.ERROR, error=reason))

    def abort(self, request_id: int) -> None:
        self.scheduler.abort(request_id)

    def step(self) -> list[RequestOutput]:
        """With overlap, the updates are those of the step before."""
        if self._speculation and self._in_flight.chunks and self._speculation.is_promising(self.scheduler.running):
            self._settle()
        planned = self.scheduler.plan()
        planned += (guesses := self._guess(planned))
        if planned and not self._launch(planned):
            self._recover(planned)
        if guesses or not (planned and self._overlap):
            self._settle()
        updates, self._updates = self._updates, []
        return updates

    def _guess(self, planned: list[Chunk]) -> list[Chunk]:
        if self._speculation is None or self._in_flight.chunks:
            return []
        try:
            return self._speculation.guess(self.scheduler, planned)
        except Exception:
            if not self._isolate_failures:
                raise
            _log.exception("Speculation failed, and is off from now on")
            self._speculation = None
            return []

    def _launch(self, planned: list[Chunk]) -> bool:
        """Reports a failure rather than handling it, since the traceback holds on to the step's memory."""
        chunks = [chunk for chunk in planned if chunk.end - chunk.start == 1]
        if len(chunks) < len(planned):
            chunks += [chunk for chunk in planned if chunk.end - chunk.start > 1]
        try:
            hidden = self._runner.forward(chunks, self._in_flight.sampled)
            self._settle()  # only now, so that the device works while Python does
            self._in_flight = self._runner.finish(chunks, hidden)
        except Exception:
            if not self._isolate_failures:
                raise
            _log.exception("A step failed; looking for the sequence at fault")
            return False
        return True

    def _settle(self) -> None:
        if self._in_flight.chunks:
            self._updates += self.scheduler.settle(self._in_flight.chunks, self._in_flight.results())
            self._in_flight = Launched()

    def _run_alone(self, chunk: Chunk) -> Result:
        return self._runner.finish([chunk], self._runner.forward([chunk])).results()[0]

    def _recover(self, planned: list[Chunk]) -> None:
        """Run each chunk alone, in the plan's order, since a later one may read blocks that an earlier one writes."""
        self._settle()
        chunks, results = [chunk for chunk in planned if not chunk.sequence.done], []
        with contextlib.suppress(Exception):
            for chunk in chunks:
                results.append(self._run_alone(chunk))
        if len(results) == len(chunks):
            self._updates += self.scheduler.settle(chunks, results)
            return
        culprit = chunks[len(results)].sequence.request.id
        self.scheduler.abort(culprit)
        self.scheduler.restart()
        self._run_smallest_steps()  # if this raises too, the device is at fault, and the worker must die to be replaced
        self.refuse(culprit, "the model failed on this sequence")
