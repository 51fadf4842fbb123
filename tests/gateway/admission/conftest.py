import asyncio
import contextlib

import pytest

from tests.gateway.admission.gateways import Desk


@pytest.fixture
async def open_desk():
    """Makes gateways' admission, without the gateways. It runs until the test ends."""
    desks = []

    async def make(url=None, **options):
        desks.append(desk := Desk(url, **options))
        await desk.gate.publish()
        return desk

    yield make
    for desk in desks:
        desk.task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await desk.task
