"""The three services started one by one, as pods would be, and then stopped, frozen and killed."""

import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import grpc
import httpx
import pytest
from llguidance import LLMatcher

from tercet.v1 import worker_pb2 as pb
from tercet.v1.guide_pb2 import Guide
from tercet.v1.worker_pb2_grpc import WorkerStub
from tests.support.models import save_tiny_llama
from tests.support.processes import QUICK, Tercet, alive, eventually, free_port
from tests.support.tokenizers import save_sentencepiece_style

ENDLESS = {"prompt": "Go", "max_tokens": 8000, "ignore_eos": True}


@pytest.fixture(scope="module")
def render(quick_render):
    return quick_render


@pytest.fixture(scope="module")
def worker(tmp_path_factory, quick_model):
    """For tests that leave it alive."""
    with Tercet(tmp_path_factory.mktemp("worker"), "worker", quick_model, *QUICK, "--step-timeout", 3) as process:
        yield process


def status(gateway, **body):
    return gateway.http.post("/v1/completions", json={"prompt": "Hi", "max_tokens": 1} | body).status_code


@pytest.mark.parametrize("part", ["gRPC process", "engine process"])
def test_a_frozen_worker_fails_its_streams_and_readiness_until_it_thaws(gateway, render, worker, part):
    front = gateway([render], [worker], "--worker-timeout", 3, "--failover-timeout", 0.5)
    victim = worker.popen if part == "gRPC process" else worker.descendants()[0]
    events = front.stream(**ENDLESS)
    next(events)
    victim.send_signal(signal.SIGSTOP)
    try:
        assert list(events)[-1]["error"]["code"] == 503
        assert (front.health(), status(front)) == (503, 503)
    finally:
        victim.send_signal(signal.SIGCONT)
    assert status(front.healthy()) == 200


@pytest.mark.parametrize("part", ["gRPC process", "engine process"])
def test_without_failovers_a_killed_worker_fails_its_requests_and_a_new_one_takes_over(
    start, quick_model, gateway, render, part
):
    worker = start("worker", quick_model, *QUICK)
    front, [engine] = gateway([render], [worker], "--max-failovers", 0), worker.descendants()
    events = front.stream(**ENDLESS)
    next(events)
    with ThreadPoolExecutor() as pool:
        plain = pool.submit(front.http.post, "/v1/completions", json=ENDLESS)
        eventually(lambda: front.server_load() == 2 and status(front) == 200)
        (worker.popen if part == "gRPC process" else engine).kill()
        assert (list(events)[-1]["error"]["type"], plain.result().status_code) == ("InternalServerError", 500)
        assert plain.result().headers["x-should-retry"] == "false"
    assert worker.popen.wait(30) != 0
    eventually(lambda: not alive(engine))
    assert (front.health(), front.server_load(), "Traceback" in front.log) == (503, 0, False)
    worker.start()
    assert status(front.healthy()) == 200


def test_sigterm_lets_streams_finish(start, quick_model, gateway, render, worker):
    leaving = start("worker", quick_model, *QUICK, "--shutdown-timeout", 200).ready()
    worker.ready().popen.send_signal(signal.SIGSTOP)  # so that the stream starts on the one that will leave
    try:
        front = gateway([render], [leaving, worker], "--shutdown-timeout", 200, "--worker-timeout", 100)
        events = front.stream(prompt="Go", max_tokens=1000, ignore_eos=True, stream_options={"include_usage": True})
        next(events)
        (engine := leaving.descendants()[0]).suspend()  # or the stream could end before the others have drained
        leaving.popen.terminate()
        eventually(lambda: front.health() == 503)
        assert (status(front), leaving.popen.poll()) == (503, None)
    finally:
        worker.popen.send_signal(signal.SIGCONT)
    assert (status(front.healthy()), front.server_load()) == (200, 1)  # new work goes elsewhere

    front.popen.terminate()
    eventually(lambda: front.health() is None)
    engine.resume()
    assert list(events)[-1]["usage"]["completion_tokens"] == 1000
    assert (leaving.popen.wait(30), front.popen.wait(30)) == (0, 0)
    assert "Traceback" not in front.log + leaving.log


