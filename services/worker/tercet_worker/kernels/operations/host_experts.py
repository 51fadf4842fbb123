"""Routed experts on one back end, in host memory, beside the rest of a model on another."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from torch import Tensor

from tercet_worker.kernels.base import Kernels, Matrix
from tercet_worker.kernels.operations.experts import (
    Expert,
    ExpertActivation,
    ExpertMatrices,
    ExpertOperations,
    Routes,
    Routing,
)
from tercet_worker.kernels.quantized_weight import Weight


class _OnHost:
    @property
    def nbytes(self) -> int:
        """Of the device's memory."""
        return 0


@dataclass(frozen=True)
class _Router(_OnHost, Matrix):
    matrix: Matrix
    routings: dict[int, tuple[Routing, Routing]] = field(default_factory=dict)  # by id: itself, and the host's copy


@dataclass(frozen=True)
class _Experts(_OnHost, ExpertMatrices):
    matrices: ExpertMatrices


class HostExperts(ExpertOperations):
    """The host routes too, since one back end cannot read another's routes. Only a layer's input and result travel."""

    def __init__(self, kernels: Kernels, host: Kernels) -> None:
        super().__init__(kernels)
        self.host, self._operations = host, host.operations(ExpertOperations)
        self.host_bytes = 0
        self._routed: tuple[Tensor, Tensor] | None = None  # the last input of `route`, and the host's copy

    def router(self, weight: Tensor, bias: Tensor | None = None) -> Matrix:
        matrix = self._operations.router(weight.cpu(), _to_host(bias))
        return _Router(matrix.in_features, matrix.out_features, None, matrix)

    def route(self, x: Tensor, router: Matrix, routing: Routing) -> Routes:
        assert isinstance(router, _Router)
        if id(routing) not in router.routings:
            copy = routing._replace(scales=_to_host(routing.scales), choice_bias=_to_host(routing.choice_bias))
            router.routings[id(routing)] = routing, copy
        self._routed = x, self._download(x)
        return self._operations.route(self._routed[1], router.matrix, router.routings[id(routing)][1])

    def pack(
        self, experts: Iterable[Expert], count: int, activation: ExpertActivation, first: int = 0
    ) -> ExpertMatrices:
        matrices = self._operations.pack(map(_expert_to_host, experts), count, activation, first)
        self.host_bytes += matrices.nbytes
        return _Experts(matrices.in_features, matrices.out_features, None, first, count, activation, matrices)

    def experts(self, x: Tensor, matrices: ExpertMatrices, routes: Routes, added: Tensor | None = None) -> Tensor:
        assert isinstance(matrices, _Experts)
        routed, self._routed = self._routed, None
        # A second copy would wait for the shared experts, which the device can compute meanwhile.
        copy = routed[1] if routed and routed[0] is x else self._download(x)
        total = self.kernels.upload(self._operations.experts(copy, matrices.matrices, routes))
        return (total if added is None else total + added).to(x.dtype)

    def _download(self, x: Tensor) -> Tensor:
        return x.cpu().to(self.host.activation_dtype).contiguous()


def _to_host(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.cpu()


def _expert_to_host(expert: Expert) -> Expert:
    """Random weights are made on the device, and `--quantization` rounds there."""

    def moved(weight: Weight) -> Weight:
        return weight.cpu() if isinstance(weight, Tensor) else weight.map_tensors(Tensor.cpu)

    return Expert(list(map(moved, expert.up)), moved(expert.down), _to_host(expert.up_bias), _to_host(expert.down_bias))
