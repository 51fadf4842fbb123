"""The ways of reaching Redis, each against real servers."""

import asyncio
import contextlib
import signal
import time
from urllib.parse import quote

import pytest

from tercet.runtime.errors import StartupError
from tercet.runtime.redis_store import FrequentScript, RedisStore, RedisUnavailable
from tercet.runtime.settings import RedisSettings
from tests.gateway.admission.gateways import until
from tests.gateway.admission.servers import Certificates, GuardedRedis
from tests.support.processes import ACL_COMMANDS

PASSWORD = "s3cret/p@ss:#?%"
ENCODED = quote(PASSWORD, safe="")


@pytest.fixture
def start(tmp_path):
    with contextlib.ExitStack() as stack:
        yield lambda *flags, **options: stack.enter_context(GuardedRedis(tmp_path, *flags, **options))


def leases(server):
    return [int(lease.split()[0]) for lease in server.client.hvals("tercet:v1:sequences:m")]


async def test_passwords(open_gateway, start, caplog):
    server = start(password=PASSWORD)
    server.client.execute_command(
        "ACL", "SETUSER", "tercet", "on", f">{PASSWORD}", "~tercet:v1:*", *ACL_COMMANDS.split()
    )
    for sequences, (url, password) in enumerate(
        [
            (f"redis://:{ENCODED}@{server.address}", None),
            (f"redis://{server.address}/0", PASSWORD),
            (f"redis://:{ENCODED}@{server.address}", "the URL's own wins"),
            (f"redis://tercet@{server.address}", PASSWORD),
        ],
        1,
    ):
        await (await open_gateway(url, redis_password=password)).admit(sequences)
    assert sorted(leases(server)) == [1, 2, 3, 4]

    gateway = await open_gateway(f"redis://:wr0ng@{server.address}")
    assert not gateway.limiter.shared
    assert await gateway.admitted()
    assert "invalid username-password pair" in caplog.text
    assert "wr0ng" not in caplog.text


async def test_tls_checks_the_authority_and_the_name(open_gateway, start, tmp_path, caplog):
    tls, misnamed = Certificates(tmp_path), Certificates(tmp_path, "redis.invalid")
    server, stranger = start(tls=tls, password=PASSWORD), start(tls=misnamed)
    await (await open_gateway(f"rediss://:{ENCODED}@{server.address}?ssl_ca_certs={tls.ca}")).admit(2)
    assert leases(server) == [2]
    for address, complaint in ((server.address, "verify failed"), (stranger.address, "mismatch")):
        assert not (await open_gateway(f"rediss://{address}?ssl_ca_certs={misnamed.ca}")).limiter.shared
        assert complaint in caplog.text


async def test_a_sentinel_fails_over(open_gateway, start, tmp_path):
    """With TLS and passwords throughout."""
    tls = Certificates(tmp_path)
    master = start("--repl-diskless-sync-delay", 0, password=PASSWORD, tls=tls)
    replica = start("--replicaof", "127.0.0.1", master.port, "--masterauth", PASSWORD, password=PASSWORD, tls=tls)
    await until(lambda: replica.client.info("replication")["master_link_status"] == "up")
    watching = [f"monitor main 127.0.0.1 {master.port} 1", f'auth-pass main "{PASSWORD}"', "failover-timeout main 3000"]
    sentinel = start(watching=watching, password="other", tls=tls)
    await until(lambda: any(one["master-link-status"] == "ok" for one in sentinel.client.sentinel_slaves("main")))
    url = f"rediss+sentinel://:{ENCODED}@{sentinel.address}/main?sentinel_password=other&ssl_ca_certs={tls.ca}"
    gateway, other = [await open_gateway(url, sequences=6) for _ in range(2)]
    await other.admit(1)
    await gateway.admit(2)
    assert sorted(leases(master)) == [1, 2]

    master.kill()
    assert [bool(await gateway.admitted()) for _ in range(2)] == [True, False]
    sentinel.client.sentinel_set("main", "down-after-milliseconds", 500)
    await until(lambda: sorted(leases(replica)) == [1, 3])
    assert replica.client.info("replication")["role"] == "master"
    await until(lambda: gateway.admitted(2))  # which is beyond its share
    await until(lambda: other.limiter.shared)
    assert not await other.admitted()


async def test_sentinels_that_are_dead_or_frozen_are_passed_over(open_gateway, start):
    master = start()
    dead, frozen, live = (start(watching=[f"monitor main 127.0.0.1 {master.port} 1"]) for _ in range(3))
    dead.kill()
    frozen.popen.send_signal(signal.SIGSTOP)
    gateway = await open_gateway(
        f"redis+sentinel://{dead.address},{frozen.address},{live.address}/main/3", redis_timeout=1
    )
    await until(lambda: gateway.limiter.shared)
    assert list(master.client.info("keyspace")) == ["db3"]


