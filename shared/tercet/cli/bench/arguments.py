"""The flags of `tercet bench`, and the servers and workloads that they describe."""

import argparse
import itertools
import math
import os
import re
import secrets
from typing import Any

import orjson

from tercet.cli.bench.client import Server
from tercet.cli.bench.workloads import WORKLOADS, Workload
from tercet.runtime.argument_types import base_url, count, json_file, json_object, picture_file, positive, whole
from tercet.runtime.errors import StartupError

_SIZES = "prompt_tokens", "output_tokens", "shared_tokens", "requests", "concurrency", "rate"
_DEFAULT_TOKENS = 128
_MAX_TOKENS = 10**8  # in a round, since its prompts and timings are all held in memory


def parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="tercet bench",
        usage="tercet bench URL [flags]",
        description="Measure any OpenAI server's throughput and latency. The exit status is 1 if a request failed.",
        allow_abbrev=False,
    )
    parser.add_argument("url", type=base_url, metavar="URL", help="Such as http://127.0.0.1:8000, with or without /v1")

    add = parser.add_argument_group("servers").add_argument
    add("--model", metavar="NAME", help="By default the first that the server lists")
    add("--api-key", metavar="KEY", help="Or set TERCET_BENCH_API_KEY")
    add("--peer", type=base_url, metavar="URL", help="A second server, which takes turns on the same prompts")
    add("--peer-model", metavar="NAME", help="By default the first that the peer lists")
    add("--peer-api-key", metavar="KEY", help="Or set TERCET_BENCH_PEER_API_KEY")

    add = parser.add_argument_group(
        "load", "Name workloads or give sizes. The default is every named one."
    ).add_argument
    add("--workload", nargs="+", choices=WORKLOADS, metavar="NAME", help=", ".join(WORKLOADS))
    add("--prompt-tokens", type=count, metavar="N", help=f"Each prompt's own tokens ({_DEFAULT_TOKENS})")
    add("--output-tokens", type=count, metavar="N", help=f"Tokens in each reply ({_DEFAULT_TOKENS})")
    add("--shared-tokens", type=whole, metavar="N", help="More tokens, which start every prompt in a round (0)")
    add("--concurrency", type=count, nargs="+", metavar="N", help="Most requests at once (1, or any with --rate)")
    add("--rate", type=positive, nargs="+", metavar="R", help="Requests a second, arriving at random")
    add("--requests", type=count, metavar="N", help="In a round (4 times --concurrency, or 10 s of --rate)")
    add("--rounds", type=count, default=3, metavar="N", help="For each workload and server (3)")

    add = parser.add_argument_group("requests").add_argument
    add("--chat", action="store_true", help="Use /v1/chat/completions, with prompts of words")
    add("--words", action="store_true", help="Send words to /v1/completions, in place of token ids")
    add("--extra-body", type=_object, default={}, metavar="JSON", help="Fields for each request; null removes one")
    add("--seed", type=int, default=secrets.randbits(31), metavar="N", help="Repeat an earlier run's prompts")
    add("--timeout", type=positive, default=600, metavar="S", help="Seconds after which a request has failed (600)")

    add = parser.add_argument_group("output").add_argument
    add("--json", type=json_file, metavar="FILE", help="Write every figure here; - prints them in place of the table")
    add("--plot", type=picture_file, metavar="FILE", help="Draw them as .svg, .png or .pdf")
    add("--progress", action=argparse.BooleanOptionalAction, help="Show a bar; by default only on a terminal")
    return parser.parse_args(arguments)


def servers(args: argparse.Namespace) -> list[Server]:
    if not args.peer and (args.peer_model or args.peer_api_key):
        raise StartupError("--peer-model and --peer-api-key need --peer.")
    sides = [
        (args.url, args.model, args.api_key or os.environ.get("TERCET_BENCH_API_KEY")),
        (args.peer, args.peer_model, args.peer_api_key or os.environ.get("TERCET_BENCH_PEER_API_KEY")),
    ]
    if any(key and not re.fullmatch(r"[ -~]+", key) for _, _, key in sides):
        raise StartupError("An API key may hold only printable ASCII characters.")
    return [Server(url, model, key, args.chat, args.extra_body, args.timeout) for url, model, key in sides if url]


def workloads(args: argparse.Namespace) -> list[Workload]:
    sizes = [name for name in _SIZES if getattr(args, name) is not None]
    if sizes and args.workload:
        raise StartupError(f"--{sizes[0].replace('_', '-')} cannot go with --workload, whose sizes are fixed.")
    if not sizes:
        return [WORKLOADS[name] for name in dict.fromkeys(args.workload or WORKLOADS)]
    loads = itertools.product(args.concurrency or [None if args.rate else 1], args.rate or [None])
    return [_sized(args, concurrency, rate) for concurrency, rate in dict.fromkeys(loads)]


def _sized(args: argparse.Namespace, concurrency: int | None, rate: float | None) -> Workload:
    name = ", ".join(filter(None, [f"{rate:g}/s" if rate else "", f"{concurrency} at once" if concurrency else ""]))
    requests = args.requests or (math.ceil(10 * rate) if rate else 4 * (concurrency or 1))
    tokens = args.shared_tokens or 0, args.prompt_tokens or _DEFAULT_TOKENS, args.output_tokens or _DEFAULT_TOKENS
    if concurrency and not rate and requests < concurrency:
        raise StartupError(f"--requests {requests} is too few to reach --concurrency {concurrency}.")
    if requests * sum(tokens) > _MAX_TOKENS:
        raise StartupError(f"A round may hold {_MAX_TOKENS:,} tokens; lower --requests, and raise --rounds.")
    return Workload(name, requests, concurrency, *tokens, rate)


def _object(text: str) -> dict[str, Any]:
    return json_object(text, orjson.loads)
