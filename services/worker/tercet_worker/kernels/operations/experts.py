"""A mixture of experts: `route` picks each token's experts, and `experts` applies them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tercet_worker.kernels.base import DenseMatrix, Matrix, Operations
from tercet_worker.kernels.quantized_weight import Weight
from tercet_worker.kernels.reference import ACTIVATIONS


class Routing(NamedTuple):
    """Ties go to the lower index, among groups and among experts."""

    top_k: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    renormalize: bool = True  # the chosen scores are divided by their sum
    scales: Tensor | None = None  # float32 [experts], and then multiplied by these
    choice_bias: Tensor | None = None  # float32 [experts], added to the scores for the choice alone
    num_groups: int = 1  # of adjacent experts. A group's score is the sum of its two best
    top_groups: int = 1  # only experts of the best groups can be chosen


class Routes(NamedTuple):
    """Only for `experts` of the same back end, which may keep them in any dtype."""

    expert_ids: Tensor  # [rows, top_k], the best first
    weights: Tensor  # [rows, top_k]


class ExpertActivation(NamedTuple):
    """`clamped_swiglu` is `g * sigmoid(alpha * g) * (u + 1)`, with `g` at most `limit` and `u` within it."""

    kind: Literal["silu", "gelu_tanh", "clamped_swiglu", "relu2"] = "silu"
    alpha: float = 1.0
    limit: float = 0.0

    @property
    def gated(self) -> bool:
        return self.kind != "relu2"


class Expert(NamedTuple):
    up: Sequence[Weight]  # parts to stack by rows, as for `Kernels.matrix`. If it is gated, the gate's come first
    down: Weight
    up_bias: Tensor | None = None
    down_bias: Tensor | None = None


@dataclass(frozen=True)
class ExpertMatrices(Matrix):
    """A layer's experts from `first` on, in a layout that only the back end that made it knows."""

    first: int
    count: int
    activation: ExpertActivation


@dataclass(frozen=True)
class _SeparateMatrices(ExpertMatrices):
    pairs: tuple[tuple[Matrix, Matrix], ...]


class ExpertOperations(Operations):
    def router(self, weight: Tensor, bias: Tensor | None = None) -> Matrix:
        """From `[experts, features]`, in the checkpoint's own dtype. Its products are summed and kept in float32."""
        own = [None if one is None else one.to(self.kernels.device, torch.float32, copy=True) for one in (weight, bias)]
        assert own[0] is not None
        return DenseMatrix(weight.shape[1], len(weight), None, own[0], own[1])

    def route(self, x: Tensor, router: Matrix, routing: Routing) -> Routes:
        assert isinstance(router, DenseMatrix)
        logits = functional.linear(x.float(), router.weight, router.bias)
        scores = logits.softmax(1) if routing.scoring == "softmax" else logits.sigmoid()
        choice = scores if routing.choice_bias is None else scores + routing.choice_bias
        if routing.top_groups < routing.num_groups:
            grouped = choice.unflatten(1, (routing.num_groups, -1))
            dropped = _ranked(grouped.topk(2).values.sum(2))[:, routing.top_groups :]
            choice = grouped.scatter(1, dropped[:, :, None].expand(-1, -1, grouped.shape[2]), -torch.inf).flatten(1)
        expert_ids = _ranked(choice)[:, : routing.top_k]
        weights = scores.gather(1, expert_ids)
        if routing.renormalize:
            weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
        return Routes(expert_ids, weights if routing.scales is None else weights * routing.scales[expert_ids])

    def pack(
        self, experts: Iterable[Expert], count: int, activation: ExpertActivation, first: int = 0
    ) -> ExpertMatrices:
        """Copy `count` experts of one shape, one at a time. The caller's tensors can be freed."""
        matrix = self.kernels.matrix
        packed = ((matrix(one.up, one.up_bias), matrix(one.down, one.down_bias)) for one in experts)
        pairs = (next(packed),) * count if self.kernels.device.type == "meta" else tuple(packed)  # only sizes exist
        return _SeparateMatrices(
            pairs[0][0].in_features, pairs[0][1].out_features, None, first, count, activation, pairs
        )

    def experts(self, x: Tensor, matrices: ExpertMatrices, routes: Routes, added: Tensor | None = None) -> Tensor:
        """The weighted sum of each row's experts, in the order of its routes, and then `added`.

        An expert that `matrices` does not hold adds nothing: another rank has it.
        """
        assert isinstance(matrices, _SeparateMatrices)
        results = x.new_zeros(*routes.expert_ids.shape, matrices.out_features, dtype=torch.float32)
        for expert_id in routes.expert_ids.unique().tolist():
            if 0 <= expert_id - matrices.first < matrices.count:
                up, down = matrices.pairs[expert_id - matrices.first]
                rows, places = torch.where(routes.expert_ids == expert_id)
                inner = _activate(self.kernels.linear(x[rows], up), matrices.activation)
                results[rows, places] = self.kernels.linear(inner, down).float() * routes.weights[rows, places, None]
        total = results.sum(1)
        return (total if added is None else total + added).to(x.dtype)

    def sample_results(self) -> dict[str, Tensor]:
        generator, device, count, width = torch.Generator().manual_seed(0), self.kernels.device, 8, 128

        def random(*sizes: int, scale: float = 1.0) -> Tensor:
            return (scale * torch.randn(sizes, generator=generator)).bfloat16().float().to(device)

        def expert(activation: ExpertActivation, bias: bool) -> Expert:
            up = [random(width, width, scale=0.1) for _ in range(1 + activation.gated)]
            biases = (random(len(up) * width), random(width)) if bias else ()
            return Expert(up, random(width, width, scale=0.1), *biases)

        grouped = Routing(3, "sigmoid", True, random(count).abs(), random(count, scale=0.1), num_groups=4, top_groups=2)
        cases = {
            "experts": (Routing(2), ExpertActivation(), False),
            "experts with gelu": (Routing(2, renormalize=False), ExpertActivation("gelu_tanh"), False),
            "experts with biases": (Routing(4), ExpertActivation("clamped_swiglu", 1.702, 1.5), True),
            "experts in groups": (grouped, ExpertActivation("relu2"), False),
        }
        results = {}
        for name, (routing, activation, bias) in cases.items():
            router = self.router(random(count, width, scale=0.1), random(count) if bias else None)
            matrices = self.pack((expert(activation, bias) for _ in range(count)), count, activation)
            for rows in (1, 70):
                x, added = random(2, rows, width).to(self.kernels.activation_dtype)
                routes = self.route(x, router, routing)
                results[f"{name} for {rows} rows"] = self.experts(x, matrices, routes, added if bias else None)
        return results


def _ranked(scores: Tensor) -> Tensor:
    return scores.sort(dim=1, descending=True, stable=True).indices


def _activate(x: Tensor, activation: ExpertActivation) -> Tensor:
    kind, alpha, limit = activation
    if kind == "relu2":
        return x.relu().square()
    gate, up = x.chunk(2, dim=1)
    if kind != "clamped_swiglu":
        return ACTIVATIONS[kind](gate) * up
    gate = gate.clamp(max=limit)
    return gate * torch.sigmoid(alpha * gate) * (up.clamp(-limit, limit) + 1)