async def test_a_demoted_server_is_left_for_the_one_that_its_name_now_leads_to(open_gateway, start, tmp_path_factory):
    """As a managed Redis fails over, with a link to a socket standing in for its DNS name."""
    folder = tmp_path_factory.mktemp("s")
    old, new = (start("--unixsocket", folder / name) for name in ("old", "new"))
    (name := folder / "name").symlink_to("old")
    await (await open_gateway(f"unix://{name}")).admit(2)
    assert leases(old) == [2]
    name.unlink()
    name.symlink_to("new")
    old.client.replicaof("127.0.0.1", new.port)
    await until(lambda: leases(new) == [2])


async def test_a_refusal_that_a_script_passes_on_with_no_code_ends_the_connection_too(redis):
    """The words are those of a demoted Redis 6.2."""
    words = "ERR Error running script: @user_script:66: -READONLY You can't write against a read only replica."
    async with contextlib.aclosing(RedisStore(RedisSettings(redis_url=redis.url, redis_timeout=20))) as store:
        first = await store.call(store.redis.client_id())
        assert await store.call(store.redis.client_id()) == first
        with pytest.raises(RedisUnavailable, match="READONLY"):
            await store.call(store.redis.eval("return redis.error_reply(ARGV[1])", 0, words))
        assert await store.call(store.redis.client_id()) != first


async def test_a_stall_of_this_process_is_no_outage_but_silence_is(redis):
    async with contextlib.aclosing(RedisStore(RedisSettings(redis_url=redis.url, redis_timeout=0.5))) as store:
        asyncio.get_running_loop().call_soon(time.sleep, 0.6)
        assert await store.call(store.redis.ping())
        redis.popen.send_signal(signal.SIGSTOP)
        with pytest.raises(RedisUnavailable, match=r"no answer in 0\.5 s"):
            await store.call(store.redis.echo("late"))
        redis.popen.send_signal(signal.SIGCONT)
        assert await store.call(store.redis.echo("next")) == b"next"


async def test_a_frequent_script_outlives_a_flush_a_lost_connection_and_a_late_answer(redis):
    async with contextlib.aclosing(RedisStore(RedisSettings(redis_url=redis.url, redis_timeout=0.5))) as store:
        script, other = FrequentScript(store, "return KEYS[1] .. ARGV[1]"), redis.client

        async def check(word):
            for _ in range(2):
                assert await store.call(script(["é"], [word])) == "é".encode() + word

        await check(b"first\r\n")
        opened = other.info("stats")["total_connections_received"]
        await check(b"")
        assert other.info("stats")["total_connections_received"] == opened
        other.script_flush()
        await check(b"flushed")
        assert other.client_kill_filter(_type="normal", skipme=True)
        await check(b"killed")
        redis.popen.send_signal(signal.SIGSTOP)
        with pytest.raises(RedisUnavailable, match="no answer"):
            await check(b"late")
        redis.popen.send_signal(signal.SIGCONT)
        await check(b"next")


@pytest.mark.parametrize(
    ("url", "complaint"),
    [
        ("redis://", "malformed"),
        ("redis://:s3cret/x@127.0.0.1", "percent-encode"),
        ("redis://user:12/s3cret@127.0.0.1", "percent-encode"),
        ("redis://user:12#s3cret@127.0.0.1", "percent-encode"),
        ("redis://:s3cret@127.0.0.1:port", "malformed"),
        ("redis://:s3cret@127.0.0.1/zero", "malformed"),
        ("redis://:s3cret@127.0.0.1?colour=red", "unknown option"),
        ("redis://:s3cret@127.0.0.1?ssl_ca_certs=ca.pem", "unknown option"),
        ("rediss://:s3cret@127.0.0.1?ssl_ca_certs=missing.pem", "TLS files that cannot be loaded"),
        ("redis+sentinel://:s3cret@127.0.0.1", "malformed"),
        ("redis+sentinel://:s3cret@127.0.0.1,/main", "malformed"),
        ("redis+sentinel://:s3cret@127.0.0.1/main/zero", "malformed"),
        ("rediss+sentinel://:s3cret@127.0.0.1/main?ssl_colour=red", "unknown option"),
        ("unix://", "malformed"),
    ],
)
def test_a_bad_url_stops_start_up_and_is_not_quoted(url, complaint):
    with pytest.raises(StartupError, match=complaint) as refusal:
        RedisStore(RedisSettings(redis_url=url))
    assert "s3cret" not in str(refusal.value)
