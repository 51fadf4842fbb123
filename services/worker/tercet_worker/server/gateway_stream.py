"""A worker's end of one gateway's stream."""

import asyncio
import math
import secrets
import time
from collections import deque

from opentelemetry.trace import Span, SpanKind

from tercet.runtime import tracing
from tercet.v1 import worker_pb2 as pb
from tercet_worker.engine.messages import FinishReason, RequestOutput
from tercet_worker.server import staging, translate

_LOGPROBS_PER_MESSAGE = 1 << 20
_DEMAND_TTL_S = 3
TICK_S, HEARTBEAT_S, _GATEWAYS_PER_TICK = 0.05, 1, 10


def news_interval_s(num_gateways: int) -> float:
    """Between messages that have no tokens. Every gateway hears every worker, so a large fleet's come less often."""
    return min(HEARTBEAT_S, TICK_S * max(1, math.ceil(num_gateways / _GATEWAYS_PER_TICK)))


class GatewayStream:
    """What the gateway has not read yet waits here, so a slow one never holds up the engine."""

    def __init__(self) -> None:
        self.id = secrets.token_hex(8)
        self.staged: dict[int, staging.Staged] = {}
        self.request_ids: dict[int, int] = {}  # by the gateway's sequence id
        self.outbox: deque[pb.GenerateResponse] = deque()
        self.has_output = asyncio.Event()
        self.closed = asyncio.Event()
        self.last_sent: tuple[pb.Load, pb.Demand] | None = None
        self._demand, self._demand_expiry = pb.Demand(), 0.0
        self._spans: dict[int, Span] = {}
        self._num_logprobs = 0

    @property
    def demand(self) -> pb.Demand:
        """It expires, so that a frozen gateway's does not count for ever."""
        return self._demand if time.monotonic() < self._demand_expiry else pb.Demand()

    @demand.setter
    def demand(self, demand: pb.Demand) -> None:
        self._demand.CopyFrom(demand)  # a reference would keep its whole message
        self._demand_expiry = time.monotonic() + _DEMAND_TTL_S

    def next_message(self, *, urgent: bool = True) -> pb.GenerateResponse:
        """The message to add to. It is sent with the load even if empty: at once if urgent, or else with the next."""
        if not self.outbox or self._num_logprobs > _LOGPROBS_PER_MESSAGE:
            self.outbox.append(pb.GenerateResponse())
            self._num_logprobs = 0
        if urgent:
            self.has_output.set()
        return self.outbox[-1]

    def begin(self, sequence: pb.Sequence, request_id: int) -> None:
        self.request_ids[sequence.id] = request_id
        if not sequence.trace:
            return
        attributes: dict[str, int | str] = {  # the gateway's span has `gen_ai.usage`, which back ends add up
            "tercet.prompt_tokens": len(sequence.prompt_token_ids),
            "tercet.choice_index": sequence.choice_index,
            "tercet.resumed_tokens": len(sequence.output_token_ids),
            "tercet.finish_reason": "abort",  # unless the engine ends it
        }
        span = tracing.tracer.start_span("sequence", tracing.parent(sequence.trace), SpanKind.SERVER, attributes)
        if span.is_recording():
            self._spans[sequence.id] = span

    def post(self, sequence_id: int, output: RequestOutput) -> None:
        count = translate.add_update(self.next_message(), output, sequence_id)
        self._num_logprobs += count
        if span := self._spans.get(sequence_id):
            _annotate(span, output)
        if output.finish_reason:
            self.end(sequence_id)

    def end(self, sequence_id: int) -> int | None:
        """The engine's id for the sequence, unless it had ended already."""
        if span := self._spans.pop(sequence_id, None):
            span.end()
        return self.request_ids.pop(sequence_id, None)


def _annotate(span: Span, output: RequestOutput) -> None:
    if output.queued_s:
        span.add_event("prefilled")
        span.set_attribute("gen_ai.latency.time_in_queue", output.queued_s)
        span.set_attribute("tercet.cached_tokens", output.cached_tokens)
    if output.preemptions:
        span.add_event("preempted")
    if output.finish_reason:
        span.set_attribute("tercet.finish_reason", output.finish_reason.value)
    if output.finish_reason in (FinishReason.ERROR, FinishReason.IMPASSE):
        tracing.mark_failed(span, output.finish_reason.value)
