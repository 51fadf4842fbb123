"""HTTP as clients, proxies and browsers speak it, much of it on a bare socket."""

import contextlib
import gzip
import http.client
import json
import select
import signal
import socket
import ssl
import subprocess
import time
import urllib.error
import urllib.request
import zlib

import anthropic
import httpx
import openai
import pytest
import trustme
import zstandard

from tests.support.processes import Tercet, eventually, free_port

ADMIN, SINGLE = "sk-admin-4f9d2c71b8e3", "sk-single-a03e6b5d17c9"
JSON = {"Content-Type": "application/json"}
HELLO = json.dumps({"prompt": "Hello, tide"}).encode()
ENDLESS = {"prompt": "Go", "n": 64, "max_tokens": 4000, "ignore_eos": True}
BULKY = {"prompt": [40000] * 250, "n": 5000, "max_tokens": 0, "return_token_ids": True}  # a reply of 8 MB
H2C = "Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c", "HTTP2-Settings: AAMAAABk"
LIMIT = 100_000


@pytest.fixture(scope="module")
def behind(quick_render, quick_worker):
    return "gateway", "--render", quick_render.address, "--workers", quick_worker.address


@pytest.fixture(scope="module")
def keyed(tmp_path_factory, behind):
    """Its deadlines are short, and the tenant `single` has one slot."""
    folder, metrics_port = tmp_path_factory.mktemp("keyed"), free_port()
    (folder / "tenants.yaml").write_text(f"tenants:\n  single: {{keys: [{SINGLE}], max_concurrent_requests: 1}}\n")
    flags = ["--api-key", ADMIN, "--tenants-file", "tenants.yaml", "--metrics-port", metrics_port]
    flags += ["--read-timeout", 2, "--keep-alive-timeout", 3, "--client-timeout", 2, "--max-body-bytes", LIMIT]
    with Tercet(folder, *behind, *flags) as gateway:
        gateway.metrics_url = f"http://127.0.0.1:{metrics_port}"
        gateway.http = httpx.Client(
            base_url=gateway.url,
            headers={"X-Api-Key": ADMIN},
            limits=httpx.Limits(max_keepalive_connections=0),
            timeout=200,
            trust_env=False,
        )
        yield gateway.healthy()
        assert "Traceback" not in gateway.log, gateway.log


@pytest.fixture(scope="module")
def tokens(quick_server, hf_tokenizer):
    return hf_tokenizer.encode("Hello, tide")


def head(*headers, path="/tokenize", length=None, version="1.1"):
    lines = [f"POST {path} HTTP/{version}", "Host: localhost", "Content-Type: application/json", *headers]
    lines += ["Transfer-Encoding: chunked" if length is None else f"Content-Length: {length}"]
    return "\r\n".join([*lines, "", ""]).encode()


def post(body, *headers, **options):
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    return head(*headers, length=len(body), **options) + body


def chunk(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


class Wire(contextlib.AbstractContextManager):
    def __init__(self, server, sent=b"", tls=None):
        self.socket = socket.socket()
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 16 << 10)
        self.socket.settimeout(100)
        self.socket.connect(("127.0.0.1", server.port))
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_hostname="localhost")
        self.file, self.send = self.socket.makefile("rb"), self.socket.sendall
        self.send(sent)

    def head(self):
        return int(self.file.readline().split()[1]), http.client.parse_headers(self.file)

    def reply(self):
        status, self.headers = self.head()
        return status, json.loads(self.file.read(int(self.headers["content-length"])))

    def tokens(self):
        status, body = self.reply()
        assert status == 200, body
        return body["tokens"]

    def is_closed(self):
        return self.file.read() == b""

    def __exit__(self, *_):
        self.file.close()
        self.socket.close()


def responses(server, status, **labels):
    return server.metric("tercet:http_responses_total", status=str(status), **labels)


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        *(({"Host": host}, 200) for host in ("localhost:1", "LOCALHOST.", "a.localhost", "127.0.0.2", "[::1]:8000")),
        *(
            ({"Host": host}, 403)
            for host in ("other.example", "localhost.example", "127.0.0.1.example", "10.0.0.1", "[")
        ),
        *(({"Origin": origin}, 200) for origin in ("http://localhost:3000", "chrome-extension://abc")),
        ({"Origin": "https://other.example"}, 403),
        ({"Host": "other.example", "X-Forwarded-Host": "localhost"}, 403),
    ],
    ids=str,
)
def test_with_no_key_only_loopback_names_are_served(quick_server, headers, status):
    for path in ("/", "/docs", "/metrics", "/v1/fleet", "/v1/models"):
        assert quick_server.http.get(path, headers=headers).status_code == status
    response = quick_server.http.post("/tokenize", content=HELLO, headers=JSON | headers)
    assert response.status_code == status
    assert status == 200 or "--allow" in response.json()["error"]["message"]


