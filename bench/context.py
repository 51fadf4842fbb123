"""One long prompt: how fast it is read, and how fast the reply comes after it, taking turns with a peer."""

import argparse
import asyncio
import random
import statistics

from harness import row, serve
from tercet.cli.bench.client import Server
from tercet.cli.bench.workloads import WARM_UP, Workload, sample_requests

_OUTPUT_TOKENS, _TIMEOUT_S = 128, 3600


async def rates(server: Server, workload: Workload, seed: int) -> tuple[float, float]:
    """Tokens a second, in prefill and in decode."""
    done = await server.run(sample_requests(workload, random.Random(seed), words=False), 1)
    if done.failures:
        raise SystemExit(f"{server.url} failed ({done.failures[0]}).")
    answer = done.answers[0]
    return answer.prompt_tokens / answer.first_token_s, (answer.output_tokens - 1) / sum(answer.gaps_s)


async def compare(urls: list[str], prompt_tokens: int, rounds: int) -> None:
    servers = [await Server(url, None, None, False, {}, _TIMEOUT_S).with_model() for url in urls]
    workload, lines = Workload("long", 1, 1, 0, prompt_tokens, _OUTPUT_TOKENS), []
    for server in servers:
        await rates(server, WARM_UP, 0)
    print(row(["", "prefill", "the peer's", "ratio", "decode", "the peer's", "ratio"]))
    for number in range(rounds):
        seed, turn = random.getrandbits(32), -1 if number % 2 else 1  # so that drift favours neither
        ours, peers = [await rates(server, workload, seed) for server in servers[::turn]][::turn]
        lines.append([figure for a, b in zip(ours, peers, strict=True) for figure in (a, b, a / b)])
        print(row([f"round {number + 1}", *(f"{figure:.2f}" for figure in lines[-1])]), flush=True)
    print(row(["median", *(f"{statistics.median(column):.2f}" for column in zip(*lines, strict=True))]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Any other flag goes to `tercet serve`.")
    parser.add_argument("model")
    parser.add_argument("--peer", required=True, help="a running OpenAI server, such as http://127.0.0.1:8080")
    parser.add_argument("--prompt-tokens", type=int, default=7000)
    parser.add_argument("--rounds", type=int, default=3)
    arguments, flags = parser.parse_known_args()
    with serve(arguments.model, flags) as url:
        asyncio.run(compare([url, arguments.peer.rstrip("/")], arguments.prompt_tokens, arguments.rounds))


if __name__ == "__main__":
    main()
