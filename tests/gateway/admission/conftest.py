import asyncio
import contextlib

import pytest

from tests.gateway.admission.gateways import LocalGateway


@pytest.fixture
async def open_gateway():
    """Makes gateways' admission, without the gateways. It runs until the test ends."""
    gateways = []

    async def make(url=None, **options):
        gateways.append(gateway := LocalGateway(url, **options))
        await gateway.limiter.publish()
        return gateway

    yield make
    for gateway in gateways:
        gateway.task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await gateway.task
