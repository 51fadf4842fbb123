"""Blocks that outlive the cache: in main memory, in a folder, and on another worker."""

import random
import shutil

import pytest

from tests.support.processes import QUICK, eventually, free_port

LOADED, STORED, ERRORS = (f"tercet:worker_{name}_total" for name in ("loaded_blocks", "stored_blocks", "block_errors"))
SMALL_CACHE = "--num-gpu-blocks-override", 40, "--max-model-len", 1200


def prompt(seed, length=1000):
    return random.Random(seed).choices(range(100, 40000), k=length)


def answer(server, tokens, **fields):
    """What must never change, and the tokens that were cached."""
    reply = server.complete(tokens, max_tokens=8, seed=1, logprobs=2, ignore_eos=True, **fields)
    return (reply["choices"], reply["system_fingerprint"]), reply["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.fixture
def worker(start, quick_model):
    return lambda *flags: start("worker", quick_model, *QUICK, *flags, http_port=free_port())


def files(folder):
    """In the order in which they were last used."""
    return sorted(folder.glob("v1-*/*/*.0"), key=lambda path: path.stat().st_mtime_ns)


def test_a_folder_outlives_its_worker_and_any_damage_costs_only_recomputation(
    worker, gateway, quick_render, quick_server, tmp_path
):
    folder = tmp_path / "new" / "blocks"
    own = worker("--kv-cache-dir", folder, *SMALL_CACHE)
    server, expected = gateway([quick_render], [own]), [answer(quick_server, prompt(n))[0] for n in range(6)]
    owned = []
    for number in range(6):
        assert answer(server, prompt(number)) == (expected[number], 0)
        eventually(lambda count=31 * (number + 1): len(files(folder)) == count)
        owned.append([path for path in files(folder) if not any(path in earlier for earlier in owned)])
    own.kill()

    owned[1][10].write_bytes(owned[1][10].read_bytes()[:-1000])
    altered = bytearray(owned[2][10].read_bytes())
    altered[77] ^= 1
    owned[2][10].write_bytes(altered)
    shutil.copy(owned[0][10], owned[3][10])
    for path in owned[4]:
        path.write_bytes(b"")
    own.start()
    own.ready()
    server.healthy()
    assert answer(server, prompt(0)) == (expected[0], 992)
    assert own.metric(LOADED, source="folder") == 31
    for number in range(1, 5):
        found, cached = answer(server, prompt(number))
        assert (found, cached < 992) == (expected[number], True)
        eventually(lambda number=number: all(path.exists() and path.stat().st_size for path in owned[number]))
    assert own.metric(ERRORS, source="folder") >= 4
    assert [answer(server, prompt(n)) for n in range(5)] == [(one, 992) for one in expected[:5]], "they were mended"
    assert answer(server, prompt(5), cache_salt="another tenant") == (expected[5], 0)

    shutil.rmtree(folder.parent)
    folder.parent.touch()  # nothing can be written there now, even by root
    assert [answer(server, prompt(n)) for n in (0, 1)] == [(one, 0) for one in expected[:2]]
    own.wait_for("Cannot write to --kv-cache-dir")
    eventually(lambda: own.metric("tercet:worker_blocks_in_transit") == own.metric("tercet:worker_kv_cache_usage") == 0)
    assert "Traceback" not in own.log


def test_gateways_route_by_the_memory_tier_and_workers_fetch_from_each_other(
    worker, gateway, quick_render, quick_server
):
    pair = [worker("--kv-offloading-size", 0.001, *SMALL_CACHE), worker("--pipeline-parallel-size", 2, *SMALL_CACHE)]
    first, expected = gateway([quick_render], pair[:1]), [answer(quick_server, prompt(n))[0] for n in range(8)]
    for number in range(8):
        assert answer(first, prompt(number)) == (expected[number], 0)
        eventually(lambda count=31 * (number + 1): pair[0].metric(STORED, tier="memory") == count)
    assert 0.99 < pair[0].metric("tercet:worker_offloaded_bytes") / (0.001 * 2**30) <= 1

    pair[1].ready()
    both = gateway([quick_render], pair)
    assert [answer(both, prompt(n)) for n in (3, 4, 5)] == [(one, 992) for one in expected[3:6]]
    assert (pair[0].metric(LOADED, source="memory"), pair[1].metric("tercet:worker_prompt_tokens_total")) == (93, 0)
    assert answer(both, prompt(0)) == (expected[0], 0), "it is the least recently used"

    def spreads():
        """A prefix that many want is worth having on a second worker."""
        assert answer(both, prompt(5)) == (expected[5], 992)
        return pair[1].metric(LOADED, source="peer") == 31

    eventually(spreads, 120)
    assert "Traceback" not in pair[0].log + pair[1].log + both.log
