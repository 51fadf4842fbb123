"""Traces and logs of one request across the three services."""

import contextlib
import json
import secrets
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest

from tests.support.otlp import Collector
from tests.support.processes import QUICK, Tercet, eventually

KEY, TOKEN, PRIVATE = "key-Zx81kQ", "token-Wq55pL", "my diagnosis is xerophthalmia"
CALLER = "00f067aa0ba902b7"
CHAT = {"messages": [{"role": "user", "content": PRIVATE}], "max_tokens": 5, "ignore_eos": True}
HOSTILE = '"}, {"level": "error"} %s %(name)s {0} \\n \xe9\xff'


@pytest.fixture(scope="module")
def fleet(tmp_path_factory, quick_model):
    """A gateway for each protocol. The one for HTTP logs all that it can be asked to."""
    with contextlib.ExitStack() as stack:
        folder, collector = tmp_path_factory.mktemp("traced"), stack.enter_context(contextlib.closing(Collector()))

        def start(protocol, *arguments):
            flags = "--otlp-traces-endpoint", collector.urls[protocol], "--grpc-token", TOKEN
            environment = {"OTEL_BSP_SCHEDULE_DELAY": "50"}
            return stack.enter_context(Tercet(folder, *arguments, *flags, environment=environment))

        worker = start("grpc", "worker", quick_model, *QUICK, "--num-threads", 1)
        render = start("http", "render", quick_model, *QUICK, "--log-error-stack")
        gateway = "gateway", "--render", render.address, "--workers", worker.address, "--api-key", KEY
        gateways = {"grpc": start("grpc", *gateway), "http": start("http", *gateway, "--enable-log-requests")}
        for process in gateways.values():
            process.healthy().http.headers["Authorization"] = f"Bearer {KEY}"
        everyone = [worker, render, *gateways.values()]
        yield SimpleNamespace(collector=collector, worker=worker, render=render, gateways=gateways, everyone=everyone)


def traced(flags="01"):
    trace_id = secrets.token_hex(16)
    return trace_id, {"traceparent": f"00-{trace_id}-{CALLER}-{flags}"}


def lines(process, **fields):
    parsed = [json.loads(line) for line in process.log.split("\n")[:-1]]
    return [line for line in parsed if fields.items() <= line.items()]


@pytest.mark.parametrize("protocol", ["grpc", "http"])
def test_one_trace_runs_from_the_caller_through_all_three_services(fleet, protocol):
    trace_id, headers = traced()
    asked = CHAT | {"n": 2, "temperature": 0.5, "top_p": 0.9, "top_k": 7, "seed": 3, "cache_salt": protocol}
    response = fleet.gateways[protocol].http.post("/v1/chat/completions", json=asked, headers=headers)
    reply = response.json()
    spans = sorted(fleet.collector.trace(trace_id, 5), key=lambda span: (span.service, span.name))
    assert [(span.service, span.protocol, span.name) for span in spans] == [
        ("tercet-gateway", protocol, "POST /v1/chat/completions"),
        ("tercet-gateway", protocol, "chat quick"),
        ("tercet-render", "http", "tercet.v1.Render/Encode"),
        *[("tercet-worker", "grpc", "sequence")] * 2,
    ]
    server, chat, _, *sequences = spans
    assert [span.parent for span in spans] == [CALLER, server.id, chat.id, chat.id, chat.id]
    assert not any(span.failed for span in spans)
    assert server.attributes["http.response.status_code"] == 200
    assert 0 < chat.attributes.pop("gen_ai.latency.time_to_first_token") < chat.attributes.pop("gen_ai.latency.e2e")
    assert chat.attributes.pop("gen_ai.usage.cache_read.input_tokens") == 0
    assert chat.attributes.pop("tercet.tenant")
    assert chat.attributes.pop("gen_ai.latency.time_in_queue") >= 0
    assert chat.attributes == {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "tercet",
        "gen_ai.request.model": "quick",
        "gen_ai.request.max_tokens": 5,
        "gen_ai.request.temperature": 0.5,
        "gen_ai.request.top_p": 0.9,
        "gen_ai.request.top_k": 7,
        "gen_ai.request.seed": 3,
        "gen_ai.request.choice.count": 2,
        "gen_ai.response.model": "quick",
        "gen_ai.response.id": reply["id"],
        "gen_ai.response.finish_reasons": ["length", "length"],
        "gen_ai.usage.input_tokens": reply["usage"]["prompt_tokens"],
        "gen_ai.usage.output_tokens": 10,
        "tercet.request_id": response.headers["x-request-id"],
    }
    assert chat.events == ["placed"]
    assert sorted(span.attributes["tercet.choice_index"] for span in sequences) == [0, 1]
    for span in sequences:
        assert (span.events, span.attributes["tercet.finish_reason"]) == (["prefilled"], "length")
        assert span.attributes["tercet.prompt_tokens"] == reply["usage"]["prompt_tokens"]


