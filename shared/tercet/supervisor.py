"""`tercet serve`: runs the three services as child processes on loopback, and leaves none behind."""

import asyncio
import contextlib
import http.client
import json
import logging
import os
import shlex
import signal
import socket
import ssl
import sys
import time
from typing import Any

from tercet import flags, lifecycle, resources
from tercet.errors import StartupError
from tercet.model_files import ModelFiles
from tercet.rpc import host_port
from tercet.settings import HttpSettings, RenderSettings, ServeSettings, ServiceSettings, WorkerSettings

_log = logging.getLogger(__name__)
_LOOPBACK = "127.0.0.1"
_EXIT_GRACE_S = 3
_MAX_RESTART_DELAY_S = 30


class _Child:
    def __init__(self, command: str, values: dict[str, Any]) -> None:
        self._command = command
        # The files are on disk by now, and staying offline keeps a restarted child on the others' revision.
        self.environment = os.environ | flags.to_environment(values) | {lifecycle.LIFELINE: "1", "HF_HUB_OFFLINE": "1"}
        self._process: asyncio.subprocess.Process | None = None

    async def supervise(self, ready: asyncio.Event) -> None:
        """Run the child, again and again once the server has been ready. Before that, an exit is a failed start."""
        delay_s = 0.0
        while True:
            started = time.monotonic()
            # In a session of its own, a child does not see the terminal's Ctrl-C, and is stopped in its turn.
            self._process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", "tercet", self._command),
                stdin=asyncio.subprocess.PIPE,
                env=self.environment,
                start_new_session=True,
            )
            status = await self._process.wait()
            self._kill_group()
            if not ready.is_set():
                raise StartupError(f"The {self._command} did not start (exit status {status}); its reason is above.")
            crash_loop = time.monotonic() - started < _MAX_RESTART_DELAY_S
            delay_s = min(2 * delay_s + 0.5, _MAX_RESTART_DELAY_S) if crash_loop else 0.0
            _log.warning("The %s exited with status %d; starting it again", self._command, status)
            await asyncio.sleep(delay_s)

    async def stop(self, signal_number: int) -> None:
        if self._process is not None:
            with contextlib.suppress(ProcessLookupError):
                self._process.send_signal(signal_number)
            await self._process.wait()

    async def kill(self) -> None:
        if self._process is not None:
            self._kill_group()
            await self._process.wait()

    def _kill_group(self) -> None:
        """The child and whatever it started."""
        if self._process is not None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)


def run(settings: ServeSettings) -> None:
    with contextlib.ExitStack() as taken:
        # All held at once so that they differ. The gateway's is tried now, before a long download rather than after.
        wanted = [(settings.host, settings.port)] + [(_LOOPBACK, 0)] * (1 + settings.num_workers)
        _, *ports = (taken.enter_context(lifecycle.listen(*address)).getsockname()[1] for address in wanted)
        _log.info("Fetching %s", settings.model)
        ModelFiles.fetch(settings, weights=settings.load_format != "dummy")
    asyncio.run(_serve(settings, ports[0], ports[1:]))


async def _serve(settings: ServeSettings, render_port: int, worker_ports: list[int]) -> None:
    def child(command: str, kind: type[ServiceSettings], **own: Any) -> _Child:
        return _Child(command, settings.model_dump(mode="json", include=set(kind.model_fields)) | own)

    workers = []
    for port, (share, environment) in zip(worker_ports, divide_machine(settings), strict=True):
        workers.append(child("worker", WorkerSettings, host=_LOOPBACK, port=port, **share))
        workers[-1].environment |= environment
    render = child("render", RenderSettings, host=_LOOPBACK, port=render_port)
    addresses = [host_port(_LOOPBACK, port) for port in (render_port, *worker_ports)]
    gateway = child("gateway", HttpSettings, render=addresses[:1], workers=addresses[1:])
    children = [*workers, render, gateway]

    shutdown, ready = lifecycle.Shutdown(), asyncio.Event()

    async def announce() -> None:
        started = time.monotonic()
        while not await asyncio.to_thread(_is_ready, settings, worker_ports):  # noqa: ASYNC110 (it is another process)
            await asyncio.sleep(0.1)
        ready.set()
        print(_greeting(settings, time.monotonic() - started), flush=True)
        await shutdown.requested.wait()

    try:
        await lifecycle.first_of(shutdown.requested.wait(), announce(), *(child.supervise(ready) for child in children))
        if not shutdown.urgent.is_set():
            await shutdown.drain(gateway.stop(signal.SIGTERM), settings.shutdown_timeout + _EXIT_GRACE_S)
    finally:
        stopping = asyncio.gather(*(child.stop(signal.SIGINT) for child in children))
        await lifecycle.first_of(stopping, asyncio.sleep(_EXIT_GRACE_S))
        await asyncio.gather(*(child.kill() for child in children))


def divide_machine(settings: ServeSettings) -> list[tuple[dict[str, Any], dict[str, str]]]:
    """Each worker's settings and variables. Workers get GPUs of their own, and share memory only where they must."""
    count, ranks = settings.num_workers, settings.tensor_parallel_size
    gpus = resources.gpus() if count > 1 and settings.kernels != "cpu" else []
    groups = [",".join(gpus[first : first + ranks]) for first in range(0, len(gpus) - ranks + 1, ranks)] or [""]
    places = [groups[number % len(groups)] for number in range(count)]
    threads = settings.num_threads or max(1, resources.cores() // count)
    return [
        (
            {"num_threads": threads, "gpu_memory_utilization": settings.gpu_memory_utilization / places.count(place)},
            {"CUDA_VISIBLE_DEVICES": place} if place else {},
        )
        for place in places
    ]


def _reachable_host(settings: ServeSettings) -> str:
    return {"0.0.0.0": _LOOPBACK, "": _LOOPBACK, "::": "::1"}.get(settings.host, settings.host)


def _is_ready(settings: ServeSettings, worker_ports: list[int]) -> bool:
    host = _reachable_host(settings)
    connection = http.client.HTTPConnection(host, settings.port, timeout=2)
    if settings.ssl_certfile:
        unverified = ssl.create_default_context()  # the certificate is for the server's public name
        unverified.check_hostname, unverified.verify_mode = False, ssl.CERT_NONE
        connection = http.client.HTTPSConnection(host, settings.port, timeout=2, context=unverified)
    try:
        with contextlib.closing(connection):
            connection.request("GET", "/health")
            if connection.getresponse().status != 200:
                return False
        for port in worker_ports:  # one worker makes the gateway healthy; each listens once it is warm
            socket.create_connection((_LOOPBACK, port), timeout=2).close()
    except (OSError, http.client.HTTPException):
        return False
    return True


def _greeting(settings: ServeSettings, elapsed_s: float) -> str:
    url = f"{'https' if settings.ssl_certfile else 'http'}://{host_port(_reachable_host(settings), settings.port)}/v1"
    body = json.dumps(
        {"messages": [{"role": "user", "content": "Why is the sky blue?"}], "temperature": 0, "max_tokens": 100}
    )
    key = ' -H "Authorization: Bearer $API_KEY"' if settings.api_key else ""
    return (
        f"\nTercet is serving {settings.names[0]} at {url} (ready in {elapsed_s:.1f} s). Try:\n\n"
        f"  curl {url}/chat/completions -H 'Content-Type: application/json'{key} -d {shlex.quote(body)}\n\n"
        "Ctrl-C stops it.\n"
    )
