"""A feed-forward that sends each token to a few of its many MLPs."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from tercet.runtime.errors import StartupError
from tercet_worker.kernels.base import Batch, Matrix
from tercet_worker.kernels.operations.elementwise import ElementwiseOperations
from tercet_worker.kernels.operations.experts import ExpertActivation, ExpertOperations, Routing
from tercet_worker.layers.expert_weights import ExpertShape, load_experts
from tercet_worker.layers.mlp import MLP
from tercet_worker.layers.weights import WeightLoader

__all__ = ["ExpertActivation", "LatentMixtureOfExperts", "MixtureOfExperts", "Routing", "grouped_sigmoid_routing"]


class MixtureOfExperts(nn.Module):
    """The ranks split each expert's intermediate features, or with `loader.expert_parallel` the experts."""

    def __init__(
        self,
        loader: WeightLoader,
        hidden_size: int,
        intermediate_size: int,
        num_experts: int,
        routing: Routing,
        *,
        activation: ExpertActivation = ExpertActivation(),  # noqa: B008 (immutable)
        router: str = "gate",
        router_size: int | None = None,  # of the router's input, if that differs from the experts'
        bias: bool = False,  # of the router and of every projection
        interleaved: bool = False,  # as in `ExpertShape`
        shared: MLP | None = None,  # is applied to every token
        shared_gate: str | None = None,  # a module with one output, whose sigmoid scales the shared result
    ) -> None:
        super().__init__()
        _check(num_experts, intermediate_size, routing)
        self.kernels, self.group, self.routing, self.shared = loader.kernels, loader.group, routing, shared
        self.operations = loader.kernels.operations(ExpertOperations)
        if loader.has(f"{router}.layer.weight"):  # Granite's files
            router += ".layer"
        self.router = self.operations.router(
            loader.take(f"{router}.weight", num_experts, router_size or hidden_size),
            loader.take(f"{router}.bias", num_experts) if bias else None,
        )
        shape = ExpertShape(num_experts, hidden_size, intermediate_size, activation, bias, interleaved)
        self.experts = load_experts(loader, shape)
        self.num_experts, self.values_per_expert = num_experts, (shape.num_up + 1) * hidden_size * intermediate_size
        self.shared_gate: Matrix | None = None
        if shared_gate:
            self.elementwise = loader.kernels.operations(ElementwiseOperations)
            self.shared_gate = self.kernels.matrix(loader.take(f"{shared_gate}.weight", 1, hidden_size))

    def forward(self, x: Tensor, batch: Batch, router_input: Tensor | None = None) -> Tensor:
        routes = self.operations.route(x if router_input is None else router_input, self.router, self.routing)
        return self.group.all_reduce(self.operations.experts(x, self.experts, routes, self._shared_term(x, batch)))

    def _shared_term(self, x: Tensor, batch: Batch) -> Tensor | None:
        if self.shared is None:
            return None
        term = self.shared.partial(x, batch)
        if self.shared_gate is None:
            return term
        return self.elementwise.multiply(term, self.kernels.linear(x, self.shared_gate), "sigmoid")


class LatentMixtureOfExperts(nn.Module):
    """Nemotron's: the `routed` experts work on a narrower copy of the input, and the router and `shared` on itself."""

    def __init__(
        self, loader: WeightLoader, hidden_size: int, routed: MixtureOfExperts, shared: MLP, *, bias: bool = False
    ) -> None:
        super().__init__()
        self.kernels, self.elementwise = loader.kernels, loader.kernels.operations(ElementwiseOperations)
        self.routed, self.shared = routed, shared

        def matrix(module: str, rows: int, columns: int) -> Matrix:
            weight = loader.take_weight(f"{module}.weight", rows, columns)
            return self.kernels.matrix(weight, loader.take(f"{module}.bias", rows) if bias else None)

        self.to_latent = matrix("fc1_latent_proj", routed.experts.in_features, hidden_size)
        self.from_latent = matrix("fc2_latent_proj", hidden_size, routed.experts.in_features)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        latent = self.routed.forward(self.kernels.linear(x, self.to_latent), batch, router_input=x)
        return self.elementwise.add(self.kernels.linear(latent, self.from_latent), self.shared.forward(x, batch))


def grouped_sigmoid_routing(loader: WeightLoader, config: Mapping[str, Any], num_experts: int) -> Routing:
    """DeepSeek V3's, which many others took up with its keys. `loader` is that of `MixtureOfExperts`."""
    _check_count("number of experts", num_experts)
    scale = config["routed_scaling_factor"]
    return Routing(
        config["num_experts_per_tok"],
        "sigmoid",
        renormalize=bool(config["norm_topk_prob"]),
        scales=None if scale == 1 else torch.full((num_experts,), float(scale), device=loader.kernels.device),
        choice_bias=loader.copy("gate.e_score_correction_bias", num_experts),
        num_groups=config["n_group"] or 1,
        top_groups=config["topk_group"] or 1,
    )


def _check_count(what: str, value: object, most: int | None = None) -> None:
    if type(value) is not int or not 0 < value <= (most or value):
        wanted = f"a whole number from 1 to {most}" if most else "a positive whole number"
        raise StartupError(f"The {what} is {value!r} in the model's configuration; make it {wanted}.")


def _check(num_experts: int, intermediate_size: int, routing: Routing) -> None:
    """A kernel would choose experts that do not exist."""
    _check_count("number of experts", num_experts)
    _check_count("intermediate size of an expert", intermediate_size)
    _check_count("number of groups of experts (n_group)", groups := routing.num_groups, num_experts)
    _check_count("number of groups for each token (topk_group)", routing.top_groups, groups)
    if routing.top_groups < groups and (num_experts % groups or num_experts == groups):
        raise StartupError(f"{num_experts} experts do not make {groups} equal groups of two or more; mend n_group.")
    _check_count("number of experts for each token", routing.top_k, num_experts * routing.top_groups // groups)
