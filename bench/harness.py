"""What the scripts beside it share: a server to measure, requests to it, and the rows of a table."""

import contextlib
import json
import signal
import socket
import subprocess
import sys
import urllib.request
from collections.abc import Iterator
from http.client import HTTPResponse
from typing import Any


def spare_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as spare:
        return int(spare.getsockname()[1])


@contextlib.contextmanager
def serve(model: str, flags: list[str]) -> Iterator[str]:
    port = spare_port()
    own = "--port", str(port), "--log-level", "warning", "--usage-file", "off"
    command = [sys.executable, "-m", "tercet", "serve", model, *own, *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            if not any("is serving" in line for line in process.stdout or ()):
                sys.exit("Tercet did not start.")
            yield f"http://127.0.0.1:{port}"
        finally:
            process.send_signal(signal.SIGINT)


def send(url: str, body: dict[str, Any], key: str | None = None) -> HTTPResponse:
    """The reply is still to be read."""
    headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})
    reply: HTTPResponse = urllib.request.urlopen(
        urllib.request.Request(url, json.dumps(body).encode(), headers), timeout=900
    )
    return reply


def post(url: str, body: dict[str, Any]) -> bytes:
    with send(url, body) as reply:
        return reply.read()


def row(cells: list[str]) -> str:
    return "| " + " | ".join(f"{cell:>14}" for cell in cells) + " |"
