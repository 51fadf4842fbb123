"""Two waits: from starting the server to its first token, and a stream's longest stall while a long prompt arrives."""

import argparse
import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

from harness import post, row, send, serve

_PROMPT_TOKENS, _ROUNDS = 4000, 3


def prefill_s(url: str, tokens: int) -> float:
    started = time.perf_counter()
    post(f"{url}/v1/completions", {"prompt": random.choices(range(1000, 30000), k=tokens), "max_tokens": 1})
    return time.perf_counter() - started


def stall(url: str) -> tuple[float, float]:
    """The longest gap between the stream's tokens, and the prompt's time beside it."""
    body = {"prompt": "Once", "max_tokens": 4000, "ignore_eos": True, "stream": True, "return_token_ids": True}
    with send(f"{url}/v1/completions", body) as stream, ThreadPoolExecutor(1) as other:
        arrivals = (time.perf_counter() for line in stream if line.startswith(b"data:"))
        last, longest_s, prompt = next(arrivals), 0.0, other.submit(prefill_s, url, _PROMPT_TOKENS)
        for now in arrivals:
            last, longest_s = now, max(longest_s, now - last)
            if prompt.done():
                break
    return longest_s, prompt.result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Any other flag goes to `tercet serve`.")
    parser.add_argument("model")
    arguments, flags = parser.parse_known_args()
    with serve(arguments.model, flags):
        pass  # compiles the kernels if need be
    rounds = []
    for _ in range(_ROUNDS):
        started = time.perf_counter()
        with serve(arguments.model, flags) as url:
            post(f"{url}/v1/chat/completions", {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1})
            start_s, alone_s = time.perf_counter() - started, prefill_s(url, _PROMPT_TOKENS)
            longest_s, beside_s = stall(url)
        rounds.append((start_s, alone_s, beside_s, longest_s, alone_s / longest_s))
    print(row(["start, s", "prefill alone", "beside a stream", "longest stall", "alone / stall"]))
    print(row([f"{statistics.median(column):.2f}" for column in zip(*rounds, strict=True)]))


if __name__ == "__main__":
    main()
