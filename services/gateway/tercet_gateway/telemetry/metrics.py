"""`GET /metrics`. A gateway counts only its own requests, and its own share of each worker's sequences, so a sum over
gateways counts nothing twice."""

import asyncio
import itertools
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

import prometheus_client
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

from tercet_gateway.admission.controller import FLEET_REFUSALS, AdmissionController, RequestAdmission
from tercet_gateway.fleet.fleet import Fleet
from tercet_gateway.fleet.fleet_file import FleetFile
from tercet_gateway.fleet.model import WorkerSource
from tercet_gateway.fleet.worker_state import WorkerState
from tercet_gateway.storage.jobs import Jobs
from tercet_gateway.telemetry.engine_metrics import EngineMetrics

_MODEL, _ENGINE = ("model_name",), ("model_name", "engine")
_TOKEN_KINDS = ("input", "cached", "output")
_Labels = TypeVar("_Labels", bound=tuple[str, ...])


class _Snapshot(NamedTuple):
    families: list[Metric]

    def collect(self) -> list[Metric]:
        return self.families


class Metrics:
    def __init__(self, fleet: Fleet, admission: AdmissionController, jobs: Jobs, fleet_file: FleetFile | None) -> None:
        self.failovers: Counter[str] = Counter()  # by model
        self.resumed_sequences: Counter[str] = Counter()
        self.responses: Counter[tuple[str, str]] = Counter()  # by route and status
        self._usage: Counter[tuple[str, str, str]] = Counter()  # by tenant, model and kind of token
        self._fleet, self._admission, self._jobs, self._fleet_file = fleet, admission, jobs, fleet_file
        self._series: dict[tuple[str, str], EngineMetrics] = {}
        self._process = prometheus_client.ProcessCollector(registry=None)

    def series(self, model: str, engine: str, context_len: int) -> EngineMetrics:
        if (model, engine) not in self._series:
            self._series[model, engine] = EngineMetrics(context_len)
        return self._series[model, engine]

    def bill(
        self, admission: RequestAdmission, model: str, prompt_tokens: int, cached_tokens: int, output_tokens: int
    ) -> None:
        """All usage passes here, so the metric, the stored record and the budgets agree."""
        counts = prompt_tokens - cached_tokens, cached_tokens, output_tokens
        for kind, count in zip(_TOKEN_KINDS, counts, strict=True):
            self._usage[admission.tenant.name, model, kind] += count
        admission.record(model, *counts)

    async def text(self, tenants: bool = False) -> bytes:
        """With `tenants`, it has the series that name a tenant or a checkpoint too."""
        private = [*self._of_tenants(), self._of_sources()] if tenants else []
        snapshot = _Snapshot([*self.collect(), *self._process.collect(), *private])
        # Each worker adds 300 lines, so they are written in a thread, and tokens keep flowing.
        return await asyncio.to_thread(prometheus_client.generate_latest, snapshot)

    def collect(self) -> Iterator[Metric]:
        workers = {(worker.info.model.names[0], worker.engine): worker for worker in self._fleet.connected()}
        for card in self._fleet.cards().values():
            self.series(card.names[0], "0", card.context_len)
        for labels, worker in workers.items():
            self.series(*labels, worker.info.model.context_len)
        yield from self._of_workers(workers)
        yield from _of_adapters(list(workers.values()))
        yield from self._of_whole_load(list(workers.values()))
        yield from self._of_requests()
        yield from self._of_fleet(list(workers.values()))
        yield from self._of_versions()

    def _of_workers(self, workers: Mapping[tuple[str, str], WorkerState]) -> Iterator[Metric]:
        shares = {labels: worker.own_sequences / max(1, worker.sequences) for labels, worker in workers.items()}
        for state, description in (
            ("running", "Sequences in the batch"),
            ("waiting", "Sequences that wait on the worker"),
        ):
            counts = {
                labels: shares[labels] * getattr(worker.load, f"num_{state}") for labels, worker in workers.items()
            }
            yield _family(f"vllm:num_requests_{state}", description, _ENGINE, dict.fromkeys(self._series, 0.0) | counts)
        usage = {labels: worker.load.kv_cache_usage for labels, worker in workers.items()}
        for name in ("kv_cache_usage_perc", "gpu_cache_usage_perc"):
            yield _family(f"vllm:{name}", "Share of the cache in use, from 0 to 1", _ENGINE, usage)
        configs = [
            (*labels, *map(str, (worker.info.block_size, worker.info.num_blocks, worker.info.prefix_caching)))
            for labels, worker in workers.items()
        ]
        names = (*_ENGINE, "block_size", "num_gpu_blocks", "enable_prefix_caching")
        yield _family("vllm:cache_config_info", "The cache's settings", names, dict.fromkeys(configs, 1))

    def _of_sources(self) -> Metric:
        sources = [(one.info.model.names[0], one.engine, *WorkerSource.of(one.info)) for one in self._fleet.connected()]
        names = (*_ENGINE, *WorkerSource._fields)
        return _family("tercet:worker_info", "What each worker has loaded", names, dict.fromkeys(sources, 1))

    def _of_whole_load(self, workers: Sequence[WorkerState]) -> Iterator[Metric]:
        """One series each, for routers that read no more."""
        held = sum(map(self._fleet.waiting_sequences, {model for model, _ in self._series}))
        waiting = held + sum(worker.load.num_waiting for worker in workers)
        blocks = sum(worker.info.num_blocks for worker in workers)
        used = sum(worker.info.num_blocks * worker.load.kv_cache_usage for worker in workers)
        for name, description, value in (
            ("running_sequences", "In all workers' batches", sum(worker.load.num_running for worker in workers)),
            ("waiting_sequences", "On all workers, and here", waiting),
            ("kv_cache_usage", "Share of all workers' blocks in use", used / max(1, blocks)),
        ):
            yield _family(f"tercet:fleet_{name}", description, (), {(): value})

    def _of_requests(self) -> Iterator[Metric]:
        for names, description, field in (
            (["prompt_tokens"], "Prompt tokens, cached or not", "prompt_tokens"),
            (["generation_tokens"], "Output tokens", "generated_tokens"),
            (["prefix_cache_queries", "gpu_prefix_cache_queries"], "Prompt tokens looked up", "looked_up_tokens"),
            (["prefix_cache_hits", "gpu_prefix_cache_hits"], "Prompt tokens found in the cache", "cached_tokens"),
            (["num_preemptions"], "Sequences that gave up their blocks", "preemptions"),
        ):
            totals = {labels: getattr(series, field) for labels, series in self._series.items()}
            yield from (_family(f"vllm:{name}_total", description, _ENGINE, totals) for name in names)
        ends = {(*labels, why): n for labels, series in self._series.items() for why, n in series.finished.items()}
        yield _family("vllm:request_success_total", "Sequences that have ended", (*_ENGINE, "finished_reason"), ends)
        families: dict[str, HistogramMetricFamily] = {}
        for labels, series in self._series.items():
            for own in series.histograms():
                if own.name not in families:
                    families[own.name] = HistogramMetricFamily(f"vllm:{own.name}", own.description, labels=_ENGINE)
                families[own.name].add_metric(labels, own.buckets(), own.sum)
        yield from families.values()

    def _of_fleet(self, workers: Sequence[WorkerState]) -> Iterator[Metric]:
        models = sorted({model for model, _ in self._series})
        admission, backlogs = self._admission, self._fleet.backlogs
        waiting = Counter({model: self._fleet.waiting_sequences(model) for model in models})
        placed, prefill_sequences, prefill_tokens = Counter[str](), Counter[str](), Counter[str]()
        for worker in workers:
            model = worker.info.model.names[0]
            for reservation in itertools.chain.from_iterable(worker.reservations.values()):
                placed[model] += 1
                if (source := reservation.source) and (prefill := source.prefill) and prefill.sequences:
                    placed[model] -= not source.worker.broken
                    prefill_sequences[model] += prefill.sequences
                    prefill_tokens[model] += prefill.unread_tokens
        unread = Counter({model: backlog.prompt_tokens for model, backlog in backlogs.items()})
        ready = Counter(worker.info.model.names[0] for worker in workers if worker.accepting)
        standby = Counter(worker.info.model.names[0] for worker in self._fleet.standby_workers())
        for name, description, counts in (
            ("backlog_sequences", "Admitted sequences that wait in this gateway", waiting),
            ("backlog_prompt_tokens", "Prompt tokens of the requests that have no worker yet", unread),
            ("seated_requests", "Requests that have a worker", placed),
            ("prefill_sequences", "Sequences whose prompts prefill workers are to read", prefill_sequences),
            ("prefill_tokens", "Their tokens that are not cached there", prefill_tokens),
            ("workers", "Workers that take requests", ready),
            ("standby_workers", "Those of them whose weights are not the version in use", standby),
            ("renders", "Render services that are up", Counter(card.names[0] for card in self._fleet.renders())),
            ("failovers_total", "Requests that moved on from a lost worker", self.failovers),
            ("resumed_sequences_total", "Sequences that went on from tokens of a lost worker", self.resumed_sequences),
        ):
            yield _family(f"tercet:{name}", description, _MODEL, {(model,): counts[model] for model in models})
        refusals = {(model, why): admission.fleet_refusals[model, why] for model in models for why in FLEET_REFUSALS}
        yield _family(
            "vllm:admission_rejections_total", "Requests refused for a full queue", (*_MODEL, "reason"), refusals
        )
        yield _family(
            "tercet:http_responses_total", "499 is a client that left first", ("route", "status"), self.responses
        )
        yield _family("tercet:stored_bytes", "Of responses, files and batches", (), {(): self._jobs.stored_bytes})
        for name, description, counts in (
            ("jobs", "Background responses and batches that this gateway runs", self._jobs.held),
            ("claimed_jobs_total", "Those that it took from the store", self._jobs.claimed),
        ):
            yield _family(
                f"tercet:{name}", description, ("kind",), {(kind,): counts[kind] for kind in self._jobs.kinds}
            )
        yield _family("tercet:tasks", "Tasks on the event loop", (), {(): len(asyncio.all_tasks())})
        description = "Tokens of usage that wait in memory to be written"
        yield _family("tercet:unwritten_usage_tokens", description, (), {(): admission.ledger.unwritten_tokens})
        if admission.settings.tenants_file:
            description = "1 while the tenants file has a mistake, or cannot be read"
            yield _family("tercet:tenants_file_stale", description, (), {(): int(admission.tenants.stale)})
        if admission.settings.redis_url:
            yield _family("tercet:redis_up", "1 while Redis answers", (), {(): int(admission.limiter.shared)})

    def _of_versions(self) -> Iterator[Metric]:
        shares = {
            (version, name): weight / sum(weights.values())
            for name, weights in self._fleet.spec.weights.items()
            for version, weight in weights.items()
        }
        if shares:
            description = "A version's share of the new conversations with a name, from 0 to 1"
            yield _family("tercet:version_weight", description, (*_MODEL, "name"), shares)
        if self._fleet_file:
            description = "1 while the fleet file has a mistake, or cannot be read"
            yield _family("tercet:fleet_file_stale", description, (), {(): int(self._fleet_file.stale)})

    def _of_tenants(self) -> Iterator[Metric]:
        refusals = self._admission.tenant_refusals
        yield _family("tercet:tenant_rejections_total", "Requests refused with 429", ("tenant", "reason"), refusals)
        tokens = {(tenant,): count for tenant, count in self._admission.tenant_tokens.items()}
        yield _family("tercet:tenant_tokens_total", "Prompt and output tokens", ("tenant",), tokens)
        # Prometheus's `increase` misses all that a series holds when it first appears, so these appear at 0.
        models = {card.names[0] for card in self._fleet.cards().values()}
        usage = dict.fromkeys(itertools.product(self._admission.tenants.names, models, _TOKEN_KINDS), 0) | self._usage
        description = "Tokens to bill. The cached ones are not among the input"
        yield _family("tercet:usage_tokens_total", description, ("tenant", *_MODEL, "kind"), usage)


def _of_adapters(workers: Sequence[WorkerState]) -> Iterator[Metric]:
    if most := sum(worker.info.max_loras for worker in workers):
        running, waiting = (
            ",".join(sorted({one.name for w in workers for one in w.adapters if one.digest in getattr(w.load, state)}))
            for state in ("running_adapters", "waiting_adapters")
        )
        names = "max_lora", "running_lora_adapters", "waiting_lora_adapters"
        yield _family(
            "vllm:lora_requests_info", "The adapters in use", names, {(str(most), running, waiting): time.time()}
        )


def _family(name: str, description: str, labels: Sequence[str], samples: Mapping[_Labels, float]) -> Metric:
    family = (CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily)(name, description, labels=labels)
    for values, value in samples.items():
        family.add_metric(values, value)
    return family
