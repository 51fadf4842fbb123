"""The step: schedule, compute, update. A failure ends the request that caused it, never the loop."""

import logging

from tercet_worker.engine import profiling
from tercet_worker.engine.encoder_cache import EncodingFailed
from tercet_worker.engine.encoder_decoder_runner import EncoderDecoderRunner
from tercet_worker.engine.messages import EngineStats, FinishReason, Request, RequestOutput
from tercet_worker.engine.model_runner import ModelRunner, ModelRunnerBase, PendingStep, PoolingRunner
from tercet_worker.engine.scheduler import Scheduler, SchedulerConfig
from tercet_worker.engine.sequence import Chunk, Sequence
from tercet_worker.engine.speculation.head_runner import HeadRunner
from tercet_worker.engine.speculation.planner import SpeculationPlanner
from tercet_worker.models.base import CausalModel, EncoderDecoderModel, PoolingModel
from tercet_worker.models.draft_heads.base import DecoderWithHead

_log = logging.getLogger(__name__)


def _make_runner(
    model: CausalModel | PoolingModel, config: SchedulerConfig, *, record: bool, graphs: bool
) -> ModelRunnerBase:
    if isinstance(model, PoolingModel):
        return PoolingRunner(model, config, record=record)
    if isinstance(model, DecoderWithHead):
        return HeadRunner(model, config, record=record, graphs=graphs and record)
    if isinstance(model, EncoderDecoderModel):
        return EncoderDecoderRunner(model, config, record=record, graphs=graphs and record)
    return ModelRunner(model, config, record=record, graphs=graphs and record)


def _media_error(model: CausalModel, request: Request) -> str | None:
    try:
        runs = request.media.runs(request.prompt_token_ids) if request.media else []
    except LookupError:
        return "a prompt token is no row of a media item"
    if isinstance(model, EncoderDecoderModel):
        rows = model.encoder_rows
        if [(run.start, run.end) for run in runs] != [(0, rows)] or len(request.prompt_token_ids) == rows:
            return "the prompt is not a window of audio and some tokens"
    if not request.media:
        return None
    if not (model.media and runs):
        return "the model takes no media, or the prompt has no place for them"
    return next(filter(None, map(model.media.refusal, request.media.items)), None)


