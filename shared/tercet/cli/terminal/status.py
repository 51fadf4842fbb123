"""The `tercet status` command."""

import argparse
import json
import sys
import time

from tercet.cli.terminal import arguments, fleet, screen
from tercet.cli.terminal.client import Client, Failure
from tercet.cli.terminal.fleet_table import table
from tercet.runtime.argument_types import positive

_READY, _UNKNOWN, _NOT_READY = 0, 1, 3  # argparse has 2
_CLEAR = "\x1b[H\x1b[J"


def run(words: list[str]) -> int:
    """Returns the exit status."""
    given = _parse(words)
    client = arguments.client(given)
    sample = fleet.sample(client)
    if given.watch:
        return _watch(client, sample, given)
    if sample.fleet["workers"]:
        time.sleep(given.interval)
        sample = fleet.sample(client, sample)
    return _show(client, sample, given)


def _parse(words: list[str]) -> argparse.Namespace:
    statuses = f"{_READY} if every model is ready, {_NOT_READY} if not, and {_UNKNOWN} if the gateway does not say"
    parser = arguments.new_parser("status", f"Show a gateway's models and workers. The exit status is {statuses}.")
    parser.add_argument("--json", action="store_true", help="Print JSON in place of the table; a line for each sample")
    parser.add_argument("--watch", action="store_true", help="Go on until Ctrl-C")
    parser.add_argument("--interval", type=positive, default=1, metavar="S", help="Seconds that rates cover (1)")
    return parser.parse_args(words)


def _watch(client: Client, sample: fleet.Sample, given: argparse.Namespace) -> int:
    """It outlasts a gateway's restart, and ends with the status of its last look."""
    redraws = screen.takes_escapes(sys.stdout) and not given.json
    first, between, status = _CLEAR * redraws, _CLEAR if redraws else "" if given.json else "\n", _UNKNOWN
    try:
        status = _show(client, sample, given, first)
        while True:
            time.sleep(given.interval)
            try:
                sample = fleet.sample(client, sample)
                status = _show(client, sample, given, between)
            except Failure as failure:
                status = _UNKNOWN
                print(first, end="", flush=True)
                screen.complain(failure)
    except KeyboardInterrupt:
        return status


def _show(client: Client, sample: fleet.Sample, given: argparse.Namespace, before: str = "") -> int:
    with client.expecting(fleet.ROUTE):
        text = json.dumps(sample.fleet) if given.json else table(client.url, sample.fleet)
    print(before + text, flush=True)
    if sample.complaint:
        screen.complain(screen.one_line(f"{client.url} is not ready: {sample.complaint}."))
    return _NOT_READY if sample.complaint else _READY