def test_what_a_form_on_another_site_can_send_is_refused(quick_server):
    for kind in ("text/plain", "text/plain; application/json", "application/x-www-form-urlencoded"):
        response = quick_server.http.post("/tokenize", content=HELLO, headers={"Content-Type": kind, "Origin": "null"})
        assert response.status_code == 400


def test_a_key_or_the_flag_serves_any_name(keyed, start, behind):
    for gateway in (keyed, start(*behind, "--allow-unauthenticated").healthy()):
        assert gateway.http.get("/v1/models", headers={"Host": "other.example"}).status_code == 200


def test_tenants_series_need_an_admins_key_or_the_metrics_port(keyed):
    def get(url, **headers):
        return httpx.get(url, headers=headers, trust_env=False)

    keyed.http.post("/v1/completions", json={"prompt": "Hi"}, headers={"X-Api-Key": SINGLE}).raise_for_status()
    for key in ("wrong", SINGLE):
        text = get(f"{keyed.url}/metrics", Authorization=f"Bearer {key}").text
        assert ("vllm:num_requests_waiting{" in text, "single" in text) == (True, False)
    assert "single" not in get(f"{keyed.url}/metrics", Host=keyed.metrics_url.removeprefix("http://")).text
    assert 'tenant="single"' in get(f"{keyed.url}/metrics", Authorization=f"Bearer {ADMIN}").text
    assert 'tenant="single"' in get(f"{keyed.metrics_url}/metrics").text
    assert get(f"{keyed.metrics_url}/metrics", Host="other.example").status_code == 403  # it is on loopback
    assert get(f"{keyed.metrics_url}/v1/models", Authorization=f"Bearer {ADMIN}").status_code == 404


def test_an_offer_of_http2_is_passed_over(quick_server, tokens):
    with Wire(quick_server, post(HELLO, *H2C)) as wire:
        assert wire.tokens() == tokens
        for piece in (
            head(*H2C),
            chunk(HELLO[:5]),
            chunk(HELLO[5:]) + chunk(b""),
            head(*H2C, length=len(HELLO)),
            HELLO,
        ):
            wire.send(piece)
            time.sleep(0.05)  # so that each is a packet
        wire.send(post(HELLO, *H2C) + post(HELLO, "Connection: Upgrade", "Upgrade: websocket") + post(HELLO))
        assert [wire.tokens() for _ in range(5)] == [tokens] * 5
    command = ["curl", "-sS", "--http2", "--noproxy", "*", "--json", HELLO, f"{quick_server.url}/tokenize"]
    assert json.loads(subprocess.check_output(command))["tokens"] == tokens


def test_a_body_that_looks_like_a_request_is_not_one(quick_server, tokens):
    with Wire(quick_server, post(b"GET /version HTTP/1.1\r\n\r\n", *H2C) + post(HELLO)) as wire:
        assert (wire.reply()[0], wire.tokens()) == (400, tokens)


def test_expect_continue(keyed, tokens):
    with Wire(keyed, head("Expect: 100-continue", f"X-Api-Key: {ADMIN}", *H2C, length=len(HELLO))) as wire:
        assert wire.head()[0] == 100
        wire.send(HELLO)
        assert (wire.tokens(), wire.headers["connection"]) == (tokens, None)
        wire.send(head("Expect: 100-continue", length=len(HELLO)))
        assert (wire.reply()[0], wire.headers["connection"], wire.is_closed()) == (401, "close", True)


