"""Two gateways' `/metrics`, and the worker's own, after requests whose sizes are known."""

import contextlib
import http.client
import json
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families
from transformers import AutoModelForCausalLM

from tests.support.adapters import save_adapter
from tests.support.processes import QUICK, Tercet, eventually, free_port

FIRST = [
    0.001,
    0.005,
    0.01,
    0.02,
    0.04,
    0.06,
    0.08,
    0.1,
    0.25,
    0.5,
    0.75,
    1,
    2.5,
    5,
    7.5,
    10,
    20,
    40,
    80,
    160,
    640,
    2560,
]
GAP = [0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80]
WHOLE = [0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240, 480, 960, 1920, 7680]
SIZE = [1, 2, 5, 10, 20, 50, 100, 200, 500, 1000, 2000]
PHASES = [f"request_{phase}_time_seconds" for phase in ("queue", "prefill", "decode", "inference")]
HISTOGRAMS = {
    "time_to_first_token_seconds": FIRST,
    **dict.fromkeys(["inter_token_latency_seconds", "request_time_per_output_token_seconds"], GAP),
    **dict.fromkeys(["e2e_request_latency_seconds", *PHASES], WHOLE),
    **dict.fromkeys(["request_prompt_tokens", "request_generation_tokens", "request_params_max_tokens"], SIZE),
    "request_max_num_generation_tokens": SIZE,
}
GAUGES = ["num_requests_waiting", "num_requests_running", "kv_cache_usage_perc", "gpu_cache_usage_perc"]
COUNTERS = ["prompt_tokens", "generation_tokens", "num_preemptions"]
COUNTERS += [f"{old}prefix_cache_{kind}" for old in ("", "gpu_") for kind in ("queries", "hits")]
WHOLE_LOAD = ["running_sequences", "waiting_sequences", "kv_cache_usage"]
ENGINE = {"model_name": "quick", "engine": "0"}
ENDLESS = {"prompt": [7, 8, 9], "n": 1000, "max_tokens": 450, "ignore_eos": True}


class Scrape:
    def __init__(self, *urls):
        texts = [httpx.get(f"{url}/metrics", trust_env=False, timeout=60, verify=False).text for url in urls]
        self.families = [family for text in texts for family in text_string_to_metric_families(text)]
        self.samples = [sample for family in self.families for sample in family.samples]

    def __call__(self, name, **labels):
        """The sum of the samples that have these labels, of which there must be some."""
        values = [one.value for one in self.samples if one.name == name and labels.items() <= one.labels.items()]
        assert values, (name, labels)
        return sum(values)

    def labels(self, name):
        return [sample.labels for sample in self.samples if sample.name == name]


def growth(*urls):
    """Gives a function that says by how much a metric has grown by the time of `growth(...)()`."""
    before = Scrape(*urls)

    def since():
        now = Scrape(*urls)
        return lambda name, **labels: now(name, **labels) - before(name, **labels)

    return since


@contextlib.contextmanager
def held(gateway, *bodies):
    """Requests whose clients wait, and then hang up."""
    with contextlib.ExitStack() as stack:
        for body in bodies:
            connection = stack.enter_context(contextlib.closing(http.client.HTTPConnection(gateway.address)))
            connection.request("POST", "/v1/completions", json.dumps(body), {"Content-Type": "application/json"})
        yield
    eventually(lambda: gateway.server_load() == 0)


@contextlib.contextmanager
def frozen(worker):
    [engine] = worker.descendants()
    engine.suspend()
    try:
        yield
    finally:
        engine.resume()


@pytest.fixture(scope="module")
def worker(tmp_path_factory, quick_model, quick_render):
    folder, port = tmp_path_factory.mktemp("metrics"), free_port()
    save_adapter(AutoModelForCausalLM.from_pretrained(quick_model), folder / "sql", 1)
    flags = "--num-threads 1 --max-num-seqs 4 --block-size 16 --num-gpu-blocks-override 128 --lora-modules sql=sql"
    with Tercet(folder, "worker", quick_model, *QUICK, *flags.split(), "--http-port", port) as process:
        process.side = f"http://127.0.0.1:{port}"
        yield process


