"""`tercet serve`, and what its flags do."""

import json
import re
import shutil
import signal
import socket
import ssl
import subprocess
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import psutil
import pytest

from tests.support.models import CHAT_MODEL, save_tiny_llama
from tests.support.processes import alive, eventually, serve
from tests.support.tokenizers import save_sentencepiece_style


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    save_tiny_llama(folder, vocab_size=len(save_sentencepiece_style(folder)))
    return folder


def child(server, word):
    return next(process for process in server.descendants() if word in process.cmdline())


def test_only_the_engine_loads_torch(server):
    with_torch = [p.cmdline()[3] for p in server.descendants() if any("libtorch" in m.path for m in p.memory_maps())]
    assert with_torch == ["tercet_worker.executor.engine_process"]


def test_a_second_start_imports_each_slow_library_only_where_it_is_used(tmp_path, server):
    """`server` was the first. Each count is of the five processes and render's sandbox."""
    most = dict.fromkeys(("transformers", "redis", "huggingface_hub.hf_api", "opentelemetry.sdk", "PIL", "sympy"), 0)
    most |= {
        "httpx2": 1,
        "fastapi": 1,
        "numba.stencils": 1,
        "grpc": 3,
        "numpy": 3,
        "pydantic_core": 4,
    }
    with serve(tmp_path, environment={"PYTHONPROFILEIMPORTTIME": "1"}) as second:
        second.ready().complete("Hello", max_tokens=1)
    imported = Counter(re.findall(r"import time: .*?\| +([\w.]+)$", second.log, re.MULTILINE))
    assert imported["numba.stencils"]
    assert {name: imported[name] for name in most if imported[name] > most[name]} == {}


def test_the_worker_holds_one_copy_of_the_weights(tmp_path, tiny, chat_folder):
    def engine_bytes(model):
        with serve(tmp_path, model=model) as server:
            server.ready().complete([5], max_tokens=2)
            return child(server, "tercet_worker.executor.engine_process").memory_info().rss

    engine_bytes(tiny)  # a start that compiles the kernels holds more
    copies = (engine_bytes(chat_folder) - engine_bytes(tiny)) / (chat_folder / "model.safetensors").stat().st_size
    assert (
        0.9 < copies < 1.35
    )  # about 0.2 is the larger model's other memory, and its embedding again would be 0.2 more


@pytest.mark.parametrize(("stop", "when"), [("SIGTERM", "Ctrl-C"), ("SIGKILL", "Ctrl-C"), ("SIGINT", "Gateway is on")])
def test_nothing_is_left_running(tmp_path, tiny, stop, when):
    """test_quick_start.py sends SIGINT to a server that is ready."""
    with serve(tmp_path, model=tiny) as server:
        eventually(lambda: when in server.log and len(server.descendants()) >= 4, 200)
        family = server.descendants()
        server.popen.send_signal(getattr(signal, stop))
        if stop == "SIGKILL":
            eventually(lambda: not any(map(alive, family)))
        else:
            assert server.popen.wait(30) == 0
            assert not any(map(alive, family))
            assert "Lost" not in server.log
        assert "Traceback" not in server.log


def test_sigterm_to_every_process_loses_no_admitted_request(tmp_path, tiny):
    """As systemd stops a unit. Most of the requests still wait in the gateway."""
    with serve(tmp_path, "--max-num-seqs", 1, "--shutdown-timeout", 200, model=tiny) as server:
        engine = child(server.ready(), "tercet_worker.executor.engine_process")
        family = server.descendants()
        with ThreadPoolExecutor(16) as pool:
            engine.suspend()
            replies = [pool.submit(server.complete, "The", max_tokens=20, ignore_eos=True) for _ in range(16)]
            eventually(lambda: server.server_load() == 16 and server.metric("tercet:backlog_sequences"))
            for process in (psutil.Process(server.popen.pid), *family):
                process.terminate()
            time.sleep(3)  # by when a worker would have begun to drain
            engine.resume()
        assert [reply.result()["usage"]["completion_tokens"] for reply in replies] == [20] * 16
        assert server.popen.wait(60) == 0
        assert not any(map(alive, family))


def test_a_worker_that_alone_gets_sigterm_is_replaced(tmp_path, tiny):
    with serve(tmp_path, model=tiny) as server:
        child(server.ready(), "worker").terminate()
        server.wait_for(f"The worker of {tiny} exited with status 0; starting it again")


def test_a_start_up_error_names_its_model(tmp_path, tiny):
    shutil.copytree(tiny, other := tmp_path / "other")
    (other / "generation_config.json").write_text('{"top_p": 7}')
    with serve(tmp_path, other, model=tiny) as server:
        assert server.popen.wait(120) == 1
        assert re.search(f"render of {other}: .*top_p", server.log)
    (other / "config.json").write_text("{}")
    with serve(tmp_path, other, model=tiny) as server:
        assert server.popen.wait(120) == 1
        assert f"tercet: {other}: " in server.log