class Engine:
    """Every request that is added and not aborted ends in exactly one output with a `finish_reason`."""

    def __init__(
        self,
        model: CausalModel | PoolingModel,
        config: SchedulerConfig,
        *,
        enforce_eager: bool = False,
        async_scheduling: bool = False,
        isolate_failures: bool = True,
    ) -> None:
        """`async_scheduling` is for a device that runs behind the host: steps overlap, and decodes replay as graphs."""
        self.model = model
        self.runner = _make_runner(model, config, record=not enforce_eager, graphs=async_scheduling)
        self.encoder_cache = self.runner.encoder_cache if isinstance(self.runner, ModelRunner) else None
        self.scheduler = Scheduler(config, self.encoder_cache.has) if self.encoder_cache else Scheduler(config)
        self._async_scheduling, self._isolate_failures = async_scheduling, isolate_failures
        self.speculation: SpeculationPlanner | None = None
        self.num_rows = 0  # of the last step
        self.is_blocked = False
        """The last step did nothing, and neither would the next: its sequences wait for loads, or to be aborted."""
        self._in_flight = PendingStep()
        self._outputs: list[RequestOutput] = []
        self._suspects: dict[Sequence, int] = {}  # of a failed step, each with how far it is computed alone

    @property
    def idle(self) -> bool:
        return self.scheduler.idle and not self._outputs

    def warm_up(self) -> None:
        """Call it while nothing is cached, so that no request pays for lazy set-up. Only a GPU has much of that."""
        profiling.dummy_run(self.runner, self.model, self.scheduler.config)
        if self._async_scheduling or self.model.kernels.device.type == "cuda":
            self.profile_run()

    @property
    def stats(self) -> EngineStats:
        stats = self.scheduler.stats
        return stats._replace(encoded_items=self.encoder_cache.num_encoded) if self.encoder_cache else stats

    def profile_run(self, max_item_rows: int = 0) -> None:
        """`max_item_rows` is by default the context, which a trial with a small cache has cut."""
        profiling.profile_run(self.runner, self.model, self.scheduler.config, max_item_rows)

    def add(self, request: Request) -> None:
        model, scores_prompt = self.model, request.sampling.prompt_logprobs is not None
        if error := request.validation_error(model.vocab_size, model.hidden_size, self.scheduler.config.context_len):
            self.reject(request.id, error)
        elif (request.pooling is not None) != isinstance(model, PoolingModel):
            self.reject(request.id, "the model is served for another task")
        elif request.embeds and not model.takes_embeds:
            self.reject(request.id, "the model looks each token up in a second table, so it takes no prompt_embeds")
        elif isinstance(model, CausalModel) and (error := _media_error(model, request)):
            self.reject(request.id, error)
        elif not (request.sampling.max_tokens or request.pooling or request.prefill_only or scores_prompt):
            self._outputs.append(RequestOutput(request.id, finish_reason=FinishReason.LENGTH))
        else:
            self.scheduler.add(request)

    def reject(self, request_id: int, error: str) -> None:
        """End a request that the scheduler does not hold."""
        self._outputs.append(RequestOutput(request_id, finish_reason=FinishReason.ERROR, error=error))

    def abort(self, request_id: int) -> None:
        self.scheduler.abort(request_id)

    def step(self) -> list[RequestOutput]:
        """With async scheduling, the outputs are those of the step before."""
        was_busy = bool(self._in_flight.chunks)
        if self._is_encoding:
            self._encode_wanted_items()
        if self._suspects and self._has_suspects():
            self._run_one_by_one(scheduled := self.scheduler.schedule())
        else:
            scheduled = self._run_together()
        self.num_rows = sum([end - start for _, start, end, _ in scheduled])
        self.is_blocked = not (scheduled or was_busy or self._outputs or self._is_encoding)
        outputs, self._outputs = self._outputs, []
        return outputs

    @property
    def _is_encoding(self) -> bool:
        return bool(self.encoder_cache and (self.scheduler.wanted_items or self.encoder_cache.is_busy))

    def _encode_wanted_items(self) -> None:
        assert self.encoder_cache is not None
        wanted = [(one.request, item) for one, items in self.scheduler.wanted_items.items() for item in items]
        try:
            self.encoder_cache.advance(wanted, self.scheduler.config.encoder_budget, self.scheduler.next_items())
        except EncodingFailed as failure:
            if not self._isolate_failures:
                raise
            _log.exception("An encoder failed")
            self.abort(failure.request.id)
            self.reject(failure.request.id, "the encoder failed on one of its media items")

    def _run_together(self) -> list[Chunk]:
        if self.speculation and self._in_flight.chunks and self.speculation.is_promising(self.scheduler.running):
            self._finish_in_flight()
        scheduled = self.scheduler.schedule()
        if drafts := self._schedule_drafts(scheduled):
            scheduled = [row for chunk in scheduled for row in (chunk, *drafts.get(chunk.sequence, ()))]
        if scheduled and not self._launch(scheduled):
            self._recover(scheduled)
        if drafts or not (scheduled and self._async_scheduling):
            self._finish_in_flight()
        return scheduled

    def _schedule_drafts(self, scheduled: list[Chunk]) -> dict[Sequence, list[Chunk]]:
        if self.speculation is None or self._in_flight.chunks:
            return {}
        try:
            return self.speculation.schedule_drafts(self.scheduler, scheduled)
        except Exception:
            if not self._isolate_failures:
                raise
            _log.exception("Speculation failed, and is off from now on")
            self.speculation = None
            return {}

    def _launch(self, scheduled: list[Chunk]) -> bool:
        """Reports a failure rather than handling it, since the traceback holds on to the step's memory."""
        chunks = [chunk for chunk in scheduled if chunk.end - chunk.start == 1]
        if len(chunks) < len(scheduled):
            chunks += [chunk for chunk in scheduled if chunk.end - chunk.start > 1]
        try:
            hidden = self.runner.forward(chunks, self._in_flight.sampled)
            self._finish_in_flight()  # only now, so that the device works while Python does
            self._in_flight = self.runner.postprocess(chunks, hidden)
        except Exception:
            if not self._isolate_failures:
                raise
            _log.exception("A step failed; looking for the sequence at fault")
            return False
        return True

    def _finish_in_flight(self) -> None:
        if self._in_flight.chunks:
            self._outputs += self.scheduler.update_from_output(self._in_flight.chunks, self._in_flight.results())
            self._in_flight = PendingStep()

    def _recover(self, scheduled: list[Chunk]) -> None:
        self._finish_in_flight()
        if not self.scheduler.config.cache_plan.has_states:
            self._run_one_by_one(scheduled)
            return
        # The step may have updated some layers' states, so its sequences start again, and go alone until past it.
        # That is twice as far past it each time, or steps that kept failing would take the square of the time.
        for sequence, _, end, _ in scheduled:
            if type(sequence) is Sequence:
                self._suspects[sequence] = end + 2**sequence.num_failed_steps - 1
                sequence.num_failed_steps += 1
        self.scheduler.reset_cache()

    def _has_suspects(self) -> bool:
        self._suspects = {
            one: end for one, end in self._suspects.items() if not one.finished and one.num_computed < end
        }
        return bool(self._suspects)

    def _run_one_by_one(self, scheduled: list[Chunk]) -> None:
        """In the order scheduled, since a chunk may read blocks that an earlier one writes. It drops draft tokens."""
        chunks = [chunk for chunk in scheduled if type(chunk.sequence) is Sequence and not chunk.sequence.finished]
        results = []
        try:
            for chunk in chunks:
                results += self.runner.execute([chunk])
        except Exception as error:
            _log.error("The sequence at fault raised %r", error)
        else:
            self._outputs += self.scheduler.update_from_output(chunks, results)
            return
        failed_id = chunks[len(results)].sequence.request.id
        self.scheduler.abort(failed_id)
        self.scheduler.reset_cache()
        self._suspects = {}
        # If this raises too, the device is at fault, and the worker must die to be replaced.
        profiling.dummy_run(self.runner, self.model, self.scheduler.config)
        self.reject(failed_id, "the model failed on this sequence")