@pytest.fixture(scope="module")
def gateways(tmp_path_factory, quick_render, worker):
    folder = tmp_path_factory.mktemp("gateways")
    flags = "--render", quick_render.address, "--workers", worker.address
    with (
        Tercet(folder, "gateway", *flags, "--max-num-queued-reqs", 4000) as one,
        Tercet(folder, "gateway", *flags, "--max-num-queued-tokens", 500) as other,
    ):
        yield one.healthy(), other.healthy()
        assert "Traceback" not in one.log + other.log


def test_every_metric_has_its_type_labels_and_buckets_before_any_request(gateways):
    scrape = Scrape(gateways[0].url)
    assert {family.name: family.type for family in scrape.families if family.name.startswith("vllm:")} == {
        **{f"vllm:{name}": "gauge" for name in [*GAUGES, "cache_config_info", "lora_requests_info"]},
        **{f"vllm:{name}": "counter" for name in [*COUNTERS, "request_success", "admission_rejections"]},
        **{f"vllm:{name}": "histogram" for name in HISTOGRAMS},
    }
    for name in [*GAUGES, *(f"{name}_total" for name in COUNTERS), *(f"{name}_sum" for name in HISTOGRAMS)]:
        assert scrape.labels(f"vllm:{name}") == [ENGINE]
    for name, bounds in HISTOGRAMS.items():
        edges = [*(str(float(bound)) for bound in bounds), "+Inf"]
        assert scrape.labels(f"vllm:{name}_bucket") == [ENGINE | {"le": edge} for edge in edges]
    assert scrape.labels("vllm:request_success_total") == [
        ENGINE | {"finished_reason": reason} for reason in ("stop", "length", "abort", "error", "repetition")
    ]
    assert scrape.labels("vllm:admission_rejections_total") == [
        {"model_name": "quick", "reason": f"max_num_queued_{what}"} for what in ("reqs", "tokens")
    ]
    assert scrape("vllm:cache_config_info", **ENGINE, block_size="16", num_gpu_blocks="128") == 1
    assert scrape.labels("vllm:lora_requests_info") == [
        {"max_lora": "4", "running_lora_adapters": "", "waiting_lora_adapters": ""}
    ]
    assert (scrape("tercet:workers", model_name="quick"), scrape("tercet:renders", model_name="quick")) == (1, 1)
    assert gateways[0].http.get("/metrics").headers["content-type"].startswith("text/plain; version=0.0.4")


