"""Measure Tercet on fixed workloads, taking turns with any other OpenAI server that has the same model.

Rates drift from minute to minute on shared hardware, so the figure to trust is the ratio within a round.
"""

import argparse
import contextlib
import json
import random
import signal
import socket
import statistics
import subprocess
import sys
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple


class Workload(NamedTuple):
    name: str
    requests: int
    at_once: int
    common_tokens: int  # at the start of every prompt in a round
    unique_tokens: int
    reply_tokens: int

    @property
    def counted_tokens(self) -> int:
        """Output tokens, unless there is only the one that ends a prefill."""
        return self.requests * (self.reply_tokens if self.reply_tokens > 1 else self.unique_tokens)


WORKLOADS = [
    Workload("single", 2, 1, 0, 32, 128),
    Workload("batch", 16, 16, 0, 128, 128),
    Workload("prefill", 3, 1, 0, 1024, 1),
    Workload("prefix", 16, 8, 1024, 32, 32),
]


class Timing(NamedTuple):
    tokens_per_s: float
    first_token_s: float


class Server:
    def __init__(self, url: str) -> None:
        self._url = url.rstrip("/").removesuffix("/v1") + "/v1"
        with urllib.request.urlopen(f"{self._url}/models", timeout=10) as reply:
            self._model = json.load(reply)["data"][0]["id"]

    def measure(self, workload: Workload, bodies: list[dict[str, Any]]) -> Timing:
        started = time.perf_counter()
        with ThreadPoolExecutor(workload.at_once) as clients:
            waits = list(clients.map(self._stream, bodies))
        return Timing(workload.counted_tokens / (time.perf_counter() - started), statistics.median(waits))

    def _stream(self, body: dict[str, Any]) -> float:
        """Returns the wait for the first event, having checked that the server did all the work."""
        payload = json.dumps(body | {"model": self._model}).encode()
        request = urllib.request.Request(f"{self._url}/completions", payload, {"Content-Type": "application/json"})
        started = time.perf_counter()
        with urllib.request.urlopen(request, timeout=900) as reply:
            events = [(time.perf_counter(), line) for line in reply if line.startswith(b"data:") and b"{" in line]
        usage = json.loads(events[-1][1].removeprefix(b"data:")).get("usage") or {}
        if [usage.get("prompt_tokens"), usage.get("completion_tokens")] != [len(body["prompt"]), body["max_tokens"]]:
            sys.exit(f"{self._url} did not do the work that was asked; its last event was {events[-1][1]!r}")
        return events[0][0] - started


def make_bodies(workload: Workload) -> list[dict[str, Any]]:
    """Random ids that no server has seen, so that a cache helps only within the round."""
    ids = range(1000, 30000)
    common = random.choices(ids, k=workload.common_tokens)
    sampling = {"temperature": 1.0, "top_k": 40, "top_p": 0.95, "min_p": 0.0, "ignore_eos": True}
    streaming = {"stream": True, "stream_options": {"include_usage": True}, "max_tokens": workload.reply_tokens}
    return [
        {"prompt": common + random.choices(ids, k=workload.unique_tokens), "seed": seed, **sampling, **streaming}
        for seed in range(1, workload.requests + 1)
    ]


@contextlib.contextmanager
def serve(model: str, flags: list[str]) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    command = [sys.executable, "-m", "tercet", "serve", model, "--port", str(port), "--log-level", "warning", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            if not any("is serving" in line for line in process.stdout or ()):
                sys.exit("Tercet did not start.")
            yield f"http://127.0.0.1:{port}"
        finally:
            process.send_signal(signal.SIGINT)


def report(servers: list[Server], workload: Workload, rounds: int) -> str:
    turns = []
    for _ in range(rounds):
        bodies = make_bodies(workload)
        turns.append([server.measure(workload, bodies) for server in servers])
    cells = [workload.name]
    for timings in zip(*turns, strict=True):
        rate, wait_s = (statistics.median(column) for column in zip(*timings, strict=True))
        cells += [f"{rate:.0f}", f"{1000 * wait_s:.0f}"]
    if len(servers) > 1:
        cells.append(f"{statistics.median(ours.tokens_per_s / peer.tokens_per_s for ours, peer in turns):.2f}x")
    return row(cells)


def row(cells: list[str]) -> str:
    return "| " + " | ".join(f"{cell:>14}" for cell in cells) + " |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Any other flag goes to `tercet serve`.")
    parser.add_argument("model")
    parser.add_argument("--peer", metavar="URL", help="a running OpenAI server, such as http://127.0.0.1:8080")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=[workload.name for workload in WORKLOADS])
    arguments, flags = parser.parse_known_args()
    try:
        peers = [Server(arguments.peer)] if arguments.peer else []
    except (urllib.error.URLError, ValueError) as error:
        sys.exit(f"No OpenAI server answers at {arguments.peer}: {error}")

    with serve(arguments.model, flags) as url:
        servers, warm_up = [Server(url), *peers], Workload("warm-up", 2, 2, 0, 16, 8)
        for server in servers:
            server.measure(warm_up, make_bodies(warm_up))
        titles = ["workload", "tokens/s", "first token ms"] + ["peer tokens/s", "peer first ms", "ratio"] * len(peers)
        print(row(titles), row(["-" * 14] * len(titles)), sep="\n")
        for workload in WORKLOADS:
            if not arguments.only or workload.name in arguments.only:
                print(report(servers, workload, arguments.rounds), flush=True)


if __name__ == "__main__":
    main()