def test_http_1_0_gets_no_chunks(quick_server, tokens):
    with Wire(quick_server, post({"prompt": "Hi", "stream": True}, path="/v1/completions", version="1.0")) as wire:
        (status, headers), events = wire.head(), wire.file.read().split(b"\n\n")
    assert (status, headers["transfer-encoding"], events[-2:]) == (200, None, [b"data: [DONE]", b""])
    assert all(event.startswith(b"data: {") for event in events[:-2])
    with Wire(quick_server, post(HELLO, "Expect: 100-continue", version="1.0")) as wire:
        assert (wire.tokens(), wire.is_closed()) == (tokens, True)


def test_head_and_final_slashes(keyed, tokens):
    for path in ("/health", "/ping", "/live", "/metrics", "/", "/docs", "/health/"):
        response = httpx.head(keyed.url + path, trust_env=False)
        assert (response.status_code, response.content) == (200, b"")
    with Wire(keyed, b"HEAD /version HTTP/1.1\r\n\r\n" + post(HELLO, f"X-Api-Key: {ADMIN}", path="/tokenize/")) as wire:
        assert (wire.head()[0], wire.tokens()) == (200, tokens)
    assert keyed.http.get("/v1/models/").json()["data"][0]["id"] == "quick"


@pytest.mark.parametrize(
    ("sent", "status"),
    [
        (lambda: post(HELLO, "Cookie: " + "a" * (32 << 20)), 431),
        (lambda: post(HELLO, "Cookie: " + "a" * (64 << 10), *H2C), 431),
        (lambda: post(HELLO, *["A: b"] * 256), 431),
        (lambda: post(HELLO, path="/tokenize?" + "a" * (1 << 20)), 414),
        (lambda: head() + chunk(HELLO) + b"0\r\nA: " + b"a" * (1 << 20), 431),
        (lambda: head() + b"1;" + b"a" * (1 << 20), 431),
        (lambda: b"\r\n" * (1 << 20), 431),
        (lambda: head("Expect: 100-continue") + b"oops\r\n", 400),
        (lambda: b"CONNECT localhost:1 HTTP/1.1\r\n\r\n", 400),
        (lambda: b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", 400),
    ],
)
def test_a_bad_or_endless_head_is_refused_in_its_turn(quick_server, tokens, sent, status):
    for before in (0, 2):
        with Wire(quick_server, post(HELLO, "Cookie: " + "a" * 60_000) * before + sent()) as wire:
            assert [wire.tokens() for _ in range(before)] == [tokens] * before
            assert (wire.reply()[1]["error"]["code"], wire.is_closed()) == (status, True)


def test_a_trailer_is_not_a_header(quick_server):
    sent = head(path="/v1/completions") + chunk(HELLO) + b"0\r\nX-Vllm-Priority: none\r\n\r\n"
    with Wire(quick_server, sent) as wire:
        assert wire.reply()[0] == 200


def test_few_requests_may_wait_on_one_connection(quick_server):
    with Wire(quick_server, b"GET /version HTTP/1.1\r\n\r\n" * 200) as wire:
        assert [wire.reply()[0] for _ in range(130)] == [200] * 129 + [400]


def zstd_with_window(data, window_log):
    parameters = zstandard.ZstdCompressionParameters(window_log=window_log)
    packer = zstandard.ZstdCompressor(compression_params=parameters).compressobj()
    return packer.compress(data) + packer.flush()


def send_encoded(server, content, encoding):
    return server.http.post("/tokenize", content=content, headers=JSON | {"Content-Encoding": encoding})


@pytest.mark.parametrize(
    ("encoding", "pack"),
    [("gzip", gzip.compress), ("X-Gzip", gzip.compress), ("deflate", zlib.compress), ("zstd", zstandard.compress)],
)
def test_compressed_bodies(keyed, tokens, encoding, pack):
    for content in (pack(HELLO), pack(HELLO[:9]) + pack(HELLO[9:]), pack(HELLO.ljust(LIMIT))):
        assert send_encoded(keyed, content, encoding).json()["tokens"] == tokens
    for content, status, words in (
        (pack(HELLO.ljust(LIMIT + 1)), 413, "--max-body-bytes"),
        (pack(b" " * (1 << 24)) * 5, 413, "--max-body-bytes"),
        (pack(HELLO)[:-1], 400, "cut off"),
        (b"", 400, "cut off"),
        (pack(HELLO) + b"left over", 400, f"not {encoding.lower()}"),
        (HELLO, 400, f"not {encoding.lower()}"),
        (pack(b" ") * 1025, 400, "1024 frames"),
    ):
        error = send_encoded(keyed, content, encoding).json()["error"]
        assert (error["code"], words in error["message"]) == (status, True), error


def test_other_encodings(keyed, tokens):
    assert send_encoded(keyed, HELLO, "identity").json()["tokens"] == tokens
    skipped_frame = b"\x50\x2a\x4d\x18\0\0\0\0"
    assert send_encoded(keyed, skipped_frame + zstd_with_window(HELLO, 23), "zstd").json()["tokens"] == tokens
    assert "window" in send_encoded(keyed, zstd_with_window(HELLO, 24), "zstd").json()["error"]["message"]
    assert "'br'" in send_encoded(keyed, HELLO, "br").json()["error"]["message"]


def test_too_large_a_body_is_a_413_that_its_client_sees(keyed):
    assert keyed.http.post("/tokenize", content=[b" " * LIMIT] * 9, headers=JSON).status_code == 413
    # urllib asks for the connection to be closed, and reads nothing until it has sent everything.
    request = urllib.request.Request(f"{keyed.url}/tokenize", b" " * (16 << 20), JSON | {"X-Api-Key": ADMIN})
    with pytest.raises(urllib.error.HTTPError, match="413"):
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request)
    with pytest.raises(anthropic.APIStatusError) as refusal:
        anthropic.Anthropic(base_url=keyed.url, api_key=ADMIN).messages.create(
            model="quick", max_tokens=1, messages=[{"role": "user", "content": "a" * LIMIT}]
        )
    assert (refusal.value.status_code, refusal.value.body["error"]["type"]) == (413, "request_too_large")


