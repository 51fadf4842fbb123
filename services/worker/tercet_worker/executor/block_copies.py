"""A rank's part in copying blocks out of the cache and into it, between two steps."""

import logging
from concurrent.futures import Future

from tercet_worker.engine.engine import Engine
from tercet_worker.executor import ipc
from tercet_worker.executor.channel import Channel
from tercet_worker.kv_cache.copier import BlockCopier
from tercet_worker.models.pipeline_stage import PipelineStage

_log = logging.getLogger(__name__)


class BlockCopies:
    def __init__(self, engine: Engine, copier: BlockCopier | None, client: Channel) -> None:
        self._engine, self._copier, self._client = engine, copier, client

    def run(self, copy: ipc.BlockCopy) -> None:
        assert self._copier is not None
        scheduler, model, out = self._engine.scheduler, self._engine.model, not copy.load_id
        if out:
            scheduler.settle()
        blocks = [
            scheduler.kv_cache_manager.find_block(name) if out else scheduler.loads.claim(copy.load_id, name)
            for name, _ in copy.blocks
        ]
        pairs = zip(copy.blocks, blocks, strict=True)
        moves = [(group, block, offset) for ((group, _), offset), block in pairs if block is not None]

        def answer(done: Future[None]) -> None:
            if failure := done.exception():
                _log.error("Could not copy blocks out of the cache: %r", failure)
            self._client.send(ipc.BlocksCopied(copy.id, [not failure and block is not None for block in blocks]))

        if isinstance(model, PipelineStage) and not model.copy_later_blocks(moves, out=out):
            blocks = [None] * len(blocks)
        self._copier.copy(moves, out=out).add_done_callback(answer)
