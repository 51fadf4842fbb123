"""Budgets for a day and a month, against a real Redis and in memory."""

import asyncio
import calendar
import time
from types import SimpleNamespace

import pytest

from tercet.runtime.errors import InvalidRequest, RateLimited
from tercet_gateway.admission import budgets, controller
from tercet_gateway.admission.budgets import BudgetSpent
from tercet_gateway.admission.controller import RequestAdmission, RequestSize
from tercet_gateway.usage import records
from tests.gateway.admission.gateways import until

ROOMY = {"sequences": 1000, "tokens": 10**6}


@pytest.fixture(params=["redis", "memory"])
def url(request):
    return request.getfixturevalue("redis").url if request.param == "redis" else None


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """An hour before the last day of a leap February."""
    clock = SimpleNamespace(now=calendar.timegm((2096, 2, 28, 23, 0, 0)))
    for module in (records, budgets):
        stopped = SimpleNamespace(time=lambda: clock.now, gmtime=time.gmtime, strftime=time.strftime)
        monkeypatch.setattr(module, "time", stopped)
    return clock


def end(admission, permit, tokens):
    permit.release(tokens)
    admission.charge(admission.record, "m", tokens, 0, 0)


async def spend(gateway, tokens, **config):
    admission = gateway.admission(**config)
    end(admission, await admission.admit("m", RequestSize(1, tokens, 0)), tokens)
    await admission.finish()


async def test_a_reservation_is_worth_waiting_for_and_a_spent_budget_is_not(open_gateway, url):
    gateway, budget = await open_gateway(url, **ROOMY), {"tokens_per_day": 100}
    with pytest.raises(InvalidRequest, match="101 tokens; this key may use 100 a day"):
        await gateway.admit(1, 1, 100, **budget)
    permit = await (first := gateway.admission(**budget)).admit("m", RequestSize(1, 10, 80))
    with pytest.raises(RateLimited, match="have reserved") as refusal:
        await gateway.admit(1, 10, 1, **budget)
    assert (refusal.type, refusal.value.retry_after_s) == (RateLimited, 1)
    end(first, permit, 30)
    with pytest.raises(BudgetSpent, match="reserves 71 tokens, and its tenant has 70 left"):
        await gateway.admit(1, 70, 1, **budget)
    await spend(gateway, 70, **budget)
    await gateway.ledger.flush()
    with pytest.raises(BudgetSpent, match="has spent its budget of 100 tokens per day"):
        await gateway.admission(**budget).precheck("m")
    await gateway.admission(**budget).enter()
    await spend(gateway, 100, tenant="other", **budget)
    await spend(gateway, 1, tokens_per_day=101)
    assert gateway.controller.tenant_refusals == {("t", "tokens_per_day"): 3}


async def test_midnight_renews_the_day_and_the_months_end_the_month(open_gateway, url, clock):
    gateway, budget = await open_gateway(url, **ROOMY), {"tokens_per_day": 100, "tokens_per_month": 150}
    await spend(gateway, 60)  # before it had a budget
    permit = await (late := gateway.admission(**budget)).admit("m", RequestSize(1, 40, 0))
    with pytest.raises(BudgetSpent, match=r"per day.*2096-02-29") as refusal:
        await spend(gateway, 41, **budget)
    assert refusal.value.retry_after_s == 3600
    clock.now += 3600
    end(late, permit, 40)  # which is the earlier day's
    await spend(gateway, 50, tokens_per_day=50)
    with pytest.raises(BudgetSpent, match=r"per month.*2096-03-01") as refusal:
        await spend(gateway, 1, **budget)
    assert refusal.value.retry_after_s == 86400
    clock.now += 2 * 86400 + 1
    await spend(gateway, 100, **budget)
    assert not [key for key, *_ in gateway.limiter._meters if "2096-02" in key]


async def test_gateways_that_race_grant_the_budget_exactly(open_gateway, redis):
    gateways, budget = [await open_gateway(redis.url, **ROOMY) for _ in range(3)], {"tokens_per_month": 700}

    async def drain(gateway):
        granted = 0
        while True:
            try:
                await spend(gateway, 7, **budget)
                granted += 7
            except BudgetSpent:
                return granted
            except RateLimited:
                await asyncio.sleep(0.01)

    assert sum(await asyncio.gather(*map(drain, gateways * 4))) == 700
    key = "tercet:v1:tokens-per-month:t:2096-02"
    await until(lambda: redis.client.hgetall(key) == {"spent": "700"})
    assert redis.client.ttl(key) > 86400  # which no lease has cut short


async def test_an_open_reply_goes_on_to_the_last_token_of_the_tightest_limit(open_gateway, url):
    gateway, budget = await open_gateway(url, **ROOMY), {"tokens_per_day": 5000, "tokens_per_minute": 600}
    await spend(gateway, 4500)
    permit = await gateway.admit(1, 10, None, **budget)
    assert permit.reserved_tokens < 100
    while permit.reserve(permit.reserved_tokens + 1):
        pass
    assert permit.reserved_tokens == 500


async def test_a_new_gateway_admits_an_open_reply_to_the_little_that_is_left(open_gateway, redis):
    await spend(first := await open_gateway(redis.url, **ROOMY), 9980)
    await first.ledger.flush()
    assert await (await open_gateway(redis.url)).admitted(1, 10, None, tokens_per_day=10_000)


async def test_deferred_work_holds_its_tokens_until_it_is_billed_or_given_up(open_gateway, monkeypatch):
    gateway, budget = await open_gateway(**ROOMY), {"tokens_per_day": 100}
    tenant = gateway.admission(**budget).tenant
    stored, dropped = (RequestAdmission(gateway.controller, tenant, defers=True, overdraws=True) for _ in range(2))
    end(stored, await stored.admit("m", RequestSize(1, 10, 90)), 50)
    assert not await gateway.admitted(1, 51, **budget)
    stored.settle()
    monkeypatch.setattr(controller, "LEASE_LIFE_S", 0.01)
    end(dropped, await dropped.admit("m", RequestSize(1, 50, 0)), 50)
    await until(lambda: gateway.admitted(1, 50, **budget))
    with pytest.raises(BudgetSpent) as refusal:
        await dropped.admit("m", RequestSize(1, 51, 0))
    assert refusal.value.retry_after_s == 30


async def test_in_an_outage_each_gateway_has_its_share_of_what_was_left(open_gateway, redis):
    one, other = [await open_gateway(redis.url, **ROOMY) for _ in range(2)]
    for gateway in (one, other):
        await spend(gateway, 300, tokens_per_day=1000)
        await gateway.ledger.flush()
    for gateway in (other, one):
        await spend(gateway, 0, tokens_per_day=1000)
    await until(lambda: one.limiter.left(one.limiter._meters["tercet:v1:tokens-per-day:t:2096-02-28",], 1000) == 400)
    redis.kill()
    for _ in range(20):
        await spend(one, 10, tokens_per_day=1000)
    assert not await one.admitted(1, 1, tokens_per_day=1000)
