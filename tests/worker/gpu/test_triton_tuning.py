"""`make gpu-tune`: the names of its cases, its choice of a winner, and its handling of tiles that misbehave."""

import os
import sys
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

sys.path.append(str(Path(__file__).parents[3] / "bench"))

import gpu
import gpu_cases
import gpu_tune
from tercet_worker.kernels.triton.backend import TritonKernels


class Tile(NamedTuple):
    behaviour: str


def run(tile):
    if tile.behaviour == "crashes":
        os._exit(1)
    if tile.behaviour == "hangs":
        time.sleep(3600)
    if tile.behaviour == "fails":
        raise MemoryError
    return [torch.tensor(tile.behaviour == "differs")]


def case_of(*behaviours):
    return gpu_cases.Case(" ".join(behaviours), "", [*map(Tile, behaviours)], run, partial(run, Tile("usual")), 1, {})


def test_only_a_clearly_faster_tile_with_the_same_bits_wins(monkeypatch):
    seconds = {"usual": 1.0, "differs": 0.1, "close": 0.99, "fast": 0.8, "slow": 2.0}
    monkeypatch.setattr(gpu_tune, "graph_seconds", lambda work: seconds[work.args[0].behaviour])

    def outcome(*behaviours):
        return [*gpu_tune.time_case(case_of(*behaviours), ())][-1]

    best = outcome("usual", "differs", "fails", "close", "fast", "slow")
    assert best.tile == {"behaviour": "fast"}
    assert best.report == "usual: 1000000.0 | fast: 800000.0 | differs GIVES OTHER BITS | fails MemoryError"
    assert outcome("usual", "differs", "close").tile is None
    assert outcome("differs", "slow").tile == {"behaviour": "slow"}


def misbehaving():
    gpu_tune.graph_seconds = lambda work: 1.0
    return [case_of("usual"), case_of("usual", "crashes"), case_of("usual", "slow")]


def hanging():
    yield "started"
    run(Tile("hangs"))


def test_tuning_goes_on_after_a_crash_and_a_hang_is_ended(monkeypatch):
    outcomes, finished = gpu_tune.tune(misbehaving, time.monotonic() + 250)
    assert finished
    assert [(one.name, "crashes ENDED THE PROCESS" in one.report) for one in outcomes] == [
        *(("usual", False), ("usual crashes", True), ("usual slow", False))
    ]
    messages = gpu_tune.run_jobs([hanging], deadline := time.monotonic() + 250)
    assert next(messages) == "started"
    monkeypatch.setattr(gpu_tune, "monotonic", lambda: deadline)
    assert list(messages) == []
    assert not [child for child in gpu_tune.multiprocessing.active_children() if child.name == "gpu-tune"]


def test_the_kernels_read_each_tile_under_the_name_that_it_is_stored_by(monkeypatch):
    stages, names = [], []
    monkeypatch.setattr(gpu_cases, "device", lambda: torch.device("cpu"))  # a real card would split these decodes
    monkeypatch.setattr(TritonKernels, "launch", lambda *_, num_stages=None, **__: stages.append(num_stages))
    for case in gpu_cases.cases(gpu_cases.TINY):
        case.run(case.tiles[-1]._replace(stages=100 + len(names)))
        assert 100 + len(names) in stages, case.name
        names.append(case.name)
    assert {name.split()[0] for name in names} == {"16-bit", "8-bit", "attention", "experts"}


def test_each_figure_stands_beside_its_target():
    fast, exact = gpu.Figures({1: 0.98, 256: 0.92}, {}, 0.86, 100), gpu.Figures({1: 1, 256: 1}, {}, 0.5, 89)
    figures = {("Llama-3.1-8B", False): fast, ("Llama-3.1-8B", True): exact}
    assert [line[52:].split() for line in gpu_tune.against_targets(figures)[1:-1]] == [
        *(["85%", "86.0%", "met"], *([target, "not", "measured"] for target in ("70%", "75%", "55%"))),
        *(["97%", "98.0%", "met"], ["90%", "92.0%", "met"], ["90%", "89.0%", "MISSED"]),
    ]
    assert gpu_tune.against_targets(figures)[-1] == "--deterministic costs at most 11.0%, which is NOT under 10%."
    figures["Llama-3.1-8B", True] = exact._replace(prefill_rate=95)
    assert gpu_tune.against_targets(figures)[-1] == "--deterministic costs at most 8.0%, which is under 10%."
