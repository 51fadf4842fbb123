"""One rank's own process, so that it never waits for gRPC's GIL. It ends when the gRPC process kills it, or dies."""

import contextlib
import gc
import logging
import os
import signal
import sys
import threading
import traceback

from tercet.runtime import lifecycle, logs
from tercet.runtime.errors import StartupError
from tercet_worker.distributed import binding
from tercet_worker.executor import heap, ipc
from tercet_worker.executor.channel import FOREVER, Channel


def _serve(client: Channel) -> None:
    [(init, (rank, peer_fds, rendezvous_fd, network))] = client.receive(FOREVER)
    config, log_level, log_format, memory_fd, offers_blocks = init
    logs.configure(f"rank {rank}" if rank else "worker", log_level, log_format)
    if rank % config.tensor_parallel_size and log_level.lower() == "info":
        logging.disable(logging.INFO)  # its stage's first rank says the same
    binding.bind(config, rank)
    # These import torch, which takes long enough for a signal to arrive.
    with lifecycle.importing():
        from tercet_worker.distributed import process_group
        from tercet_worker.executor.block_copies import BlockCopies
        from tercet_worker.executor.engine_core import EngineCore
        from tercet_worker.loading.loader import load, load_later_stage
        from tercet_worker.models.pipeline_stage import PipelineStage
        from tercet_worker.structured_output.guidance import GuideCompiler

    group = process_group.init(config, rank, rendezvous_fd, network)
    if not group.stage.is_first:
        with heap.reusing_freed_memory():
            follow = load_later_stage(config, group, memory_fd)
        _freeze_objects()
        client.send(ipc.StageReady())
        follow()
    with heap.reusing_freed_memory():
        engine, weights_fingerprint, numerics_fingerprint, lora_shapes, copier = load(config, group, memory_fd)
    tokenizer_folder = None if config.model.pooling else config.model.tokenizer_folder
    ping_stages = engine.model.ping if isinstance(engine.model, PipelineStage) else None
    compiler = GuideCompiler(tokenizer_folder, engine.model.vocab_size)
    core = EngineCore(engine, compiler, BlockCopies(engine, copier, client), ping_stages)
    engine.warm_up()
    if offers_blocks and not rank:
        engine.scheduler.kv_cache_manager.offers = []
    _freeze_objects()
    media = getattr(engine.model, "media", None)
    client.send(
        ipc.EngineReady(
            config=engine.scheduler.config,
            hidden_size=engine.model.hidden_size,
            weights_fingerprint=weights_fingerprint,
            numerics_fingerprint=numerics_fingerprint,
            lora_shapes=lora_shapes,
            media_kinds=tuple(media.encoders) if media else (),
            block_layout=copier.layout if copier else None,
        )
    )

    peers = [Channel(fd) for fd in peer_fds]
    if rank:
        core.run_follower(*peers)
    else:
        core.run_driver(client, peers)


def _freeze_objects() -> None:
    """torch's and Numba's millions would make each full collection stall a step."""
    gc.collect()
    gc.freeze()


def _die_with_parent() -> None:
    """Standard input closes when the gRPC process dies, at which time the main thread may be deep in a collective."""
    with contextlib.suppress(OSError):
        os.read(0, 1)
    os._exit(1)


def _main(client: Channel) -> None:
    # A terminal and systemd signal every process, and when to stop is for the gRPC process to decide.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    parent_monitor = threading.Thread(target=_die_with_parent, daemon=True)
    parent_monitor.start()
    try:
        _serve(client)
    except BaseException as error:
        with contextlib.suppress(ConnectionError):
            client.send(error if isinstance(error, StartupError) else ipc.EngineCrash(traceback.format_exc()))
        # Leaving now would fail the other ranks too, and their reasons could arrive before this one.
        parent_monitor.join()


if __name__ == "__main__":
    _main(Channel(int(sys.argv[1])))
