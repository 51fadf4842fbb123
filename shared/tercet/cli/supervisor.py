"""`tercet serve`: runs the three services as child processes on loopback, and leaves none behind."""

import asyncio
import contextlib
import http.client
import logging
import os
import secrets
import signal
import socket
import ssl
import sys
import time
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote

from tercet.cli import flags, lineup
from tercet.cli.greeting import greeting
from tercet.model import checkpoint
from tercet.model.config import ModelConfig
from tercet.model.fetch import fetch_draft, fetch_lora_modules, fetch_model
from tercet.runtime import lifecycle
from tercet.runtime.errors import StartupError
from tercet.runtime.settings import HttpSettings, RenderSettings, ServeSettings, ServiceSettings, WorkerSettings
from tercet.runtime.transport.rpc import host_port

_log = logging.getLogger(__name__)
_LOOPBACK = "127.0.0.1"
_EXIT_GRACE_S = 3
_MAX_RESTART_DELAY_S = 30
_OFFLINE = {"HF_HUB_OFFLINE": "1"}
"""The files are on disk before a child starts, and staying offline keeps a restarted one on the others' revision."""


class _Child:
    def __init__(self, command: str, values: dict[str, Any], environment: dict[str, str]) -> None:
        self._command, self.port = command, values["port"]
        self._name = f"{command} of {values['model']}" if "model" in values else command
        lifeline = {lifecycle.SUPERVISED: "1" if command == "gateway" else lifecycle.HOLD}
        self._environment = flags.to_environment(values) | lifeline | environment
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
                env=self._environment,
                start_new_session=True,
            )
            status = await self._process.wait()
            self._kill_group()
            if not ready.is_set():
                raise StartupError(f"The {self._name} did not start (exit status {status}); its reason is above.")
            crash_loop = time.monotonic() - started < _MAX_RESTART_DELAY_S
            delay_s = min(2 * delay_s + 0.5, _MAX_RESTART_DELAY_S) if crash_loop else 0.0
            _log.warning("The %s exited with status %d; starting it again", self._name, status)
            await asyncio.sleep(delay_s)

    def hold(self) -> None:
        """Have it serve on, even if it gets SIGTERM."""
        if self._process and self._process.stdin and not self._process.stdin.is_closing():
            self._process.stdin.write(b"\n")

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
    each = lineup.for_each_model(settings)
    with contextlib.ExitStack() as taken:
        # All held at once so that they differ. The gateway's is tried now, before a long download rather than after.
        wanted = [(settings.host, settings.port)] + [(_LOOPBACK, 0)] * sum(1 + one.num_workers for one in each)
        _, *ports = (taken.enter_context(lifecycle.listen(*address)).getsockname()[1] for address in wanted)
        files = []
        for one in each:
            with lineup.naming(one.model, among=len(each)):
                files.append(_fetch(one))
    asyncio.run(_serve(each, files, iter(ports)))


def _fetch(settings: ServeSettings) -> ModelConfig:
    _log.info("Fetching %s", settings.model)
    fetch_lora_modules(settings)
    fetch_draft(settings)
    return fetch_model(settings, weights=settings.load_format != "dummy")


def _weight_bytes(settings: ServeSettings, files: ModelConfig) -> int:
    paths = [] if settings.load_format == "dummy" else checkpoint.weight_files(files.folder, files.hf_config)
    return sum(path.stat().st_size for path in paths)


async def _serve(each: list[ServeSettings], files: list[ModelConfig], ports: Iterator[int]) -> None:
    # Only the children know the token, and nothing in the environment gives them side ports or TLS.
    private = dict.fromkeys(["http_port", "grpc_certfile", "grpc_keyfile", "grpc_ca_file", "grpc_server_name"])
    private["grpc_token"] = each[0].grpc_token or secrets.token_urlsafe()

    def values(one: ServeSettings, kind: type[ServiceSettings], **own: Any) -> dict[str, Any]:
        return one.model_dump(mode="json", include=set(kind.model_fields)) | private | own

    sizes = list(map(_weight_bytes, each, files))
    settings, shares, renders, workers = each[0], iter(lineup.divide_machine(each, sizes)), [], []
    for one, own in zip(each, files, strict=True):
        renders.append(_Child("render", values(one, RenderSettings, host=_LOOPBACK, port=next(ports)), _OFFLINE))
        for _ in range(one.num_workers):
            share, environment = next(shares)
            if not (one.allow_runtime_lora_updating and one.lora_dir):
                environment |= _OFFLINE
            elif own.folder.parent.name == "snapshots":  # it needs the hub for adapters, so it is told the commit
                share["revision"] = own.folder.name
            worker = values(one, WorkerSettings, host=_LOOPBACK, port=next(ports), **share)
            workers.append(_Child("worker", worker, environment))
    addresses = {
        flag: [host_port(_LOOPBACK, child.port) for child in group]
        for flag, group in (("render", renders), ("workers", workers))
    }
    names = [name for one in each for name in one.names]
    gateway = _Child("gateway", values(settings, HttpSettings, **addresses, expected_models=names), {})
    children = [*workers, *renders, gateway]

    shutdown, ready = lifecycle.Shutdown(settings), asyncio.Event()

    async def announce() -> None:
        started = time.monotonic()
        while not await asyncio.to_thread(_is_ready, each, workers):  # noqa: ASYNC110 (it is another process)
            await asyncio.sleep(0.1)
        ready.set()
        url = f"{'https' if settings.ssl_certfile else 'http'}://{host_port(_reachable_host(settings), settings.port)}"
        print(greeting(url, each, files, time.monotonic() - started), flush=True)
        await shutdown.requested.wait()

    try:
        await lifecycle.first_of(shutdown.requested.wait(), announce(), *(child.supervise(ready) for child in children))
        if not shutdown.urgent.is_set():
            for child in (*workers, *renders):
                child.hold()
            allowed_s = settings.shutdown_delay + settings.shutdown_timeout + _EXIT_GRACE_S
            await shutdown.drain(gateway.stop(signal.SIGTERM), allowed_s)
    finally:
        await _stop([gateway])  # first, or it would see the others go and report them lost
        await _stop([*workers, *renders])


async def _stop(children: list[_Child]) -> None:
    stopping = asyncio.gather(*(child.stop(signal.SIGINT) for child in children))
    await lifecycle.first_of(stopping, asyncio.sleep(_EXIT_GRACE_S))
    await asyncio.gather(*(child.kill() for child in children))


def _reachable_host(settings: ServeSettings) -> str:
    return {"0.0.0.0": _LOOPBACK, "::": "::1"}.get(settings.host, settings.host)


def _is_ready(each: list[ServeSettings], workers: list[_Child]) -> bool:
    host = _reachable_host(settings := each[0])
    connection = http.client.HTTPConnection(host, settings.port, timeout=2)
    if settings.ssl_certfile:
        unverified = ssl.create_default_context()  # the certificate is for the server's public name
        unverified.check_hostname, unverified.verify_mode = False, ssl.CERT_NONE
        connection = http.client.HTTPSConnection(host, settings.port, timeout=2, context=unverified)
    try:
        with contextlib.closing(connection):
            for one in each:
                connection.request("GET", f"/health?model={quote(one.names[0])}")
                with connection.getresponse() as response:
                    if response.status != 200:
                        return False
        for worker in workers:  # one of them makes a model healthy; each listens once it is warm
            socket.create_connection((_LOOPBACK, worker.port), timeout=2).close()
    except (OSError, http.client.HTTPException):
        return False
    return True
