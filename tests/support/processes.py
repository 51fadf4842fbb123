"""Real services on loopback."""

import contextlib
import itertools
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time

import httpx
import psutil
import redis
from prometheus_client.parser import text_string_to_metric_families

from tests.support.models import CHAT_MODEL

QUICK = "--served-model-name", "quick"
ACL_COMMANDS = "+evalsha +script|load +time +select +set +info +unlink +@hash +@list +@sortedset +pexpire +pttl"
"""As docs/tenants.md has them."""
_SHARING_CORES = {"TERCET_NUM_THREADS": "1"} if "PYTEST_XDIST_WORKER" in os.environ else {}
_AUTHORITIES = httpx.create_ssl_context(trust_env=False)  # or each client would read them anew
_PORTS = itertools.cycle(range(10_000 + os.getpid() % 40 * 500, 10_500 + os.getpid() % 40 * 500))


def free_port():
    """Below the range that the system hands out, so that nothing takes it while its service starts or restarts."""
    for port in _PORTS:
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise AssertionError


def eventually(check, timeout_s=30):
    """Poll until `check` returns something true. The timeout guards against a hang, and is no measure of speed."""
    deadline = time.monotonic() + timeout_s
    while not (result := check()):
        assert time.monotonic() < deadline, f"{check.__code__} did not come true"
        time.sleep(0.05)
    return result


def alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Process:
    def __init__(self, command, folder, port, environment=None):
        self.port, self.address = port, f"127.0.0.1:{port}"
        self._command, self._log = [str(word) for word in command], folder / f"{port}.log"
        self._environment = os.environ | _SHARING_CORES | {"XDG_STATE_HOME": str(folder)} | (environment or {})
        self.start()

    def start(self):
        with self._log.open("w") as log:
            self.popen = subprocess.Popen(
                self._command,
                stdout=log,
                stderr=log,
                stdin=subprocess.DEVNULL,
                env=self._environment,
                cwd=self._log.parent,
            )

    @property
    def log(self):
        return self._log.read_text()

    def descendants(self):
        return psutil.Process(self.popen.pid).children(recursive=True)

    def wait_for(self, text):
        eventually(lambda: text in self.log or self.popen.poll() is not None, 240)
        assert text in self.log, self.log
        return self

    def kill(self):
        if self.popen.poll() is None:
            for process in [psutil.Process(self.popen.pid), *self.descendants()]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.send_signal(signal.SIGKILL)
            self.popen.wait()

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        self.kill()
        if failure:
            print(self._command, self.log[-4000:])


class Terminal(Process):
    """A command on a pseudo-terminal of its own, as if a user had typed it. Its `log` is all that it has shown."""

    # A job in the background inherits an ignored SIGINT, and whatever Python starts an ignored SIGPIPE.
    _LOGIN = (
        "import os, signal as s, sys; s.signal(s.SIGINT, s.SIG_DFL); s.signal(s.SIGPIPE, s.SIG_DFL); "
        "os.login_tty(0); os.execvp(sys.argv[1], sys.argv[1:])"
    )

    def __init__(self, command, environment, folder=None):
        self._command, self._shown = [str(word) for word in command], bytearray()
        self._keyboard, own_end = os.openpty()
        login = [sys.executable, "-S", "-c", self._LOGIN, *self._command]
        self.popen = subprocess.Popen(login, stdin=own_end, env=environment | {"TERM": "xterm"}, cwd=folder)
        os.close(own_end)
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self):
        with contextlib.suppress(OSError):  # which is how Linux says that the other end has closed
            while data := os.read(self._keyboard, 1 << 16):
                self._shown += data

    @property
    def log(self):
        return self._shown.decode(errors="replace").replace("\r", "")

    def type(self, keys):
        os.write(self._keyboard, keys.encode())

    def wait(self):
        """Its exit status, once nothing holds the terminal and the log is whole."""
        self._reader.join(60)
        assert not self._reader.is_alive(), self.log
        return self.popen.wait(60)

    def __exit__(self, *failure):
        super().__exit__(*failure)
        self._reader.join(60)
        os.close(self._keyboard)


