"""`tercet gateway`"""

import asyncio
import contextlib
import gc
import logging
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, cast

import uvicorn
import uvloop
from starlette.types import ASGIApp

from tercet.runtime import lifecycle, tracing
from tercet.runtime.errors import StartupError
from tercet.runtime.settings import GatewaySettings
from tercet_gateway.app import create_app
from tercet_gateway.serving.gateway import Gateway
from tercet_gateway.web.connection import Connection

_log = logging.getLogger(__name__)


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # `lifecycle.Shutdown` has them


def run(settings: GatewaySettings) -> None:
    tracing.configure("gateway", settings.otlp_traces_endpoint)
    uvloop.run(_serve(settings))


async def _serve(settings: GatewaySettings) -> None:
    shutdown, gateway = lifecycle.Shutdown(settings), Gateway(settings)
    app = create_app(gateway)
    server = _Server(_configure(app, gateway, settings.ssl_certfile, settings.ssl_keyfile))
    listener, metrics_port = lifecycle.listen(settings.host, settings.port), settings.metrics_port
    metrics_listener = lifecycle.listen(settings.host, metrics_port, "--metrics-port") if metrics_port else None
    if not (gateway.admission.tenants.requires_key or settings.allow_unauthenticated):
        _log.info("With no key, only localhost is served; behind a proxy, give --api-key or --allow-unauthenticated")
    sys.setswitchinterval(0.0005)  # how long the event loop waits, at each turn, for a thread with a large request
    gc.freeze()
    # A step's deltas are thousands of objects, all freed once written. At the default of 700, collections would run
    # in every step and promote them, which brings on full collections over every open stream.
    gc.set_threshold(20_000, 3, 3)
    _log.info("Gateway is on %s", lifecycle.host_port(settings.host, settings.port))

    async def serve_http() -> None:
        serving = asyncio.create_task(server.serve([listener]))
        await lifecycle.first_of(asyncio.shield(serving), shutdown.requested.wait())
        gateway.draining = True
        await shutdown.drain(asyncio.shield(serving), settings.shutdown_delay)
        server.should_exit = True  # closes the port, then waits for the requests in progress
        await shutdown.drain(asyncio.shield(serving), settings.shutdown_timeout)
        for connection in list(server.server_state.connections):
            connection.transport.abort()  # each request ends as it would had its client gone
        await serving

    metrics = [_Server(_configure(app, gateway)).serve([metrics_listener])] if metrics_listener else []
    await lifecycle.first_of(gateway.run(), serve_http(), *metrics)


def _configure(
    app: ASGIApp, gateway: Gateway, certificate: Path | None = None, key: Path | None = None
) -> uvicorn.Config:
    if key and not certificate:
        raise StartupError("--ssl-keyfile needs --ssl-certfile.")
    config = uvicorn.Config(
        app,
        http=cast(Any, partial(Connection, gateway)),
        ws="none",
        lifespan="off",
        root_path=gateway.settings.root_path.rstrip("/"),
        ssl_keyfile=key,
        ssl_certfile=certificate,
        backlog=65535,  # the kernel lowers it to its own limit
        log_config=None,
        access_log=False,
        server_header=False,
    )
    try:
        config.load()
    except OSError as error:
        raise StartupError(f"Cannot load --ssl-certfile and --ssl-keyfile ({error}); check both files.") from None
    return config
