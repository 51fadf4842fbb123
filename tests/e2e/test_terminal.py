"""`tercet chat` and `tercet status` as processes, against real gateways."""

import contextlib
import json
import os
import re
import shlex
import ssl
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psutil
import pytest
import trustme

from tercet import __version__
from tests.support.processes import QUICK, Tercet, Terminal, eventually, free_port

TERCET = sys.executable, "-m", "tercet"
CLEAN = {name: value for name, value in os.environ.items() if not re.match("TERCET_|VLLM_|NO_COLOR|INPUTRC", name)}
# Greedy letters: they depend on the whole history, and a terminal shows them as they are.
LETTERS = {"temperature": 0, "frequency_penalty": 2, "structured_outputs": {"regex": "[a-z]{40}"}}
ENDLESS = {"max_tokens": 7000, "ignore_eos": True, "seed": 1, "structured_outputs": {"regex": "[a-z]+"}}
EMBEDDER = "embed\x1b[2Jder"
DIM, CTRL_C, CTRL_D, UP = "\x1b[2m", "\x03", "\x04", "\x1b[A"


@pytest.fixture(scope="module")
def target(tmp_path_factory, quick_render, quick_worker):
    folder = tmp_path_factory.mktemp("gateway")
    (folder / "tenants.yaml").write_text("tenants: {guest: {keys: [guest]}}")
    flags = "--render", quick_render.address, "--workers", quick_worker.address, "--tenants-file", "tenants.yaml"
    with Tercet(folder, "gateway", *flags, "--api-key", "right") as process:
        process.http.headers["Authorization"] = "Bearer right"
        yield process.healthy()
        assert "Traceback" not in process.log


@pytest.fixture(scope="module")
def mixed(tmp_path_factory, quick_model, quick_worker):
    """First an embedding model that has no worker, and then a model that reasons."""
    folder = tmp_path_factory.mktemp("mixed")
    with (
        Tercet(folder, "render", quick_model, "--served-model-name", EMBEDDER, "--convert", "embed") as embedder,
        Tercet(folder, "render", quick_model, *QUICK, "--reasoning-parser", "deepseek_r1") as thinker,
        Tercet(
            folder, "gateway", "--render", embedder.address, thinker.address, "--workers", quick_worker.address
        ) as it,
    ):
        it.healthy()
        eventually(
            lambda: [model["ready"] for model in it.http.get("/v1/fleet").json()["models"]] == [False, True], 200
        )
        yield it


def environment(server, **more):
    return CLEAN | {"TERCET_URL": server.url, "TERCET_API_KEY": "right"} | more


def run(server, *words, stdin="", **variables):
    options = {"input": stdin, "capture_output": True, "text": True, "env": environment(server, **variables)}
    return subprocess.run([*TERCET, *map(str, words)], **options)


def with_fields(fields):
    return "--extra-body", json.dumps(fields)


def answer(server, *turns, system=(), **fields):
    messages = [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(turns)]
    messages = [{"role": "system", "content": text} for text in system] + messages
    return server.chat(messages, **fields)["choices"][0]["message"]["content"]


def assert_refused(ended, said, status=1):
    assert (ended.returncode, ended.stderr.count("\n")) == (status, 1), ended.stderr
    assert re.match(f"tercet: .*{said}", ended.stderr)
    assert "\x1b" not in ended.stdout + ended.stderr


class Chat(Terminal):
    def __init__(self, server, *words, **variables):
        super().__init__([*TERCET, "chat", *words], environment(server, INPUTRC=os.devnull, **variables))
        self.wait_for("> ")

    def press(self, keys, until=r"\n(\x1b\[\?2004h)?> $"):
        """What it shows in return, by default up to the next prompt."""
        # Python's readline would not notice a Ctrl-C that came just before it began to wait.
        eventually(lambda: psutil.Process(self.popen.pid).status() == psutil.STATUS_SLEEPING)
        seen = len(self.log)
        self.type(keys)
        eventually(lambda: re.search(until, self.log[seen:]), 120)
        return self.log[seen:].replace("\x1b[?2004l", "")  # readline's, as it gives the terminal back

    def say(self, keys):
        return re.search("([a-z]{40})\n", self.press(f"{keys}\r"))[1]