def test_the_shutdown_timeout_ends_a_drain(gateway, render, worker):
    front = gateway([render], [worker], "--shutdown-timeout", 0.5)
    events = front.stream(**ENDLESS)
    next(events)
    front.popen.terminate()
    with pytest.raises(httpx.TransportError):
        list(events)
    assert front.popen.wait(30) == 0


def test_a_killed_gateways_slots_and_sequences_are_freed(start, quick_model, gateway, render, redis):
    worker = start("worker", quick_model, *QUICK, "--redis-url", redis.url)
    doomed, other = (
        gateway([render], [worker], "--redis-url", redis.url, "--max-num-queued-reqs", 2) for _ in range(2)
    )
    events = doomed.stream(**ENDLESS, n=2)
    next(events)
    refusal = other.http.post("/v1/completions", json={"prompt": "Hi"})
    assert (refusal.status_code, refusal.json()["error"]["type"], refusal.headers["retry-after"]) == (
        503,
        "Service Unavailable",
        "1",
    )
    eventually(lambda: redis.loads()[0]["num_running"] == 2)
    doomed.kill()
    eventually(lambda: redis.loads()[0]["kv_cache_usage"] == 0)
    eventually(lambda: status(other, n=2) == 200)
    worker.kill()
    eventually(lambda: not redis.loads())


def test_one_gateway_serves_two_models_and_never_mixes_tokenizers(
    start, quick_model, gateway, render, worker, tmp_path
):
    save_tiny_llama(tmp_path / "tiny", vocab_size=len(save_sentencepiece_style(tmp_path / "tiny")))
    shutil.copytree(tmp_path / "tiny", tmp_path / "other")
    (tmp_path / "tiny/chat_template.jinja").unlink()
    with (tmp_path / "other/tokenizer.json").open("a") as file:
        file.write("\n")
    named = ("--served-model-name", "tiny")
    tiny_worker, wrong = start("worker", tmp_path / "tiny", *named), start("render", tmp_path / "other", *named)
    front = gateway([render, wrong], [worker, tiny_worker])
    front.wait_for(f"Worker {tiny_worker.address}").wait_for(f"Render {wrong.address}")
    assert [model["id"] for model in front.http.get("/v1/models").json()["data"]] == ["quick", "tiny"]
    assert (status(front, model="tiny"), status(front), front.health()) == (503, 200, 200)

    wrong.kill()
    start("render", tmp_path / "tiny", *named, port=wrong.port)
    eventually(lambda: status(front, model="tiny") == 200)
    chat = {"model": "tiny", "messages": [{"role": "user", "content": "Hi"}]}
    assert front.http.post("/v1/chat/completions", json=chat).json()["error"]["code"] == 501

    first = start("render", quick_model, *QUICK)
    front = gateway([first, wrong], [worker, tiny_worker]).wait_for(f"Render {first.address}")
    first.kill()
    assert [status(front) for _ in range(3)] == [503] * 3  # the default model does not quietly become another


def test_a_lost_render_fails_no_request_while_another_is_up(start, quick_model, gateway, render, worker):
    second = start("render", quick_model, *QUICK)
    front = (
        gateway([second, render], [worker]).wait_for(f"Render {second.address}").wait_for(f"Render {render.address}")
    )
    second.kill()
    assert {status(front) for _ in range(20)} == {200}


