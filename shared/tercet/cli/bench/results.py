"""The figures of a workload's rounds. These classes are also the form of the JSON."""

import statistics
from collections import Counter
from dataclasses import dataclass

import numpy as np

from tercet.cli.bench.client import Round, Server
from tercet.cli.bench.workloads import Workload


@dataclass(frozen=True)
class Percentiles:
    p50: float
    p90: float
    p99: float
    max: float


@dataclass(frozen=True)
class Failed:
    kind: str
    count: int
    example: str


@dataclass(frozen=True)
class ServerMetrics:
    """One server's, on one workload. Rates are the median round's, and the rest is over the answers of all rounds."""

    url: str
    model: str | None
    requests: int
    failed: int
    failures: list[Failed]
    tokens_per_s: float
    tokens_per_s_by_round: list[float]
    requests_per_s: float
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    output_chunks: int
    first_token_ms: Percentiles | None
    inter_token_ms: Percentiles | None
    per_output_token_ms: Percentiles | None
    client_cpu_share: float


@dataclass(frozen=True)
class Result:
    workload: Workload
    counts: str
    server: ServerMetrics
    peer: ServerMetrics | None
    ratio: float | None

    @property
    def sides(self) -> dict[str, ServerMetrics]:
        return {"server": self.server} | ({"peer": self.peer} if self.peer else {})


def summarize(workload: Workload, servers: list[Server], rounds: list[list[Round]]) -> Result:
    """`rounds` has a list for each server."""
    ours, *peers = (_server_metrics(workload, server, own) for server, own in zip(servers, rounds, strict=True))
    peer, ratio = peers[0] if peers else None, None
    if peer and not ours.failed and not peer.failed:  # or the two did not do the same work
        ratio = statistics.median(_rate(workload, a) / _rate(workload, b) for a, b in zip(*rounds, strict=True))
    return Result(workload, workload.counts, ours, peer, ratio)


def _rate(workload: Workload, one: Round) -> float:
    counts = (answer.output_tokens if workload.counts == "output" else answer.prompt_tokens for answer in one.answers)
    return sum(counts) / one.seconds


def _server_metrics(workload: Workload, server: Server, rounds: list[Round]) -> ServerMetrics:
    answers = [answer for one in rounds for answer in one.answers]
    failures = [failure for one in rounds for failure in one.failures]
    examples = {failure.kind: failure.detail for failure in reversed(failures)}
    kinds = Counter(failure.kind for failure in failures)
    rates = [_rate(workload, one) for one in rounds]
    return ServerMetrics(
        url=server.url,
        model=server.model,
        requests=len(answers) + len(failures),
        failed=len(failures),
        failures=[Failed(kind, count, examples[kind]) for kind, count in kinds.most_common()],
        tokens_per_s=statistics.median(rates),
        tokens_per_s_by_round=rates,
        requests_per_s=statistics.median(len(one.answers) / one.seconds for one in rounds),
        prompt_tokens=sum(answer.prompt_tokens for answer in answers),
        cached_tokens=sum(answer.cached_tokens for answer in answers),
        output_tokens=sum(answer.output_tokens for answer in answers),
        output_chunks=sum(len(answer.gaps_s) + 1 for answer in answers),
        first_token_ms=_percentiles_ms([answer.first_token_s for answer in answers]),
        inter_token_ms=_percentiles_ms([gap for answer in answers for gap in answer.gaps_s]),
        per_output_token_ms=_percentiles_ms(
            [sum(answer.gaps_s) / (answer.output_tokens - 1) for answer in answers if answer.output_tokens > 1]
        ),
        client_cpu_share=sum(one.client_cpu_s for one in rounds) / sum(one.seconds for one in rounds),
    )


def _percentiles_ms(seconds: list[float]) -> Percentiles | None:
    return Percentiles(*(1000 * np.percentile(seconds, [50, 90, 99, 100])).tolist()) if seconds else None
