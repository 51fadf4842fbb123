"""Takes a batch from wherever it stands to its end."""

import asyncio
import contextlib
import logging
import random
import time
from collections.abc import AsyncIterator
from dataclasses import replace

import orjson
from starlette.types import ASGIApp

from tercet.runtime.batch_lines import Line
from tercet.runtime.errors import NotFound, RequestError
from tercet.runtime.lifecycle import first_of
from tercet_gateway.admission.controller import RequestAdmission
from tercet_gateway.admission.tenants import KeyRevoked, Tenant
from tercet_gateway.api.batches import files, inputs
from tercet_gateway.api.batches.dispatch import Reply, dispatch
from tercet_gateway.api.batches.results import Results
from tercet_gateway.protocol.schema import Json
from tercet_gateway.serving.gateway import Gateway
from tercet_gateway.storage.jobs import Job
from tercet_gateway.storage.store import JobCancelled, LeaseLost, Write

_log = logging.getLogger(__name__)
KIND, MAX_HELD, MAX_HELD_EACH = "batch", 64, 8
_REPORT_INTERVAL_S, _TRIES_AFTER_FAILURE = 0.5, 2
_EXPIRED = {"code": "batch_expired", "message": "The request could not be run within the batch's completion window."}


class BatchRunner:
    """A gateway's batches take turns at --max-batch-concurrency."""

    def __init__(self, gateway: Gateway, app: ASGIApp) -> None:
        self.gateway, self.app, self.slots = gateway, app, asyncio.Semaphore(gateway.settings.max_batch_concurrency)

    async def take_over(self, job: Job) -> None:
        if (record := await job.read(job.key, "batch", "output_ttl", "key")) is None:
            raise LeaseLost
        fingerprint = record.fields.get("key", b"").decode()
        await asyncio.to_thread(self.gateway.admission.tenants.by_owner, job.owner, fingerprint)  # the first is slow
        run = _Run(self, job, orjson.loads(record.fields["batch"]), fingerprint)
        await run.to_its_end(float(record.fields["output_ttl"]))


