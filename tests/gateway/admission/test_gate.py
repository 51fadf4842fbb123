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
from tercet_gateway.admission import ledger, meters
from tercet_gateway.admission.ledger import Claim
from tercet_gateway.admission.visit import Admission, Size
from tests.gateway.admission.gateways import Desk, until


@pytest.fixture(params=["redis", "memory"])
def url(request):
    return request.getfixturevalue("redis").url if request.param == "redis" else None


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=1000.25)
    monkeypatch.setattr(meters, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


def limits(visit):
    return {name.decode().removeprefix("x-ratelimit-"): value.decode() for name, value in visit.headers()}


async def test_fleet_limits(open_desk, url):
    desk = await open_desk(url, sequences=4, tokens=100)
    first = await desk.admit(3, 150)  # one prompt may exceed the limit on tokens, or it could never run
    with pytest.raises(Unavailable, match="max-num-queued-tokens"):
        await desk.admit(1, 1)
    first.resize(3, 0)
    with pytest.raises(Unavailable, match="max-num-queued-reqs"):
        await desk.admit(2, 1)
    await desk.admit(1, 1)
    assert await desk.admitted(4, model="another")
    for _ in range(2):  # a second release must not make room twice
        first.settle(0)
    assert not await desk.admitted(4)
    assert await desk.admitted(3)
    assert desk.admission.fleet_refusals == {("m", "max_num_queued_tokens"): 1, ("m", "max_num_queued_reqs"): 2}


async def test_a_full_queue_is_known_before_rendering(open_desk, url):
    desk = await open_desk(url, sequences=1)
    ticket = await desk.admit()
    with pytest.raises(Unavailable):
        await desk.visit().screen("m")
    ticket.settle(0)
    await desk.visit().screen("m")
    assert await desk.admitted()


async def test_a_tenant_holds_four_fifths_of_what_the_others_leave(open_desk, url):
    desk = await open_desk(url, sequences=100, several=True)
    for tenant, expected in (("a", 80), ("b", 16), ("c", 3), ("d", 1), ("e", 0)):
        tickets = await asyncio.gather(*(desk.admitted(tenant=tenant) for _ in range(100)))
        assert sum(map(bool, tickets)) == expected
    assert await desk.admitted(100, model="another"), "a request that is larger than the part could never run"


async def test_a_tenants_part_does_not_go_by_old_news(open_desk, redis):
    one, other = [await open_desk(redis.url, several=True, renew_s=30) for _ in range(2)]
    gone = await one.admit(10, tenant="a")
    assert not await other.admitted(tenant="b")
    gone.settle(0)
    await one.gate.publish()
    assert sum(map(bool, await asyncio.gather(*(other.admitted(tenant="b") for _ in range(10))))) == 8


async def test_gateways_share_one_limit_exactly(open_desk, redis):
    desks = [await open_desk(redis.url) for _ in range(3)]
    tickets = await asyncio.gather(*(desk.admitted() for _ in range(300) for desk in desks))
    assert sum(map(bool, tickets)) == redis.held() == 10


async def test_a_finished_visit_is_gone_for_every_gateway(open_desk, redis):
    desk = await open_desk(redis.url)
    visit = await desk.entered(max_concurrent_requests=1, tokens_per_minute=100)
    (await visit.admit("m", Size(1, 10, 90))).settle(12)
    await visit.finish()
    assert (redis.held("concurrent-requests"), redis.held("tokens-per-minute")) == (0, 12)


async def test_a_dead_gateways_leases_expire_and_a_live_ones_do_not(open_desk, redis):
    dead, live = [await open_desk(redis.url, sequences=3, life_s=2) for _ in range(2)]
    await live.admit(1)
    await dead.admit(2)
    dead.die()
    assert not await live.admitted()
    await until(lambda: redis.held() == 1)
    assert not await live.admitted(3)
    assert await live.admitted(2)


async def test_a_gateway_that_stops_leaves_only_what_it_took_this_minute(open_desk, redis):
    desk = await open_desk(redis.url)
    (await desk.entered(requests_per_minute=5, max_concurrent_requests=5)).leave()
    desk.task.cancel()
    await asyncio.wait([desk.task])
    assert redis.client.keys() == ["tercet:v1:requests-per-minute:t"]
    assert redis.held("requests-per-minute") == 1


async def test_a_caller_that_gives_up_holds_nothing(open_desk, redis):
    """It gives up at each turn of the event loop, from before the question is sent until it has its answer."""
    desk = await open_desk(redis.url, sequences=1, renew_s=30)
    for turns in itertools.count(1):
        asking = asyncio.create_task(desk.admit(1, 1, 1, tokens_per_minute=2))
        for _ in range(turns):
            await asyncio.sleep(0 if turns < 100 else 0.001)
        if answered := not asking.cancel():
            asking.result().settle(0)
        for _ in range(2):  # the first may travel with the question itself
            await desk.gate.publish()
        assert (redis.held(), redis.held("tokens-per-minute")) == (0, 0)
        if answered:
            break
    assert await desk.admitted()


async def test_tokens_are_reserved_and_then_settled(open_desk, url):
    visit = (await open_desk(url)).visit(tokens_per_minute=5000)

    async def left_during_and_after(size, used):
        ticket = await visit.admit("m", size)
        during = int(limits(visit)["remaining-tokens"])
        ticket.settle(used)
        return during, int(limits(visit)["remaining-tokens"])

    assert await left_during_and_after(Size(1, 100, 400), 150) == (4500, 4850)
    assert await left_during_and_after(Size(2, 50, None), 2850) == (4850 - 50 - 2 * 1024, 2000)
    with pytest.raises(RateLimited, match="reserves 2001 tokens, and its key has 2000 left"):
        await visit.admit("m", Size(1, 1, 2000))
    with pytest.raises(InvalidRequest, match="come to 5001 tokens"):
        await visit.admit("m", Size(1, 1, 5000))
    assert await left_during_and_after(Size(1, 1, None), 2000) == (975, 0)
    with pytest.raises(RateLimited, match="limit of 5000 tokens per minute"):
        await visit.enter()


async def test_a_reply_with_no_limit_reserves_as_it_goes_until_the_minute_is_spent(open_desk, url):
    desk = await open_desk(url)
    visit = (other := await open_desk(url) if url else desk).visit(tokens_per_minute=1000)
    (await visit.admit("m", Size(1, 100, 0))).settle(100)
    await other.gate.publish()
    ticket = await desk.admit(4, 20, None, tokens_per_minute=1000)
    assert ticket.reserved_tokens == 520
    while ticket.reserve(ticket.reserved_tokens + 1):
        pass
    assert ticket.reserved_tokens == 900
    await desk.gate.publish()
    assert not await other.admitted(1, 1, tokens_per_minute=1000)
    ticket.settle(890)
    await desk.gate.publish()
    assert [bool(await other.admitted(1, size, tokens_per_minute=1000)) for size in (11, 10)] == [False, True]


@pytest.mark.parametrize("limits", [{"sequences": 1600, "tokens": 10**6}, {"sequences": 10**6, "tokens": 16_000}])
async def test_bulk_calls_leave_room_for_a_query(open_desk, url, limits):
    desk = await open_desk(url, **limits)
    assert sum([bool(await desk.admitted(100, 1000)) for _ in range(20)]) == 15
    assert await desk.admitted(1, 10)


async def test_a_place_is_held_while_bulk_data_is_prepared(open_desk, url):
    desk = await open_desk(url, sequences=3)
    held = await desk.visit().hold("m", 2)
    for refused in (desk.visit().hold("m", 2), desk.visit().screen("m", 2)):
        with pytest.raises(Unavailable):
            await refused
    held.settle(0)
    assert await desk.admitted(3)


async def test_a_refused_request_takes_nothing(open_desk, url):
    desk, terms = await open_desk(url, sequences=1), {"max_concurrent_requests": 1, "requests_per_minute": 5}
    visit = await desk.entered(**terms, tokens_per_minute=100)
    assert not await desk.entered(**terms)
    with pytest.raises(Unavailable):
        await visit.admit("m", Size(2, 10, 10))
    assert (limits(visit)["remaining-requests"], limits(visit)["remaining-tokens"]) == ("4", "100")


async def test_the_window_slides_and_retry_after_is_when_there_is_room(open_desk, clock):
    desk = await open_desk()
    for clock.now in (1000.25, 1020.25, 1040.25):
        (await desk.admit(1, 30, tokens_per_minute=100)).settle(30)
    assert limits(desk.visit(tokens_per_minute=100)) == {
        "limit-tokens": "100",
        "remaining-tokens": "10",
        "reset-tokens": "61s",
    }
    for tokens, wait_s in ((11, 20.75), (40, 20.75), (41, 40.75), (100, 60.75)):
        with pytest.raises(RateLimited) as refusal:
            await desk.admit(1, tokens, tokens_per_minute=100)
        assert refusal.value.retry_after_s == wait_s
    clock.now = 1060.99
    assert not await desk.admitted(1, 11, tokens_per_minute=100)
    clock.now = 1061
    assert not await desk.admitted(1, 41, tokens_per_minute=100)
    assert await desk.admitted(1, 40, tokens_per_minute=100)


async def test_no_sixty_seconds_hold_more_than_the_limit(open_desk, clock):
    desk, admitted = await open_desk(), []
    for _ in range(1000):
        clock.now += 0.3
        admitted += [clock.now] * bool(await desk.entered(requests_per_minute=7))
    assert len(admitted) == 35
    assert all(60 <= later - first <= 61.3 for first, later in zip(admitted, admitted[7:], strict=False))


@pytest.mark.parametrize(("used", "left"), [(10, "100"), (80, "70")])
async def test_a_reply_that_outlasts_the_window_is_charged_only_its_excess(open_desk, clock, used, left):
    visit = (await open_desk()).visit(tokens_per_minute=100)
    ticket = await visit.admit("m", Size(1, 10, 40))
    clock.now += 100
    assert limits(visit)["remaining-tokens"] == "100"
    ticket.settle(used)
    assert limits(visit)["remaining-tokens"] == left


async def test_the_window_slides_in_redis_even_for_a_dead_gateway(open_desk, redis, monkeypatch):
    for module in (meters, ledger):
        monkeypatch.setattr(module, "WINDOW_S", 1)
    dead, live = [await open_desk(redis.url) for _ in range(2)]
    began = time.monotonic()
    assert await dead.entered(requests_per_minute=1)
    dead.die()
    await until(lambda: live.entered(requests_per_minute=1))
    assert time.monotonic() - began >= 1


async def test_retry_after_knows_that_a_dead_gateways_minute_ends_all_at_once(open_desk, redis):
    now_ms = round(1000 * time.time())
    redis.client.hset("tercet:v1:requests-per-minute:t", "dead", f"50 {now_ms - 10_000} {now_ms + 50_000}")
    with pytest.raises(RateLimited) as refusal:
        await (await open_desk(redis.url)).visit(requests_per_minute=50).enter()
    assert 50 - (time.time() - now_ms / 1000) - 0.1 <= refusal.value.retry_after_s <= 60


@pytest.mark.parametrize("outage", ["killed", "frozen"])
async def test_without_redis_each_gateway_takes_its_share_and_then_registers_again(open_desk, redis, outage, caplog):
    desk, other = [await open_desk(redis.url, sequences=6, redis_timeout=0.5) for _ in range(2)]
    await other.admit()
    await desk.admit()
    await until(lambda: desk.gate.meter("gateways").total == 2)
    redis.kill() if outage == "killed" else redis.popen.send_signal(signal.SIGSTOP)
    assert [bool(await desk.admitted()) for _ in range(3)] == [True, True, False]
    visits = [await desk.entered(requests_per_minute=4) for _ in range(3)]
    assert [bool(visit) for visit in visits] == [True, True, False]
    assert limits(visits[0])["remaining-requests"] == "0"
    assert "admitting on 1/2 of the limits" in caplog.text

    redis.start() if outage == "killed" else redis.popen.send_signal(signal.SIGCONT)
    await until(lambda: (redis.held(), redis.held("requests-per-minute")) == (4, 2))
    await until(lambda: desk.admitted(2))  # which is beyond its share
    await until(lambda: other.gate.shared)
    assert not await desk.admitted()
    assert not await other.admitted()


async def test_what_is_released_while_redis_thaws_is_not_left_in_it(open_desk, redis):
    desk = await open_desk(redis.url, renew_s=30)
    ticket = await desk.admit()
    desk.gate._carry_on_alone([], OSError())
    redis.popen.send_signal(signal.SIGSTOP)
    desk.gate._wake.set()
    await until(lambda: not desk.gate._changed)  # the call that will end the outage is under way
    ticket.settle(0)
    redis.popen.send_signal(signal.SIGCONT)
    await until(lambda: desk.gate.shared)
    await desk.gate.publish()
    assert redis.held() == 0


async def test_after_a_restart_that_nobody_noticed_a_gateway_keeps_to_its_share(open_desk, redis):
    desk, other = [await open_desk(redis.url, sequences=6, renew_s=30) for _ in range(2)]
    await other.admit(3)
    await desk.admit()
    redis.kill()
    redis.start()
    assert [bool(await desk.admitted()) for _ in range(4)] == [True, True, False, False]


@pytest.mark.parametrize("outage", ["killed", "frozen"])
async def test_fail_closed(open_desk, redis, outage):
    desk = await open_desk(redis.url, redis_fail_closed=True, redis_timeout=0.5)
    await until(lambda: desk.gate.shared)
    visit = await desk.entered(max_concurrent_requests=1)
    redis.kill() if outage == "killed" else redis.popen.send_signal(signal.SIGSTOP)
    for refused in (desk.admit(), desk.admit(), desk.visit(requests_per_minute=9).enter(), desk.visit().screen("m")):
        with pytest.raises(Unavailable, match="redis-fail-closed"):
            await refused
    await visit.finish()  # a reply that has begun is not lost
    redis.start() if outage == "killed" else redis.popen.send_signal(signal.SIGCONT)
    await until(lambda: desk.entered(max_concurrent_requests=1))
    await until(lambda: redis.held() == 0)


def test_fail_closed_needs_redis():
    with pytest.raises(StartupError, match="needs --redis-url"):
        Admission(HttpSettings(redis_fail_closed=True))


async def test_keys_have_a_version_and_expire_and_names_stay_text(open_desk, redis):
    desk = await open_desk(redis.url, several=True)
    visit = await desk.entered(tenant="x@y", max_concurrent_requests=1, requests_per_minute=1, tokens_per_minute=9)
    await visit.admit("a:b {c}\n*", Size(1, 1, 1))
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


def test_three_gateways_on_redis_rule_as_one_does_in_memory(redis):
    examples, outcomes = itertools.count(), set()

    async def open_desks():
        return [Desk(url, life_s=300, renew_s=300) for url in (None, redis.url, redis.url, redis.url)]

    async def play(gates, name, steps):
        held, rulings = {gateway: [] for gateway in range(3)}, []
        for gateway, asks, changes in steps:
            gate, own = gates[gateway], held[gateway]
            meter = [gate.meter(name, str(number), windowed=number == 3) for number in range(4)]
            for place, amount in changes[: len(own)]:
                gate.change(own.pop(place % len(own)), amount)
            batch = [
                [Claim(meter[n], *claim, str(n), meter[0] if part else None) for n, (*claim, part) in ask.items()]
                for ask in asks
            ]
            for ruling in await asyncio.gather(*map(gate.rule, batch)):
                rulings.append(ruling.reason if isinstance(ruling, Claim) else "granted")
                own += [] if isinstance(ruling, Claim) else ruling
            await gate.publish()
        return rulings

    @settings(max_examples=60, phases=[Phase.generate])  # shrinking would go on past the timeout of the test
    @given(st.lists(_STEP, min_size=4, max_size=10))
    def agree(steps):
        name = str(next(examples))
        expected = runner.run(play([alone.gate] * 3, name, steps))
        assert runner.run(play([desk.gate for desk in shared], name, steps)) == expected
        outcomes.update(expected)

    with asyncio.Runner() as runner:
        alone, *shared = runner.run(open_desks())
        agree()
        assert all(desk.gate.shared for desk in shared)
    assert outcomes == {"granted", "0", "1", "2", "3"}
