"""The `tercet bench` command."""

import argparse
import gc
import sys
from pathlib import Path

import orjson
import uvloop

from tercet import __version__
from tercet.cli.bench import arguments, session, table
from tercet.cli.bench.results import Result
from tercet.runtime.errors import StartupError


def run(words: list[str]) -> int:
    """Returns the exit status."""
    given = arguments.parse(words)
    servers, workloads, results = arguments.servers(given), arguments.workloads(given), list[Result]()

    async def measure() -> None:
        options = {"rounds": given.rounds, "seed": given.seed, "progress": given.progress}
        async for result in session.measure(servers, workloads, words=given.chat or given.words, **options):
            results.append(result)

    gc.freeze()  # a collection that went through every module's objects would show as a gap between tokens
    try:
        uvloop.run(measure())
    finally:
        if results:  # after Ctrl-C, those of the workloads that had ended
            _report(given, results)
    return int(any(figures.failed for result in results for figures in result.sides.values()))


def _report(given: argparse.Namespace, results: list[Result]) -> None:
    about = {"tercet": __version__, "seed": given.seed, "rounds": given.rounds, "chat": given.chat}
    document = about | {"words": given.chat or given.words, "extra_body": given.extra_body, "results": results}
    json = orjson.dumps(document, option=orjson.OPT_INDENT_2)
    print(json.decode() if given.json == "-" else table.table(results), flush=True)
    for warning in table.warnings(results):
        print(warning, file=sys.stderr)
    try:
        if isinstance(given.json, Path):
            given.json.write_bytes(json + b"\n")
        if given.plot:
            from tercet.cli.bench import plot  # matplotlib takes half a second to import

            plot.save(results, given.plot)
    except OSError as error:
        raise StartupError(f"Cannot write the results ({error}).") from None
