"""The throughput of `LLM.generate` beside that of `tercet serve` over HTTP, on the same prompts."""

import argparse
import asyncio
import random
import statistics
import time
from collections.abc import Callable
from typing import Any

import aiohttp

import harness
from tercet import LLM, SamplingParams

_WORDS = "river", "stone", "market", "window", "letter", "garden", "winter", "engine", "story", "island"
_CONCURRENCY = 512  # what an LLM keeps in flight by default


async def over_http(url: str, prompts: list[str], options: dict[str, Any]) -> list[str]:
    connector, timeout = aiohttp.TCPConnector(limit=_CONCURRENCY), aiohttp.ClientTimeout()
    async with aiohttp.ClientSession(url, connector=connector, timeout=timeout, raise_for_status=True) as http:

        async def complete(prompt: str) -> str:
            async with http.post("/v1/completions", json=options | {"prompt": prompt}) as reply:
                return str((await reply.json())["choices"][0]["text"])

        return await asyncio.gather(*map(complete, prompts))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--prompts", type=int, default=64)
    parser.add_argument("--words", type=int, default=16, help="in a prompt")
    parser.add_argument("--tokens", type=int, default=32, help="in a reply")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    options = {"temperature": 0, "max_tokens": arguments.tokens, "ignore_eos": True}
    with harness.serve(arguments.model, []) as url, LLM(arguments.model) as llm:
        ways: dict[str, Callable[[list[str]], list[str]]] = {
            "HTTP": lambda prompts: asyncio.run(over_http(url, prompts, options)),
            "LLM": lambda prompts: [one.outputs[0].text for one in llm.generate(prompts, SamplingParams(**options))],
        }
        for way in ways.values():
            way(["Warm up"] * 8)
        rates: dict[str, list[float]] = {name: [] for name in ways}
        same = 0
        for number in range(arguments.rounds):
            words = random.Random(number)
            prompts = [" ".join(words.choices(_WORDS, k=arguments.words)) for _ in range(arguments.prompts)]
            texts = []
            for name in sorted(ways, reverse=bool(number % 2)):  # each goes first in turn
                started = time.perf_counter()
                texts.append(ways[name](prompts))
                rates[name].append(len(prompts) * arguments.tokens / (time.perf_counter() - started))
            same += sum(one == other for one, other in zip(*texts, strict=True))
    for name, own in rates.items():
        print(f"{name}: {statistics.median(own):.0f} output tokens/s ({min(own):.0f} to {max(own):.0f})")
    print(f"The same text for {same} of {arguments.rounds * arguments.prompts} prompts")


if __name__ == "__main__":
    main()
