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
from tercet_worker.executor import ipc
from tercet_worker.executor.channel import FOREVER, Channel


def _serve(front: Channel) -> None:
    [((options, log_level, log_format), seat)] = front.receive(FOREVER)
    logs.configure(f"rank {seat.rank}" if seat.rank else "worker", log_level, log_format)
    if seat.rank and log_level.lower() == "info":
        logging.disable(logging.INFO)  # rank 0 says the same
    # These import torch, which takes long enough for a signal to arrive.
    with lifecycle.importing():
        from tercet_worker.distributed import process_group
        from tercet_worker.executor import lockstep
        from tercet_worker.executor.guides import GuideMaker
        from tercet_worker.executor.intake import Intake
        from tercet_worker.loading.loader import load

    engine, weights_fingerprint, numerics_fingerprint, adaptable = load(options, process_group.join(options, seat))
    intake = Intake(
        engine, GuideMaker(None if options.model.pooling else options.model.tokenizer_folder, engine.model.vocab_size)
    )
    engine.warm_up()
    gc.collect()
    gc.freeze()  # torch's and Numba's millions of objects would make each full collection stall a step
    vision = getattr(engine.model, "vision", None)
    front.send(
        ipc.Ready(
            config=engine.scheduler.config,
            hidden_size=engine.model.hidden_size,
            weights_fingerprint=weights_fingerprint,
            numerics_fingerprint=numerics_fingerprint,
            adaptable=adaptable,
            tile_size=vision.tile_size if vision else 0,
            rows_per_tile=vision.rows_per_tile if vision else 0,
        )
    )

    links = [Channel(descriptor) for descriptor in seat.links]
    if seat.rank:
        lockstep.follow(engine, intake, *links)
    else:
        lockstep.lead(engine, intake, front, links)


def _die_with_parent() -> None:
    """Standard input closes when the gRPC process dies, at which time the main thread may be deep in a collective."""
    with contextlib.suppress(OSError):
        os.read(0, 1)
    os._exit(1)


def _main(front: Channel) -> None:
    # A terminal and systemd signal every process, and when to stop is for the gRPC process to decide.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    lifeline = threading.Thread(target=_die_with_parent, daemon=True)
    lifeline.start()
    try:
        _serve(front)
    except BaseException as error:
        with contextlib.suppress(ConnectionError):
            front.send(error if isinstance(error, StartupError) else ipc.Crash(traceback.format_exc()))
        lifeline.join()  # leaving now would fail the other ranks too, and their reasons could arrive before this one


if __name__ == "__main__":
    _main(Channel(int(sys.argv[1])))
