"""What is kept of one request as it runs: in the metrics, on its span, and with --enable-log-requests in the log."""

import contextvars
import logging
import time
from collections.abc import Sequence

from opentelemetry.trace import Span

from tercet.runtime import logs, tracing
from tercet.runtime.errors import RequestError
from tercet.v1.render_pb2 import Prompt
from tercet.v1.worker_pb2 import Sampling, SequenceUpdate
from tercet_gateway.admission.controller import RequestAdmission
from tercet_gateway.fleet.model import Model
from tercet_gateway.fleet.worker_state import WorkerState
from tercet_gateway.output.choice import Delta
from tercet_gateway.telemetry.metrics import Metrics

_log = logging.getLogger(__name__)
_MAX_REASONS = 128  # on a span


class RequestStats:
    def __init__(
        self, metrics: Metrics, span: Span, admission: RequestAdmission, model: Model, reply_id: str, *, logged: bool
    ) -> None:
        self.arrived = self.admitted = admission.arrived
        self.series = metrics.series(model.served_name, "0", model.context_len)  # until it has a worker
        self.placed_at: float | None = None  # on its latest worker
        self.output_tokens = 0
        self._metrics, self._span, self._model, self._id, self._logged = metrics, span, model, reply_id, logged
        self._tenant, self._admission = admission.tenant.name, admission
        self._reasons: list[str] = []
        self._unfinished: int | None = None  # of its sequences, once it is admitted
        self._prompt_tokens = self._cached_tokens = self._longest = 0
        self._queue_s: float | None = None
        self._first_token_s: float | None = None
        self._ended = False
        self._context = contextvars.copy_context()  # `end` may run in the task that reads a worker's stream
        span.set_attributes(
            {
                "gen_ai.provider.name": "tercet",
                "gen_ai.request.model": model.name,
                "gen_ai.response.model": model.name,
                "gen_ai.response.id": reply_id,
                "tercet.request_id": logs.request_id.get(),
                "tercet.tenant": admission.tenant.name,
            }
        )

    def admit(self, sequences: int) -> None:
        self.admitted, self._unfinished = time.monotonic(), sequences

    def begin(self, prompts: Sequence[Prompt], n: int, used: Sampling, seed: int) -> None:
        self.admit(num_choices := len(prompts) * n)
        prompt_tokens = sum(len(prompt.token_ids) for prompt in prompts)
        if self._span.is_recording():
            attributes = {"max_tokens": used.max_tokens, "temperature": used.temperature, "top_p": used.top_p or 1.0}
            attributes |= {"top_k": used.top_k, "seed": seed, "choice.count": n}
            self._span.set_attributes({f"gen_ai.request.{name}": value for name, value in attributes.items()})
            self._span.set_attribute("gen_ai.usage.input_tokens", prompt_tokens)
        if self._logged:
            _log.info(
                "Request %r for %s: %d prompt tokens, %d choices, max_tokens %d, "
                "temperature %g, top_p %g, top_k %d, seed %d",
                *(self._id, self._model.name, prompt_tokens, num_choices, used.max_tokens, used.temperature),
                *(used.top_p or 1, used.top_k, seed),
            )
            for prompt in prompts if _log.isEnabledFor(logging.DEBUG) else ():
                text = self._model.vocabulary.decode(token for token in prompt.token_ids if token >= 0)
                _log.debug("Request %r prompt: %r", self._id, text)

    def placed(self, worker: WorkerState, is_failover: bool) -> None:
        self.placed_at = time.monotonic()
        self.series = self._metrics.series(self._model.served_name, worker.engine, self._model.context_len)
        self._span.add_event("failover" if is_failover else "placed", {"tercet.worker": worker.info.id})
        if is_failover:
            self._metrics.failovers[self._model.served_name] += 1
            _log.info("Request %r goes on with another worker", self._id)

    def resumed(self, num_tokens: int) -> None:
        self._metrics.resumed_sequences[self._model.served_name] += num_tokens > 0

    def scheduled(self, moment: float) -> None:
        """A sequence has had its first step."""
        if self._queue_s is None:
            self._queue_s = moment - self.admitted

    def prefilled(self, prompt_tokens: int, cached_tokens: int) -> None:
        self.series.prompt_tokens += prompt_tokens
        self.series.looked_up_tokens += prompt_tokens
        self.series.cached_tokens += cached_tokens
        self._prompt_tokens += prompt_tokens
        self._cached_tokens += cached_tokens
        if self._first_token_s is None:
            self._first_token_s = time.monotonic() - self.arrived
            self._span.set_attribute("gen_ai.latency.time_to_first_token", self._first_token_s)

    def finished(self, reason: str, num_tokens: int) -> None:
        assert self._unfinished
        self._unfinished -= 1
        self.series.finished[reason] += 1
        self._longest = max(self._longest, num_tokens)
        if len(self._reasons) < _MAX_REASONS:
            self._reasons.append(reason)
        if not self._unfinished:
            self.series.longest_size.observe(self._longest)

    def pooled(self, inputs: int, tokens: int, queued_s: float) -> None:
        """`queued_s` is the part of its waiting that the worker saw."""
        assert self.placed_at is not None
        now, series = time.monotonic(), self.series
        self._unfinished, self._prompt_tokens = 0, tokens
        self._queue_s = min(now, self.placed_at + queued_s) - self.admitted
        series.prompt_tokens += tokens
        series.finished["stop"] += inputs
        series.e2e.observe(now - self.arrived)
        series.queue.observe(self._queue_s)
        series.inference.observe(now - self.admitted - self._queue_s)
        self._span.set_attribute("gen_ai.usage.input_tokens", tokens)

    def end(self, error: RequestError | None = None) -> None:
        """Only the first call counts. With no error, a request that is not finished has been left by its client."""
        if self._ended:
            return
        self._ended, now = True, time.monotonic()
        if unfinished := self._unfinished:
            self.series.finished[reason := "error" if error else "abort"] += unfinished
            self._reasons += [reason] * min(unfinished, _MAX_REASONS - len(self._reasons))
            self.scheduled(now)
        if error:
            tracing.mark_failed(self._span, type(error).__name__)
            if unfinished and error.status >= 500:  # the messages of the others may quote the request
                self._context.run(_log.warning, "Request %r failed: %s", self._id, error.message)
        tokens = self._prompt_tokens, self._cached_tokens, self.output_tokens
        self._admission.charge(self._metrics.bill, self._admission, self._model.name, *tokens)
        self._span.set_attributes(
            {
                "gen_ai.usage.output_tokens": self.output_tokens,
                "gen_ai.usage.cache_read.input_tokens": self._cached_tokens,
                "gen_ai.response.finish_reasons": self._reasons,
                "gen_ai.latency.time_in_queue": self._queue_s or 0.0,
                "gen_ai.latency.e2e": now - self.arrived,
            }
        )
        if self._logged:
            self._context.run(self._log_outcome, error, now - self.arrived)

    def _log_outcome(self, error: RequestError | None, elapsed_s: float) -> None:
        if error:
            outcome = "refused" if self._unfinished is None else "failed"
        else:
            outcome = "completed" if self._unfinished == 0 else "aborted"
        times = {"queue_s": self._queue_s, "first_token_s": self._first_token_s}
        fields = {
            "outcome": outcome,
            **({"status": error.status} if error else {}),
            "tenant": self._tenant,
            "model": self._model.name,
            "prompt_tokens": self._prompt_tokens,
            "cached_tokens": self._cached_tokens,
            "output_tokens": self.output_tokens,
            **{name: round(seconds, 3) for name, seconds in times.items() if seconds is not None},
        }
        summary = " ".join(f"{name}={value}" for name, value in fields.items())
        message = "Request %r ended with %d tokens in %.2f s: %s"
        _log.info(message, self._id, self.output_tokens, elapsed_s, summary, extra={"fields": fields})