def test_totals_over_two_gateways_are_those_of_the_requests_and_of_the_worker(gateways, worker):
    (one, other), prompt = gateways, list(range(100, 170))
    in_gateways, in_one, in_worker = growth(one.url, other.url), growth(one.url), growth(worker.side)
    one.complete(prompt, max_tokens=10, ignore_eos=True)
    other.complete(prompt, max_tokens=30, ignore_eos=True)  # finds four blocks
    other.complete([1, 2, 3], max_tokens=5, allowed_token_ids=[9], stop_token_ids=[9])
    grown, own = in_gateways(), in_worker()

    assert grown("vllm:prompt_tokens_total") == own("tercet:worker_prompt_tokens_total") == 143
    assert grown("vllm:generation_tokens_total") == own("tercet:worker_generated_tokens_total") == 41
    assert own("tercet:worker_cached_tokens_total") == 64
    for old in ("", "gpu_"):
        assert (grown(f"vllm:{old}prefix_cache_queries_total"), grown(f"vllm:{old}prefix_cache_hits_total")) == (
            143,
            64,
        )
    assert in_one()("vllm:generation_tokens_total") == 10
    assert [grown("vllm:request_success_total", finished_reason=why) for why in ("length", "stop", "abort")] == [
        2,
        1,
        0,
    ]
    assert {name: grown(f"vllm:{name}_count") for name in HISTOGRAMS} == dict.fromkeys(HISTOGRAMS, 3) | {
        "inter_token_latency_seconds": 9 + 29
    }
    sizes = "prompt_tokens", "generation_tokens", "params_max_tokens", "max_num_generation_tokens"
    assert [grown(f"vllm:request_{name}_sum") for name in sizes] == [143, 41, 45, 41]
    edges = "1.0", "5.0", "10.0", "20.0", "50.0"
    assert [grown("vllm:request_generation_tokens_bucket", le=edge) for edge in edges] == [1, 1, 2, 2, 3]

    queue, prefill, decode, inference = (grown(f"vllm:{name}_sum") for name in PHASES)
    first, whole = grown("vllm:time_to_first_token_seconds_sum"), grown("vllm:e2e_request_latency_seconds_sum")
    assert min(queue, prefill, decode) > 0
    assert queue + prefill < first
    assert (inference, whole) == pytest.approx((prefill + decode, first + decode))
    assert grown("vllm:inter_token_latency_seconds_sum") == pytest.approx(decode)


def test_choices_count_as_sequences_and_their_prompt_once(gateways):
    since = growth(gateways[0].url)
    gateways[0].complete([4, 5, 6, 7], n=3, max_tokens=6, ignore_eos=True)
    grown = since()
    assert (grown("vllm:prompt_tokens_total"), grown("vllm:generation_tokens_total")) == (4, 18)
    assert (grown("vllm:request_success_total"), grown("vllm:request_max_num_generation_tokens_count")) == (3, 1)


def test_each_gateway_reports_its_share_of_the_batch_and_its_aborts(gateways, worker):
    one, other = gateways
    since, started = growth(one.url, other.url), time.time()

    def shared_out():
        scrapes = Scrape(one.url), Scrape(other.url)
        shares = [scrape(f"vllm:num_requests_{state}") for scrape in scrapes for state in ("running", "waiting")]
        return shares == [3, 3, 1, 1] and scrapes[0]

    endless = ENDLESS | {"model": "sql"}
    with held(one, *[endless] * 3), held(other, endless):  # each has two sequences on the worker, which runs four
        scrape = eventually(shared_out)
        assert 0 < scrape("vllm:kv_cache_usage_perc") == scrape("vllm:gpu_cache_usage_perc") < 1
        assert scrape("vllm:lora_requests_info", running_lora_adapters="sql", waiting_lora_adapters="sql") > started
        assert [scrape(f"tercet:fleet_{name}") for name in WHOLE_LOAD[:2]] == [
            4,
            4 + scrape("tercet:backlog_sequences"),
        ]
        assert scrape("tercet:fleet_kv_cache_usage") == pytest.approx(scrape("vllm:kv_cache_usage_perc"))
        assert Scrape(worker.side)("tercet:worker_gateways") == 2
    grown = since()
    assert grown("vllm:request_success_total") == 4000
    assert grown("vllm:request_success_total", finished_reason="abort") > 3000
    assert Scrape(one.url, other.url)("tercet:http_responses_total", route="/v1/completions", status="499") == 4
    eventually(lambda: Scrape(one.url)("vllm:kv_cache_usage_perc") == 0)
    assert Scrape(one.url, other.url)("vllm:num_requests_running") == 0


def test_preemptions_agree_with_the_workers_count(gateways, worker):
    one, _ = gateways
    since, in_worker = growth(one.url), growth(worker.side)
    one.complete([[11] * 900, [12] * 900], max_tokens=300, ignore_eos=True)  # the cache holds 2,048
    assert since()("vllm:num_preemptions_total") == in_worker()("tercet:worker_preemptions_total") > 0


