"""One prefill and one decode worker against two ordinary ones, each on a core of its own, under long prompts."""

import argparse
import json
import os
import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise

import psutil

from harness import row, send, serve

_PROMPT_TOKENS = 2000
_LAYOUTS = {"two ordinary": ["--num-workers", "2"], "prefill, decode": ["--num-prefill-workers", "1"]}


def pin_workers() -> None:
    """Each one's processes and threads, its transfers' too."""
    workers = [one for one in psutil.Process().children(recursive=True) if "worker" in one.cmdline()]
    for worker, core in zip(workers, sorted(os.sched_getaffinity(0)), strict=False):
        for process in (worker, *worker.children()):
            for thread in process.threads():
                os.sched_setaffinity(thread.id, [core])


def stream(url: str, max_tokens: int, seed: int) -> tuple[list[float], list[object]]:
    """The time of the request and then of each token, and the tokens with their logprobs."""
    prompt = random.Random(seed).choices(range(1000, 30000), k=_PROMPT_TOKENS)
    times, tokens = [time.monotonic()], list[object]()
    body = {"prompt": prompt, "max_tokens": max_tokens, "seed": seed, "ignore_eos": True, "logprobs": 0, "stream": True}
    with send(f"{url}/v1/completions", body) as reply:
        for line in filter(lambda line: line.startswith(b"data: {"), reply):
            scores = json.loads(line.removeprefix(b"data: "))["choices"][0]["logprobs"]
            times += [time.monotonic()] * len(scores["tokens"])
            tokens += zip(scores["tokens"], scores["token_logprobs"], strict=True)
    return times, tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Any other flag goes to `tercet serve`.")
    parser.add_argument("model")
    parser.add_argument("--requests", type=int, default=16)
    parser.add_argument("--clients", type=int, default=4, help="each sends its next request when its last has ended")
    parser.add_argument("--max-tokens", type=int, default=200)
    arguments, flags = parser.parse_known_args()
    flags += ["--num-threads", "1", "--num-gpu-blocks-override", "384"]
    print(row(["", "median gap, ms", "p99 gap, ms", "first token, s", "tokens/s"]))
    replies = []
    for label, layout in _LAYOUTS.items():
        with serve(arguments.model, [*flags, *layout]) as url, ThreadPoolExecutor(arguments.clients) as clients:
            pin_workers()
            list(clients.map(partial(stream, url, 1), range(1000, 1004)))

            def staggered(seed: int, url: str = url) -> tuple[list[float], list[object]]:
                time.sleep(3 * seed if seed < arguments.clients else 0)
                return stream(url, arguments.max_tokens, seed)

            started, results = time.monotonic(), list(clients.map(staggered, range(arguments.requests)))
            rate = arguments.requests * arguments.max_tokens / (time.monotonic() - started)
        gaps = [1000 * (later - earlier) for times, _ in results for earlier, later in pairwise(times[1:])]
        first_s = statistics.median(times[1] - times[0] for times, _ in results)
        figures = statistics.median(gaps), statistics.quantiles(gaps, n=100)[-1], first_s, rate
        print(row([label, *(f"{figure:.1f}" for figure in figures)]), flush=True)
        replies.append([tokens for _, tokens in results])
    print("The replies have the same bits:", replies[0] == replies[1])


if __name__ == "__main__":
    main()
