"""Against a real Redis."""

import asyncio
import contextlib
import signal

import pytest

from tercet import store
from tercet.errors import Unavailable
from tercet_gateway.admission.gate import Gate
from tercet_gateway.admission.ledger import Ledger, Limits


@pytest.fixture
async def open_gate(redis):
    async with contextlib.AsyncExitStack() as stack:

        async def make(sequences=10, tokens=1000, model="m", life_s=30.0):
            limits, client = Limits(sequences, tokens), await stack.enter_async_context(store.connect(redis.url))
            gate = Gate(limits, Ledger(client, model, limits, life_s), renew_s=0.1)
            gate.task = asyncio.create_task(gate.run())
            stack.callback(gate.task.cancel)
            return gate

        yield make


async def admitted(gate, sequences=1, tokens=0):
    with contextlib.suppress(Unavailable):
        return await gate.admit(sequences, tokens)


async def until(check):
    async with asyncio.timeout(20):
        while not check():  # noqa: ASYNC110
            await asyncio.sleep(0.02)


@pytest.mark.parametrize("shared", [True, False])
async def test_limits(open_gate, shared):
    gate = await open_gate(4, 100) if shared else Gate(Limits(4, 100))
    first = await gate.admit(3, 150)  # one prompt may exceed the limit on tokens, or it could never run
    with pytest.raises(Unavailable, match="max-num-queued-tokens"):
        await gate.admit(1, 1)
    gate.resize(first, 3, 0)
    with pytest.raises(Unavailable, match="max-num-queued-reqs"):
        await gate.admit(2, 1)
    await gate.admit(1, 1)
    for _ in range(2):  # a second release must not make room twice
        gate.resize(first, 0, 0)
    assert not await admitted(gate, 4)
    assert await admitted(gate, 3)


async def test_gateways_share_one_limit_exactly(open_gate, redis):
    gates = [await open_gate(10) for _ in range(3)]
    leases = await asyncio.gather(*(admitted(gate) for _ in range(20) for gate in gates))
    assert sum(map(bool, leases)) == redis.leases() == 10


async def test_a_dead_gateways_leases_expire_and_a_live_ones_do_not(open_gate, redis):
    dead, live = await open_gate(3, life_s=2), await open_gate(3, life_s=2)
    await live.admit(1, 0)
    await dead.admit(2, 0)
    dead.task.cancel()
    assert not await admitted(live)
    await until(lambda: redis.leases() == 1)
    assert not await admitted(live, 3)
    assert await admitted(live, 2)


@pytest.mark.parametrize("turns", range(1, 12))
async def test_a_caller_that_gives_up_holds_nothing(open_gate, turns):
    gate = await open_gate(1)
    asking = asyncio.create_task(gate.admit(1, 0))
    for _ in range(turns):
        await asyncio.sleep(0.0002 if turns > 5 else 0)
    if not asking.cancel():
        gate.resize(asking.result(), 0, 0)
    await asyncio.sleep(0.2)
    assert await admitted(gate)


@pytest.mark.parametrize("outage", ["killed", "frozen"])
async def test_without_redis_each_gateway_takes_its_share_and_then_registers_again(open_gate, redis, outage):
    gate, other = await open_gate(6), await open_gate(6)
    await other.admit(1, 0)
    await gate.admit(1, 0)
    redis.kill() if outage == "killed" else redis.popen.send_signal(signal.SIGSTOP)
    assert [bool(await admitted(gate)) for _ in range(3)] == [True, True, False]
    redis.start() if outage == "killed" else redis.popen.send_signal(signal.SIGCONT)
    await until(lambda: redis.leases() == 4)
    await asyncio.sleep(0.3)
    assert not await admitted(gate, 3)
    assert await admitted(gate, 2)


async def test_keys_have_a_version_and_expire_and_names_stay_text(open_gate, redis):
    await (await open_gate(model="a:b {c}\n*")).admit(1, 1)
    keys = redis.client.keys()
    assert sorted(keys) == [f"tercet:v1:{kind}:a%3Ab%20%7Bc%7D%0A%2A" for kind in ("gateways", "lease-sizes", "leases")]
    assert all(redis.client.ttl(key) > 0 for key in keys)
