import pytest
import torch

from tercet_worker.kernels.reference import ReferenceKernels
from tests.support.models import needs_gpu


@pytest.fixture(
    scope="module",
    params=[
        "reference-float32",
        pytest.param("cuda-float32", marks=needs_gpu),
        "cpu-bfloat16",
        "cpu-float16",
        "cpu-float32",
    ],
)
def kernels(request):
    name, dtype = request.param.split("-")
    if name == "cpu":
        from tercet_worker.kernels.cpu.backend import CpuKernels

        made = CpuKernels(getattr(torch, dtype), threads=2)
    else:
        made = ReferenceKernels(torch.device("cuda" if name == "cuda" else "cpu"), getattr(torch, dtype))
    yield made
    made.close()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