@pytest.mark.parametrize(
    "text",
    ["a\ud83c", "\udf0a", "\udf0a\ud83c\ud83c\udf0a", "\\ud83c", "\\\ud83c", "\\ud83c\udf0a", "\ud83c\n\ud7ff"],
    ids=ascii,
)
def test_half_an_emoji_is_replaced(quick_server, hf_tokenizer, text):
    whole = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    body = json.dumps({"prompt": text, "\ud83c": "\udf0a"})
    for spelling in (body, body.replace("df0a", "DF0A")):
        reply = quick_server.http.post("/tokenize", content=spelling, headers=JSON).json()
        assert reply["tokens"] == hf_tokenizer.encode(whole)


@pytest.mark.parametrize("part", ["headers", "body"])
@pytest.mark.parametrize("trickle", [False, True])
def test_a_slow_request_gets_a_408_and_frees_its_slot(keyed, part, trickle):
    def status():
        return keyed.http.post("/tokenize", content=HELLO, headers=JSON | {"X-Api-Key": SINGLE}).status_code

    opening = head(f"X-Api-Key: {SINGLE}", length=LIMIT)
    with Wire(keyed, opening if part == "body" else opening[:-4]) as wire:
        while trickle and not select.select([wire.socket], [], [], 0.1)[0]:
            wire.send(b" ")
        assert (wire.reply()[1]["error"]["code"], wire.is_closed()) == (408, True)
        assert status() == 200


def test_a_steady_upload_may_outlast_the_read_timeout(keyed, tokens):
    with Wire(keyed, head(f"X-Api-Key: {ADMIN}")) as wire:
        for _ in range(30):
            wire.send(chunk(b" " * 2000))
            time.sleep(0.1)
        wire.send(chunk(HELLO) + chunk(b""))
        assert wire.tokens() == tokens


def test_idle_connections_are_closed(keyed):
    version = b"GET /version HTTP/1.1\r\n\r\n"
    with Wire(keyed) as silent, Wire(keyed, version) as idle, Wire(keyed, head(length=9)) as refused:
        assert (idle.reply()[0], refused.reply()[0]) == (200, 401)
        idle.send(b"\r\n")
        assert [wire.is_closed() for wire in (silent, idle, refused)] == [True] * 3


def read_slowly(wire):
    """For longer than --client-timeout, and too little for the kernel to ask the gateway for more."""
    assert wire.head()[0] == 200
    start = b"".join(time.sleep(0.05) or wire.file.read(4096) for _ in range(100))
    return start + wire.file.read()


