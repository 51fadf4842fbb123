"""Prefill workers and decode workers."""

import contextlib
import itertools
import random
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import trustme

from tests.e2e.test_tiers import ERRORS, LOADED, answer, prompt
from tests.support.adapters import save_adapter
from tests.support.media_families import FAMILIES
from tests.support.pictures import data_url, noise
from tests.support.processes import QUICK, Tercet, eventually, free_port
from tests.support.proxies import FaultyProxy

SEEDS = itertools.count(100)
PROMPT_BYTES = 62 * 6144  # of the blocks of 2,000 tokens


@pytest.fixture(scope="module")
def workers(tmp_path_factory, quick_model):
    """With NIXL, as is the default where it is installed; but for the second prefill worker, which has two ranks."""
    flags = {"decode": (), "prefill": (), "split": ("--tensor-parallel-size", 2, "--kv-transfer", "grpc")}
    flags["plain"] = "--kv-transfer", "grpc"
    folder = tmp_path_factory.mktemp("roles")
    with contextlib.ExitStack() as stack:
        yield {
            name: stack.enter_context(
                Tercet(
                    *(folder, "worker", quick_model, *QUICK, "--max-num-batched-tokens", 256, *own),
                    *("--role", "decode" if name == "decode" else "prefill"),
                    http_port=free_port(),
                )
            )
            for name, own in flags.items()
        }


@pytest.fixture
def pair(workers, gateway, quick_render):
    def connect(prefill):
        for one in workers.values():
            one.ready()
        return gateway([quick_render], [workers["decode"], prefill], "--worker-timeout", 3)

    yield connect
    for one in workers.values():
        if one.popen.poll() is None:
            eventually(lambda one=one: not any(map(one.metric, HELD)))
        assert "Traceback" not in one.log, one.log


HELD = [f"tercet:worker_{name}" for name in ("kv_cache_usage", "blocks_in_transit", "running_sequences")]


def growth(process, name, **labels):
    before = process.metric(name, **labels)
    return lambda: process.metric(name, **labels) - before


@pytest.mark.parametrize(("name", "through_nixl"), [("prefill", 62), ("plain", 0)])
def test_a_pair_gives_one_workers_bits(workers, pair, quick_server, name, through_nixl):
    decode, prefill, server = workers["decode"], workers[name], pair(workers[name])
    loaded, nixl = growth(decode, LOADED, source="prefill"), growth(decode, "tercet:worker_nixl_blocks_total")
    read, made = (growth(prefill, f"tercet:worker_{kind}_tokens_total") for kind in ("prompt", "generated"))
    short, long = prompt(next(SEEDS), 200), prompt(next(SEEDS), 2000)
    assert answer(server, short) == answer(quick_server, short)
    assert read() == 0
    assert answer(server, long, n=3) == answer(quick_server, long, n=3)
    assert (loaded(), nixl(), read(), made()) == (62, through_nixl, 2000, 0)
    longer = [*long, *prompt(next(SEEDS), 500)]
    assert answer(server, longer) == answer(quick_server, longer), "with the same count of cached tokens"
    assert loaded() == 78
    scored = prompt(next(SEEDS), 400)
    assert answer(server, scored, echo=True) == answer(quick_server, scored, echo=True)
    assert {worker["role"] for worker in server.http.get("/v1/fleet").json()["workers"]} == {"prefill", "decode"}
    assert server.metric("tercet:prefill_sequences") == server.metric("tercet:seated_requests") == 0


def test_no_thread_spins_for_nixl_while_its_worker_is_idle(workers):
    """A thread that spins is always runnable."""
    worker = workers["decode"].ready()
    assert "NIXL" in worker.log
    threads = [psutil.Process(thread.id) for thread in psutil.Process(worker.popen.pid).threads()]
    for thread in threads:
        eventually(lambda thread=thread: not thread.is_running() or thread.status() == psutil.STATUS_SLEEPING)


def test_an_unlike_pair_has_a_fingerprint_and_blocks_of_its_own(workers, pair, quick_server):
    tokens, loaded = prompt(next(SEEDS), 2000), growth(workers["decode"], LOADED, source="prefill")
    (choices, fingerprint), _ = answer(pair(workers["split"]), tokens)
    (expected, own_fingerprint), _ = alone = answer(quick_server, tokens)
    assert (loaded(), fingerprint != own_fingerprint) == (62, True)
    assert choices[0]["logprobs"]["token_logprobs"] == pytest.approx(
        expected[0]["logprobs"]["token_logprobs"], abs=0.01
    )
    assert answer(pair(workers["plain"]), tokens) == alone