def test_children_that_die_are_started_again(tmp_path, tiny):
    with serve(tmp_path, "--data-parallel-size", 2, model=tiny) as server:
        expected = server.ready().complete("The", seed=1)["choices"]
        family = psutil.Process(server.popen.pid).children()
        assert len(family) == 4
        assert server.http.get("/v1/usage").json()["total"]["requests"] == 1
        for process in family:
            process.kill()
        eventually(lambda: not any(map(alive, family)))
        assert server.healthy().complete("The", seed=1)["choices"] == expected
        assert server.http.get("/v1/usage").json()["total"]["requests"] == 2


@pytest.mark.parametrize(
    ("model", "flags", "words"),
    [
        ("./absent", [], "There is no folder ./absent"),
        ("not a name", [], "neither a folder nor"),
        (CHAT_MODEL, ["--revision", "no-such-branch"], "Cannot fetch"),
        (CHAT_MODEL, ["--download-dir", "empty"], "Cannot fetch"),
        (None, ["--hf-overrides", '{"model_type": "mamba"}'], "'mamba' is not supported"),
        (None, ["--tokenizer", "."], "Cannot load the tokenizer"),
        (None, ["--ssl-certfile", "absent.pem"], "Cannot load --ssl-certfile"),
    ],
)
def test_a_failed_start_says_why(tmp_path, tiny, model, flags, words):
    with serve(tmp_path, *flags, model=model or tiny, environment={"HF_HUB_OFFLINE": "1"}) as server:
        assert server.popen.wait(120) == 1
        assert words in server.log
        assert "Traceback" not in server.log


def test_a_gated_model_says_what_to_do(tmp_path):
    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(401)
            self.send_header("X-Error-Code", "GatedRepo")
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        with serve(
            tmp_path, model="org/gated", environment={"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}"}
        ) as server:
            assert server.popen.wait(60) == 1
            assert "org/gated is gated" in server.log
        hub.shutdown()