@pytest.mark.parametrize("path", ["/v1/responses", "/v1/messages"])
def test_the_other_chat_apis_are_traced_alike(fleet, path):
    trace_id, headers = traced()
    body = {"input": "Hi", "max_output_tokens": 2, "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
    reply = fleet.gateways["grpc"].http.post(path, json=body, headers=headers).json()
    spans = {span.name: span for span in fleet.collector.trace(trace_id, 4)}
    assert spans.keys() == {f"POST {path}", "chat quick", "tercet.v1.Render/Encode", "sequence"}
    assert spans["chat quick"].attributes["gen_ai.response.id"] == reply["id"]


def test_a_client_that_leaves_ends_its_spans(fleet):
    trace_id, headers = traced()
    endless = {"prompt": [1, 2], "max_tokens": 8000, "ignore_eos": True, "stream": True}
    [engine] = fleet.worker.descendants()
    with fleet.gateways["grpc"].http.stream("POST", "/v1/completions", json=endless, headers=headers) as response:
        pieces = response.iter_bytes()
        next(pieces)
        engine.suspend()
    try:
        spans = {span.name: span for span in fleet.collector.trace(trace_id, 3)}
    finally:
        engine.resume()
    assert spans["text_completion quick"].attributes["gen_ai.response.finish_reasons"] == ["abort"]
    assert spans["sequence"].attributes["tercet.finish_reason"] == "abort"


def test_a_callers_choice_not_to_sample_holds_in_every_service(fleet):
    (unsampled, quiet), (sampled, loud) = traced("00"), traced()
    for headers in (quiet, loud):
        assert fleet.gateways["grpc"].http.post("/v1/chat/completions", json=CHAT, headers=headers).status_code == 200
    fleet.collector.trace(sampled, 4)
    assert bytes.fromhex(unsampled) not in fleet.collector.received


def test_bad_trace_headers_harm_no_request(fleet):
    trace_id, headers = traced()
    largest = ",".join(f"k{number:02}{'k' * 250}={'v' * 256}" for number in range(32))
    for given in ({"traceparent": "00-zz-1"}, headers | {"tracestate": largest}):
        assert fleet.gateways["grpc"].http.post("/v1/chat/completions", json=CHAT, headers=given).status_code == 200
    assert len(fleet.collector.trace(trace_id, 4)) == 4


def test_no_span_and_no_default_log_holds_a_prompt_or_a_secret(fleet):
    gateway, (trace_id, headers) = fleet.gateways["grpc"], traced()
    for sender in fleet.gateways.values():
        assert sender.http.post(f"/v1/chat/completions?key={KEY}", json=CHAT, headers=headers).status_code == 200
    refusal = gateway.http.post("/v1/chat/completions", json=CHAT | {"guided_regex": f"({PRIVATE}"}, headers=headers)
    assert "xerophthalmia" in refusal.text
    spans = fleet.collector.trace(trace_id, 11)
    assert sorted((span.name, span.attributes["error.type"]) for span in spans if span.failed) == [
        ("chat quick", "InvalidRequest"),
        ("tercet.v1.Render/Encode", "InvalidRequest"),
    ]
    logs = "".join(process.log for process in [fleet.worker, *fleet.gateways.values()])
    for secret in ("xerophthalmia", KEY, TOKEN):
        assert secret.encode() not in fleet.collector.received
        assert secret not in logs
    assert KEY not in fleet.render.log  # it has --log-error-stack, and so the refusal's words
    assert TOKEN not in fleet.render.log


def test_log_lines_carry_the_request_id_as_text_across_grpc(fleet):
    gateway, (trace_id, headers) = fleet.gateways["http"], traced()
    headers["X-Request-Id"] = HOSTILE.encode("latin-1")
    assert gateway.http.post("/v1/chat/completions", json=CHAT, headers=headers).status_code == 200
    assert (
        gateway.http.post("/v1/chat/completions", json=CHAT | {"guided_regex": "("}, headers=headers).status_code == 400
    )
    begun, ended, turned_away = lines(gateway, request_id=HOSTILE, trace_id=trace_id)
    assert "max_tokens 5" in begun["message"]
    assert "ended with 5 tokens" in ended["message"]
    assert (ended["outcome"], turned_away["outcome"], turned_away["status"]) == ("completed", "refused", 400)
    [refused] = lines(fleet.render, request_id=HOSTILE, trace_id=trace_id)
    assert (refused["service"], refused["level"]) == ("render", "warning")
    assert "InvalidRequest" in refused["exception"]

    made_up = gateway.http.post("/v1/chat/completions", json=CHAT | {"request_id": "a\nb"}).headers["x-request-id"]
    assert [line["message"].split()[1] for line in lines(gateway, request_id=made_up)] == [r"'chatcmpl-a\nb'"] * 2


def test_libraries_warnings_and_crashes_are_json_too():
    program = """
import logging, threading, warnings
from tercet.runtime import logs
logs.configure("render", "info", "json")
import huggingface_hub.utils.logging
logging.getLogger("huggingface_hub.file_download").warning("slow")
warnings.warn("old")
(thread := threading.Thread(target=lambda: 1 / 0)).start(), thread.join()
raise KeyError
"""
    log = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr
    assert [(line["level"], line.get("exception", "").split("\n")[-1]) for line in lines(SimpleNamespace(log=log))] == [
        ("warning", ""),
        ("warning", ""),
        ("critical", "ZeroDivisionError: division by zero"),
        ("critical", "KeyError"),
    ]


def test_a_collector_that_hangs_or_dies_harms_no_request_and_every_line_is_json(fleet):
    """The last, since it ends the collector and the services."""
    for harm in (fleet.collector.answering.clear, fleet.collector.close):
        harm()
        for gateway in [*fleet.gateways.values()] * 5:
            assert gateway.post("/v1/chat/completions", **CHAT)["usage"]["completion_tokens"] == 5
    eventually(lambda: all("export" in process.log for process in fleet.everyone))
    fleet.worker.descendants()[0].kill()
    assert fleet.worker.popen.wait(60) == 1
    for process in fleet.everyone[1:]:
        process.popen.send_signal(signal.SIGTERM)
    assert [process.popen.wait(60) for process in fleet.everyone[1:]] == [0, 0, 0]
    assert lines(fleet.worker, level="error", message="The engine process died.")
    for process, service in zip(fleet.everyone, ("worker", "render", "gateway", "gateway"), strict=True):
        assert lines(process, service=service) == lines(process) != []
        assert all({"time", "level", "message"} <= line.keys() for line in lines(process))
