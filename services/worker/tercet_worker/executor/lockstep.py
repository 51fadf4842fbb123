"""The engine loop. Every rank runs a whole engine, and they stay equal because all get rank 0's input at each step.

That input goes over sockets rather than a collective, so an idle rank sleeps in the kernel, with no timeout.
"""

from typing import NoReturn

from tercet.model.block_hashes import short_hash
from tercet_worker.engine.engine import Engine
from tercet_worker.engine.messages import RequestOutput
from tercet_worker.executor import ipc
from tercet_worker.executor.channel import FOREVER, Channel
from tercet_worker.executor.intake import Intake

_COMPILING_POLL_S = 0.001
_IDLE_REPORT_S = 0.5
"""An idle engine speaks this often, so that silence always means that it is stuck."""


def lead(engine: Engine, intake: Intake, front: Channel, followers: list[Channel]) -> NoReturn:
    """Rank 0. `front` is the gRPC process."""
    updates: list[RequestOutput] = []
    while True:
        wait_s = 0 if not engine.idle else _COMPILING_POLL_S if intake.compiling else _IDLE_REPORT_S
        intake.take(orders := front.receive(wait_s))
        intake.release(verdicts := intake.verdicts())
        if followers:
            roll_call = wait_s == _IDLE_REPORT_S and not orders
            _share(ipc.Turn(orders, verdicts, _checksum(updates), roll_call), followers)
        updates = engine.step()
        added, removed = engine.scheduler.kv_cache_manager.block_pool.take_events()
        front.send(ipc.Step(updates, engine.scheduler.stats, [*map(short_hash, added)], [*map(short_hash, removed)]))


def follow(engine: Engine, intake: Intake, leader: Channel) -> NoReturn:
    updates: list[RequestOutput] = []
    while True:
        for turn in leader.receive(FOREVER):
            if turn.roll_call:
                leader.send(None)
            if turn.last_checksum != _checksum(updates):
                raise RuntimeError("This rank's tokens differ from rank 0's.")
            intake.take(turn.orders)
            intake.release(turn.verdicts)
            updates = engine.step()


def _share(turn: ipc.Turn, followers: list[Channel]) -> None:
    packed = ipc.pack(turn)
    for follower in followers:
        follower.send_packed(packed)
        if turn.roll_call:
            follower.receive(FOREVER)


def _checksum(updates: list[RequestOutput]) -> int:
    # Only integers hash alike in every process.
    return hash(tuple((update.id, update.finish_reason is None, *update.token_ids) for update in updates))
