"""`tercet worker`"""

import dataclasses
import logging
import secrets
import sys

import prometheus_client
import uvloop

from tercet.model import checkpoint
from tercet.model.model_files import ModelFiles, fetch_draft
from tercet.runtime import lifecycle, rpc, tracing, transport
from tercet.runtime.health import Health
from tercet.runtime.redis_store import Store
from tercet.runtime.settings import WorkerServerSettings
from tercet.v1.worker_pb2 import WorkerInfo
from tercet.v1.worker_pb2_grpc import add_WorkerServicer_to_server
from tercet_worker.config import EngineConfig
from tercet_worker.executor import ipc
from tercet_worker.executor.engine_client import EngineClient
from tercet_worker.lora.library import Library
from tercet_worker.server import reports
from tercet_worker.server.service import WorkerService

_log = logging.getLogger(__name__)


def run(settings: WorkerServerSettings) -> None:
    store, health = Store(settings) if settings.redis_url else None, Health()
    if settings.http_port:
        health.serve_http(settings.host, settings.http_port)
    transport.check(settings)
    files = ModelFiles.fetch(settings, weights=settings.load_format != "dummy")
    if failure := uvloop.run(_serve(settings, files, health, store)):
        _log.error(failure)
        sys.exit(1)


async def _serve(settings: WorkerServerSettings, files: ModelFiles, health: Health, store: Store | None) -> str | None:
    """Returns what went wrong, unless it was asked to stop. The gRPC port opens only once the engine is warm."""
    shutdown = lifecycle.Shutdown(settings)
    flags = settings.model_dump(include={field.name for field in dataclasses.fields(EngineConfig)})
    flags |= {"enable_lora": bool(settings.enable_lora or settings.lora_modules or settings.lora_dir)}
    speculation, draft = fetch_draft(settings)
    options = EngineConfig(files.folder, files.config, files.pooling, speculation, draft, **flags)
    setup = ipc.Setup(options, files.tokenizer_folder, settings.log_level, settings.log_format)
    adapters = Library(settings)
    async with EngineClient.spawn(setup) as engine:
        tracing.configure("worker", settings.otlp_traces_endpoint)  # its threads and channel must not meet a fork
        if settings.enable_prompt_embeds:
            from tercet_worker.server import embeds  # the one reason for this process to load torch
        await lifecycle.first_of(engine.ready, shutdown.requested.wait())
        if shutdown.requested.is_set():
            return None
        info = _describe(files, ready := engine.ready.result(), adapters)
        has_base = ready.adaptable and settings.load_format != "dummy"
        await adapters.start(
            engine.send, ready.adaptable, checkpoint.weight_files(files.folder, files.config) if has_base else ()
        )
        service = WorkerService(
            engine, info, settings, adapters, embeds.read if settings.enable_prompt_embeds else None
        )
        prometheus_client.REGISTRY.register(reports.Metrics(service))
        health.progressing = lambda: not (service.stuck or engine.gone.is_set())
        server = transport.new_server(settings)
        add_WorkerServicer_to_server(service, server)
        await health.start(server)
        _log.info("Worker for %s is on %s", info.model.names[0], rpc.host_port(settings.host, settings.port))

        async def until_drained() -> None:
            await shutdown.requested.wait()
            health.draining = True
            await shutdown.drain(service.drain(), settings.shutdown_timeout)

        chores = [health.run(), service.watch(), adapters.follow()]
        if store:
            chores.append(reports.report_to_redis(service, store))
        if not settings.disable_log_stats:
            chores.append(reports.log_stats(service))
        try:
            await lifecycle.first_of(until_drained(), engine.gone.wait(), *chores)
        finally:
            await server.stop(None)
        if engine.gone.is_set():
            return "The engine process died."
        return None if shutdown.requested.is_set() else "The engine is stuck."


def _describe(files: ModelFiles, ready: ipc.Ready, adapters: Library) -> WorkerInfo:
    config = ready.config
    info = WorkerInfo(
        id=secrets.token_hex(8),
        model=files.card,
        weights_fingerprint=ready.weights_fingerprint,
        numerics_fingerprint=ready.numerics_fingerprint,
        max_num_seqs=config.max_num_seqs,
        updates_adapters=adapters.updatable,
        max_num_batched_tokens=config.max_num_batched_tokens,
        block_size=config.block_size,
        num_blocks=config.num_blocks,
        prefix_caching=config.prefix_caching,
        by_priority=config.by_priority,
        short_rotary_len=config.short_rotary_len,
        max_loras=config.max_adapters,
        rows_per_tile=ready.rows_per_tile,
    )
    info.model.context_len = config.context_len
    return info
