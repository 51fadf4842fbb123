"""The `tercet status` command."""

import argparse
import json
import sys
import time
from collections import Counter
from typing import Any, NamedTuple

from tercet.cli import terminal
from tercet.cli.client import Client, ClientError, connect, new_parser
from tercet.runtime.argument_types import positive

_ROUTE = "/v1/fleet"
_READY, _UNKNOWN, _NOT_READY = 0, 1, 3  # argparse has 2
_TEXT_COLUMNS = "MODEL", "VERSION", "TASK", "ROLE", "STATE", "WORKER", "FINGERPRINT", "REVISION", "CHECKPOINT"
_CLEAR = "\x1b[H\x1b[J"


class _Sample(NamedTuple):
    """One reading of the fleet, with its rates since an earlier one."""

    fleet: dict[str, Any]  # the gateway's reply, with `ready`, and two rates for each worker
    taken_s: float
    not_ready_reason: str | None


def _take_sample(client: Client, earlier: _Sample | None = None) -> _Sample:
    fleet, now = client.get(_ROUTE), time.monotonic()
    before = {worker["id"]: worker for worker in earlier.fleet["workers"]} if earlier else {}
    with client.parsing(_ROUTE):
        for worker in fleet["workers"]:
            old = before.get(worker["id"])
            for total in ("prompt_tokens", "generated_tokens"):
                grown = worker[total] - old[total] if old else -1
                worker[f"{total}_per_s"] = round(grown / (now - earlier.taken_s), 1) if earlier and grown >= 0 else None
        ready = {model["name"]: model["ready"] for model in fleet["models"] if not model["hidden"]}
        weighted = [version for weights in fleet["weights"].values() for version, weight in weights.items() if weight]
        unready = ", ".join(name for name in dict.fromkeys([*ready, *weighted]) if not ready.get(name))
        reason = f"it cannot serve {unready}" if unready else None if ready else "it has found no model yet"
        return _Sample(fleet | {"ready": reason is None}, now, reason)


def run(argv: list[str]) -> int:
    """Returns the exit status."""
    args = _parse(argv)
    client = connect(args)
    sample = _take_sample(client)
    if args.watch:
        return _watch(client, sample, args)
    if sample.fleet["workers"]:
        time.sleep(args.interval)
        sample = _take_sample(client, sample)
    return _show(client, sample, args)


def _parse(argv: list[str]) -> argparse.Namespace:
    statuses = f"{_READY} if every model is ready, {_NOT_READY} if not, and {_UNKNOWN} if the gateway does not say"
    parser = new_parser("status", f"Show a gateway's models and workers. The exit status is {statuses}.")
    parser.add_argument("--json", action="store_true", help="Print JSON in place of the table; a line for each sample")
    parser.add_argument("--watch", action="store_true", help="Go on until Ctrl-C")
    parser.add_argument("--interval", type=positive, default=1, metavar="S", help="Seconds that rates cover (1)")
    return parser.parse_args(argv)


def _watch(client: Client, sample: _Sample, args: argparse.Namespace) -> int:
    """It goes on through a gateway's restart. The exit status is that of the last sample."""
    redraws = terminal.supports_ansi(sys.stdout) and not args.json
    first, between, status = _CLEAR * redraws, _CLEAR if redraws else "" if args.json else "\n", _UNKNOWN
    try:
        status = _show(client, sample, args, first)
        while True:
            time.sleep(args.interval)
            try:
                sample = _take_sample(client, sample)
                status = _show(client, sample, args, between)
            except ClientError as error:
                status = _UNKNOWN
                print(first, end="", flush=True)
                terminal.print_error(error)
    except KeyboardInterrupt:
        return status


def _show(client: Client, sample: _Sample, args: argparse.Namespace, before: str = "") -> int:
    with client.parsing(_ROUTE):
        text = json.dumps(sample.fleet) if args.json else _table(client.url, sample.fleet)
    print(before + text, flush=True)
    if sample.not_ready_reason:
        terminal.print_error(terminal.one_line(f"{client.url} is not ready: {sample.not_ready_reason}."))
    return _NOT_READY if sample.not_ready_reason else _READY


def _table(url: str, fleet: dict[str, Any]) -> str:
    redis = f", Redis {fleet['redis']}" if fleet["redis"] else ""
    heading = terminal.one_line(f"Tercet {fleet['version']} at {url}: {fleet['in_progress']} in progress{redis}")
    models = [
        {
            "MODEL": model["name"],
            "TASK": model["task"],
            "STATE": "hidden" if model["hidden"] else "ready" if model["ready"] else "not ready",
            "RENDERS": model["renders"],
            "WORKERS": sum(worker["model"] == model["name"] for worker in fleet["workers"]),
            "BACKLOG": model["backlog"],
        }
        for model in fleet["models"]
    ]
    weights = [
        {
            "MODEL": name,
            "VERSION": version,
            "WEIGHT": share,
            "STATE": "open" if version in fleet["open_versions"][name] else "closed",
        }
        for name, own in fleet["weights"].items()
        for version, share in terminal.shares(own).items()
        if list(own) != [name]
    ]
    sources = Counter((one["fingerprint"], one["revision"] or "-", one["checkpoint"]) for one in fleet["workers"])
    versions = [
        {"FINGERPRINT": fingerprint, "WORKERS": count, "REVISION": revision[:8], "CHECKPOINT": checkpoint}
        for (fingerprint, revision, checkpoint), count in sources.items()
    ]
    workers = [
        {
            "WORKER": worker["id"],
            # With one model the column would say nothing, and would push the table past 80 characters.
            **({"MODEL": worker["model"]} if len(models) > 1 else {}),
            **({"ROLE": worker["role"]} if any(one["role"] != "both" for one in fleet["workers"]) else {}),
            **({"FINGERPRINT": worker["fingerprint"]} if len(versions) > 1 else {}),
            "STATE": worker["state"],
            "RUNNING": worker["running"],
            "WAITING": worker["waiting"],
            "CACHE": f"{worker['kv_cache_usage']:.0%}",
            "PROMPT/S": _rate(worker["prompt_tokens_per_s"]),
            "OUTPUT/S": _rate(worker["generated_tokens_per_s"]),
        }
        for worker in fleet["workers"]
    ]
    return "\n\n".join([heading, *(_align(rows) for rows in (models, weights, versions, workers) if rows)])


def _rate(tokens_per_s: float | None) -> str:
    return "-" if tokens_per_s is None else f"{tokens_per_s:.0f}"


def _align(rows: list[dict[str, object]]) -> str:
    columns = []
    for title in rows[0]:
        cells = [title, *(terminal.one_line(row[title]) for row in rows)]
        pad = str.ljust if title in _TEXT_COLUMNS else str.rjust
        columns.append([pad(cell, max(map(len, cells))) for cell in cells])
    return "\n".join("  ".join(line).rstrip() for line in zip(*columns, strict=True))
