"""A gateway's admission, in the test's own process."""

import asyncio
import contextlib

from tercet.runtime.errors import TryLater
from tercet.runtime.redis_store import RedisStore
from tercet.runtime.settings import HttpSettings
from tercet_gateway.admission.controller import AdmissionController, RequestAdmission, RequestSize
from tercet_gateway.admission.leases import LeaseStore
from tercet_gateway.admission.limiter import Limiter
from tercet_gateway.admission.tenants import Tenant
from tercet_gateway.admission.tenants_file import TenantConfig


class LocalGateway:
    """The default timeout is so long that a busy machine cannot pass for an outage."""

    def __init__(self, url, *, sequences=10, tokens=1000, several=False, life_s=30, renew_s=0.1, **flags):
        limits = {"max_num_queued_reqs": sequences, "max_num_queued_tokens": tokens}
        settings = HttpSettings(redis_url=url, **limits, **{"redis_timeout": 20} | flags)
        leases = LeaseStore(RedisStore(settings), life_s) if url else None
        self.limiter = Limiter(leases, fail_closed=settings.redis_fail_closed, renew_s=renew_s)
        self.controller = AdmissionController(settings, self.limiter)
        self.controller.tenants.several = several
        self.ledger = self.controller.ledger
        self.task = asyncio.create_task(self.limiter.run())

    def admission(self, tenant="t", **config):
        return RequestAdmission(self.controller, Tenant(tenant, TenantConfig(**config)))

    async def admit(self, sequences=1, prompt=0, reply=0, model="m", **tenant):
        return await self.admission(**tenant).admit(model, RequestSize(sequences, prompt, reply))

    async def admitted(self, *size, **tenant):
        with contextlib.suppress(TryLater):
            return await self.admit(*size, **tenant)

    async def entered(self, **config):
        with contextlib.suppress(TryLater):
            await (admission := self.admission(**config)).enter()
            return admission

    def die(self):
        """Redis hears no more of it, not even a farewell."""

        async def nothing(_):
            await asyncio.sleep(0.1)

        self.limiter._flush = nothing


async def until(check):
    """The timeout guards against a hang, and is no measure of speed."""
    async with asyncio.timeout(90):
        while not (await result if asyncio.iscoroutine(result := check()) else result):  # noqa: ASYNC110
            await asyncio.sleep(0.02)
