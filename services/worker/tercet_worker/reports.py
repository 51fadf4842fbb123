"""A worker's load, told to Redis and to the log."""

import asyncio
import json
import logging

from tercet import store
from tercet_worker.service import WorkerService

_log = logging.getLogger(__name__)
_REPORT_S, _REPORT_LIFE_S = 0.5, 5
_LOG_S = 10


async def report_to_redis(service: WorkerService, url: str) -> None:
    """The report of a worker that is dead or stuck expires."""
    key, reachable = store.key("load", service.info.model.names[0], service.info.id), True
    async with store.connect(url) as redis:
        while True:
            load = service.load
            report = {field.name: getattr(load, field.name) for field in load.DESCRIPTOR.fields}
            try:
                if not service.stuck:
                    await store.call(redis.set(key, json.dumps(report), ex=_REPORT_LIFE_S))
                reachable = True
            except store.StoreDown as error:
                if reachable:
                    _log.warning("Cannot report load to Redis, and will keep trying: %s", error)
                reachable = False
            await asyncio.sleep(_REPORT_S)


async def log_stats(service: WorkerService) -> None:
    while True:
        before = service.load
        await asyncio.sleep(_LOG_S)
        now = service.load
        prompt, generated = now.prompt_tokens - before.prompt_tokens, now.generated_tokens - before.generated_tokens
        if prompt or generated:
            _log.info(
                "%.0f prompt tokens/s (%.0f%% cached), %.0f generated tokens/s, %d running, %d waiting, cache %.0f%%",
                *(
                    prompt / _LOG_S,
                    100 * (now.cached_tokens - before.cached_tokens) / max(prompt, 1),
                    generated / _LOG_S,
                ),
                *(now.num_running, now.num_waiting, 100 * now.kv_cache_usage),
            )
