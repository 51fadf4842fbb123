"""The `tercet bench` command: the warm-up, then each workload's rounds, in which the servers take turns."""

import argparse
import gc
import random
import sys
from pathlib import Path

import uvloop
from tqdm import tqdm

from tercet import __version__
from tercet.cli import reports
from tercet.cli.bench import arguments, table
from tercet.cli.bench.client import Round, Server
from tercet.cli.bench.results import Result, summarize
from tercet.cli.bench.workloads import WARM_UP, Workload, sample_requests
from tercet.runtime.errors import StartupError


def run(argv: list[str]) -> int:
    """Returns the exit status."""
    args = arguments.parse(argv)
    servers, workloads, results = arguments.servers(args), arguments.workloads(args), list[Result]()
    gc.freeze()  # a collection that went through every module's objects would show as a gap between tokens
    try:
        uvloop.run(_measure(servers, workloads, args, results))
    finally:
        if results:  # after Ctrl-C, those of the workloads that had ended
            _report(args, results)
    return int(any(metrics.failed for result in results for metrics in result.sides.values()))


def _report(args: argparse.Namespace, results: list[Result]) -> None:
    about = {"tercet": __version__, "seed": args.seed, "rounds": args.rounds, "chat": args.chat}
    document = about | {"words": args.chat or args.words, "extra_body": args.extra_body, "results": results}

    def save_plot(path: Path) -> None:
        from tercet.cli.bench import plot  # matplotlib takes half a second to import

        plot.save(results, path)

    try:
        reports.write(args, document, table.table(results), save_plot)
    finally:
        for warning in table.warnings(results):
            print(warning, file=sys.stderr)


async def _measure(
    servers: list[Server], workloads: list[Workload], args: argparse.Namespace, results: list[Result]
) -> None:
    """Adds to `results` as each workload ends."""
    rounds, seed, words = args.rounds, args.seed, args.chat or args.words
    servers = [await server.with_model() for server in servers]
    for server in servers:
        samples = sample_requests(WARM_UP, random.Random(seed), words=words)
        if not (warm_up := await server.run(samples, WARM_UP.concurrency)).answers:
            raise StartupError(f"{server.url} failed the warm-up ({warm_up.failures[0]}).")

    total = rounds * len(servers) * sum(workload.requests for workload in workloads)
    hidden = None if args.progress is None else not args.progress  # None shows the bar on a terminal alone
    with tqdm(total=total, unit=" requests", leave=False, mininterval=0.5, smoothing=0, disable=hidden) as bar:
        for workload in workloads:
            done: list[list[Round]] = [[] for _ in servers]
            for number in range(rounds):
                samples = sample_requests(workload, random.Random(f"{seed} {workload} {number}"), words=words)
                turns = list(zip(("server", "peer"), servers, done, strict=False))
                for side, server, own in reversed(turns) if number % 2 else turns:  # so that drift favours neither
                    bar.set_description(f"{workload.name}, round {number + 1} of {rounds}, {side}")
                    own.append(await server.run(samples, workload.concurrency, bar.update))
            results.append(summarize(workload, servers, done))
