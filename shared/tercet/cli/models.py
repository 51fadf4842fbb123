"""The `tercet models` command."""

import argparse
import itertools
import sys
from typing import Any

from tercet.cli import terminal
from tercet.cli.client import connect, new_parser

_TIMEOUT_S = 86400  # a download, or a drain, takes as long as it takes
_USAGE = """tercet models add MODEL [--name NAME[@VERSION]] [flags of render and worker]
       tercet models replace NAME MODEL [flags of render and worker]
       tercet models remove NAME [VERSION | --all-versions]
       tercet models weights NAME VERSION=WEIGHT..."""


def run(argv: list[str]) -> int:
    parser = new_parser("models", "Change the models of a `tercet serve` that has --allow-model-updates.")
    parser.usage = _USAGE
    parser.add_argument("--name", "--served-model-name", help="Of a model that is added; by default MODEL")
    parser.add_argument("--all-versions", action="store_true", help="Remove a name that has several")
    args, rest = parser.parse_known_args(argv)
    words = list(itertools.takewhile(lambda word: not word.startswith("-"), rest))
    flags = _flags(rest[len(words) :], parser)
    body: dict[str, Any]
    match words:
        case ["add", model]:
            route, body = "add_model", {"model": model, "name": args.name, "flags": flags}
        case ["replace", name, model] if args.name is None:
            route, body = "add_model", {"model": model, "name": name, "flags": flags, "replace": True}
        case ["remove", name, *version] if len(version) < 2 and not flags and args.name is None:
            route = "remove_model"
            body = {"name": name, "version": version[0] if version else None, "all_versions": args.all_versions}
        case ["weights", name, *pairs] if pairs and not flags and args.name is None:
            route, body = "set_weights", {"name": name, "weights": _weights(pairs, parser)}
        case _:
            parser.error("give one of these four")
    client = connect(args)
    if route != "set_weights":
        work = "Loading" if route == "add_model" else "Draining"
        print(f"{work}. The server goes on with it if this is interrupted.", file=sys.stderr)
    reply = client.post(path := f"/v1/fleet/{route}", body, _TIMEOUT_S)
    with client.parsing(path):
        shares = terminal.shares(reply["weights"])
        print(terminal.one_line(f"{reply['name']}: {', '.join(map(' '.join, shares.items())) or 'removed'}"))
    return 0


def _flags(words: list[str], parser: argparse.ArgumentParser) -> dict[str, Any]:
    """The server checks them."""
    given: dict[str, list[str]] = {}
    for word in words:
        if word.startswith("--"):
            name, has_value, value = word[2:].partition("=")
            given[name] = values = [value] * bool(has_value)
        elif given:
            values.append(word)
        else:
            parser.error(f"give {word} by its long name")
    switches = {name.removeprefix("no-"): not name.startswith("no-") for name, values in given.items() if not values}
    return switches | {name: values if len(values) > 1 else values[0] for name, values in given.items() if values}


def _weights(pairs: list[str], parser: argparse.ArgumentParser) -> dict[str, str]:
    weights = {version: weight for version, _, weight in (pair.rpartition("=") for pair in pairs)}
    if "" in weights or len(weights) < len(pairs):
        parser.error("give each version once, as VERSION=WEIGHT")
    return weights