def test_quick_gives_the_apis_answer(target):
    fields = {"temperature": 0.5, "top_k": 9, "top_p": 0.9, "min_p": 0.01, "repetition_penalty": 1.5, "seed": 4}
    fields |= {"max_tokens": 12}
    only = {"structured_outputs": {"regex": "[a-zé ]{200}[a-z]"}}
    flags = [word for name, value in fields.items() for word in (f"--{name}", value)]
    flags += ["--model-name", "quick", "--system-prompt", "Be brief.", *with_fields(only)]
    ended = run(target, "chat", *flags, "-q", "--max_tokens means what?", stdin="not read")
    expected = answer(target, "--max_tokens means what?", system=["Be brief."], **fields, **only)
    assert (ended.returncode, ended.stdout, ended.stderr) == (0, f"{expected}\n", "")


def test_piped_input_is_one_message(target):
    ended = run(target, "chat", *with_fields(LETTERS), "--stats", stdin="Één\nTwo\n")
    reply = target.chat("Één\nTwo", **LETTERS)
    assert (ended.returncode, ended.stdout) == (0, reply["choices"][0]["message"]["content"] + "\n")
    tokens = reply["usage"]["completion_tokens"]
    assert re.fullmatch(rf"\[{tokens} tokens, first token in [\d.]+ s(, [\d.]+ tokens/s)?]\n", ended.stderr)
    assert_refused(run(target, "chat", stdin="\n"), "There is no message")


def test_a_models_controls_are_spelled_out(target):
    fields = {"structured_outputs": {"choice": ["a\x1b]0;title\x07\r\n\tb\x9b2J\x08\u202eé"]}}
    spelled = "a\\x1b]0;title\\x07\n\tb\\x9b2J\\x08\\u202e"
    assert run(target, "chat", "-q", "Hi", *with_fields(fields)).stdout == f"{spelled}é\n"
    assert run(target, "chat", "-q", "Hi", *with_fields(fields), PYTHONIOENCODING="ascii").stdout == f"{spelled}?\n"


def test_a_conversation(target):
    def expected(*turns):
        return answer(target, *turns, system=["Be brief."], **LETTERS)

    first = expected("One")
    second = expected("One", first, "Two")
    assert len({first, second, expected("Two"), expected("One", first, "One")}) == 4
    with Chat(target, "--system-prompt", "Be brief.", *with_fields(LETTERS)) as chat:
        assert chat.say("ne\x01O") == first  # Ctrl-A goes to the line's start
        assert re.search(rf"{first}\n{re.escape(DIM)}\[\d+ tokens, first token in ", chat.log)
        chat.press("dropped", until="dropped")
        chat.press(CTRL_C)
        assert chat.say(UP) == expected("One", first, "One")
        chat.press("/undo\r")
        assert re.search(
            "tercet: HTTP 400: .*8192.*\n.*/new makes room", chat.press(f"\x1b[200~{'1' * 8200}\x1b[201~\r")
        )
        assert chat.say("Two") == second
        chat.press("/new\r")
        assert chat.say("\x1b[200~/two\nlines\x1b[201~") == expected("/two\nlines")
        chat.type(CTRL_D)
        assert chat.wait() == 0
        assert "Traceback" not in chat.log


def test_ctrl_c_stops_an_answer_and_keeps_it(target):
    def prompt_tokens(keys):
        before = target.metric("vllm:prompt_tokens_total")
        chat.press(keys, until="[a-z]{200}")
        chat.press(CTRL_C)
        eventually(lambda: target.server_load() == 0)
        return eventually(lambda: target.metric("vllm:prompt_tokens_total") - before)

    with Chat(target, *with_fields(ENDLESS), NO_COLOR="1") as chat:
        alone = target.chat("Hi", max_tokens=1)["usage"]["prompt_tokens"]
        assert prompt_tokens("Hi\r") == alone
        assert prompt_tokens("Hi\r") > alone + 20
        eventually(lambda: target.metric("vllm:request_success_total", finished_reason="abort") >= 2)
        chat.type("/exit\r")
        assert chat.wait() == 0
        assert DIM not in chat.log


def test_reasoning_is_apart_from_the_answer(mixed):
    """The default model is also not the first one."""
    fields = LETTERS | {"thinking_token_budget": 5}
    message = mixed.chat("Hi", model="quick", **fields)["choices"][0]["message"]
    ended = run(mixed, "chat", "-q", "Hi", *with_fields(fields))
    assert (ended.stdout, ended.stderr) == (f"{message['content']}\n", f"Reasoning:\n{message['reasoning']}\n\n")
    with Terminal([*TERCET, "chat", "-q", "Hi", "--no-stats", *with_fields(fields)], environment(mixed)) as chat:
        assert chat.wait() == 0
        dim = r"\x1b\[2m([^\x1b]*)\x1b\[0m"
        assert "".join(re.findall(dim, chat.log)).strip() == f"Reasoning:{message['reasoning']}".strip()
        assert re.sub(dim, "", chat.log).strip() == message["content"]