def test_renders_behind_one_name_are_followed_and_one_template_is_in_use_at_a_time(
    start, quick_model, worker, tmp_path
):
    """Each render has a template of its own length, so usage tells which one answered."""
    port, hosts = free_port(), tmp_path / "hosts"
    for number in (1, 2, 3):
        start(
            "render",
            quick_model,
            *QUICK,
            "--host",
            f"127.0.0.{number}",
            "--chat-template",
            "1" * number + "{{ messages[-1].content }}",
            port=port,
        ).ready()
        (tmp_path / f"{port}.log").unlink()
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text(NAME_SERVICE.format(hosts=str(hosts)))
    hosts.write_text("127.0.0.1")
    front = start(
        "gateway",
        "--render",
        f"renders.test:{port}",
        "--workers",
        worker.address,
        environment={"PYTHONPATH": str(tmp_path / "site")},
    )

    def answering():
        return {front.chat("Hi", max_tokens=1)["usage"]["prompt_tokens"] - 1 for _ in range(40)}

    front.healthy()
    assert answering() == {1}
    hosts.write_text("127.0.0.3 127.0.0.2 127.0.0.1")
    front.wait_for("Render 127.0.0.2").wait_for("Render 127.0.0.3")
    assert answering() == {1}
    hosts.write_text("127.0.0.2 127.0.0.3")
    eventually(lambda: front.metric("tercet:renders") == 2)
    assert answering() in ({2}, {3})


# A test cannot edit the machine's DNS, so the gateway's process looks one name up in a file.
NAME_SERVICE = """
import socket, uvloop
real = uvloop.Loop.getaddrinfo
async def getaddrinfo(loop, host, port, **options):
    hosts = open({hosts!r}).read().split() if host == "renders.test" else [host]
    return [entry for host in hosts for entry in await real(loop, host, port, **options)]
uvloop.Loop.getaddrinfo = getaddrinfo
"""


async def test_a_worker_resumes_sequences_and_survives_bad_ones(worker):
    sampling = pb.Sampling(max_tokens=20, temperature=1, frequency_penalty=0.5, logprobs=1)
    guide = Guide(grammar=LLMatcher.grammar_from_regex("([a-z]{3} [0-9] ){40}"), eos_token_ids=[2])
    good = pb.Sequence(id=1, prompt_token_ids=[500, 600], sampling=sampling, seed=3, guide=guide)
    async with grpc.aio.insecure_channel(worker.ready().address) as channel:
        call = WorkerStub(channel).Generate()
        assert (await call.read()).info.model.names == ["quick"]

        async def updates(sequence):
            await call.write(pb.GenerateRequest(starts=[sequence], aborts=[99]))
            found = []
            while not (found and found[-1].finish_reason):
                found += (await call.read()).updates
            found[0].ClearField("queued_s")
            return found

        whole = await updates(good)
        [refusal] = await updates(pb.Sequence(id=2, prompt_token_ids=[2**31 - 1], sampling=sampling))
        [broken] = await updates(pb.Sequence(id=3, prompt_token_ids=[5], sampling=sampling, guide=Guide(grammar="?")))
        assert broken.finish_reason == pb.FINISH_REASON_ERROR
        good.output_token_ids.extend(update.token_ids[0] for update in whole[:8])
        assert await updates(good) == whole[8:]
        assert (len(whole), refusal.finish_reason) == (20, pb.FINISH_REASON_ERROR)


def test_a_client_that_stops_reading_delays_nobody_and_is_dropped(gateway, render, worker):
    front = gateway([render], [worker], "--client-timeout", 2)
    stalled = front.stream(prompt=[40000] * 250, n=12500, max_tokens=0, return_token_ids=True)
    next(stalled)
    assert status(front) == 200
    eventually(lambda: front.server_load() == 0, 100)
    assert status(front) == 200
    front.popen.terminate()
    assert front.popen.wait(25) == 0  # its connection has gone too, and does not hold up a drain


def test_a_request_for_many_choices_leaves_room_for_others(gateway, render, worker):
    front = gateway([render], [worker])
    crowd = front.stream(**ENDLESS, n=256)
    next(crowd)
    assert (status(front), front.server_load()) == (200, 1)
