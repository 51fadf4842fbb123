import shutil
from pathlib import Path

import torch

import tercet_worker
from tercet_worker.kernels.reference import ReferenceKernels
from tercet_worker.loading import fingerprints


def test_builds_of_one_version_have_other_numerics_if_their_arithmetic_may_differ(tmp_path, monkeypatch):
    package, kernels = Path(tercet_worker.__file__).parent, ReferenceKernels(torch.device("cpu"), torch.float32)

    def numerics(name, edited=None):
        copy = shutil.copytree(package, tmp_path / name, ignore=shutil.ignore_patterns("__pycache__"))
        if edited:
            (copy / edited).write_text((copy / edited).read_text() + "\n")
        monkeypatch.setattr(tercet_worker, "__file__", str(copy / "__init__.py"))
        return fingerprints.of_numerics(kernels, torch.float32, 1, native=True)

    same = numerics("here")
    assert numerics("elsewhere", "server/service.py") == same
    assert numerics("other", "kernels/cpu/ops/attention/plan.py") != same