def test_a_transfer_that_is_cut_or_altered_changes_no_reply(workers, pair, quick_server):
    decode, rng = workers["decode"], random.Random(0)
    with contextlib.closing(FaultyProxy(workers["plain"].ready().port)) as proxy:
        server = pair(proxy)

        def transfers_again():
            loaded = growth(decode, LOADED, source="prefill")
            answer(server, prompt(next(SEEDS), 400))
            return loaded() == 12

        for count, flips in enumerate([False, True, False, False, True], 1):
            eventually(transfers_again)
            proxy.flips, proxy.cut_after = flips, rng.randrange(PROMPT_BYTES)
            tokens, failed = prompt(next(SEEDS), 2000), growth(decode, ERRORS, source="prefill")
            assert answer(server, tokens) == answer(quick_server, tokens)
            assert (proxy.num_cuts, failed() > 0) == (count, True)


def test_a_hybrid_with_an_adapter_and_media_over_tls(start, gateway, tmp_path):
    save_adapter(FAMILIES["qwen3_5"](model := tmp_path / "model"), tmp_path / "lora", 0, target_modules=["up_proj"])
    (authority := trustme.CA()).cert_pem.write_to_path(tmp_path / "ca")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "key")
    serving = model, "--grpc-token", "token-Wq55pL", "--grpc-certfile", "key", "--grpc-keyfile", "key"
    calling = "--grpc-token", "token-Wq55pL", "--grpc-ca-file", "ca"
    render, own = start("render", *serving), (*serving, *calling, "--lora-modules", "tuned=lora")
    prefill, decode = (start("worker", *own, "--role", role, http_port=free_port()) for role in ("prefill", "decode"))
    start("worker", *serving, "--role", "decode").wait_for("--role decode needs --grpc-ca-file")
    both = gateway([render], [prefill.ready(), decode.ready()], *calling, "--remote-prefill-tokens", 32)
    alone = gateway([render], [prefill], *calling)
    content = [
        {"type": "image_url", "image_url": {"url": data_url(noise(70, 30))}},
        {"type": "text", "text": "a " * 60},
    ]
    options = {"model": "tuned", "max_tokens": 8, "seed": 1, "logprobs": True}
    replies = [
        server.chat([{"role": "user", "content": content}], **options, cache_salt=server.address)
        for server in (both, alone)
    ]
    assert replies[0]["choices"] == replies[1]["choices"]
    assert decode.metric(LOADED, source="prefill") == (replies[0]["usage"]["prompt_tokens"] - 1) // 32 + 1, "one state"
    assert decode.metric("tercet:worker_encoded_items_total") == decode.metric("tercet:worker_nixl_blocks_total") == 0


def test_a_client_that_leaves_frees_both_workers(workers, pair):
    server = pair(workers["prefill"])
    body = {"prompt": [prompt(next(SEEDS), 8000) for _ in range(8)], "stream": True}
    with server.http.stream("POST", "/v1/completions", json=body):
        eventually(lambda: workers["prefill"].metric("tercet:worker_running_sequences"))


@pytest.mark.parametrize(
    ("victim", "other", "blow"),
    [("plain", "plain", signal.SIGSTOP), ("prefill", "prefill", signal.SIGKILL), ("decode", "plain", signal.SIGKILL)],
)
def test_either_side_may_die_in_the_middle(workers, pair, quick_server, victim, other, blow):
    server, prompts = pair(workers[other]), [prompt(next(SEEDS), 6000) for _ in range(4)]
    loaded = growth(workers["decode"], LOADED, source="prefill")
    with ThreadPoolExecutor(4) as threads:
        answers = threads.map(lambda tokens: answer(server, tokens)[0], prompts)
        assert eventually(loaded) < 4 * 187
        workers[victim].kill() if blow == signal.SIGKILL else workers[victim].popen.send_signal(blow)
        try:
            assert list(answers) == [answer(quick_server, tokens)[0] for tokens in prompts]
        finally:
            workers[victim].popen.send_signal(signal.SIGCONT)
