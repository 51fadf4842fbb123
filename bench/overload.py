"""One tenant sends ten times what the server can do, while another sends a request at a time."""

import argparse
import random
import statistics
import tempfile
import time
import urllib.error
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import psutil

from harness import row, send, serve

_TENANTS = "tenants: {flood: {keys: [flood]}, light: {keys: [light]}}"
_BATCH, _QUEUE, _OVERLOAD = 16, 128, 10


class Outcome(NamedTuple):
    status: int
    seconds: float


def ask(url: str, key: str) -> Outcome:
    body = {"messages": [{"role": "user", "content": f"{random.random()}?"}], "max_tokens": 16, "ignore_eos": True}
    started = time.perf_counter()
    try:
        with send(f"{url}/v1/chat/completions", body, key) as reply:
            reply.read()
            return Outcome(reply.status, time.perf_counter() - started)
    except urllib.error.HTTPError as refusal:
        return Outcome(refusal.code, time.perf_counter() - started)


def resident_mib() -> float:
    return sum(child.memory_info().rss for child in psutil.Process().children(recursive=True)) / 2**20


def flood(url: str, rate: float, seconds: float) -> tuple[list[Outcome], list[Outcome], list[float]]:
    """The flood's outcomes, the light tenant's, and the server's memory every ten seconds."""
    started = due = time.perf_counter()
    sent, light, memory = [], [], list[float]()

    def one_at_a_time() -> None:
        while time.perf_counter() < started + seconds:
            light.append(ask(url, "light"))

    with ThreadPoolExecutor(2 * _QUEUE) as clients:
        clients.submit(one_at_a_time)
        while (due := due + random.expovariate(rate)) < started + seconds:
            time.sleep(max(0, due - time.perf_counter()))
            sent.append(clients.submit(ask, url, "flood"))
            if due - started > 10 * len(memory) + 9:
                memory.append(resident_mib())
    return [one.result() for one in sent], light, memory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Any other flag goes to `tercet serve`.")
    parser.add_argument("model")
    parser.add_argument("--seconds", type=float, default=60)
    arguments, flags = parser.parse_known_args()
    # A small cache, since a large one would go on taking the memory that it is entitled to.
    flags += ["--max-num-seqs", str(_BATCH), "--max-num-queued-reqs", str(_QUEUE), "--num-gpu-blocks-override", "256"]
    with tempfile.NamedTemporaryFile("w") as tenants:
        print(_TENANTS, file=tenants, flush=True)
        with serve(arguments.model, [*flags, "--tenants-file", tenants.name]) as url:
            started = time.perf_counter()
            with ThreadPoolExecutor(2 * _BATCH) as clients:
                capacity = len(list(clients.map(ask, [url] * 96, ["flood"] * 96))) / (time.perf_counter() - started)
            flooding, light, memory = flood(url, _OVERLOAD * capacity, arguments.seconds)

    print(f"Capacity {capacity:.1f} requests/s; sent {len(flooding) / arguments.seconds:.1f}")
    print(row(["tenant", "status", "requests", "median ms", "99% ms", "most ms"]))
    for tenant, outcomes in (("flood", flooding), ("light", light)):
        for status in sorted({outcome.status for outcome in outcomes}):
            times = sorted(1000 * outcome.seconds for outcome in outcomes if outcome.status == status)
            figures = status, len(times), statistics.median(times), times[len(times) * 99 // 100], times[-1]
            print(row([tenant, *(f"{figure:.0f}" for figure in figures)]))
    print("Resident MiB of all services, every ten seconds:", *(f"{mib:.0f}" for mib in memory))


if __name__ == "__main__":
    main()
