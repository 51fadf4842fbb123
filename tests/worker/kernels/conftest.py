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
    "test_linear_in_tiles_of_every_height": ("-16-and-17]",),
    "test_paged_attention_on_ragged_batches": ("bfloat16-9-3-64-32]", "bfloat16-4-2-256-128]", "-7-1-12-16]"),
    "test_partial_rotation": ("-96-38]",),
    "test_qk_norm": ("-96-24]",),
    "test_sliding_window": ("-37-16]",),
    "test_sinks": ("-64-0]",),
    "test_sampling_follows_the_distribution_of_transformers": (
        *("-1-0-0-1-20]", "-1.3-0.01-25-0.9-20]", "-1-0-1-1-20]"),
    ),
    "test_sampling_from_awkward_rows": ("-some]",),
}
CHANGED_BY_DETERMINISTIC = ("test_linear", "test_int8_linear", "test_paged_attention_on_ragged_batches")


def pytest_collection_modifyitems(items):
    """The interpreter is slow, so there Triton gets the hardest case of each long test, and its deterministic variant
    only the tests of what it changes. The others are reported as skipped, and `make gpu-check` runs them."""
    for item in items if DEVICE.type == "cpu" else ():
        back_end = item.callspec.params.get("kernels") if hasattr(item, "callspec") else None
        if back_end not in ("triton-bfloat16", "triton_deterministic-float16"):
            continue
        if "deterministic" in back_end and item.originalname not in CHANGED_BY_DETERMINISTIC:
            item.add_marker(pytest.mark.skip(reason="needs a GPU: the interpreter runs this without --deterministic"))
        elif not item.name.endswith(INTERPRETED.get(item.originalname, "")):
            item.add_marker(pytest.mark.skip(reason="needs a GPU: too slow under Triton's interpreter"))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
