"""Two real workers behind two gateways."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.models import prose
from tests.support.processes import QUICK, Tercet, as_messages, eventually


@pytest.fixture(scope="module")
def fronts(tmp_path_factory, quick_model, quick_render, quick_worker):
    """The second worker has another block size, so each names a prompt's blocks in its own way."""
    folder = tmp_path_factory.mktemp("routing")
    with Tercet(folder, "worker", quick_model, *QUICK, "--block-size", 16, "--num-threads", 1) as other:
        flags = "gateway", "--render", quick_render.address, "--workers", quick_worker.address, other.address
        with Tercet(folder, *flags) as first, Tercet(folder, *flags) as second:
            eventually(lambda: all(front.healthy().metric("tercet:workers") == 2 for front in (first, second)), 240)
            yield first, second


def test_conversations_find_their_history_through_any_gateway_and_spread_over_the_workers(fronts):
    def converse(number):
        messages, seen = [], 0
        for turn in range(4):
            messages += as_messages(prose(30, seed=100 * number + turn))
            usage = fronts[turn % 2].chat(messages, max_tokens=100, ignore_eos=True)["usage"]
            assert usage["prompt_tokens_details"]["cached_tokens"] > seen - 32
            messages, seen = [*messages, {"role": "assistant", "content": "Yes."}], usage["prompt_tokens"]

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(converse, range(8)))
    assert all(fronts[0].metric("vllm:request_success_total", engine=engine) >= 4 for engine in "01")


def test_a_gateway_avoids_the_worker_that_another_has_loaded(fronts):
    first, second = fronts
    crowd = first.stream(prompt="Go", n=32, max_tokens=8000, ignore_eos=True)
    next(crowd)
    eventually(lambda: second.metric("vllm:kv_cache_usage_perc") > 0)
    [busy] = (engine for engine in "01" if second.metric("vllm:kv_cache_usage_perc", engine=engine))
    second.complete("Hi", max_tokens=1)
    before = second.metric("vllm:request_success_total", engine=busy)
    for _ in range(10):
        second.complete("Hi", max_tokens=1)
    assert second.metric("vllm:request_success_total", engine=busy) == before
    crowd.close()
