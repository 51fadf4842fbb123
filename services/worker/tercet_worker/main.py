"""`tercet worker`"""

import asyncio
import logging
import secrets
import sys
from dataclasses import fields, replace

import prometheus_client
import uvloop

from tercet.model.card import model_card
from tercet.model.config import ModelConfig
from tercet.model.fetch import fetch_draft, fetch_weights, hub_commit
from tercet.runtime import lifecycle, tracing
from tercet.runtime.engine_args import EngineArgs
from tercet.runtime.redis_store import RedisStore
from tercet.runtime.settings import WorkerServerSettings
from tercet.runtime.transport import servers
from tercet.runtime.transport.health import Health
from tercet.v1.worker_pb2 import Role, WorkerInfo
from tercet.v1.worker_pb2_grpc import add_WorkerServicer_to_server
from tercet_worker.config import EngineConfig
from tercet_worker.distributed import placement
from tercet_worker.executor import ipc, node_links, nodes
from tercet_worker.executor.engine_client import EngineClient
from tercet_worker.executor.nodes import Nodes
from tercet_worker.kv_transfer.connector import open_memory

_log = logging.getLogger(__name__)
_LEADER_GRACE_S = 5


def run(settings: WorkerServerSettings) -> None:
    store, health = RedisStore(settings) if settings.redis_url else None, Health()
    if settings.http_port:
        health.serve_http(settings.host, settings.http_port)
    if not settings.node_rank:
        servers.check(settings)
    config = placement.place(settings, engine_config(settings, fetch_weights(settings)))
    arguments = settings, config, nodes.join(settings, config), health
    if failure := uvloop.run(_follow(*arguments) if settings.node_rank else _serve(*arguments, store)):
        _log.error(failure)
        sys.exit(1)


async def _serve(
    settings: WorkerServerSettings, config: EngineConfig, joined: Nodes, health: Health, store: RedisStore | None
) -> str | None:
    """Returns what went wrong, unless it was asked to stop. The gRPC port opens only once the engine is warm."""
    shutdown, model = lifecycle.Shutdown(settings), config.model
    memory_fd, has_tiers = open_memory(settings, model), bool(settings.kv_offloading_size or settings.kv_cache_dir)
    init = ipc.EngineInit(config, settings.log_level, settings.log_format, memory_fd, has_tiers)
    async with EngineClient.spawn(init, joined) as engine, node_links.keep(joined, settings, engine, health, shutdown):
        tracing.configure("worker", settings.otlp_traces_endpoint)  # its threads and channel must not meet a fork
        with lifecycle.importing():  # only now, since the engine takes longest to start
            from tercet_worker.lora.base_weights import BaseWeights
            from tercet_worker.server import metrics
            from tercet_worker.server.lora_registry import LoraRegistry
            from tercet_worker.server.service import WorkerService
        adapters = await asyncio.to_thread(LoraRegistry, settings)  # it may download
        if settings.enable_prompt_embeds:
            from tercet_worker.server import embeds  # the one reason for this process to load torch
        await lifecycle.first_of(engine.ready, shutdown.requested.wait())
        if shutdown.requested.is_set():
            return None
        info = _describe(model, ready := engine.ready.result(), updates_adapters=adapters.updatable)
        has_base = ready.lora_shapes and settings.load_format != "dummy"
        await adapters.start(engine, ready.lora_shapes, BaseWeights.of(model) if has_base else BaseWeights())
        info.role = Role.Value(f"ROLE_{'UNSPECIFIED' if settings.role == 'both' else settings.role.upper()}")
        read_embeds = embeds.read if settings.enable_prompt_embeds else None
        service = WorkerService(engine, info, settings, adapters, read_embeds, memory_fd)
        prometheus_client.REGISTRY.register(metrics.WorkerCollector(service))
        health.progressing = lambda: not (service.stuck or engine.dead.is_set())
        server = servers.new_server(settings)
        add_WorkerServicer_to_server(service, server)
        await health.start(server)
        _log.info("Worker for %s is on %s", info.model.names[0], lifecycle.host_port(settings.host, settings.port))

        async def until_drained() -> None:
            await shutdown.requested.wait()
            health.draining = True
            await shutdown.drain(service.drain(), settings.shutdown_timeout)

        tasks = [service.handle_outputs(), service.watchdog(), adapters.watch_manifest(), health.run()]
        if service.connector:
            tasks.append(service.connector.tiers.run())
        if store:
            tasks.append(metrics.report_to_redis(service, store))
        if not settings.disable_log_stats:
            tasks.append(metrics.log_stats(service))
        try:
            await lifecycle.first_of(until_drained(), engine.dead.wait(), *tasks)
        finally:
            await server.stop(None)
        if engine.dead.is_set():
            return "The engine process died." if settings.nnodes == 1 else "The worker has failed."
        return None if shutdown.requested.is_set() else "The engine is stuck."


async def _follow(settings: WorkerServerSettings, config: EngineConfig, joined: Nodes, health: Health) -> str | None:
    """A node after the first has no gRPC port. Asked to stop, it asks node 0, and serves until that has drained."""
    shutdown, init = lifecycle.Shutdown(settings), ipc.EngineInit(config, settings.log_level, settings.log_format)
    async with EngineClient.spawn(init, joined) as engine, node_links.keep(joined, settings, engine, health, shutdown):
        await lifecycle.first_of(engine.ready, shutdown.requested.wait())
        if shutdown.requested.is_set():
            return None
        _log.info("Node %d of %d is ready", settings.node_rank, settings.nnodes)

        async def until_drained() -> None:
            await shutdown.requested.wait()
            await shutdown.drain(asyncio.Future(), settings.shutdown_timeout + _LEADER_GRACE_S)

        await lifecycle.first_of(until_drained(), engine.dead.wait(), health.run())
        return "The worker has failed." if engine.dead.is_set() and not shutdown.requested.is_set() else None


def engine_config(settings: WorkerServerSettings, model: ModelConfig) -> EngineConfig:
    flags = {flag.name: getattr(settings, flag.name) for flag in fields(EngineArgs)}
    flags["enable_lora"] = bool(settings.enable_lora or settings.lora_modules or settings.lora_dir)
    flags["tensor_parallel_size"] = settings.tensor_parallel_size or 1
    return EngineConfig(model, *fetch_draft(settings), **flags)


def _describe(model: ModelConfig, ready: ipc.EngineReady, *, updates_adapters: bool) -> WorkerInfo:
    config = ready.config
    return WorkerInfo(
        id=secrets.token_hex(8),
        model=model_card(replace(model, max_model_len=config.context_len)),
        revision=hub_commit(model.folder) or "",
        weights_fingerprint=ready.weights_fingerprint,
        numerics_fingerprint=ready.numerics_fingerprint,
        max_num_seqs=config.max_num_seqs,
        updates_adapters=updates_adapters,
        max_num_batched_tokens=config.max_num_batched_tokens,
        block_size=config.block_size,
        num_blocks=config.num_blocks,
        cache_spans=config.cache_plan.spans,
        prefix_caching=config.prefix_caching,
        by_priority=config.by_priority,
        short_rotary_len=config.short_rotary_len,
        max_loras=config.max_loras,
    )
