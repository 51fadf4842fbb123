"""Has the real Claude Code and Codex mend a file through Tercet, and reports how much of each prompt was cached.

    agents.py MODEL [--unscripted] [--only NAME] [--json] [flags of render's; of serve's if unscripted]

A script supplies the model's replies, in the format that render finds for its template, and all else is real. With
`--unscripted` the model answers. Everything runs in namespaces of its own, whose only network is loopback.
"""

import argparse
import contextlib
import fcntl
import json
import os
import shutil
import socket
import struct
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import grpc
from PIL import Image

import agent_scenarios as scenarios
from harness import row
from tercet.model.fetch import fetch_folder
from tercet.replies.writer import write_reply
from tercet.v1.render_pb2 import DescribeRequest
from tercet.v1.render_pb2_grpc import RenderStub

_UNSHARE = "unshare", "--user", "--map-root-user", "--net", "--pid", "--mount-proc", "--fork", "--kill-child"
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1
_URL, _RENDER, _WORKER = "http://127.0.0.1:8000", "127.0.0.1:8001", "127.0.0.1:8002"
_LOGGED = "--enable-log-requests", "--log-format", "json"


def _commands(args: argparse.Namespace, flags: list[str], script: Path) -> list[list[object]]:
    tercet = sys.executable, "-m", "tercet"
    if args.unscripted:
        return [[*tercet, "serve", args.model, "--port", 8000, "--usage-file", "off", *_LOGGED, *flags]]
    longer = json.dumps({"max_position_embeddings": scenarios.CONTEXT})
    model = args.model, "--hf-overrides", longer, "--served-model-name", args.model, scenarios.CODEX_MODEL
    return [
        [*tercet, "render", *model, "--port", 8001, *flags],
        [sys.executable, Path(__file__).with_name("scripted_worker.py"), script, *model, "--port", 8002],
        [*tercet, "gateway", "--render", _RENDER, "--workers", _WORKER, "--port", 8000, *_LOGGED],
    ]


def _get(path: str) -> bytes | None:
    with (
        contextlib.suppress(OSError),
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(_URL + path) as reply,
    ):
        return bytes(reply.read())
    return None


def _start(commands: list[list[object]], log: Path) -> None:
    """They end with this process, which is the first of its namespace."""
    with log.open("a") as output:
        services = [subprocess.Popen(list(map(str, words)), stdout=output, stderr=output) for words in commands]
    while _get("/health") is None:
        if any(service.poll() is not None for service in services):
            sys.exit(f"Tercet did not start:\n{log.read_text()}")
        time.sleep(0.2)


def _requests(log: Path) -> list[dict[str, Any]]:
    """All that have ended so far, once none is in progress."""
    while json.loads(_get("/load") or "")["server_load"]:
        time.sleep(0.05)
    return [json.loads(line) for line in log.read_text().splitlines() if '"outcome"' in line]


def _run(args: argparse.Namespace, flags: list[str], folder: Path) -> Iterator[dict[str, Any]]:
    script, log, home, work = (folder / name for name in ("script.json", "tercet.log", "home", "work"))
    _start(_commands(args, flags, script), log)
    for name, launch, replies in (scenarios.unscripted if args.unscripted else scenarios.scripted)(
        _URL, args.model, work
    ):
        if args.only and name not in args.only:
            continue
        if replies:
            with grpc.insecure_channel(_RENDER, [("grpc.enable_http_proxy", 0)]) as channel:
                reply_format = RenderStub(channel).Describe(DescribeRequest()).reply_format
            script.write_text(json.dumps([(cue, write_reply(reply_format, reply)) for cue, reply in replies.items()]))
        for fresh in (home, work):
            shutil.rmtree(fresh, ignore_errors=True)
            fresh.mkdir()
        (work / scenarios.FILE).write_text(scenarios.BEFORE)
        Image.new("RGB", (32, 32), "red").save(work / "logo.png")
        earlier = len(_requests(log))
        status, output = launch.run(home, work, args.timeout)
        mended = (work / scenarios.FILE).read_text() == scenarios.AFTER
        yield {"name": name, "status": status, "mended": mended, "requests": _requests(log)[earlier:], "output": output}


def _cells(result: dict[str, Any]) -> list[str]:
    served = [request for request in result["requests"] if request["prompt_tokens"]]
    shares = [request["cached_tokens"] / request["prompt_tokens"] for request in served[1:]]
    return [
        result["name"],
        "out of time" if result["status"] is None else f"exit {result['status']}",
        "yes" if result["mended"] else "no",
        str(len(served)),
        str(len(result["requests"]) - len(served)),
        f"{served[0]['prompt_tokens']:,}" if served else "",
        f"{min(shares):.1%} to {max(shares):.1%}" if shares else "",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--unscripted", action="store_true")
    parser.add_argument("--only", action="append", help="a row's name")
    parser.add_argument("--timeout", type=float, default=300, help="seconds for each run of an agent")
    parser.add_argument("--json", action="store_true", help="a line for each run, with its requests and its output")
    args, flags = parser.parse_known_args()
    if os.getpid() != 1 or "BENCH_UNSHARED" not in os.environ:
        fetch_folder(args.model, weights=args.unscripted)
        inside = os.environ | {"HF_HUB_OFFLINE": "1", "BENCH_UNSHARED": "1"}
        os.execvpe(_UNSHARE[0], [*_UNSHARE, sys.executable, *sys.argv], inside)
    with socket.socket() as any_socket:  # a new namespace's loopback is down
        fcntl.ioctl(any_socket, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    if not args.json:
        print(row(["Agent", "Ending", "File mended", "Turns", "Refused", "First prompt", "Cached later"]))
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:  # Codex does not take a home under /tmp
        for result in _run(args, flags, Path(folder)):
            print(json.dumps(result) if args.json else row(_cells(result)), flush=True)


if __name__ == "__main__":
    main()
