"""Cache hits on chats that are too large for one worker's cache: two workers, against one with their joint memory."""

import argparse
import json
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import scrape
from harness import post, row, serve

_CHATS, _TURNS, _AT_ONCE = 48, 8, 8
_SYSTEM_TOKENS, _USER_TOKENS, _REPLY_TOKENS = 200, (40, 200), 24
_BLOCKS = 1200  # of 32 tokens, on each of two workers. The chats end up needing about 1,750
# Hits do not depend on the weights, so two random layers stand in for the model.
_QUICK = ["--load-format", "dummy", "--hf-overrides", '{"num_hidden_layers": 2}', "--block-size", "32"]


def converse(url: str) -> float:
    """The share of prompt tokens that were cached. Each turn is that of a random chat which is not waiting for one."""
    rng, lock, ids = random.Random(0), threading.Lock(), range(1000, 30000)
    system = rng.choices(ids, k=_SYSTEM_TOKENS)
    idle = [(system, [rng.choices(ids, k=rng.randint(*_USER_TOKENS)) for _ in range(_TURNS)]) for _ in range(_CHATS)]
    counts: list[tuple[int, int]] = []

    def client(_: int) -> None:
        while True:
            with lock:
                if not idle:
                    return
                history, turns = idle.pop(rng.randrange(len(idle)))
            prompt = history + turns[0]
            body = {"prompt": prompt, "max_tokens": _REPLY_TOKENS, "ignore_eos": True, "return_token_ids": True}
            reply = json.loads(post(f"{url}/v1/completions", body))
            with lock:
                counts.append((reply["usage"]["prompt_tokens_details"]["cached_tokens"], len(prompt)))
                if turns[1:]:
                    idle.append((prompt + reply["choices"][0]["token_ids"], turns[1:]))

    with ThreadPoolExecutor(_AT_ONCE) as clients:
        list(clients.map(client, range(_AT_ONCE)))
    return sum(cached for cached, _ in counts) / sum(total for _, total in counts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    model, ideal = parser.parse_args().model, 0.0
    print(row(["workers", "routing", "cached", "of one's hits", "busiest's share"]))
    for workers, routing in ((1, "cache-aware"), (2, "cache-aware"), (2, "round-robin")):
        flags = ["--num-workers", workers, "--num-gpu-blocks-override", 2 * _BLOCKS // workers, "--routing", routing]
        with serve(model, [*_QUICK, *map(str, flags)]) as url:
            scrape.await_workers(url, workers)
            hits = converse(url)
            requests = scrape.values(url, "vllm:e2e_request_latency_seconds_count").values()
        ideal = ideal or hits
        shares = hits, hits / ideal, max(requests) / sum(requests)
        print(row([str(workers), routing, *(f"{share:.1%}" for share in shares)]), flush=True)


if __name__ == "__main__":
    main()
