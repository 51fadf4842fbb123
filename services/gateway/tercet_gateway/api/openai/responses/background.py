"""A response that runs without its caller, and goes on at another gateway if this one dies."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator
from dataclasses import replace

import orjson

from tercet.runtime.errors import RequestError, TryLater, Unavailable
from tercet.runtime.lifecycle import first_of
from tercet.v1.journal_pb2 import StoredPlan
from tercet.v1.worker_pb2 import SequenceUpdate
from tercet_gateway.admission.budgets import BudgetSpent
from tercet_gateway.admission.controller import RequestAdmission
from tercet_gateway.admission.tenants import KeyRevoked, Tenant
from tercet_gateway.api.openai.responses import journal
from tercet_gateway.api.openai.responses.request import ResponsesRequest
from tercet_gateway.api.openai.responses.stored import KIND, Turn
from tercet_gateway.api.openai.responses.writer import ResponseWriter, ending_events
from tercet_gateway.protocol.error_bodies import ErrorInfo
from tercet_gateway.protocol.request import GenerationRequest, Overrides
from tercet_gateway.protocol.schema import Json
from tercet_gateway.serving.gateway import Gateway
from tercet_gateway.serving.generation import Usage
from tercet_gateway.serving.pipeline import Pipeline
from tercet_gateway.serving.resumable import Origin, ResumableGeneration
from tercet_gateway.storage.jobs import Job
from tercet_gateway.storage.store import JobCancelled, Key, LeaseLost, Write

_log = logging.getLogger(__name__)
MAX_TAKEN_OVER = 4096
_WRITE_INTERVAL_S = 0.025
_PATIENCE_S = 600
"""For which a response may make no progress, while no worker or no room can be had for it."""


async def start(caller: Pipeline, turn: Turn, request: GenerationRequest) -> Json:
    """Returns the response once it is admitted and stored. Whatever refuses it is raised here."""
    gateway, started = caller.gateway, asyncio.Future[Json | Exception]()
    admission = caller.admission.detached()

    async def work(job: Job) -> None:
        run = _Run(gateway, job)
        try:
            with contextlib.suppress(_Stalled), caller.fork(admission) as pipeline:
                try:
                    started.set_result(await run.begin(pipeline, turn, request))
                except Exception as error:
                    started.set_result(error)  # as an exception, it would be logged if the caller has left
                    raise _Refused from error
                return await run.proceed(admission)
            await run.resume()
        except _Refused:
            pass
        finally:
            admission.leave()

    gateway.jobs.begin(Key(KIND, turn.name), admission.tenant.owner, work)
    if isinstance(outcome := await asyncio.shield(started), Exception):
        raise outcome
    return outcome


async def take_over(gateway: Gateway, job: Job) -> None:
    await _Run(gateway, job).resume()


class _Refused(Exception):
    pass


class _Stalled(Exception):
    """No worker can be had now. All that was made has been stored."""


class _Run:
    _writer: ResponseWriter
    _generation: ResumableGeneration

    def __init__(self, gateway: Gateway, job: Job) -> None:
        self._gateway, self._job = gateway, job
        self._length = self._next_number = 0  # of the stored entries, and events
        self._unstored, self._progressed = b"", time.monotonic()

    async def begin(self, pipeline: Pipeline, turn: Turn, request: GenerationRequest) -> Json:
        job, planned = self._job, await pipeline.plan(request)
        self._generation = await pipeline.generate_as(ResumableGeneration, planned)
        self._writer = ResponseWriter(turn.body, self._generation, turn.name, {"store": True})
        stored, response, opening = (
            planned.plan.to_stored(),
            self._writer.response("in_progress"),
            self._writer.opening(),
        )

        def prepare() -> Write:
            stored.body = orjson.dumps(turn.body.raw)
            key = pipeline.admission.tenant.key_fingerprint.encode()
            write = turn.write(response, plan=stored.SerializeToString(), key=key)
            return replace(write, entries=[journal.pack(job.key, 0, opening)])

        await job.create(self._gateway.jobs, await asyncio.to_thread(prepare))
        self._length, self._next_number = 1, self._writer.next_number
        return response

    async def resume(self) -> None:
        """From what is stored."""
        while True:
            record = await self._job.read(self._job.key, "response", "plan", "origin", "key")
            if record is None or not record.is_running:
                raise LeaseLost
            response, steps = (
                orjson.loads(record.fields["response"]),
                [step async for entry in self._entries() for step in entry.steps],
            )
            try:
                return await self._resume(response, record.fields, steps)
            except _Stalled:
                await asyncio.sleep(1)
            except RequestError as error:
                is_final = record.is_cancelled or isinstance(error, BudgetSpent)
                if is_final or not (isinstance(error, TryLater) and self._is_patient):
                    return await self._abandon(response, record.fields, steps, error)
                await asyncio.sleep(min(1, error.retry_after_s))
            except LeaseLost:
                raise
            except Exception:  # it would only fail again at the next gateway
                _log.exception("A request failed unexpectedly")
                return await self._abandon(response, record.fields, steps, RequestError.unexpected())

    async def _abandon(
        self, response: Json, fields: dict[str, bytes], steps: list[SequenceUpdate], error: RequestError
    ) -> None:
        """Without a model to replay them with, its output is what its stored events say."""
        usage, tenant = Usage(), await self._tenant(fields) or self._gateway.admission.tenants.by_owner(self._job.owner)
        if steps:
            usage.prompt_tokens = len(StoredPlan.FromString(fields["plan"]).encoded.prompts[0].token_ids)
            usage.cached_tokens = Origin(*orjson.loads(fields["origin"])).cached_tokens
            usage.completion_tokens = sum(len(step.token_ids) for step in steps)
        events = [event async for entry in self._entries() for event in entry.events]
        output = await asyncio.to_thread(journal.output_of, events)
        await self._end(response | {"output": output, "usage": usage.for_responses()}, error)
        if tenant:
            counts = usage.prompt_tokens, usage.cached_tokens, usage.completion_tokens
            admission = RequestAdmission(self._gateway.admission, tenant, defers=True)
            self._gateway.metrics.bill(admission, response["model"], *counts)
            self._gateway.admission.count_tokens(tenant.name, usage.prompt_tokens + usage.completion_tokens)

    async def _tenant(self, fields: dict[str, bytes]) -> Tenant | None:
        fingerprint = fields.get("key", b"").decode()
        return await asyncio.to_thread(self._gateway.admission.tenants.by_owner, self._job.owner, fingerprint)

    async def proceed(self, admission: RequestAdmission) -> None:
        """Its usage is charged only by the gateway that stores its end."""
        failure: RequestError | None = None
        try:
            async with self._gateway.admission.tenants.while_key_works(admission.tenant):
                await first_of(self._generate(), self._job.cancelled.wait())
        except JobCancelled:
            pass
        except RequestError as error:
            if isinstance(error, TryLater) and self._is_patient:
                raise _Stalled from error
            failure = error
        except LeaseLost:
            raise
        except Exception:
            _log.exception("A request failed unexpectedly")
            failure = RequestError.unexpected()
        self._generation.close()
        usage = {"usage": self._generation.usage.for_responses()}
        is_whole = self._writer.blocks.finish_reason and not failure
        await self._end(self._writer.final_body() if is_whole else self._writer.response("incomplete") | usage, failure)
        admission.settle()

    @property
    def _is_patient(self) -> bool:
        return time.monotonic() - self._progressed < _PATIENCE_S

    async def _generate(self) -> None:
        """The last deltas are left to be stored with the end."""
        origin: Origin | None = None
        async for deltas in self._generation.deltas():
            steps, fields = self._generation.take_steps(), {}
            if origin != self._generation.origin:
                fields["origin"] = orjson.dumps(list(origin := self._generation.origin))
            self._unstored = self._writer.events(deltas)
            if deltas[-1].finish_reason:
                return
            entry = journal.pack(self._job.key, self._next_number, self._unstored, steps)
            await self._job.write(Write(self._job.key, fields, [entry], self._length))
            self._length, self._next_number = self._length + 1, self._writer.next_number
            self._unstored, self._progressed = b"", time.monotonic()
            await asyncio.sleep(_WRITE_INTERVAL_S)

    async def _end(self, response: Json, failure: RequestError | None) -> None:
        job, was_interrupted = self._job, isinstance(failure, KeyRevoked)
        while True:
            is_cancelled = job.cancelled.is_set()
            if is_cancelled or was_interrupted:  # a write may have been under way
                record = await job.read(job.key)
                if record and record.length > self._length:
                    self._length, self._unstored = record.length, b""
                    self._next_number = self._writer.next_number
            first = self._next_number + self._unstored.count(b"\n\n")
            error = ErrorInfo.of(failure) if failure and not is_cancelled else None
            final, events = ending_events(response | ({"status": "cancelled"} if is_cancelled else {}), error, first)
            entry = await asyncio.to_thread(journal.pack, job.key, self._next_number, self._unstored + events)
            fields = {"response": orjson.dumps(final), "plan": b"", "origin": b""}
            last = Write(job.key, fields, [entry], self._length, ends=True, despite_limits=True)
            with contextlib.suppress(JobCancelled):
                return await job.write(replace(last, despite_cancel=is_cancelled))

    async def _entries(self) -> AsyncIterator[journal.Entry]:
        """Whatever is written next follows them."""
        self._length, self._unstored = 0, b""
        while record := await self._job.read(self._job.key, start=self._length, count=journal.ENTRIES_PER_READ):
            for entry in (journal.unpack(self._job.key, packed) for packed in record.entries):
                self._length, self._next_number = self._length + 1, entry.first_number + len(entry.events)
                yield entry
            if self._length >= record.length:
                return
        raise LeaseLost

    async def _resume(self, response: Json, fields: dict[str, bytes], steps: list[SequenceUpdate]) -> None:
        gateway, job = self._gateway, self._job
        if (tenant := await self._tenant(fields)) is None:
            raise Unavailable("The key that asked for this response is no longer known.")
        if not gateway.admission.tenants.works(tenant):
            raise KeyRevoked
        # Its minute's tokens were reserved when it was first admitted. What it held of a budget has been released.
        tenant = replace(tenant, config=tenant.config.model_copy(update={"tokens_per_minute": None}))
        admission, stored = (
            RequestAdmission(gateway.admission, tenant, defers=True),
            StoredPlan.FromString(fields["plan"]),
        )
        body = await asyncio.to_thread(lambda: ResponsesRequest.model_validate(orjson.loads(stored.body)))
        request = replace(await asyncio.to_thread(body.to_request, Overrides()), id=response["id"])
        with Pipeline(gateway, admission) as pipeline:
            self._generation = await pipeline.generate_as(ResumableGeneration, await pipeline.restore(request, stored))
            self._writer = ResponseWriter(body, self._generation, job.key.name, response)
            deltas = self._generation.replay(steps, Origin(*orjson.loads(fields["origin"]))) if steps else ()
            await asyncio.to_thread(self._writer.events, deltas)
            self._writer.next_number = self._next_number
            await self.proceed(admission)