def test_random_weights_need_no_checkpoint(tmp_path, tiny):
    shutil.copytree(tiny, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    with serve(tmp_path, "--load-format", "dummy", model=tmp_path / "model") as server:
        assert server.ready().complete("The", ignore_eos=True)["usage"]["completion_tokens"] == 16


def test_a_taken_port_says_so(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken, serve(tmp_path, port=taken.getsockname()[1]) as server:
        assert server.popen.wait(60) == 1
        assert "choose another --host or --port" in server.log


SECRET = "Xk29fj3kdlq0"
CONFIG = f"""
api-key: [old, new, {SECRET}]
grpc-token: {SECRET}
max-model-len: 100
override-generation-config:
  temperature: 0
  max_new_tokens: 3
enable-log-requests: true
log-error-stack: true
enable-force-include-usage: true
sse-keep-alive-interval: 0.1
compilation-config:
  cudagraph_mode: PIECEWISE
"""


@pytest.fixture(scope="module")
def flagged(tmp_path_factory):
    flags = [
        *("--served-model-name", "first", "second", "--max-model-len", 400, "--max-num-seqs", 1, "--max-logprobs", -1),
        *("--scheduling-policy", "priority", "--max-num-queued-reqs", 4, "--no-enable-prefix-caching"),
        *("--allowed-origins", '["https://app.example"]', "--root-path", "/llm", "--disable-playground"),
        *("--max-stop-strings", 6, "--config", "serve.yaml"),
        *("-O3", "--async-scheduling", "--load_format", "hf", "--limit-mm-per-prompt.video", 1),
    ]
    (folder := tmp_path_factory.mktemp("flagged")).joinpath("serve.yaml").write_text(CONFIG)
    with serve(folder, *flags, environment={"TERCET_MAX_BODY_BYTES": "10k"}) as server:
        server.http.headers["Authorization"], server.keeps_alive = "Bearer new", True
        yield server.ready()


def test_the_greetings_commands_take_a_key(flagged):
    curl, chat = (
        subprocess.run(
            ["sh", "-c", f"API_KEY=old; {line}"], input="Why is the sky blue?", capture_output=True, text=True
        )
        for line in re.findall(r"^  (\S.*\$API_KEY.*)", flagged.log, re.MULTILINE)
    )
    assert chat.stdout.strip(), chat.stderr
    assert json.loads(curl.stdout)["choices"][0]["message"]["content"].startswith(chat.stdout.strip())
    assert "playground" not in flagged.log


def test_flags_with_no_effect_are_logged_once(flagged):
    assert re.findall(r'no effect on (.*)"', flagged.log) == [
        "`tercet serve`: --async-scheduling, --compilation-config, --load-format hf, --optimization-level"
    ]


def test_a_files_secrets_are_in_no_log_and_on_no_command_line(flagged):
    assert flagged.http.get("/v1/models", headers={"Authorization": f"Bearer {SECRET}"}).status_code == 200
    assert SECRET not in flagged.log + str([process.cmdline() for process in flagged.descendants()])


def test_names_and_defaults(flagged):
    models = flagged.http.get("/v1/models").json()["data"]
    assert [(model["id"], model["root"], model["max_model_len"]) for model in models] == [
        (name, CHAT_MODEL, 400) for name in ("first", "second")
    ]
    replies = [flagged.chat("What is the capital of France?", model=name) for name in ("second", "")]
    assert [(reply["model"], reply["choices"][0]["message"]["content"]) for reply in replies] == [
        ("first", "The capital of")
    ] * 2
    assert replies[1]["usage"]["prompt_tokens_details"] == {"cached_tokens": 0}
    assert flagged.http.post("/v1/completions", json={"prompt": "a", "model": CHAT_MODEL}).status_code == 404
    assert "10000 bytes" in flagged.http.post("/v1/completions", json={"prompt": "a" * 10000}).text


def test_more_stop_strings(flagged):
    stops = [*"#$%&@", " of"]
    assert (
        flagged.chat("What is the capital of France?", stop=stops)["choices"][0]["message"]["content"] == "The capital"
    )
    refusal = flagged.http.post("/v1/completions", json={"prompt": "a", "stop": [*stops, "!"]})
    assert refusal.json()["error"]["message"] == "stop has 7 strings; the most is 6 (--max-stop-strings)."


def test_every_logprob(flagged):
    [entry] = flagged.chat("Hi", max_tokens=1, logprobs=True, top_logprobs=-1)["choices"][0]["logprobs"]["content"]
    assert len(entry["top_logprobs"]) == 49152
    assert sum(2.718281828 ** top["logprob"] for top in entry["top_logprobs"]) == pytest.approx(1, abs=1e-3)


def test_keys_cors_and_root_path(flagged):
    def get(path, key):
        return flagged.http.get(path, headers={"Authorization": key})

    assert [get("/v1/models", key).status_code for key in ("Bearer old", "bearer new", "Bearer ne", "new", "")] == [
        200,
        200,
        401,
        401,
        401,
    ]
    assert (get("/openapi.json", "").json(), get("/health", "").status_code) == ({"error": "Unauthorized"}, 200)
    assert get("/openapi.json", "Bearer new").json()["servers"] == [{"url": "/llm"}]
    for origin, status in (("https://app.example", 200), ("https://other.example", 400)):
        assert (
            flagged.http.options(
                "/v1/models", headers={"Origin": origin, "Access-Control-Request-Method": "GET"}
            ).status_code
            == status
        )


def test_priority_admission_and_keep_alive(flagged):
    finished = []

    def ask(name, headers=None, **body):
        response = flagged.http.post(
            "/v1/completions", json={"prompt": [5], "max_tokens": 20, "ignore_eos": True} | body, headers=headers
        )
        finished.append(name)
        return response

    engine, running = (
        child(flagged, "tercet_worker.executor.engine_process"),
        flagged.stream(prompt=[5], max_tokens=300, ignore_eos=True),
    )
    assert next(running)["usage"]["completion_tokens"] >= 1
    with ThreadPoolExecutor() as pool:
        engine.suspend()
        try:
            last = pool.submit(ask, "last", priority=5, stream=True)
            eventually(lambda: flagged.server_load() == 2)
            pool.submit(ask, "second")
            eventually(lambda: flagged.server_load() == 3)
            pool.submit(ask, "first", {"X-Vllm-Priority": "-1"}, priority=9)
            eventually(lambda: flagged.server_load() == 4)
            assert ask("refused").status_code == 503
            running.close()
            eventually(lambda: flagged.server_load() == 3)
        finally:
            engine.resume()
    assert finished == ["refused", "first", "second", "last"]
    assert last.result().text.startswith(": keep-alive\n\n")


def test_logs_show_requests_and_not_their_text_or_keys(flagged):
    flagged.complete("a private thought", request_id="line\nbreak", max_tokens=2)
    eventually(lambda: r"Request 'cmpl-line\\nbreak' ended with 2 tokens" in flagged.log)
    flagged.http.post("/v1/completions", json={"prompt": "a", "top_p": 7})
    assert "tercet.runtime.errors.InvalidRequest: top_p is 7" in flagged.log
    assert "private thought" not in flagged.log
    eventually(lambda: "generated tokens/s" in flagged.log)


def test_tls_and_a_fixed_seed(tmp_path, tiny):
    subject = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
    command = [
        "openssl",
        "req",
        "-x509",
        "-newkey",
        "rsa:2048",
        "-nodes",
        "-keyout",
        "key.pem",
        "-out",
        "cert.pem",
        *subject,
    ]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    trusted, runs = ssl.create_default_context(cafile=tmp_path / "cert.pem"), []
    for _ in range(2):
        with serve(
            tmp_path, "--ssl-keyfile", "key.pem", "--ssl-certfile", "cert.pem", "--seed", 0, model=tiny
        ) as server:
            server.http = httpx.Client(base_url=f"https://{server.address}", verify=trusted, trust_env=False)
            runs.append([server.ready().complete("The")["choices"] for _ in range(2)])
    assert runs[0] == runs[1]
    assert runs[0][0] != runs[0][1]
