"""Starts the services for the models of the command line, and says when they are ready."""

import asyncio
import contextlib
import json
import logging
import os
import secrets
import shlex
import sys
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from urllib.parse import urlencode

from tercet.cli.serve import control, services
from tercet.cli.serve.per_model import settings_per_model
from tercet.cli.serve.probes import is_healthy, is_listening, until
from tercet.cli.serve.services import LOOPBACK, ModelServices
from tercet.cli.serve.supervisor import ChildProcess, Supervisor
from tercet.cli.serve.updates import ModelUpdates
from tercet.cli.terminal import DEFAULT_URL
from tercet.model.config import ModelConfig
from tercet.runtime import lifecycle, resources
from tercet.runtime.lifecycle import host_port
from tercet.runtime.settings import ServeSettings, WorkerSettings

_log = logging.getLogger(__name__)
_QUESTION = "Why is the sky blue?"


def run(settings: ServeSettings, job: Callable[[], Awaitable[None]] | None = None) -> None:
    """With a `job`, the server announces nothing, keeps no usage, and stops when that is done."""
    if settings.node_rank:
        _run_headless(settings)
        return
    token = settings.grpc_token or secrets.token_urlsafe()  # which only the children know
    settings = settings.model_copy(update={"usage_file": "off" if job else _usage_file(settings), "grpc_token": token})
    per_model = settings_per_model(settings)
    with contextlib.ExitStack() as taken:
        # All held at once so that they differ. The gateway's is tried now, before a long download rather than after.
        addresses = [(settings.host, settings.port)] + [(LOOPBACK, 0)] * sum(map(services.num_ports, per_model))
        _, *ports = (taken.enter_context(lifecycle.listen(*address)).getsockname()[1] for address in addresses)
        listener = lifecycle.listen(LOOPBACK, 0) if settings.allow_model_updates else None
        models = [services.fetch(one, len(per_model)) for one in per_model]
    planned = services.plan(per_model, models, iter(ports))
    supervisor = Supervisor(services.gateway(settings, planned, listener.getsockname()[1] if listener else None))
    if resources.cores() <= 2:  # a worker takes longer to start than the other two in turn, so leave it a core
        for one in planned:
            one.render.wait_for_turn = lambda: until(lambda: is_listening(_local_host(settings), settings.port))

    async def until_ready() -> None:
        started = time.monotonic()
        await until(lambda: _is_ready(settings, planned))
        if not job:
            print(_banner(local_url(settings), settings, models, time.monotonic() - started), flush=True)

    async def serve() -> None:
        async with contextlib.AsyncExitStack() as stack:
            started = asyncio.Event()
            if listener:
                updates = ModelUpdates(settings, supervisor, planned)
                await stack.enter_async_context(control.serving(listener, token, updates, started))
            backends = [child for one in planned for child in one.children]
            await supervisor.start([*backends, supervisor.front], until_ready)
            started.set()
            await (job or asyncio.Future[None])()

    asyncio.run(supervisor.run(settings, serve))


def _usage_file(settings: ServeSettings) -> str | None:
    """By default one for each port, so that servers side by side keep their tenants apart."""
    if settings.usage_file or settings.redis_url:
        return settings.usage_file
    state = os.environ.get("XDG_STATE_HOME", "")
    folder = Path(state if os.path.isabs(state) else os.path.expanduser("~/.local/state"), "tercet")
    path = folder / f"usage-{settings.port}.sqlite3"
    with contextlib.suppress(OSError):
        if folder.is_absolute():
            folder.mkdir(0o700, parents=True, exist_ok=True)
            if os.access(folder, os.W_OK) or path.exists():
                return str(path)
    _log.warning("Cannot write to %s, so usage and budgets start afresh at a restart; give --usage-file", folder)
    return "off"


def _run_headless(settings: ServeSettings) -> None:
    """A node after the first runs a worker and nothing else."""
    port = lifecycle.free_port()
    values = settings.model_dump(mode="json", include=set(WorkerSettings.model_fields))
    worker = ChildProcess("worker", values | {"host": LOOPBACK, "port": port, "http_port": port}, {})
    supervisor = Supervisor(worker)

    async def serve() -> None:
        await supervisor.start([worker], lambda: until(lambda: is_healthy(LOOPBACK, port)))
        await asyncio.Future()

    asyncio.run(supervisor.run(settings, serve))


def local_url(settings: ServeSettings) -> str:
    return f"{'https' if settings.ssl_certfile else 'http'}://{host_port(_local_host(settings), settings.port)}"


def _local_host(settings: ServeSettings) -> str:
    return {"0.0.0.0": LOOPBACK, "::": "::1"}.get(settings.host, settings.host)


def _is_ready(settings: ServeSettings, planned: list[ModelServices]) -> bool:
    if not all(one.are_warm() for one in planned):  # one worker would make a model healthy
        return False
    paths = (f"/health?{urlencode({'model': one.model.served_names[0]})}" for one in planned)
    host, tls = _local_host(settings), bool(settings.ssl_certfile)
    return all(is_healthy(host, settings.port, path, tls=tls) for path in paths)


def _banner(url: str, settings: ServeSettings, models: list[ModelConfig], elapsed_s: float) -> str:
    names = ", ".join(model.served_names[0] for model in models)
    needs_key = bool(settings.api_key or settings.tenants_file)
    chat = {"messages": [{"role": "user", "content": _QUESTION}], "temperature": 0, "max_tokens": 100}
    route, body = ("/pooling", {"input": _QUESTION}) if models[0].pooling else ("/v1/chat/completions", chat)
    headers = "-H 'Content-Type: application/json'" + (' -H "Authorization: Bearer $API_KEY"' if needs_key else "")
    commands = [f"curl {url}{route} {headers} -d {shlex.quote(json.dumps(body))}"]
    if not all(model.pooling for model in models):
        words = [*_program(), "chat", *(() if url == DEFAULT_URL else ("--url", url))]
        commands.append(shlex.join(words) + (' --api-key "$API_KEY"' if needs_key else ""))
    playground = "" if settings.disable_playground else f"The playground is at {url}/\n"
    return (
        f"\nTercet is serving {names} at {url}/v1 (ready in {elapsed_s:.1f} s). Try:\n\n"
        + "".join(f"  {command}\n\n" for command in commands)
        + f"{playground}Ctrl-C stops it.\n"
    )


def _program() -> list[str]:
    """By its whole path, since another terminal is unlikely to have this environment on its PATH."""
    script = Path(sys.argv[0])
    return [str(script.absolute())] if script.name == "tercet" else [sys.executable, "-m", "tercet"]
