"""Finds the fastest tile for each problem of the triton kernels, stores it, and measures the engine against targets.

A tile that gives other bits is never stored. The work is done in other processes, which are ended when their time is
up, so a tile that hangs or crashes costs only itself. What the budget does not reach keeps the tile that it had.
"""

import argparse
import math
import multiprocessing
import os
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection, wait
from pathlib import Path
from time import monotonic
from typing import Any, NamedTuple

import torch

import gpu
import gpu_cases
from gpu_cases import Case
from gpu_timing import device, graph_seconds, synchronize
from tercet_worker.kernels.triton import tuned

Job = Callable[[], Iterable[Any]]
Cases = Callable[[], Iterable[Case]]
Figures = dict[tuple[str, bool], gpu.Figures]  # by shape, and whether it is deterministic

_COMPILED_BY, _TIMED_BY, _WARM_BY = 0.3, 0.6, 0.7
"""Shares of the budget. What one stage leaves goes to the next."""
_PATIENCE_S = 40.0
"""For one tile, which may still have to be compiled."""
_LEAST_GAIN = 0.02
_8B = "Llama-3.1-8B"
_BANDWIDTH_TARGETS = {_8B: 0.85, "Llama-3.2-1B": 0.70, "Llama-3.1-8B-FP8": 0.75, "Qwen3-30B-A3B-FP8": 0.55}
_DETERMINISTIC_TARGETS = {"1 stream": 0.97, "256 streams": 0.90, "prefill": 0.90}
_MEASURED = [(_8B, False), (_8B, True), *((name, False) for name in _BANDWIDTH_TARGETS if name != _8B)]


class Trying(NamedTuple):
    name: str
    label: str


class Outcome(NamedTuple):
    name: str
    tile: dict[str, Any] | None  # None keeps the usual one
    report: str


def _send(job: Job, connection: Connection) -> None:
    torch.set_num_threads(1)
    for message in job():
        connection.send(message)


def run_jobs(jobs: Sequence[Job], deadline: float, patience_s: float = math.inf) -> Iterator[Any]:
    """What they yield, each in a process of its own, until the deadline or until all have been silent for too long."""
    context, running = multiprocessing.get_context("forkserver"), {}
    context.set_forkserver_preload(["tercet_worker.loading.loader", "tercet_worker.kernels.triton.backend"])
    try:
        for job in jobs if monotonic() < deadline else ():
            ours, theirs = context.Pipe(duplex=False)
            (process := context.Process(target=_send, name="gpu-tune", args=(job, theirs), daemon=True)).start()
            running[ours] = process
            theirs.close()
        left = list(running)
        while left and (time_left := deadline - monotonic()) > 0:
            if not (ready := wait(left, min(time_left, patience_s))):
                return
            for connection in (one for one in left.copy() if one in ready):
                try:
                    yield connection.recv()
                except EOFError:
                    left.remove(connection)
    finally:
        for process in running.values():
            process.kill()
        for connection, process in running.items():
            process.join(5)
            connection.close()


def compile_share(cases: Cases, share: int, shares: int) -> Iterator[None]:
    """Into Triton's cache on disk."""
    numbers: dict[tuple[str, Any], int] = {}
    for case in cases():
        work = {tile: partial(case.run, tile) for tile in case.tiles} | {(case.name, "expected"): case.expected}
        for key, run in (work | {(case.name, label): one for label, one in case.beside.items()}).items():
            if (case.family, key) not in numbers and numbers.setdefault(
                (case.family, key), len(numbers)
            ) % shares == share:
                with suppress(Exception):  # the timing will show it
                    run()
        torch.cuda.empty_cache()  # the card is shared with the others
    yield None


def _label(tile: Any) -> str:
    """Its sizes, and then whatever else it sets."""
    usual = tile._field_defaults
    extras = [
        name if value is True else f"{name}={value}" for name in usual if (value := getattr(tile, name)) != usual[name]
    ]
    return " ".join([",".join(str(size) for size in tile[: len(tile) - len(usual)]), *extras])