def test_status_shows_the_fleet_and_its_rates(target):
    [idle] = target.http.get("/v1/fleet").json()["workers"]
    with contextlib.closing(target.stream(prompt="Hi", **ENDLESS | {"max_tokens": 8000}, n=2)) as stream:
        next(stream)
        with Terminal([*TERCET, "status", "--watch", "--interval", 0.1], environment(target)) as watch:
            eventually(lambda: re.search(rf"{idle['id']} +ready +2 +0 +\d+% +\d+ +[1-9]\d*\n", watch.log))
            watch.type(CTRL_C)
            assert watch.wait() == 0
            assert f"\x1b[H\x1b[JTercet {__version__} at {target.url}: 1 in progress\n" in watch.log
    eventually(lambda: target.http.get("/v1/fleet").json()["workers"][0]["running"] == 0)

    ended, fleet = run(target, "status", "--json", "--interval", 0.01), target.http.get("/v1/fleet").json()
    fleet["workers"][0] |= {"prompt_tokens_per_s": 0, "generated_tokens_per_s": 0}
    assert (ended.returncode, json.loads(ended.stdout), ended.stderr) == (0, fleet | {"ready": True}, "")


def test_a_model_that_is_not_ready(mixed):
    ended = run(mixed, "status", "--interval", 0.01)
    assert_refused(ended, r"is not ready: it cannot serve embed\\x1b\[2Jder", status=3)
    assert [re.split("  +", line) for line in ended.stdout.splitlines()[2:5]] == [
        ["MODEL", "TASK", "STATE", "RENDERS", "WORKERS", "BACKLOG"],
        [r"embed\x1b[2Jder", "embed", "not ready", "1", "0", "0"],
        ["quick", "generate", "ready", "1", "1", "0"],
    ]
    assert_refused(run(mixed, "chat", "-q", "Hi", "--model", EMBEDDER), "HTTP 501: .*for the task embed")
    assert_refused(run(mixed, "chat", "-q", "Hi", "--model", "absent"), "has no model absent; it serves embed.*, quick")


@pytest.mark.parametrize(
    ("flags", "variables", "said"),
    [
        ([], {"TERCET_API_KEY": "right, wrong", "VLLM_API_KEY": "wrong"}, None),
        ([], {"TERCET_API_KEY": '["right", "wrong"]'}, None),
        ([], {"TERCET_API_KEY": "", "VLLM_API_KEY": "right"}, None),
        ([], {"TERCET_API_KEY": "", "VLLM_API_KEY": "right \n"}, None),
        (["--api-key", "wrong"], {}, "refuses the API key"),
        ([], {"TERCET_API_KEY": "", "OPENAI_API_KEY": "right"}, "needs an API key"),
        (["--api-key", "guest"], {}, "HTTP 403: .*admin"),
        (["--api-key", "a\nb"], {}, "printable ASCII"),
        ([], {"TERCET_API_KEY": '["right'}, "JSON list"),
    ],
)
def test_keys(target, flags, variables, said):
    ended = run(target, "status", "--interval", 0.01, *flags, **variables)
    if said:
        assert_refused(ended, said)
    else:
        assert (ended.returncode, ended.stderr) == (0, "")


@pytest.mark.parametrize("line", ["chat --temperature nan", "chat --extra-body []", "status --url ftp://127.0.0.1"])
def test_a_bad_flag_is_named(target, line):
    ended = run(target, *line.split())
    assert ended.returncode == 2
    assert f"argument {line.split()[1]}: it must" in ended.stderr


