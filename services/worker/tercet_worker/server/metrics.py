"""A worker's load, reported to Redis, to Prometheus and to the log."""

import asyncio
import contextlib
import json
import logging
from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from tercet.runtime import redis_store
from tercet_worker.kv_transfer.connector import Connector
from tercet_worker.server.service import WorkerService

_log = logging.getLogger(__name__)
_REPORT_S, _REPORT_TTL_S = 0.5, 5
_LOG_S = 10
_SOURCES = "memory", "folder", "peer", "prefill"


async def report_to_redis(service: WorkerService, store: redis_store.RedisStore) -> None:
    """The report of a worker that is dead or stuck expires."""
    key, reachable = redis_store.key("load", service.info.model.names[0], service.info.id), True
    async with contextlib.aclosing(store):
        while True:
            load = service.load
            report = json.dumps(
                {field.name: getattr(load, field.name) for field in load.DESCRIPTOR.fields}, default=list
            )
            try:
                if not service.stuck:
                    await store.call(store.redis.set(key, report, ex=_REPORT_TTL_S))
                reachable = True
            except redis_store.RedisUnavailable as error:
                if reachable:
                    _log.warning("Cannot report load to Redis, and will keep trying: %s", error)
                reachable = False
            await asyncio.sleep(_REPORT_S)


class WorkerCollector(Collector):
    """None has one of vLLM's names. The gateways export those, and a query would count both."""

    def __init__(self, service: WorkerService) -> None:
        self._service = service

    def collect(self) -> Iterator[Metric]:
        service, load = self._service, self._service.load
        for name, meaning, value in (
            ("running_sequences", "Sequences in the batch", load.num_running),
            ("waiting_sequences", "Sequences that wait on this worker", load.num_waiting),
            ("kv_cache_usage", "Share of the cache that running sequences hold", load.kv_cache_usage),
            ("gateways", "Gateways with a stream to this worker", service.num_gateways),
            ("seconds_since_step", "Time since the engine last made progress", service.seconds_since_step),
            ("prompt_tokens_total", "Prompt tokens, cached or not", load.prompt_tokens),
            ("cached_tokens_total", "Prompt tokens that came from the cache", load.cached_tokens),
            ("generated_tokens_total", "Output tokens", load.generated_tokens),
            ("guessed_tokens_total", "Tokens that speculation guessed and a step checked", load.guessed_tokens),
            ("accepted_tokens_total", "Those of them that were right", load.accepted_tokens),
            ("preemptions_total", "Sequences that gave up their blocks", load.preemptions),
            ("encoded_items_total", "Media items that an encoder has run on", load.encoded_items),
        ):
            yield _one_series(name, meaning, service.info.model.names[0], value)
        if service.connector:
            yield from _of_blocks(service.connector, service.info.model.names[0])


def _of_blocks(connector: Connector, model: str) -> Iterator[Metric]:
    tiers, memory = connector.tiers, connector.tiers.memory
    for name, meaning, label, values, counts in (
        ("loaded_blocks", "Blocks that were loaded rather than computed", "source", _SOURCES, connector.loader.loaded),
        ("stored_blocks", "Blocks that were copied to a tier", "tier", _SOURCES[:2], tiers.stored),
        ("block_errors", "Reads, writes and transfers of blocks that failed", "source", _SOURCES, tiers.errors),
    ):
        by_label = CounterMetricFamily(f"tercet:worker_{name}_total", meaning, labels=["model_name", label])
        for value in values:
            by_label.add_metric([model, value], counts[value])
        yield by_label
    for name, meaning, count in (
        ("offloaded_bytes", "Of the blocks that main memory keeps", memory.kept_bytes),
        ("blocks_in_transit", "Other blocks in main memory, on their way", memory.num_held - len(memory.kept)),
        ("nixl_blocks_total", "Blocks that came through NIXL", connector.client.nixl_blocks if connector.client else 0),
    ):
        yield _one_series(name, meaning, model, count)


def _one_series(name: str, meaning: str, model: str, value: float) -> Metric:
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = kind(f"tercet:worker_{name}", meaning, labels=["model_name"])
    family.add_metric([model], value)
    return family


async def log_stats(service: WorkerService) -> None:
    while True:
        before = service.load
        await asyncio.sleep(_LOG_S)
        now = service.load
        prompt, generated = now.prompt_tokens - before.prompt_tokens, now.generated_tokens - before.generated_tokens
        if prompt or generated:
            cached_percent = 100 * (now.cached_tokens - before.cached_tokens) / max(prompt, 1)
            _log.info(
                "%.0f prompt tokens/s (%.0f%% cached), %.0f generated tokens/s, %d running, %d waiting, cache %.0f%%",
                *(prompt / _LOG_S, cached_percent, generated / _LOG_S),
                *(now.num_running, now.num_waiting, 100 * now.kv_cache_usage),
            )