def time_case(case: Case, broken: Collection[Trying]) -> Iterator[Trying | Outcome]:
    if Trying(case.name, "expected") in broken:
        yield Outcome(case.name, None, "its reference ended the process")
        return
    yield Trying(case.name, "expected")
    expected, times, notes = case.expected(), {}, []
    synchronize()
    for tile in case.tiles:
        if (trying := Trying(case.name, _label(tile))) in broken:
            notes.append(f"{trying.label} ENDED THE PROCESS")
            continue
        yield trying
        try:
            if all(map(torch.equal, case.run(tile), expected)):
                times[tile] = graph_seconds(partial(case.run, tile))
            else:
                notes.append(f"{trying.label} GIVES OTHER BITS")
        except Exception as error:  # it needs too much shared memory, say
            synchronize()  # an error that has spoilt the context comes again here, and ends the process
            notes.append(f"{trying.label} {type(error).__name__}")
    usual, finalists = case.tiles[0], sorted(times, key=times.__getitem__)[:3]
    for tile in dict.fromkeys([*finalists, usual]) if usual in times else finalists:  # the least of many is partly luck
        times[tile] = graph_seconds(partial(case.run, tile))
    best = min(finalists, key=times.__getitem__, default=usual)
    wins = best != usual and times[best] < (1 - _LEAST_GAIN) * times.get(usual, math.inf)
    shown = {"usual": times.get(usual, math.nan)} | ({_label(best): times[best]} if wins else {})
    for label, work in case.beside.items():
        if (trying := Trying(case.name, label)) not in broken:
            yield trying
            work()
            shown[label] = graph_seconds(work)
    cells = [f"{label}: {1e6 * seconds / case.launches:.1f}" for label, seconds in shown.items()]
    yield Outcome(case.name, best._asdict() if wins else None, " | ".join(cells + notes))


def time_cases(cases: Cases, done: Collection[str], broken: Collection[Trying]) -> Iterator[Trying | Outcome | None]:
    """None comes last."""
    for case in cases():
        if case.name not in done:
            yield from time_case(case, broken)
    yield None


def tune(cases: Cases, deadline: float) -> tuple[list[Outcome], bool]:
    """And whether that is all of them. After a crash or a hang it goes on without the tile that it was trying."""
    outcomes, broken = list[Outcome](), set[Trying]()
    while monotonic() < deadline:
        trying, job = None, partial(time_cases, cases, {outcome.name for outcome in outcomes}, broken)
        for message in run_jobs([job], deadline, _PATIENCE_S):
            if message is None:
                return outcomes, True
            trying = message if isinstance(message, Trying) else None
            if not trying:
                outcomes.append(message)
                print(f"{message.name}: {message.report}", flush=True)
        if not trying:
            break
        broken.add(trying)
    return outcomes, False


def describe_card() -> Iterator[tuple[str, tuple[float, float]]]:
    yield torch.cuda.get_device_name() if device().type == "cuda" else "interpreter", gpu.card_limits()


def warm(shape: gpu.Shape, deterministic: bool) -> Iterator[None]:
    """Compiles what the start of that model would, on one layer of it."""
    gpu.load_engine(shape._replace(config=shape.config | {"num_hidden_layers": 1}), deterministic=deterministic)
    yield None


def measure(
    shape: gpu.Shape, load: gpu.Load, limits: tuple[float, float], deterministic: bool
) -> Iterator[gpu.Figures]:
    yield gpu.measure_ours(shape, load, limits, deterministic=deterministic)