class Redis(Process):
    def __init__(self, folder, *flags):
        port = free_port()
        self.url, self.client = f"redis://127.0.0.1:{port}", redis.Redis("127.0.0.1", port, decode_responses=True)
        super().__init__(["redis-server", "--bind", "127.0.0.1", "--port", port, "--save", "", *flags], folder, port)

    def start(self):
        super().start()
        self.wait_for("Ready to accept")

    def loads(self):
        return [json.loads(report) for key in self.client.keys("tercet:v1:load:*") if (report := self.client.get(key))]

    def held(self, kind="sequences"):
        """The sum of the gateways' live leases on the meters of one kind, without the tenants' parts of them."""
        keys = [key for key in self.client.keys(f"tercet:v1:{kind}:*") if key.count(":") == 3]
        leases = [lease.split() for key in keys for lease in self.client.hvals(key)]
        return sum(int(amount) for amount, _, ends_ms in leases if int(ends_ms) > 1000 * time.time())


class Tercet(Process):
    keeps_alive = False  # whether its streams may hold such comments

    def __init__(self, folder, command, *arguments, port=None, environment=None, http_port=None):
        """`http_port` gives a worker or a render service the port that `metric` and `health` ask."""
        port, arguments = port or free_port(), (*arguments, *(("--http-port", http_port) if http_port else ()))
        super().__init__(
            [sys.executable, "-m", "tercet", command, *arguments, "--port", port], folder, port, environment
        )
        self.url = f"http://127.0.0.1:{http_port or port}"
        self.http = httpx.Client(base_url=self.url, timeout=200, trust_env=False, verify=_AUTHORITIES)
        self._greeting = "Ctrl-C" if command == "serve" else " is on "

    def ready(self):
        return self.wait_for(self._greeting)

    def health(self):
        with contextlib.suppress(httpx.TransportError):
            return self.http.get("/health").status_code

    def healthy(self):
        eventually(lambda: self.ready().health() == 200, 240)
        return self

    def post(self, path, **body):
        response = self.http.post(path, json=body)
        assert response.status_code == 200, response.text
        return strict_json(response.text)

    def complete(self, prompt, **body):
        return self.post("/v1/completions", prompt=prompt, **body)

    def chat(self, messages, **body):
        return self.post("/v1/chat/completions", messages=as_messages(messages), **body)

    def stream(self, path="/v1/completions", **body):
        """Yields each event as it arrives, and checks the framing."""
        with self.http.stream("POST", path, json=body | {"stream": True}) as response:
            assert response.status_code == 200, response.read()
            assert response.headers["content-type"].startswith("text/event-stream")
            pending, done = b"", False
            for piece in response.iter_bytes():
                *events, pending = (pending + piece).split(b"\n\n")
                for event in events:
                    assert not done
                    if self.keeps_alive and event == b": keep-alive":
                        continue
                    assert event.startswith(b"data: ")
                    if not (done := event == b"data: [DONE]"):
                        yield strict_json(event.removeprefix(b"data: "))
            assert done
            assert not pending

    def server_load(self):
        return self.http.get("/load").json()["server_load"]

    def metric(self, name, /, **labels):
        """The sum of the samples that have these labels."""
        lines = [line for line in self.http.get("/metrics").text.split("\n") if line.startswith(name)]
        families = text_string_to_metric_families("\n".join(lines))  # tests poll this, and the parser is slow
        samples = [sample for family in families for sample in family.samples if sample.name == name]
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


def serve(folder, *flags, model=CHAT_MODEL, **options):
    return Tercet(folder, "serve", model, *flags, **options)


def as_messages(messages):
    return [{"role": "user", "content": messages}] if isinstance(messages, str) else messages


def strict_json(text):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)


def streamed_text(events, index=0):
    choices = [choice for event in events for choice in event["choices"] if choice["index"] == index]
    return "".join(choice["delta"].get("content") or "" for choice in choices)
