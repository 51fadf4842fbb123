"""Whether a child process is up yet."""

import asyncio
import contextlib
import socket
import ssl
from collections.abc import Callable
from http.client import HTTPConnection, HTTPException, HTTPSConnection


async def until(is_ready: Callable[[], bool]) -> None:
    while True:
        with contextlib.suppress(OSError, HTTPException):
            if await asyncio.to_thread(is_ready):
                return
        await asyncio.sleep(0.05)


def is_listening(host: str, port: int) -> bool:
    with contextlib.suppress(OSError), socket.create_connection((host, port), timeout=2):
        return True
    return False


def is_healthy(host: str, port: int, path: str = "/health", *, tls: bool = False) -> bool:
    """httpx would take a tenth of a second to import, before any child could start."""
    connection = HTTPConnection(host, port, timeout=2)
    if tls:  # the certificate is for the server's public name, so it cannot be verified from here
        connection = HTTPSConnection(host, port, timeout=2, context=ssl._create_unverified_context())
    with contextlib.closing(connection):
        connection.request("GET", path)
        return connection.getresponse().status == 200
