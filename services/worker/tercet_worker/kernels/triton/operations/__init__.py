"""This back end's subclass of each kind of `Operations`, with its kernels."""

from tercet_worker.kernels.base import Operations
from tercet_worker.kernels.operations.elementwise import ElementwiseOperations
from tercet_worker.kernels.operations.latent import LatentOperations
from tercet_worker.kernels.operations.recurrent import RecurrentOperations
from tercet_worker.kernels.triton.operations.elementwise import TritonElementwiseOperations
from tercet_worker.kernels.triton.operations.latent import TritonLatentOperations
from tercet_worker.kernels.triton.operations.recurrent import TritonRecurrentOperations

OVERRIDES: dict[type[Operations], type[Operations]] = {
    ElementwiseOperations: TritonElementwiseOperations,
    LatentOperations: TritonLatentOperations,
    RecurrentOperations: TritonRecurrentOperations,
}
