"""The `tercet bench` command: the warm-up, then each workload's rounds, in which the servers take turns."""

import argparse
import gc
import random
import sys
from collections.abc import AsyncIterator
from pathlib import Path

import orjson
import uvloop
from tqdm import tqdm

from tercet import __version__
from tercet.cli.bench import arguments, table
from tercet.cli.bench.client import Round, Server
from tercet.cli.bench.results import Result, summarize
from tercet.cli.bench.workloads import WARM_UP, Workload, sample_requests
from tercet.runtime.errors import StartupError


def run(argv: list[str]) -> int:
    """Returns the exit status."""
    args = arguments.parse(argv)
    servers, workloads, results = arguments.servers(args), arguments.workloads(args), list[Result]()

    async def measure() -> None:
        options = {"rounds": args.rounds, "seed": args.seed, "progress": args.progress}
        async for result in _run_rounds(servers, workloads, words=args.chat or args.words, **options):
            results.append(result)

    gc.freeze()  # a collection that went through every module's objects would show as a gap between tokens
    try:
        uvloop.run(measure())
    finally:
        if results:  # after Ctrl-C, those of the workloads that had ended
            _report(args, results)
    return int(any(figures.failed for result in results for figures in result.sides.values()))


def _report(args: argparse.Namespace, results: list[Result]) -> None:
    about = {"tercet": __version__, "seed": args.seed, "rounds": args.rounds, "chat": args.chat}
    document = about | {"words": args.chat or args.words, "extra_body": args.extra_body, "results": results}
    json = orjson.dumps(document, option=orjson.OPT_INDENT_2)
    print(json.decode() if args.json == "-" else table.table(results), flush=True)
    for warning in table.warnings(results):
        print(warning, file=sys.stderr)
    try:
        if isinstance(args.json, Path):
            args.json.write_bytes(json + b"\n")
        if args.plot:
            from tercet.cli.bench import plot  # matplotlib takes half a second to import

            plot.save(results, args.plot)
    except OSError as error:
        raise StartupError(f"Cannot write the results ({error}).") from None


async def _run_rounds(
    servers: list[Server], workloads: list[Workload], *, rounds: int, seed: int, words: bool, progress: bool | None
) -> AsyncIterator[Result]:
    """With `progress` None, there is a bar on a terminal alone."""
    servers = [await server.with_model() for server in servers]
    for server in servers:
        jobs = sample_requests(WARM_UP, random.Random(seed), words=words)
        if not (warm_up := await server.run(jobs, WARM_UP.concurrency)).answers:
            raise StartupError(f"{server.url} failed the warm-up ({warm_up.failures[0]}).")

    total = rounds * len(servers) * sum(workload.requests for workload in workloads)
    hidden = None if progress is None else not progress
    with tqdm(total=total, unit=" requests", leave=False, mininterval=0.5, smoothing=0, disable=hidden) as bar:
        for workload in workloads:
            done: list[list[Round]] = [[] for _ in servers]
            for number in range(rounds):
                jobs = sample_requests(workload, random.Random(f"{seed} {workload} {number}"), words=words)
                turns = list(zip(("server", "peer"), servers, done, strict=False))
                for side, server, own in reversed(turns) if number % 2 else turns:  # so that drift favours neither
                    bar.set_description(f"{workload.name}, round {number + 1} of {rounds}, {side}")
                    own.append(await server.run(jobs, workload.concurrency, bar.update))
            yield summarize(workload, servers, done)
