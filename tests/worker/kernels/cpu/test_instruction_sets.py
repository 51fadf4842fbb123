"""The widths and tile shapes of AVX2, AVX-512 and NEON, on whichever of them this host has."""

from itertools import combinations
from pathlib import Path

import pytest
import torch

from tercet_worker.kernels.base import Kernels
from tercet_worker.kernels.cpu.simd import target
from tests.worker.kernels.cpu import outputs
from tests.worker.kernels.cpu.as_target import TARGETS, run_as

# These sum along a row, with a running sum for each lane, so their order of sums follows the vector's width.
WIDTH_DEPENDENT = {
    *("rms_norm", "add_rms_norm", "layer_norm", "add_layer_norm", "rope_and_cache with a norm"),
    *("attention", "log_softmax", "sample"),
}
NOT_OPERATIONS = {"matrix", "new_cache", "new_lora", "load_lora"}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("outputs")
    for name in TARGETS:
        run_as(name, outputs.__name__, folder / name)
    return {name: torch.load(folder / name) for name in TARGETS}


@pytest.mark.parametrize(("one", "other"), list(combinations(TARGETS, 2)))
def test_bits_differ_only_where_a_sum_runs_along_a_row(results, one, other):
    assert results[one].keys() >= Kernels.__abstractmethods__ - NOT_OPERATIONS
    assert {
        name for name, bits in results[one].items() if not torch.equal(bits, results[other][name])
    } == WIDTH_DEPENDENT


@pytest.mark.parametrize("name", [name for name in TARGETS if name != target.NAME])
def test_another_instruction_set_passes_the_back_ends_tests(name):
    here = Path(__file__).parent
    # Only matrices depend on the weights' format, and the threads' protocol does not depend on the width.
    chosen = "cpu-bfloat16 or (cpu- and (linear or embed)) or (test_backend.py and not more_threads)"
    files = here / "test_backend.py", here.parent / "test_operations.py"
    run_as(name, "pytest", "-q", "-n0", "-p", "no:cacheprovider", "-k", chosen, *files)