def against_targets(figures: Figures) -> list[str]:
    def row(what: str, value: float | None, target: float) -> str:
        verdict = "not measured" if value is None else f"{value:6.1%}  {'met' if value >= target else 'MISSED'}"
        return f"{what:52}{target:6.0%}  {verdict}"

    lines = [f"{'':52}target  measured"]
    for name, target in _BANDWIDTH_TARGETS.items():
        own = figures.get((name, False))
        lines.append(row(f"{name}, 1 stream, share of bandwidth", own.bandwidth_share if own else None, target))
    ratios: list[float | None] = [None] * len(_DETERMINISTIC_TARGETS)
    verdict = "What --deterministic costs was not measured."
    if (fast := figures.get((_8B, False))) and (exact := figures.get((_8B, True))):
        kept = [*(fast.step_s[n] / exact.step_s[n] for n in fast.step_s), exact.prefill_rate / fast.prefill_rate]
        ratios, under = [*kept], "under" if min(kept) > 0.9 else "NOT under"
        verdict = f"--deterministic costs at most {1 - min(kept):.1%}, which is {under} 10%."
    for (what, target), ratio in zip(_DETERMINISTIC_TARGETS.items(), ratios, strict=True):
        lines.append(row(f"{_8B}, {what}, deterministic against not", ratio, target))
    return [*lines, verdict]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--budget", type=float, default=540, metavar="SECONDS", help="for everything (default 540)")
    parser.add_argument("--jobs", type=int, default=min(os.cpu_count() or 1, 12), help="processes that compile tiles")
    parser.add_argument("--copy-to", type=Path, metavar="FOLDER", help="put the tuned tiles there too")
    parser.add_argument("--tiny", action="store_true", help="rehearse on tiny shapes, as with TRITON_INTERPRET=1")
    arguments, started = parser.parse_args(), monotonic()

    def by(share: float) -> float:
        return started + share * float(arguments.budget)

    def say(text: str) -> None:
        print(f"[{monotonic() - started:3.0f} s] {text}", flush=True)

    if not (described := list(run_jobs([describe_card], by(_COMPILED_BY)))):
        raise SystemExit("The card could not be measured.")
    [(card, limits)] = described
    sizes, shapes, load = gpu_cases.FULL, gpu.SHAPES, gpu.Load(streams=(1, 256))
    if arguments.tiny:
        sizes, shapes, load, card = gpu_cases.TINY, gpu.TINY_SHAPES, gpu.TINY_LOAD, f"{card} on tiny shapes"
    say(f"{card}: {limits[0] / 1e12:.2f} TB/s, {limits[1] / 1e12:.0f} TFLOP/s. Compiling.")
    warming = [partial(warm, shapes[name], deterministic) for name, deterministic in _MEASURED]
    light = partial(gpu_cases.cases, sizes._replace(cold_bytes=0))
    compiling = [partial(compile_share, light, share, arguments.jobs) for share in range(arguments.jobs)]
    list(run_jobs([*compiling, *warming], by(_COMPILED_BY)))

    say("Microseconds a launch:")
    outcomes, finished = tune(partial(gpu_cases.cases, sizes), by(_TIMED_BY))
    found = tuned.load(card) | {outcome.name: outcome.tile or {} for outcome in outcomes}
    tuned.save(path := tuned.path_for(card), {name: tile for name, tile in found.items() if tile})
    if arguments.copy_to:
        arguments.copy_to.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, arguments.copy_to)
    wins = sum(outcome.tile is not None for outcome in outcomes)
    summary = f"{wins} of {len(outcomes)} problems have a faster tile, in {path}." + " Some were NOT REACHED." * (
        not finished
    )
    say(summary)

    list(run_jobs(warming, by(_WARM_BY)))
    figures: Figures = {}
    for name, deterministic in _MEASURED:
        say(name + ", deterministic" * deterministic)
        own = load if name == _8B else load._replace(streams=(1,), long_prompts=0)
        for measured in run_jobs([partial(measure, shapes[name], own, limits, deterministic)], by(1)):
            figures[name, deterministic] = measured
    say(summary)
    print("\n".join(against_targets(figures)))
    raise SystemExit(not outcomes or len(figures) < len(_MEASURED))


if __name__ == "__main__":
    main()
