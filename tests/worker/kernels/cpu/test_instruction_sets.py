"""The widths and tile shapes of AVX2, AVX-512 and NEON, on whichever of them this host has."""

from itertools import combinations
from pathlib import Path

import pytest
import torch

from tercet_worker.kernels.base import Kernels
from tercet_worker.kernels.cpu.simd import target
from tests.worker.kernels.cpu import outputs, test_dot_products
from tests.worker.kernels.cpu.as_target import TARGETS, run_as

NOT_OPERATIONS = {"matrix", "new_cache", "new_cache_memory", "new_lora", "load_lora"}

pytestmark = pytest.mark.timeout(900)  # with an empty cache, the kernels are compiled for each instruction set


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("outputs")
    for name in TARGETS:
        run_as(name, outputs.__name__, folder / name)
    return {name: torch.load(folder / name) for name in TARGETS}


@pytest.mark.parametrize(("one", "other"), list(combinations(TARGETS, 2)))
def test_every_operation_gives_the_same_bits(results, one, other):
    assert results[one].keys() >= Kernels.__abstractmethods__ - NOT_OPERATIONS
    assert [name for name, bits in results[one].items() if not torch.equal(bits, results[other][name])] == []


@pytest.mark.parametrize("name", [name for name in TARGETS if name != target.NAME])
def test_another_instruction_set_passes_the_back_ends_tests(name):
    here = Path(__file__).parent
    # Only matrices depend on the weights' format, and the threads' protocol does not depend on the width.
    chosen = (
        "cpu-bfloat16 or (cpu- and (linear or embed)) or (test_backend.py and not more_threads) or test_dot_products"
    )
    files = here / "test_backend.py", here / "test_dot_products.py", here.parent / "test_operations.py"
    run_as(name, "pytest", "-q", "-n0", "-p", "no:cacheprovider", "-k", chosen, *files)


def test_the_quantized_tiles_compile_to_neons_own_instructions():
    run_as("neon", test_dot_products.__name__)
