"""Interactive requests' time to the first token, alone and beside a batch, and the gateway's memory meanwhile."""

import argparse
import json
import random
import statistics
import time
from collections.abc import Callable

import httpx

import harness

_CHAT = "/v1/chat/completions"
_WORDS = "river", "stone", "market", "window", "letter", "garden", "winter", "engine", "story", "island"


def question(words: int) -> list[dict[str, str]]:
    return [{"role": "user", "content": " ".join(random.choices(_WORDS, k=words))}]


def first_token_ms(http: httpx.Client, words: int) -> float:
    started, body = time.perf_counter(), {"messages": question(words), "max_tokens": 8, "stream": True}
    with http.stream("POST", _CHAT, json=body) as reply:
        times = [time.perf_counter() for line in reply.iter_lines() if line]
    return 1000 * (times[0] - started)


def sample(http: httpx.Client, words: int, goes_on: Callable[[int], bool]) -> list[tuple[float, float]]:
    """Each request's time, and the gateway's resident MiB after it."""
    samples = list[tuple[float, float]]()
    while goes_on(len(samples)):
        time.sleep(random.uniform(1, 2))
        took, lines = first_token_ms(http, words), http.get("/metrics").text.splitlines()
        samples += [(took, float(line.split()[1]) / (1 << 20)) for line in lines if line.startswith("process_resident")]
    return samples


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--lines", type=int, default=10_000)
    parser.add_argument("--words", type=int, default=200, help="in an interactive prompt")
    arguments = parser.parse_args()
    with harness.serve(arguments.model, []) as url, httpx.Client(base_url=url, timeout=600) as http:
        alone = sample(http, arguments.words, lambda count: count < 8)[1:]
        bodies = ({"messages": question(3), "max_tokens": 2} for _ in range(arguments.lines))
        content = "\n".join(
            json.dumps({"custom_id": str(n), "url": _CHAT, "body": one}) for n, one in enumerate(bodies)
        )
        file = http.post("/v1/files", files={"file": content.encode()}, data={"purpose": "batch"}).json()
        started = time.perf_counter()
        path = (
            "/v1/batches/"
            + http.post("/v1/batches", json={"input_file_id": file["id"], "endpoint": _CHAT}).json()["id"]
        )
        beside = sample(
            http, arguments.words, lambda _: http.get(path).json()["status"] in ("validating", "in_progress")
        )
        print(f"Batch: {http.get(path).json()['request_counts']} in {time.perf_counter() - started:.0f} s")
        alone += sample(http, arguments.words, lambda count: count < 7)
    before, during = (statistics.median(took for took, _ in samples) for samples in (alone, beside))
    print(f"Median: {before:.0f} ms alone, {during:.0f} ms beside ({during / before - 1:+.0%}, {len(beside)} requests)")
    print("Gateway, MiB:", *(f"{memory:.0f}" for _, memory in [*beside[:: max(1, len(beside) // 6)], beside[-1]]))


if __name__ == "__main__":
    main()