class _Run:
    def __init__(self, runner: BatchRunner, job: Job, batch: Json, key_fingerprint: str) -> None:
        self._key_fingerprint = key_fingerprint
        self._runner, self._job, self._batch, self._results = runner, job, batch, Results(job)
        self._stopping, self._failure = asyncio.Event(), list[RequestError]()

    async def to_its_end(self, output_ttl_s: float) -> None:
        batch, errors = self._batch, list[Json]()
        await self._results.load()
        try:
            if batch["status"] == "validating":
                total, errors = await inputs.validate(self._job, batch)
                if not errors:
                    batch["request_counts"]["total"] = total
                    self._enter("in_progress")
            if not errors:
                await first_of(self._run_lines(), self._watch())
        except KeyRevoked as error:
            errors = [inputs.error("key_revoked", error.message)]
        except RequestError as error:
            errors = [inputs.error("file_not_found" if isinstance(error, NotFound) else "storage_full", error.message)]
        except LeaseLost:
            raise
        except Exception:  # it would only fail again at the next gateway
            _log.exception("A batch failed unexpectedly")
            errors = [inputs.error("server_error", RequestError.unexpected().message)]
        batch["finalizing_at"] = None if errors else int(time.time())
        batch |= await self._results.publish(batch["id"], output_ttl_s)
        await self._end(errors)

    async def _end(self, errors: list[Json]) -> None:
        status = "failed" if errors else "expired" if self._stopping.is_set() else "completed"
        if errors:
            self._batch["errors"] = {"object": "list", "data": errors}
        if not self._job.cancelled.is_set():
            with contextlib.suppress(JobCancelled):
                await self._job.write(replace(self._report(status), ends=True, despite_cancel=False))
                return
        self._enter("cancelling")
        await self._job.write(replace(self._report("cancelled"), ends=True))

    def _enter(self, status: str) -> None:
        self._batch |= {"status": status, f"{status}_at": int(time.time())}

    def _report(self, ending: str = "") -> Write:
        self._batch["request_counts"] |= self._results.counts
        batch = self._batch | ({"status": ending, f"{ending}_at": int(time.time())} if ending else {})
        keeps = [] if ending else [files.key_of(self._batch["input_file_id"]), *self._results.keys]
        return Write(
            self._job.key, {"batch": orjson.dumps(batch)}, keeps=keeps, despite_cancel=True, despite_limits=True
        )

    async def _watch(self) -> None:
        while True:
            if self._job.cancelled.is_set() or time.time() > self._batch["expires_at"]:
                self._stopping.set()
            await self._job.write(self._report())
            await asyncio.sleep(_REPORT_INTERVAL_S)

    async def _run_lines(self) -> None:
        """A stop interrupts requests, but never the storing of a result."""
        lines, reading = self._pending(), asyncio.Lock()

        async def work_through() -> None:
            try:
                while not (self._job.cancelled.is_set() or self._failure):
                    async with reading:
                        if (entry := await anext(lines, None)) is None:
                            return
                    await self._run_line(*entry)
            except RequestError as error:
                self._failure.append(error)
                self._stopping.set()

        try:
            async with asyncio.TaskGroup() as group:
                for _ in range(self._runner.gateway.settings.max_batch_concurrency):
                    group.create_task(work_through())
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        if self._failure:
            raise self._failure[0]

    async def _pending(self) -> AsyncIterator[tuple[int, Line]]:
        async for number, line in inputs.lines(self._job, self._batch["input_file_id"]):
            if number not in self._results.done:
                yield number, line

    async def _run_line(self, number: int, line: Line) -> None:
        answered, request_id = list[tuple[Reply, RequestAdmission]](), self._results.id_of(number)

        async def answer() -> None:
            answered.append(await self._answer(line, request_id))

        if not self._stopping.is_set():
            await first_of(answer(), self._stopping.wait())
        if answered:
            [(reply, admission)] = answered
            is_json = reply.headers.get(b"content-type", b"").startswith(b"application/json")
            body = (
                orjson.Fragment(reply.body) if is_json else {"error": {"message": "A batch holds only JSON replies."}}
            )
            response = {"status_code": reply.status if is_json else 400, "request_id": request_id, "body": body}
            await self._results.add(number, line.custom_id, response)
            admission.settle()
        elif not (self._job.cancelled.is_set() or self._failure):
            await self._results.add(number, line.custom_id, None, _EXPIRED)

    async def _answer(self, line: Line, request_id: str) -> tuple[Reply, RequestAdmission]:
        """A failure that is not the request's own is not its result. A key that this gateway has never seen may be in
        a file that has yet to reach it."""
        tenants, tries = self._runner.gateway.admission.tenants, _TRIES_AFTER_FAILURE
        while True:
            pause_s = 1
            tenant = tenants.by_owner(self._job.owner, self._key_fingerprint)
            if tenant and tenants.is_revoked(tenant):
                raise KeyRevoked
            if tenant and (answer := await self._dispatch(tenant, line, request_id)):
                reply, admission = answer
                tries -= reply.status == 500
                if reply.status not in (429, 500, 503) or tries < 0:
                    return reply, admission
                pause_s = int(reply.headers.get(b"retry-after", 1))
            await asyncio.sleep(pause_s * random.uniform(1, 1.5))

    async def _dispatch(self, tenant: Tenant, line: Line, request_id: str) -> tuple[Reply, RequestAdmission] | None:
        """None if its key does not work, or stops working meanwhile. What it has used by then is charged."""
        gateway, tenants = self._runner.gateway, self._runner.gateway.admission.tenants
        async with self._runner.slots:
            if not tenants.works(tenant):
                return None
            # A batch keeps its tenant at the limit, and no line may be cut for that.
            admission = RequestAdmission(gateway.admission, tenant, defers=True, overdraws=True)
            try:
                with contextlib.suppress(KeyRevoked):
                    async with tenants.while_key_works(tenant):
                        return await dispatch(self._runner.app, gateway, admission, line, request_id), admission
            finally:
                if not tenants.works(tenant):  # another line may have seen it first, and stopped this one
                    admission.settle()
        return None
