"""The limits, against a real Redis and in memory."""

import asyncio
import itertools
import signal
import time
from types import SimpleNamespace

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from tercet.runtime.errors import InvalidRequest, RateLimited, StartupError, Unavailable
from tercet.runtime.settings import HttpSettings
from tercet_gateway.admission import leases, meters
from tercet_gateway.admission.controller import AdmissionController, RequestSize
from tercet_gateway.admission.leases import QuotaRequest
from tests.gateway.admission.gateways import LocalGateway, until


@pytest.fixture(params=["redis", "memory"])
def url(request):
    return request.getfixturevalue("redis").url if request.param == "redis" else None


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=1000.25)
    monkeypatch.setattr(meters, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


def limits(admission):
    return dict(admission.rate_limits())


async def test_fleet_limits(open_gateway, url):
    gateway = await open_gateway(url, sequences=4, tokens=100)
    first = await gateway.admit(3, 150)  # one prompt may exceed the limit on tokens, or it could never run
    with pytest.raises(Unavailable, match="max-num-queued-tokens"):
        await gateway.admit(1, 1)
    first.resize(3, 0)
    with pytest.raises(Unavailable, match="max-num-queued-reqs"):
        await gateway.admit(2, 1)
    await gateway.admit(1, 1)
    assert await gateway.admitted(4, model="another")
    for _ in range(2):  # a second release must not make room twice
        first.release(0)
    assert not await gateway.admitted(4)
    assert await gateway.admitted(3)
    assert gateway.controller.fleet_refusals == {("m", "max_num_queued_tokens"): 1, ("m", "max_num_queued_reqs"): 2}


async def test_a_full_queue_is_known_before_rendering(open_gateway, url):
    gateway = await open_gateway(url, sequences=1)
    permit = await gateway.admit()
    with pytest.raises(Unavailable):
        await gateway.admission().precheck("m")
    permit.release(0)
    await gateway.admission().precheck("m")
    assert await gateway.admitted()


async def test_a_tenant_holds_four_fifths_of_what_the_others_leave(open_gateway, url):
    gateway = await open_gateway(url, sequences=100, several=True)
    for tenant, expected in (("a", 80), ("b", 16), ("c", 3), ("d", 1), ("e", 0)):
        permits = await asyncio.gather(*(gateway.admitted(tenant=tenant) for _ in range(100)))
        assert sum(map(bool, permits)) == expected
    assert await gateway.admitted(100, model="another"), "a request that is larger than the part could never run"


async def test_a_tenants_part_does_not_go_by_old_news(open_gateway, redis):
    one, other = [await open_gateway(redis.url, several=True, renew_s=30) for _ in range(2)]
    gone = await one.admit(10, tenant="a")
    assert not await other.admitted(tenant="b")
    gone.release(0)
    await one.limiter.publish()
    assert sum(map(bool, await asyncio.gather(*(other.admitted(tenant="b") for _ in range(10))))) == 8


async def test_gateways_share_one_limit_exactly(open_gateway, redis):
    gateways = [await open_gateway(redis.url) for _ in range(3)]
    permits = await asyncio.gather(*(gateway.admitted() for _ in range(300) for gateway in gateways))
    assert sum(map(bool, permits)) == redis.held() == 10


async def test_a_finished_request_is_gone_for_every_gateway(open_gateway, redis):
    gateway = await open_gateway(redis.url)
    admission = await gateway.entered(max_concurrent_requests=1, tokens_per_minute=100)
    (await admission.admit("m", RequestSize(1, 10, 90))).release(12)
    await admission.finish()
    assert (redis.held("concurrent-requests"), redis.held("tokens-per-minute")) == (0, 12)


async def test_a_dead_gateways_leases_expire_and_a_live_ones_do_not(open_gateway, redis):
    dead, live = [await open_gateway(redis.url, sequences=3, life_s=2) for _ in range(2)]
    await live.admit(1)
    await dead.admit(2)
    dead.die()
    assert not await live.admitted()
    await until(lambda: redis.held() == 1)
    assert not await live.admitted(3)
    assert await live.admitted(2)


async def test_a_gateway_that_stops_leaves_only_what_it_took_this_minute(open_gateway, redis):
    gateway = await open_gateway(redis.url)
    (await gateway.entered(requests_per_minute=5, max_concurrent_requests=5)).leave()
    gateway.task.cancel()
    await asyncio.wait([gateway.task])
    assert redis.client.keys() == ["tercet:v1:requests-per-minute:t"]
    assert redis.held("requests-per-minute") == 1


async def test_a_caller_that_gives_up_holds_nothing(open_gateway, redis):
    """It gives up at each turn of the event loop, from before the question is sent until it has its answer."""
    gateway = await open_gateway(redis.url, sequences=1, renew_s=30)
    for turns in itertools.count(1):
        asking = asyncio.create_task(gateway.admit(1, 1, 1, tokens_per_minute=2))
        for _ in range(turns):
            await asyncio.sleep(0 if turns < 100 else 0.001)
        if answered := not asking.cancel():
            asking.result().release(0)
        for _ in range(2):  # the first may travel with the question itself
            await gateway.limiter.publish()
        assert (redis.held(), redis.held("tokens-per-minute")) == (0, 0)
        if answered:
            break
    assert await gateway.admitted()


async def test_tokens_are_reserved_and_then_settled(open_gateway, url):
    admission = (await open_gateway(url)).admission(tokens_per_minute=5000)

    async def left_during_and_after(size, used):
        permit = await admission.admit("m", size)
        during = int(limits(admission)["remaining-tokens"])
        permit.release(used)
        return during, int(limits(admission)["remaining-tokens"])

    assert await left_during_and_after(RequestSize(1, 100, 400), 150) == (4500, 4850)
    assert await left_during_and_after(RequestSize(2, 50, None), 2850) == (4850 - 50 - 2 * 1024, 2000)
    with pytest.raises(RateLimited, match="reserves 2001 tokens, and its key has 2000 left"):
        await admission.admit("m", RequestSize(1, 1, 2000))
    with pytest.raises(InvalidRequest, match="come to 5001 tokens"):
        await admission.admit("m", RequestSize(1, 1, 5000))
    assert await left_during_and_after(RequestSize(1, 1, None), 2000) == (975, 0)
    with pytest.raises(RateLimited, match="limit of 5000 tokens per minute"):
        await admission.enter()


async def test_a_reply_with_no_limit_reserves_as_it_goes_until_the_minute_is_spent(open_gateway, url):
    gateway = await open_gateway(url)
    admission = (other := await open_gateway(url) if url else gateway).admission(tokens_per_minute=1000)
    (await admission.admit("m", RequestSize(1, 100, 0))).release(100)
    await other.limiter.publish()
    permit = await gateway.admit(4, 20, None, tokens_per_minute=1000)
    assert permit.reserved_tokens == 520
    while permit.reserve(permit.reserved_tokens + 1):
        pass
    assert permit.reserved_tokens == 900
    await gateway.limiter.publish()
    assert not await other.admitted(1, 1, tokens_per_minute=1000)
    permit.release(890)
    await gateway.limiter.publish()
    assert [bool(await other.admitted(1, size, tokens_per_minute=1000)) for size in (11, 10)] == [False, True]


@pytest.mark.parametrize("limits", [{"sequences": 1600, "tokens": 10**6}, {"sequences": 10**6, "tokens": 16_000}])
async def test_large_calls_leave_room_for_a_query(open_gateway, url, limits):
    gateway = await open_gateway(url, **limits)
    assert sum([bool(await gateway.admitted(100, 1000)) for _ in range(20)]) == 15
    assert await gateway.admitted(1, 10)


async def test_a_place_is_held_while_a_payload_is_prepared(open_gateway, url):
    gateway = await open_gateway(url, sequences=3)
    held = await gateway.admission().hold("m", 2)
    for refused in (gateway.admission().hold("m", 2), gateway.admission().precheck("m", 2)):
        with pytest.raises(Unavailable):
            await refused
    held.release(0)
    assert await gateway.admitted(3)


async def test_a_refused_request_takes_nothing(open_gateway, url):
    gateway, config = await open_gateway(url, sequences=1), {"max_concurrent_requests": 1, "requests_per_minute": 5}
    admission = await gateway.entered(**config, tokens_per_minute=100)
    assert not await gateway.entered(**config)
    with pytest.raises(Unavailable):
        await admission.admit("m", RequestSize(2, 10, 10))
    assert (limits(admission)["remaining-requests"], limits(admission)["remaining-tokens"]) == ("4", "100")


async def test_the_window_slides_and_retry_after_is_when_there_is_room(open_gateway, clock):
    gateway = await open_gateway()
    for clock.now in (1000.25, 1020.25, 1040.25):
        (await gateway.admit(1, 30, tokens_per_minute=100)).release(30)
    assert limits(gateway.admission(tokens_per_minute=100)) == {
        "limit-tokens": "100",
        "remaining-tokens": "10",
        "reset-tokens": "61s",
    }
    for tokens, wait_s in ((11, 20.75), (40, 20.75), (41, 40.75), (100, 60.75)):
        with pytest.raises(RateLimited) as refusal:
            await gateway.admit(1, tokens, tokens_per_minute=100)
        assert refusal.value.retry_after_s == wait_s
    clock.now = 1060.99
    assert not await gateway.admitted(1, 11, tokens_per_minute=100)
    clock.now = 1061
    assert not await gateway.admitted(1, 41, tokens_per_minute=100)
    assert await gateway.admitted(1, 40, tokens_per_minute=100)


async def test_no_sixty_seconds_hold_more_than_the_limit(open_gateway, clock):
    gateway, admitted = await open_gateway(), []
    for _ in range(1000):
        clock.now += 0.3
        admitted += [clock.now] * bool(await gateway.entered(requests_per_minute=7))
    assert len(admitted) == 35
    assert all(60 <= later - first <= 61.3 for first, later in zip(admitted, admitted[7:], strict=False))


@pytest.mark.parametrize(("used", "left"), [(10, "100"), (80, "70")])
async def test_a_reply_that_outlasts_the_window_is_charged_only_its_excess(open_gateway, clock, used, left):
    admission = (await open_gateway()).admission(tokens_per_minute=100)
    permit = await admission.admit("m", RequestSize(1, 10, 40))
    clock.now += 100
    assert limits(admission)["remaining-tokens"] == "100"
    permit.release(used)
    assert limits(admission)["remaining-tokens"] == left


async def test_the_window_slides_in_redis_even_for_a_dead_gateway(open_gateway, redis, monkeypatch):
    for module in (meters, leases):
        monkeypatch.setattr(module, "WINDOW_S", 1)
    dead, live = [await open_gateway(redis.url) for _ in range(2)]
    began = time.monotonic()
    assert await dead.entered(requests_per_minute=1)
    dead.die()
    await until(lambda: live.entered(requests_per_minute=1))
    assert time.monotonic() - began >= 1


async def test_retry_after_knows_that_a_dead_gateways_minute_ends_all_at_once(open_gateway, redis):
    now_ms = round(1000 * time.time())
    redis.client.hset("tercet:v1:requests-per-minute:t", "dead", f"50 {now_ms - 10_000} {now_ms + 50_000}")
    with pytest.raises(RateLimited) as refusal:
        await (await open_gateway(redis.url)).admission(requests_per_minute=50).enter()
    assert 50 - (time.time() - now_ms / 1000) - 0.1 <= refusal.value.retry_after_s <= 60


@pytest.mark.parametrize("outage", ["killed", "frozen"])
async def test_without_redis_each_gateway_takes_its_share_and_then_registers_again(open_gateway, redis, outage, caplog):
    gateway, other = [await open_gateway(redis.url, sequences=6, redis_timeout=0.5) for _ in range(2)]
    await other.admit()
    await gateway.admit()
    await until(lambda: gateway.limiter.meter("gateways").total == 2)
    redis.kill() if outage == "killed" else redis.popen.send_signal(signal.SIGSTOP)
    assert [bool(await gateway.admitted()) for _ in range(3)] == [True, True, False]
    admissions = [await gateway.entered(requests_per_minute=4) for _ in range(3)]
    assert [bool(admission) for admission in admissions] == [True, True, False]
    assert limits(admissions[0])["remaining-requests"] == "0"
    assert "admitting on 1/2 of the limits" in caplog.text

    redis.start() if outage == "killed" else redis.popen.send_signal(signal.SIGCONT)
    await until(lambda: (redis.held(), redis.held("requests-per-minute")) == (4, 2))
    await until(lambda: gateway.admitted(2))  # which is beyond its share
    await until(lambda: other.limiter.shared)
    assert not await gateway.admitted()
    assert not await other.admitted()


async def test_what_is_released_while_redis_thaws_is_not_left_in_it(open_gateway, redis):
    gateway = await open_gateway(redis.url, renew_s=30)
    permit = await gateway.admit()
    gateway.limiter._fall_back([], OSError())
    redis.popen.send_signal(signal.SIGSTOP)
    gateway.limiter._wake.set()
    await until(lambda: not gateway.limiter._changed)  # the call that will end the outage is under way
    permit.release(0)
    redis.popen.send_signal(signal.SIGCONT)
    await until(lambda: gateway.limiter.shared)
    await gateway.limiter.publish()
    assert redis.held() == 0


async def test_after_a_restart_that_nobody_noticed_a_gateway_keeps_to_its_share(open_gateway, redis):
    gateway, other = [await open_gateway(redis.url, sequences=6, renew_s=30) for _ in range(2)]
    await other.admit(3)
    await gateway.admit()
    redis.kill()
    redis.start()
    assert [bool(await gateway.admitted()) for _ in range(4)] == [True, True, False, False]


@pytest.mark.parametrize("outage", ["killed", "frozen"])
async def test_fail_closed(open_gateway, redis, outage):
    gateway = await open_gateway(redis.url, redis_fail_closed=True, redis_timeout=0.5)
    await until(lambda: gateway.limiter.shared)
    admission = await gateway.entered(max_concurrent_requests=1)
    redis.kill() if outage == "killed" else redis.popen.send_signal(signal.SIGSTOP)
    for refused in (
        gateway.admit(),
        gateway.admit(),
        gateway.admission(requests_per_minute=9).enter(),
        gateway.admission().precheck("m"),
    ):
        with pytest.raises(Unavailable, match="redis-fail-closed"):
            await refused
    await admission.finish()  # a reply that has begun is not lost
    redis.start() if outage == "killed" else redis.popen.send_signal(signal.SIGCONT)
    await until(lambda: gateway.entered(max_concurrent_requests=1))
    await until(lambda: redis.held() == 0)


def test_fail_closed_needs_redis():
    with pytest.raises(StartupError, match="needs --redis-url"):
        AdmissionController(HttpSettings(redis_fail_closed=True))


async def test_keys_have_a_version_and_expire_and_names_stay_text(open_gateway, redis):
    gateway = await open_gateway(redis.url, several=True)
    admission = await gateway.entered(
        tenant="x@y", max_concurrent_requests=1, requests_per_minute=1, tokens_per_minute=9
    )
    await admission.admit("a:b {c}\n*", RequestSize(1, 1, 1))
    model, tenant = "a%3Ab%20%7Bc%7D%0A%2A", "x%40y"
    lives_s = {"gateways": 30, f"concurrent-requests:{tenant}": 30}
    lives_s |= {f"{kind}:{model}{part}": 30 for kind in ("sequences", "prompt-tokens") for part in ("", f":{tenant}")}
    lives_s |= {f"{unit}-per-minute:{tenant}": 61 for unit in ("requests", "tokens")}
    assert set(redis.client.keys()) == {f"tercet:v1:{name}" for name in lives_s}
    assert all(0 < redis.client.ttl(f"tercet:v1:{name}") <= most for name, most in lives_s.items())


_SMALL = st.integers(0, 6)
_CLAIM = st.tuples(_SMALL, _SMALL, st.integers(1, 25), st.booleans())  # amount, room, limit, whether it is a part
_ASK = st.dictionaries(st.integers(0, 3), _CLAIM, min_size=1)  # by meter: 0 is the whole, and 3 is a window
_STEP = st.tuples(st.integers(0, 2), st.lists(_ASK, max_size=4), st.lists(st.tuples(st.integers(0, 99), _SMALL)))


def test_three_gateways_on_redis_decide_as_one_does_in_memory(redis):
    examples, outcomes = itertools.count(), set()

    async def open_gateways():
        return [LocalGateway(url, life_s=300, renew_s=300) for url in (None, redis.url, redis.url, redis.url)]

    async def play(limiters, name, steps):
        held, results = {gateway: [] for gateway in range(3)}, []
        for gateway, requests, changes in steps:
            limiter, own = limiters[gateway], held[gateway]
            meter = [limiter.meter(name, str(number), windowed=number == 3) for number in range(4)]
            for place, amount in changes[: len(own)]:
                limiter.change(own.pop(place % len(own)), amount)
            batch = [
                [
                    QuotaRequest(meter[n], *quota, str(n), meter[0] if part else None)
                    for n, (*quota, part) in request.items()
                ]
                for request in requests
            ]
            for result in await asyncio.gather(*map(limiter.acquire, batch)):
                results.append(result.reason if isinstance(result, QuotaRequest) else "granted")
                own += [] if isinstance(result, QuotaRequest) else result
            await limiter.publish()
        return results

    @settings(max_examples=60, phases=[Phase.generate])  # shrinking would go on past the timeout of the test
    @given(st.lists(_STEP, min_size=4, max_size=10))
    def agree(steps):
        name = str(next(examples))
        expected = runner.run(play([alone.limiter] * 3, name, steps))
        assert runner.run(play([one.limiter for one in shared], name, steps)) == expected
        outcomes.update(expected)

    with asyncio.Runner() as runner:
        alone, *shared = runner.run(open_gateways())
        agree()
        assert all(one.limiter.shared for one in shared)
    assert outcomes == {"granted", "0", "1", "2", "3"}