@pytest.mark.parametrize("stream", [False, True])
def test_only_a_reader_that_makes_no_progress_is_dropped(keyed, stream):
    sent = post(BULKY | {"stream": stream}, f"X-Api-Key: {ADMIN}", "Connection: close", path="/v1/completions")
    with Wire(keyed, sent) as stalled, Wire(keyed, sent) as slow:
        whole = read_slowly(slow)
        assert whole.count(b'"finish_reason":"length"') == BULKY["n"]
        assert whole.endswith(b"data: [DONE]\n\n\r\n0\r\n\r\n" if stream else b"}")
        eventually(lambda: keyed.server_load() == 0)
        assert len(stalled.file.read()) < len(whole)


def test_a_slow_reader_over_tls_and_metrics_without(start, behind, tmp_path):
    authority, context, metrics_port = trustme.CA(), ssl.create_default_context(), free_port()
    authority.configure_trust(context)
    authority.issue_cert("localhost").private_key_and_cert_chain_pem.write_to_path(tmp_path / "tls.pem")
    gateway = start(*behind, "--ssl-certfile", "tls.pem", "--client-timeout", 2, "--metrics-port", metrics_port).ready()
    gateway.http = httpx.Client(base_url=f"https://localhost:{gateway.port}", verify=context, trust_env=False)
    with Wire(gateway.healthy(), post(BULKY, "Connection: close", path="/v1/completions"), context) as wire:
        assert len(json.loads(read_slowly(wire))["choices"]) == BULKY["n"]
    assert "vllm:" in httpx.get(f"http://127.0.0.1:{metrics_port}/metrics", trust_env=False).text


def test_a_hang_up_in_mid_body_is_a_499(quick_server):
    before, refused = responses(quick_server, 499, route="/tokenize"), responses(quick_server, 400)
    with Wire(quick_server, head("Expect: 100-continue", length=99)) as wire:
        assert wire.head()[0] == 100
        wire.send(HELLO[:5])
    eventually(lambda: responses(quick_server, 499, route="/tokenize") == before + 1)
    assert responses(quick_server, 400) == refused


@pytest.mark.parametrize("later", [False, True])
def test_a_hang_up_after_a_pipelined_request_cancels_the_first(quick_server, later):
    before = responses(quick_server, 499, route="/v1/completions")
    with Wire(quick_server, post(ENDLESS, path="/v1/completions") + (b"" if later else post(HELLO))) as wire:
        eventually(lambda: quick_server.server_load() == 1)
        wire.send(post(HELLO) if later else b"")
    eventually(lambda: responses(quick_server, 499, route="/v1/completions") == before + 1)
    assert quick_server.server_load() == 0


@contextlib.contextmanager
def frozen(process):
    process.popen.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        process.popen.send_signal(signal.SIGCONT)


def test_a_hang_up_cancels_tokenizing(quick_server, quick_render):
    before = responses(quick_server, 499, route="/tokenize")
    with frozen(quick_render):
        with Wire(quick_server, head("Expect: 100-continue", length=len(HELLO))) as wire:
            assert wire.head()[0] == 100
            wire.send(HELLO)
            quick_server.server_load()
        eventually(lambda: responses(quick_server, 499, route="/tokenize") == before + 1)


def test_a_501_is_not_sent_again(quick_server):
    before = responses(quick_server, 501)
    with pytest.raises(openai.InternalServerError):
        openai.OpenAI(base_url=f"{quick_server.url}/v1", api_key="unused").embeddings.create(model="quick", input="a")
    assert responses(quick_server, 501) == before + 1


def test_both_sdks_list_and_retrieve_models(server):
    [card] = (ours := openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused").models).list()
    assert "/" in card.id
    assert (ours.retrieve(card.id).id, server.http.get(f"/v1/models/{card.id}").json()["ready"]) == (card.id, True)
    with pytest.raises(openai.NotFoundError):
        ours.retrieve("no/such")
    theirs = anthropic.Anthropic(base_url=server.url, api_key="unused", _strict_response_validation=True).models
    [info] = theirs.list(limit=1)
    assert (info.type, info.display_name, info.created_at.timestamp()) == ("model", card.id, card.created)
    assert (theirs.retrieve(card.id).max_input_tokens, theirs.list(after_id=card.id).data) == (card.max_model_len, [])
    with pytest.raises(anthropic.NotFoundError) as refusal:
        theirs.retrieve("no/such")
    assert refusal.value.body["error"]["type"] == "not_found_error"
