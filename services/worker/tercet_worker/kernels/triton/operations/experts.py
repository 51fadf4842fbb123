"""Experts with no reading of the device: every grid is sized for the worst routes, and spare programs leave at once."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import torch
import triton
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
from tercet_worker.kernels.reference import ReferenceKernels
from tercet_worker.kernels.triton import tuned
from tercet_worker.kernels.triton.linear import packing, tiles
from tercet_worker.kernels.triton.linear.methods import in_column_order
from tercet_worker.kernels.triton.linear.packing import PackedWeight
from tercet_worker.kernels.triton.linear.products import DeviceWeight, arrays_of, height_of, tile_constants
from tercet_worker.kernels.triton.operations import expert_matmul, expert_routes

_MOST_UNGROUPED_PAIRS = 32
_TILE_ROWS = 16, 64, 128
_TOLERANCE = 0.1  # FP8 arithmetic, twice over, makes half of that


class _Stack(NamedTuple):
    """The same rows of some adjacent experts, which are alike enough for one launch."""

    first: int  # counted from the layer's first expert on this rank
    num_experts: int
    first_output: int
    weight: DeviceWeight
    bias: Tensor | None


@dataclass(frozen=True)
class _StackedExperts(ExpertMatrices):
    inner_features: int
    up: tuple[_Stack, ...]
    down: tuple[_Stack, ...]


@dataclass(frozen=True)
class _Router(Matrix):
    parts: Tensor  # 16-bit matrices, stacked, whose sum is the weight
    bias: Tensor | None


class _Groups(NamedTuple):
    """As `expert_matmul.expert_linear` takes them."""

    order: Tensor | None
    tiles: Tensor
    first: int  # the number in `tiles` of this rank's first expert
    tile_rows: int


class TritonExperts(ExpertOperations):
    graphable = True
    kernels: Any

    def __init__(self, kernels: Kernels) -> None:
        super().__init__(kernels)
        self._checked: dict[object, bool] = {}
        self._tuned: tuned.Tuned = self.kernels.tuned

    def router(self, weight: Tensor, bias: Tensor | None = None) -> Matrix:
        rest, parts = weight.to(self.kernels.device, torch.float32), list[Tensor]()
        while not parts or (len(parts) < 3 and rest.any()):
            parts.append(rest.to(self.kernels.dtype))
            rest = rest - parts[-1]
        bias = None if bias is None else bias.to(self.kernels.device, torch.float32, copy=True)
        return _Router(weight.shape[1], len(weight), None, torch.cat(parts).contiguous(), bias)

    def route(self, x: Tensor, router: Matrix, routing: Routing) -> Routes:
        assert isinstance(router, _Router)
        rows, count, products = len(x), router.out_features, self.kernels.products
        logits = x.new_empty(1, rows, len(router.parts), dtype=torch.float32)
        # One tile for any number of rows, so that there is no second one whose bits could differ.
        tile = tiles.narrow(products.card, 1, len(router.parts))
        products.multiply_into(logits, tile, in_column_order(x, router.parts), router.parts)
        routes = Routes(*(x.new_empty(rows, routing.top_k, dtype=dtype) for dtype in (torch.int32, torch.float32)))
        self.kernels.launch(
            *(expert_routes.top_experts, (rows,), *routes, logits, router.bias, routing.choice_bias, routing.scales),
            EXPERTS=count,
            PARTS=len(router.parts) // count,
            TOP_K=routing.top_k,
            SOFTMAX=routing.scoring == "softmax",
            RENORMALIZE=routing.renormalize,
            GROUPS=routing.num_groups,
            TOP_GROUPS=routing.top_groups,
            BLOCK=max(32, triton.next_power_of_2(count)),
            num_warps=1,
        )
        return routes

    def pack(
        self, experts: Iterable[Expert], count: int, activation: ExpertActivation, first: int = 0
    ) -> ExpertMatrices:
        one = next(experts := iter(experts))
        if self.kernels.chooser.checks and not self._is_right(one, activation):
            self.graphable = False  # type: ignore[misc]
            return super().pack(chain([one], experts), count, activation, first)
        return self._pack(chain([one], experts), count, activation, first)

    def _pack(self, experts: Iterable[Expert], count: int, activation: ExpertActivation, first: int) -> _StackedExperts:
        up, down = list[list[_Stack]](), list[list[_Stack]]()
        for number, expert in enumerate(experts):
            up.append(list(self._runs(number, expert.up, expert.up_bias)))
            down.append(list(self._runs(number, [expert.down], expert.down_bias)))
            features, inner = expert.down.shape
        return _StackedExperts(features, features, None, first, count, activation, inner, _join(up), _join(down))

    def _runs(self, number: int, parts: Iterable[Weight], bias: Tensor | None) -> Iterator[_Stack]:
        """One expert's adjacent parts that can be stacked."""
        kernels, runs, first = self.kernels, list[list[DeviceWeight]](), 0
        for part in parts:
            weight: DeviceWeight = (
                part.to(kernels.device, kernels.dtype)
                if isinstance(part, Tensor)
                else packing.pack(part, kernels.device, kernels.products.card.capability)
            )
            if not (runs and _stacks_on(weight, runs[-1][-1])):
                runs.append([])
            runs[-1].append(weight)
        for weight in map(_stack, runs):
            own = slice(first, first := first + height_of(weight))
            yield _Stack(number, 1, own.start, weight, None if bias is None else bias[own].to(kernels.device).float())

    def _is_right(self, expert: Expert, activation: ExpertActivation) -> bool:
        """The first layer of each kind has an expert checked in every tile, which compiles them too."""
        alone, chooser = self._pack([expert], 1, activation, 0), self.kernels.chooser
        weights = [stack.weight for stack in (*alone.up, *alone.down)]
        layouts = [weight.layout if isinstance(weight, PackedWeight) else None for weight in weights]
        if (key := (*layouts, expert.down.shape, activation, expert.up_bias is None)) not in self._checked:
            what = "experts with " + (layouts[0].description if layouts[0] else "16-bit weights")
            agrees = partial(self._agrees, expert, alone)
            if self._tuned and not chooser.passes(what, "a tuned tile", agrees):
                self._tuned = {}
            self._checked[key] = chooser.passes(what, "the experts' kernel", agrees)
            if not self._checked[key]:
                chooser.give_up(what)
        return self._checked[key]

    def _agrees(self, expert: Expert, alone: _StackedExperts) -> bool:
        device, rows = self.kernels.device, 2 * _MOST_UNGROUPED_PAIRS + 1
        x = torch.randn(rows, alone.in_features, generator=torch.Generator().manual_seed(0)).to(device)
        routes = Routes(x.new_zeros(rows, 1, dtype=torch.int32), x.new_ones(rows, 1))
        reference, x = ExpertOperations(ReferenceKernels(device, torch.float32)), (x / 4).to(self.kernels.dtype)
        expected = reference.experts(x.float(), reference.pack([expert], 1, alone.activation), routes)
        results = [self._experts(x, alone, routes, None, self._group(routes, alone, size)) for size in _TILE_ROWS]
        results.append(self.experts(x[:3], alone, Routes(*(part[:3] for part in routes))))
        if self.kernels.deterministic and not all(torch.equal(one, results[0][: len(one)]) for one in results):
            return False
        return all((one - expected[: len(one)]).norm() <= _TOLERANCE * expected[: len(one)].norm() for one in results)

    def experts(self, x: Tensor, matrices: ExpertMatrices, routes: Routes, added: Tensor | None = None) -> Tensor:
        if not isinstance(matrices, _StackedExperts):
            return super().experts(x, matrices, routes, added)
        if (pairs := routes.expert_ids.numel()) <= _MOST_UNGROUPED_PAIRS:
            groups = _Groups(None, routes.expert_ids.flatten(), matrices.first, _TILE_ROWS[0])
        else:
            typical = pairs / matrices.count
            groups = self._group(routes, matrices, next((n for n in _TILE_ROWS if typical <= n), _TILE_ROWS[-1]))
        return self._experts(x, matrices, routes, added, groups)

    def _group(self, routes: Routes, matrices: _StackedExperts, tile_rows: int) -> _Groups:
        expert_ids, pairs = routes.expert_ids, routes.expert_ids.numel()
        tile_rows = min(tile_rows, tiles.most_expert_rows(self.kernels.products.card))
        order, found = expert_ids.new_empty(pairs), expert_ids.new_empty(pairs // tile_rows + matrices.count, 3)
        arguments = order, found, expert_ids, pairs, matrices.first, len(found)
        self.kernels.launch(expert_routes.group_pairs, (matrices.count,), *arguments, BLOCK_ROWS=tile_rows, BLOCK=2048)
        return _Groups(order, found, 0, tile_rows)

    def _experts(
        self, x: Tensor, matrices: _StackedExperts, routes: Routes, added: Tensor | None, groups: _Groups
    ) -> Tensor:
        (rows, top_k), activation, inner_features = (
            routes.expert_ids.shape,
            matrices.activation,
            matrices.inner_features,
        )
        inner, results = (x.new_empty(rows * top_k, width) for width in (inner_features, matrices.out_features))
        if any(stack.first_output for stack in matrices.up):
            self._multiply(
                sums := x.new_empty(len(inner), (1 + activation.gated) * inner_features), x, matrices.up, groups
            )
            grid, shape = (len(inner), triton.cdiv(inner_features, 512)), {"WIDTH": inner_features, "BLOCK": 512}
            kind = {"ACTIVATION": activation.kind, "GATED": activation.gated}
            self.kernels.launch(expert_matmul.activate, grid, inner, sums, *map(float, activation[1:]), **shape, **kind)
        else:
            self._multiply(inner, x, matrices.up, groups, activation)
        self._multiply(results, inner, matrices.down, groups)
        out, added = x.new_empty(rows, matrices.out_features), None if added is None else added.contiguous()
        self.kernels.launch(
            *(expert_routes.sum_experts, (rows, triton.cdiv(matrices.out_features, 512))),
            *(out, results, *routes, added, matrices.first, matrices.count),
            WIDTH=matrices.out_features,
            TOP_K=top_k,
            BLOCK=512,
        )
        return out

    def _multiply(
        self,
        out: Tensor,
        x: Tensor,
        stacks: Iterable[_Stack],
        groups: _Groups,
        activation: ExpertActivation | None = None,
    ) -> None:
        products, gated = self.kernels.products, bool(activation and activation.gated)
        for first, count, first_output, weight, bias in stacks:
            in_fp8 = isinstance(weight, PackedWeight) and products.has_fp8_arithmetic(weight)
            inputs, scales = products.operands(in_column_order(x, weight), weight, in_fp8=in_fp8)
            height = height_of(weight) // count
            tile = tiles.for_experts(products.card, groups.tile_rows, plain=isinstance(weight, Tensor), fp8=in_fp8)
            problem = problem_name(weight, height, None if groups.order is None else groups.tile_rows)
            tile = tuned.tile_for(self._tuned, problem, tile)._replace(rows=tile.rows)
            if activation:  # its experts are not known in time
                tile = tile._replace(prefetch=0)
            self.kernels.launch(
                *(expert_matmul.expert_linear, (len(groups.tiles) * math.ceil(height / tile.outputs),)),
                *(out[:, first_output:], inputs, scales, arrays_of(weight), bias, groups.order, groups.tiles),
                *(height // 2 if gated else height, inputs.shape[1], out.stride(0), len(inputs)),
                *(groups.first + first, count, *map(float, (activation or ExpertActivation())[1:])),
                PAIRS_PER_ROW=len(out) // len(x),
                ACTIVATION=activation.kind if activation else None,
                GATED=gated,
                **tile_constants(tile, weight, inputs.shape[1]),
            )


def problem_name(weight: DeviceWeight, height: int, tile_rows: int | None) -> str:
    """In the tuned tiles. `height` is one expert's, and there are no `tile_rows` where pairs are not grouped."""
    if isinstance(weight, Tensor):
        what = f"16-bit weights, {height}x{weight.shape[1]}"
    else:
        what = f"{weight.layout.description}, {height}x{weight.layout.columns}"
    return f"experts with {what}, " + (f"tiles of {tile_rows} rows" if tile_rows else "single rows")


def _stacks_on(weight: DeviceWeight, above: DeviceWeight) -> bool:
    if isinstance(weight, Tensor) or isinstance(above, Tensor):
        return isinstance(weight, Tensor) and isinstance(above, Tensor)
    return weight.stacks_on(above)


def _stack(weights: list[Any]) -> DeviceWeight:
    return torch.cat(weights).contiguous() if isinstance(weights[0], Tensor) else packing.stack(weights)


def _join(experts: list[list[_Stack]]) -> tuple[_Stack, ...]:
    """Each expert's runs, joined to the same rows of the expert before it where they are alike."""
    joined: dict[tuple[int, int], list[list[_Stack]]] = {}
    for run in chain.from_iterable(experts):
        stacks = joined.setdefault((run.first_output, height_of(run.weight)), [])
        last = stacks[-1][-1] if stacks else None
        if not (last and last.first + 1 == run.first and _stacks_on(run.weight, last.weight)):
            stacks.append([])
        stacks[-1].append(run)
    return tuple(
        runs[0]._replace(
            num_experts=len(runs),
            weight=_stack([run.weight for run in runs]),
            bias=None if runs[0].bias is None else torch.cat([run.bias for run in runs if run.bias is not None]),
        )
        for runs in chain.from_iterable(joined.values())
    )
