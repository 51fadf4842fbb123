"""How `tercet bench` and `tercet eval` give their results: as a table or JSON, in a file, and as a picture."""

import argparse
from collections.abc import Callable
from pathlib import Path

import orjson

from tercet.runtime.errors import StartupError


def write(args: argparse.Namespace, document: object, table: str, save_plot: Callable[[Path], None]) -> None:
    """As --json and --plot ask. The figures are shown first, so that a file which cannot be written loses none."""
    json = orjson.dumps(document, option=orjson.OPT_INDENT_2)
    print(json.decode() if args.json == "-" else table, flush=True)
    try:
        if isinstance(args.json, Path):
            args.json.write_bytes(json + b"\n")
        if args.plot:
            save_plot(args.plot)
    except OSError as error:
        raise StartupError(f"Cannot write the results ({error}).") from None