class ChoiceStats:
    __slots__ = ("_first", "_last", "_max_tokens", "_prompt_tokens", "_scheduled", "_stats", "_tokens")

    def __init__(self, stats: RequestStats, prompt_tokens: int, max_tokens: int) -> None:
        self._stats, self._prompt_tokens, self._max_tokens = stats, prompt_tokens, max_tokens
        self._scheduled, self._first, self._last, self._tokens = time.monotonic(), 0.0, 0.0, 0

    def observe(self, update: SequenceUpdate, delta: Delta | None, now: float) -> None:
        stats, series = self._stats, self._stats.series
        series.preemptions += update.preemptions
        if not self._first:
            self._scheduled = min(now, self._scheduled + update.queued_s)
            stats.scheduled(self._scheduled)
        if delta is None:
            return
        if self._first:
            series.itl.observe(now - self._last)
        else:
            self._first = now
            series.ttft.observe(now - stats.arrived)
        self._last = now
        self._tokens += delta.num_tokens
        series.generated_tokens += delta.num_tokens
        if delta.finish_reason:
            stats.finished(delta.finish_reason, self._tokens)
            series.e2e.observe(now - stats.arrived)
            series.queue.observe(self._scheduled - stats.admitted)
            series.prefill.observe(self._first - self._scheduled)
            series.decode.observe(now - self._first)
            series.inference.observe(now - self._scheduled)
            series.tpot.observe((now - self._first) / max(1, self._tokens - 1))
            series.prompt_size.observe(self._prompt_tokens)
            series.reply_size.observe(self._tokens)
            series.allowed_size.observe(self._max_tokens)
