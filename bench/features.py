"""What features cost: a JSON schema against free decoding, and rendering against the length of a conversation."""

import argparse
import json
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from harness import post, row, serve

_STREAMS, _TOKENS = 16, 96
_PERSON = {"name": {"type": "string"}, "age": {"type": "integer"}, "job": {"enum": ["baker", "pilot", "clerk"]}}
# It asks for more people than the replies have room for, so that every stream runs to the limit.
_SCHEMA = {
    "type": "array",
    "minItems": 50,
    "items": {"type": "object", "properties": _PERSON, "required": list(_PERSON), "additionalProperties": False},
}


def decode_rate(url: str, options: dict[str, Any]) -> float:
    def ask(seed: int) -> int:
        body = {"prompt": "People, as JSON: ", "seed": seed, "max_tokens": _TOKENS, "ignore_eos": True, "top_k": 40}
        streaming = {"stream": True, "stream_options": {"include_usage": True}}
        usage_event = post(f"{url}/v1/completions", body | streaming | options).split(b"data: ")[-2]
        return int(json.loads(usage_event)["usage"]["completion_tokens"])

    started = time.perf_counter()
    with ThreadPoolExecutor(_STREAMS) as clients:
        return sum(clients.map(ask, range(_STREAMS))) / (time.perf_counter() - started)


def render_ms(url: str, count: int) -> float:
    turns = [{"role": ("user", "assistant")[n % 2], "content": f"This is turn number {n}."} for n in range(count)]
    timings = []
    for _ in range(21):
        started = time.perf_counter()
        post(f"{url}/tokenize", {"messages": turns})
        timings.append(1000 * (time.perf_counter() - started))
    return statistics.median(timings)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Any other flag goes to `tercet serve`.")
    parser.add_argument("model")
    parser.add_argument("--rounds", type=int, default=9)
    arguments, flags = parser.parse_known_args()
    with serve(arguments.model, flags) as url:
        guided = {"structured_outputs": {"json": _SCHEMA}}
        pairs = [(decode_rate(url, {}), decode_rate(url, guided)) for _ in range(arguments.rounds)]
        cost = 1 - statistics.median(held / free for free, held in pairs)
        rates = [f"{statistics.median(column):.0f}" for column in zip(*pairs, strict=True)]
        print(row(["free tokens/s", "with a schema", "cost"]), row([*rates, f"{cost:.1%}"]), "", sep="\n")
        print(row(["messages", "render ms"]))
        for count in (10, 100, 1000):
            print(row([str(count), f"{render_ms(url, count):.1f}"]))


if __name__ == "__main__":
    main()