class Proxy(BaseHTTPRequestHandler):
    """Serves the gateway under /llm, and other things beside it."""

    def do_GET(self):
        _, prefix, path = self.path.split("/", 2)
        self.server.asked.append(prefix)
        status, body = {"page": (200, b"<html>"), "list": (200, b'{"data": [1]}'), "idle": (502, b"<html>")}.get(
            prefix, (307, b"")
        )
        if prefix == "llm":
            reply = self.server.gateway.http.get(f"/{path}", headers={"Authorization": self.headers["Authorization"]})
            status, body = reply.status_code, reply.content
        self.send_response(status)
        self.send_header("Location", f"/llm/{path}\x1b[2J")
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def proxy(target, tmp_path_factory):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    with ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as server, authority.cert_pem.tempfile() as server.authority:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        server.gateway, server.asked, server.url = target, [], f"https://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_forms_of_the_url(target, proxy):
    for url in (target.address, f"{target.url}/v1", f"{proxy.url}/llm/v1/"):
        ended = run(proxy, "status", "--json", "--interval", 0.01, "--url", url, SSL_CERT_FILE=proxy.authority)
        assert json.loads(ended.stdout)["ready"], ended.stderr


def test_proxy_variables_are_not_followed(target):
    nowhere = dict.fromkeys(["http_proxy", "HTTP_PROXY", "ALL_PROXY"], f"http://127.0.0.1:{free_port()}")
    ended = run(target, "status", "--interval", 0.01, **nowhere, no_proxy="", NO_PROXY="")
    assert (ended.returncode, ended.stderr) == (0, "")


@pytest.mark.parametrize("command", [("status",), ("chat", "-q", "Hi")], ids=["status", "chat"])
def test_what_is_not_a_gateway(target, proxy, quick_render, command):
    proxy.asked.clear()
    for url, said in {
        f"127.0.0.1:{free_port()}": r"Cannot connect .*\(Connection refused\)",
        "127.0.0.1\x7f": "Cannot connect",
        quick_render.address: "does not answer in HTTP|hung up",
        f"{target.url}/other": r"does not look like Tercet .*HTTP 404",
        f"https://{target.address}": "does not speak TLS",
        f"{proxy.url}/page": "does not look like Tercet",
        f"{proxy.url}/list": "does not look like Tercet",
        f"{proxy.url}/idle": "is not ready: HTTP 502",
        f"{proxy.url}/moved": "redirects to /llm/v1/",
    }.items():
        assert_refused(run(target, *command, "--url", url, SSL_CERT_FILE=proxy.authority), f"({said})")
    assert_refused(run(proxy, *command), "certificate .* is refused")
    assert proxy.asked == ["page", "list", "idle", "moved"]


@pytest.mark.parametrize(
    ("line", "status", "said"),
    [
        (shlex.join(["chat", "-q", "Hi", *with_fields(ENDLESS)]) + " | head -c 1", 141, ""),
        ("status --watch --interval 0.01 | head -n 1", 141, ""),
        ("status --interval 0.01 >/dev/full", 1, "tercet: status failed ([Errno 28] No space left on device).\n"),
        ("chat -q Hi --max-tokens 1 <&- >&- 2>&-", 0, ""),
    ],
    ids=["chat", "status", "full", "closed"],
)
def test_output_that_goes_nowhere(target, line, status, said):
    command = ["bash", "-o", "pipefail", "-c", f"{shlex.join(TERCET)} {line}"]
    ended = subprocess.run(command, env=environment(target), capture_output=True, text=True)
    assert (ended.returncode, ended.stderr) == (status, said)


def test_a_server_that_fails_in_the_middle(gateway, quick_render, quick_worker):
    """Last, since the other gateways may lose the shared worker for a moment too."""
    front = gateway([quick_render], [quick_worker], "--worker-timeout", 2, "--max-failovers", 0)
    worker = psutil.Process(quick_worker.popen.pid)
    with (
        Chat(front, *with_fields(ENDLESS)) as chat,
        Terminal([*TERCET, "status", "--watch", "--json", "--interval", 0.2], environment(front)) as watch,
    ):
        watch.wait_for('"ready": true}\n')
        first = re.search("[a-z]{200}", chat.press("Hi\r", until="[a-z]{200}"))[0]
        worker.suspend()
        try:
            chat.wait_for("That message is left out")
            assert "\ntercet: The answer failed: " in chat.log
            watch.wait_for("is not ready: it cannot serve quick")
            assert_refused(run(front, "chat", "-q", "Hi"), "is not ready: quick needs a render service and a worker")
        finally:
            worker.resume()
        front.healthy()
        assert first in chat.press("Hi\r", until="[a-z]{200}")  # so the failed exchange is not in its prompt
        front.kill()
        chat.wait_for("hung up before the end of its reply")
        watch.wait_for("Cannot connect")
        watch.type(CTRL_C)
        eventually(lambda: chat.log.endswith("> "))
        chat.type(CTRL_D)
        assert (chat.wait(), watch.wait()) == (0, 1)
