import pytest
import torch

from tercet_worker.kernels.reference import ReferenceKernels
from tests.support.models import DEVICE, needs_gpu

# Without a GPU, the Triton kernels run under the interpreter.
BACK_ENDS = ["reference-float32", pytest.param("cuda-float32", marks=needs_gpu)]
BACK_ENDS += ["cpu-bfloat16", "cpu-float16", "cpu-float32", "triton-bfloat16", "triton_deterministic-float16"]
BACK_ENDS += [pytest.param(name, marks=needs_gpu) for name in ("triton-float16", "triton_deterministic-bfloat16")]


@pytest.fixture(scope="module", params=BACK_ENDS)
def kernels(request):
    name, dtype = request.param.split("-")
    dtype = getattr(torch, dtype)
    if name == "cpu":
        from tercet_worker.kernels.cpu.backend import CpuKernels

        made = CpuKernels(dtype, threads=2)
    elif name.startswith("triton"):
        from tercet_worker.kernels.triton.backend import TritonKernels

        made = TritonKernels(DEVICE, dtype, deterministic=name != "triton")
    else:
        made = ReferenceKernels(torch.device("cuda" if name == "cuda" else "cpu"), dtype)
    yield made
    made.close()


# Of these tests, the only cases that run under the interpreter, by the ends of their names.
INTERPRETED = {
    "test_paged_attention_on_ragged_batches": ("bfloat16-9-3-64-32]", "bfloat16-4-2-256-128]", "-7-1-12-16]"),
    "test_partial_rotation": ("-96-38]",),
    "test_head_norms": ("-96-24]",),
    "test_sliding_window": ("-37-16]",),
    "test_sinks": ("-64-0]",),
    "test_sampling_follows_the_distribution_of_transformers": ("-1-0-0-1]", "-1.3-0.01-25-0.9]", "-1-0-1-1]"),
}


def pytest_collection_modifyitems(items):
    """The interpreter is slow, so there Triton gets the hardest case of each long test, and its deterministic variant
    only the tests of what it changes. `make gpu-check` runs them all."""

    def is_kept(item):
        changed = ("test_linear", "test_int8_linear", "test_paged_attention_on_ragged_batches")
        if "triton_deterministic" in item.name and item.originalname not in changed:
            return False
        return "[triton" not in item.name or item.name.endswith(INTERPRETED.get(item.originalname, ""))

    if DEVICE.type == "cpu":
        items[:] = filter(is_kept, items)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
