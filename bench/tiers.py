"""What the cache's tiers gain after a kill and over many conversations, and what they cost where nothing is reused."""

import argparse
import contextlib
import json
import operator
import os
import random
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil

from harness import post, row, serve

_FIRST_TIER = ["--num-gpu-blocks-override", "128", "--max-model-len", "4096"]  # 4,096 tokens
_CONVERSATIONS, _TURNS, _QUESTION, _ANSWER = 16, 4, 248, 8  # four times as many
_SETTLE_S = 0.5


def tokens(count: int, rng: random.Random) -> list[int]:
    return rng.choices(range(1000, 30000), k=count)


def complete(url: str, prompt: list[int], max_tokens: int = 1) -> tuple[float, Any]:
    body = {"prompt": prompt, "max_tokens": max_tokens, "seed": 1, "logprobs": 5, "ignore_eos": True}
    started, reply = time.perf_counter(), post(f"{url}/v1/completions", body | {"return_token_ids": True})
    return time.perf_counter() - started, json.loads(reply)


def restart(model: str, folder: Path) -> None:
    flags, rng = [*_FIRST_TIER, "--kv-cache-dir", str(folder)], random.Random(0)
    prompts, rounds = [tokens(3000, rng) for _ in range(6)], [list[tuple[float, Any]]() for _ in range(2)]
    for results in rounds:
        with serve(model, flags) as url:
            complete(url, tokens(4000, rng))  # the first use of memory is slow on a virtual machine
            for number, prompt in enumerate(prompts):
                results.append(complete(url, prompt))
                time.sleep(_SETTLE_S)
                for path in folder.glob("*/*/*") if results is rounds[0] and number == 2 else ():
                    forget(path)
            for process in psutil.Process().children(recursive=True):
                process.kill()
    print(row(["3,000 tokens", "computed, s", "loaded, s", "times sooner", "the same bits"]))
    for label, part in (("from the disk", slice(3)), ("page cache", slice(3, 6))):
        before, after = (statistics.median(took for took, _ in one[part]) for one in rounds)
        same = all(a["choices"] == b["choices"] for (_, a), (_, b) in zip(*(one[part] for one in rounds), strict=True))
        print(row([label, f"{before:.2f}", f"{after:.3f}", f"{before / after:.1f}", str(same)]))


def forget(path: Path) -> None:
    """Drop it from the kernel's page cache."""
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def replay(model: str, tiers: dict[str, list[str]]) -> None:
    print(row(["conversations", "hit rate", "seconds"]))
    for label, flags in {"unlimited": [], **tiers}.items():
        rng, histories = random.Random(1), [list[int]() for _ in range(_CONVERSATIONS)]
        cached = total = 0
        with serve(model, flags) as url:
            started = time.perf_counter()
            for _ in range(_TURNS):
                for history in rng.sample(histories, len(histories)):
                    history += tokens(_QUESTION, rng)
                    _, reply = complete(url, history, _ANSWER)
                    cached += reply["usage"]["prompt_tokens_details"]["cached_tokens"]
                    total += len(history)
                    history += reply["choices"][0]["token_ids"]
            print(row([label, f"{cached / total:.1%}", f"{time.perf_counter() - started:.1f}"]), flush=True)


def overhead(model: str, tiers: dict[str, list[str]], rounds: int) -> None:
    """The servers take turns at the same prompts, once their tiers are full."""
    rng, times = random.Random(2), {label: list[float]() for label in tiers}
    with contextlib.ExitStack() as stack:
        urls = {label: stack.enter_context(serve(model, flags)) for label, flags in tiers.items()}
        workers = [one for one in psutil.Process().children(recursive=True) if "worker" in one.cmdline()]
        workers.sort(key=psutil.Process.create_time)
        for number in range(3 + rounds):
            if number == 3:
                before = list(map(cpu_seconds, workers))
            prompts = [tokens(1000, rng) for _ in range(2)]
            for label in rng.sample(list(urls), len(urls)):
                times[label].append(sum(complete(urls[label], prompt, 16)[0] for prompt in prompts))
                time.sleep(_SETTLE_S / 5)
        after = list(map(cpu_seconds, workers))
    print(row(["no reuse", "median cost", "quartiles", "beside engine"]))
    for (label, own_times), first, last in zip(times.items(), before, after, strict=True):
        ratios = [own / base - 1 for own, base in zip(own_times, times["no tiers"], strict=True)][3:]
        (low, middle, high), (own_s, engine_s) = statistics.quantiles(ratios), map(operator.sub, last, first)
        print(row([label, f"{middle:+.1%}", f"{low:+.1%} {high:+.1%}", f"{own_s / engine_s:.2%}"]))


def cpu_seconds(worker: psutil.Process) -> tuple[float, float]:
    """The CPU seconds of the process that has the tiers, and of the engine's. Their ratio drifts less than times do."""
    return sum(worker.cpu_times()[:2]), sum(sum(child.cpu_times()[:2]) for child in worker.children())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--only", choices=["restart", "replay", "overhead"])
    parser.add_argument("--rounds", type=int, default=15, help="of the last")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as root:

        def tiers(gib: float) -> dict[str, list[str]]:
            folder = ["--kv-cache-dir", f"{root}/{gib}", "--kv-cache-dir-size", f"{gib}G"]
            own = {"no tiers": [], "memory": ["--kv-offloading-size", str(gib)], "folder": folder}
            return {label: [*_FIRST_TIER, *flags] for label, flags in own.items()}

        if arguments.only in (None, "restart"):
            restart(arguments.model, Path(root, "restart"))
        if arguments.only in (None, "replay"):
            replay(arguments.model, tiers(1))
        if arguments.only in (None, "overhead"):
            overhead(arguments.model, tiers(0.1), arguments.rounds)


if __name__ == "__main__":
    main()
