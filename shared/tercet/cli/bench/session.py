"""A whole run: the warm-up, and then each workload's rounds, in which the servers take turns."""

import random
from collections.abc import AsyncIterator

from tqdm import tqdm

from tercet.cli.bench.client import Round, Server
from tercet.cli.bench.results import Result, summarize
from tercet.cli.bench.workloads import WARM_UP, Workload, sample_requests
from tercet.runtime.errors import StartupError


async def measure(
    servers: list[Server], workloads: list[Workload], *, rounds: int, seed: int, words: bool, progress: bool | None
) -> AsyncIterator[Result]:
    """With `progress` None, there is a bar on a terminal alone."""
    servers = [await server.with_model() for server in servers]
    for server in servers:
        jobs = sample_requests(WARM_UP, random.Random(seed), words=words)
        if not (warm_up := await server.run(jobs, WARM_UP.concurrency)).answers:
            raise StartupError(f"{server.url} failed the warm-up ({warm_up.failures[0]}).")

    total = rounds * len(servers) * sum(workload.requests for workload in workloads)
    hidden = None if progress is None else not progress
    with tqdm(total=total, unit=" requests", leave=False, mininterval=0.5, smoothing=0, disable=hidden) as bar:
        for workload in workloads:
            done: list[list[Round]] = [[] for _ in servers]
            for number in range(rounds):
                jobs = sample_requests(workload, random.Random(f"{seed} {workload} {number}"), words=words)
                turns = list(zip(("server", "peer"), servers, done, strict=False))
                for side, server, own in reversed(turns) if number % 2 else turns:  # so that drift favours neither
                    bar.set_description(f"{workload.name}, round {number + 1} of {rounds}, {side}")
                    own.append(await server.run(jobs, workload.concurrency, bar.update))
            yield summarize(workload, servers, done)
