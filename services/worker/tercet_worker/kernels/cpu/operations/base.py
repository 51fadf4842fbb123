"""What every kind's subclass on the `cpu` back end derives from."""

from typing import TYPE_CHECKING

from tercet_worker.kernels.base import Operations

if TYPE_CHECKING:
    from tercet_worker.kernels.cpu.backend import CpuKernels


class CpuOperations(Operations):
    """Derive from this and then from the kind. Run operations with `kernels.output`, `reserve` and `submit`."""

    graphable = True
    kernels: "CpuKernels"