def test_the_backlog_is_what_waits_in_the_gateway(gateways, worker):
    one, _ = gateways
    since, small = growth(one.url), {"prompt": [1, 2, 3, 4, 5], "max_tokens": 1}
    with frozen(worker):
        with held(one, small | {"n": 10}):
            eventually(lambda: one.metric("tercet:backlog_sequences", model_name="quick") == 8)
        with held(one, *[small] * 30):
            eventually(
                lambda: (now := Scrape(one.url))("tercet:backlog_sequences") + now("tercet:seated_requests") == 30
            )
            scrape = Scrape(one.url)
            assert [scrape.labels(f"tercet:fleet_{name}") for name in WHOLE_LOAD] == [[{}]] * 3
            assert scrape("tercet:fleet_waiting_sequences") >= scrape("tercet:backlog_sequences")
            assert scrape("tercet:backlog_prompt_tokens") == 5 * scrape("tercet:backlog_sequences") > 0
    assert one.metric("tercet:backlog_sequences") == one.metric("tercet:backlog_prompt_tokens") == 0
    assert since()("vllm:request_success_total", finished_reason="abort") == 40


def test_refusals_are_counted_by_reason(gateways, worker):
    one, other = gateways
    with frozen(worker), held(one, ENDLESS), held(other, {"prompt": [5] * 500}):
        eventually(lambda: one.metric("tercet:seated_requests") and other.metric("tercet:seated_requests"))
        assert one.http.post("/v1/completions", json=ENDLESS | {"n": 3001}).status_code == 503
        for _ in range(2):
            assert other.http.post("/v1/completions", json={"prompt": [5]}).status_code == 503
    one.http.get("/no/such/route")
    scrape = Scrape(one.url, other.url)
    assert [scrape("vllm:admission_rejections_total", reason=f"max_num_queued_{of}") for of in ("reqs", "tokens")] == [
        1,
        2,
    ]
    assert scrape("tercet:http_responses_total", status="503") == 3
    assert scrape("tercet:http_responses_total", route="other", status="404") == 1


def test_a_failed_request_is_counted_as_an_error(gateways):
    since = growth(gateways[0].url)
    impasse = {"prompt": [1], "guided_regex": "a+", "allowed_token_ids": [5000]}
    assert gateways[0].http.post("/v1/completions", json=impasse).status_code == 400
    assert since()("vllm:request_success_total", finished_reason="error") == 1


def test_a_query_passes_its_tenants_bulk_calls_and_their_waiting_is_queue_time(start, gateway, quick_model):
    embed = quick_model, *QUICK, "--convert", "embed"
    worker = start("worker", *embed)
    front = gateway([start("render", *embed)], [worker])
    bulk = {"input": [f"passage {number} " * 4 for number in range(2048)], "encoding_format": "base64"}
    with ThreadPoolExecutor() as pool:
        with frozen(worker):
            calls = [pool.submit(front.post, "/v1/embeddings", **bulk) for _ in range(3)]
            eventually(
                lambda: (front.metric("tercet:seated_requests"), front.metric("tercet:backlog_sequences")) == (1, 2)
            )
            query = pool.submit(front.post, "/v1/embeddings", input="tea")
            eventually(lambda: front.metric("tercet:seated_requests") == 2)
            time.sleep(0.2)
        assert [len(call.result()["data"]) for call in [query, *calls]] == [1, 2048, 2048, 2048]
    scrape = Scrape(front.url)
    assert scrape("vllm:request_queue_time_seconds_count") == scrape("vllm:request_inference_time_seconds_count") == 4
    assert scrape("vllm:request_queue_time_seconds_sum") > 2 * 0.2  # the two in the gateway cannot have waited less


def test_the_worker_has_none_of_vllms_names(gateways, worker):
    names = {family.name for family in Scrape(worker.side).families}
    assert {"tercet:worker_running_sequences", "tercet:worker_seconds_since_step"} <= names
    assert not [name for name in names if name.startswith("vllm:")]
