"""Start Tercet and run `tercet bench` on it, taking turns with any other OpenAI server that has the same model.

Rates drift from minute to minute on shared hardware, so the figure to trust is the ratio within a round.
"""

import argparse
import asyncio
import sys

from harness import serve
from tercet.cli.bench import arguments as bench_arguments
from tercet.cli.bench import main as bench
from tercet.runtime.errors import StartupError

_FOR_BENCH = {
    "peer": "a running OpenAI server, such as http://127.0.0.1:8080",
    "rounds": "3 by default",
    "json": "a file for every figure",
    "plot": "an .svg, .png or .pdf file",
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Any other flag goes to `tercet serve`.", allow_abbrev=False
    )
    parser.add_argument("model")
    parser.add_argument("--only", nargs="+", metavar="WORKLOAD", help="all four by default")
    for name, meaning in _FOR_BENCH.items():
        parser.add_argument(f"--{name}", help=meaning)
    arguments, flags = parser.parse_known_args()
    words = [f"--{name}={value}" for name in _FOR_BENCH if (value := getattr(arguments, name))]
    words += ["--workload", *arguments.only] if arguments.only else []
    try:
        # Mistakes show now, rather than after Tercet has started.
        _, *peers = bench_arguments.servers(bench_arguments.parse(["127.0.0.1", *words]))
        for peer in peers:
            asyncio.run(peer.with_model())
        with serve(arguments.model, flags) as url:
            sys.exit(bench.run([url, *words]))
    except StartupError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
