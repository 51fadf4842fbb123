"""Puts a worker's tiers and transfers together, from its settings."""

import importlib.util
import logging
import sys
from collections.abc import Callable, Container

from tercet.model.config import ModelConfig
from tercet.runtime import lifecycle, resources
from tercet.runtime.errors import StartupError
from tercet.runtime.resources import memory_file
from tercet.runtime.settings import WorkerServerSettings
from tercet.runtime.transport.channels import ChannelFactory
from tercet_worker.executor import ipc
from tercet_worker.executor.engine_client import EngineClient
from tercet_worker.kv_transfer.block_format import BlockFormat
from tercet_worker.kv_transfer.folder import BlockFolder
from tercet_worker.kv_transfer.host_memory import HostMemory
from tercet_worker.kv_transfer.loader import BlockLoader
from tercet_worker.kv_transfer.nixl_link import NixlLink
from tercet_worker.kv_transfer.peer_client import PeerClient
from tercet_worker.kv_transfer.peer_service import PeerService
from tercet_worker.kv_transfer.tiers import Tiers

_log = logging.getLogger(__name__)
_STAGED_WINDOWS = 8
"""Blocks go to and from the tiers, and to and from other workers. The rest is for batches that were given up while a
thread or the engine had them."""


def open_memory(settings: WorkerServerSettings, model: ModelConfig) -> int | None:
    """The descriptor of the memory through which blocks will pass, if any will. Mistakes show here, before loading."""
    flags = settings.block_copy_flags
    if flags and model.pooling:
        raise StartupError(f"{flags[0]} is for models that generate; drop it.")
    if _tier_bytes(settings) >= resources.memory_bytes():
        raise StartupError(f"--kv-offloading-size is in GiB, and this machine has {resources.memory_bytes() >> 30}.")
    if settings.role == "decode" and not _can_dial(settings):
        raise StartupError("With --grpc-certfile, --role decode needs --grpc-ca-file to reach prefill workers.")
    if settings.kv_transfer == "nixl" and not importlib.util.find_spec("nixl"):
        raise StartupError("--kv-transfer nixl needs the package nixl; install it, or use --kv-transfer grpc.")
    if flags and sys.platform != "linux":
        raise StartupError(f"{flags[0]} needs Linux; drop it.")
    can_copy = settings.enable_prefix_caching and settings.nnodes == 1 and not model.pooling and sys.platform == "linux"
    return memory_file("blocks") if flags or (can_copy and settings.kv_transfer != "off") else None


class Connector:
    def __init__(
        self,
        settings: WorkerServerSettings,
        engine: EngineClient,
        memory_fd: int,
        cached: Container[int],
        is_stuck: Callable[[], bool],
    ) -> None:
        ready: ipc.EngineReady = engine.ready.result()
        own, folder = BlockFormat.of(ready), None
        memory = HostMemory(memory_fd, own.block_bytes, _tier_bytes(settings), _STAGED_WINDOWS * own.window_bytes)
        if settings.kv_cache_dir:
            folder = BlockFolder(settings.kv_cache_dir.expanduser(), own.in_tiers, settings.kv_cache_dir_size)
        self.tiers, self.client, self.service = Tiers(engine, own, memory, folder, cached), None, None
        if settings.kv_transfer != "off":
            self.service = PeerService(self.tiers, nixl := _open_nixl(settings, own.window_bytes), is_stuck)
            if _can_dial(settings):
                channels = ChannelFactory(settings.grpc_token, settings.grpc_ca_file, settings.grpc_server_name)
                self.client = PeerClient(channels, own.between_workers, nixl)
        self.loader = BlockLoader(engine, ready, self.tiers, self.client)

    def observe(self, step: ipc.EngineOutput) -> None:
        self.loader.costs.observe_step(step.num_rows, step.step_s)
        if step.offers:
            self.tiers.offer(step.offers)
        if step.loads or step.dropped_loads:
            self.loader.update(step.loads, step.dropped_loads)


def _tier_bytes(settings: WorkerServerSettings) -> int:
    return int(settings.kv_offloading_size * 2**30)


def _can_dial(settings: WorkerServerSettings) -> bool:
    """A fleet's workers all have TLS, or none has."""
    return bool(settings.grpc_ca_file or not settings.grpc_certfile)


def _open_nixl(settings: WorkerServerSettings, window_bytes: int) -> NixlLink | None:
    """It has no TLS, so it is not the default beside it."""
    is_usual = settings.kv_transfer == "auto" and settings.role != "both" and not settings.grpc_certfile
    if not (settings.kv_transfer == "nixl" or (is_usual and importlib.util.find_spec("nixl"))):
        return None
    try:
        link = NixlLink(window_bytes, loopback_only=lifecycle.is_loopback(settings.host))
    except Exception as error:  # its own have no common base
        if not is_usual:
            raise StartupError(f"Cannot start NIXL ({error!r}); use --kv-transfer grpc.") from None
        _log.warning("Cannot start NIXL (%r), so blocks pass over gRPC", error)
        return None
    _log.info("Blocks pass through NIXL, whose ports take no token; keep them to the workers' network")
    return link
