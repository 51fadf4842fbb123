"""What `gpu_tune.py` times: each problem of the triton kernels in the shapes of real models, with tiles to try."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpu_timing import device
from tercet_worker.kernels.base import AttentionParams, CacheShape, Gate
from tercet_worker.kernels.operations.experts import Expert, ExpertActivation, ExpertOperations, Routing
from tercet_worker.kernels.quantized_weight import Weight
from tercet_worker.kernels.triton import attention_tiles
from tercet_worker.kernels.triton.backend import TritonKernels
from tercet_worker.kernels.triton.linear import packing, tiles
from tercet_worker.kernels.triton.linear.products import Method, problem_name
from tercet_worker.kernels.triton.linear.tiles import Card, Tile
from tercet_worker.kernels.triton.operations import experts
from tests.support.batches import make_batch
from tests.worker.gpu.formats import random_weight

Work = Callable[[], list[Tensor]]
MatrixShape = tuple[int, int, Gate | None]
H100 = Card((9, 0), 132)


class Case(NamedTuple):
    name: str  # of the problem, in the tuned tiles
    family: str  # its cases have the same compiled kernel for a tile
    tiles: list[Any]  # the usual one comes first
    run: Callable[[Any], list[Tensor]]
    expected: Work  # the bits that every tile must give
    launches: int  # in one run
    beside: dict[str, Work]  # these give other bits, and are timed only for comparison


class Sizes(NamedTuple):
    matrices: Sequence[tuple[str, MatrixShape]]  # a format, and a weight's rows, columns and gate
    ranges: Sequence[dict[float, int]]  # by the most rows of a range, the rows to time. The first have the targets
    heads: Sequence[tuple[int, int, int]]  # of queries, of keys and values, and their size
    sequences: dict[str, list[tuple[int, int]]]  # for each phase of attention, how many of what length
    experts: tuple[int, int, int, int]  # their number, those of a row, and the hidden and inner sizes
    expert_rows: dict[int | None, int]  # by a tile's rows, the rows of a step that has such tiles
    cold_bytes: int  # so many are too many for the card's cache
    most_tiles: int | None = None


_8B: list[MatrixShape] = [(6144, 4096, None), (4096, 4096, None), (28672, 4096, "silu"), (4096, 14336, None)]
_1B: list[MatrixShape] = [(3072, 2048, None), (2048, 2048, None), (16384, 2048, "silu"), (2048, 8192, None)]
_30B: list[MatrixShape] = [(5120, 2048, None), (2048, 4096, None)]
_HEADS: list[MatrixShape] = [(128256, 4096, None), (128256, 2048, None), (151936, 2048, None)]
FULL = Sizes(
    [*product(["16-bit"], _8B + _1B + _HEADS), *product(["FP8 by block"], _8B + _30B)],
    [{16: 1, 256: 256, math.inf: 8192}, {rows: rows for rows in (32, 64, 128, 192, 384, 512, 768, 1024, 1536, 2048)}],
    [(32, 8, 128), (32, 8, 64), (32, 4, 128)],
    {"prefill": [(4, 2048)], "decode": [(256, 192), (64, 2048)], "split_decode": [(1, 192), (1, 4096), (8, 1024)]},
    (128, 8, 2048, 768),
    {None: 1, 16: 32, 64: 512, 128: 8192},
    300 << 20,
)
TINY = Sizes(
    [("16-bit", (32, 64, "silu")), ("FP8 by block", (16, 128, None))],
    [{16: 1}, {math.inf: 3}],
    [(2, 1, 16)],
    {"prefill": [(1, 32)], "decode": [(5, 32)], "split_decode": [(1, 32)]},
    (2, 1, 16, 16),
    {None: 1, 64: 33},
    0,
    2,
)
"""For the interpreter."""

_NARROW = [(16, 256, 2, 6), (16, 512, 2, 4), (32, 256, 4, 4), (32, 256, 4, 7), (32, 512, 4, 3), (32, 128, 4, 8)]
_NARROW += [(64, 128, 4, 3), (64, 128, 4, 5), (64, 128, 4, 10), (64, 256, 4, 5), (128, 64, 4, 4)]
_PREFETCHES = 0, 64 << 10, 128 << 10
_MIDDLE = [(64, 16, 256, 4, 5), (64, 32, 128, 4, 8), (64, 32, 128, 4, 4), (64, 64, 128, 4, 6), (64, 64, 64, 4, 6)]
_MIDDLE += [(64, 128, 64, 4, 4), (64, 128, 64, 4, 8), (128, 32, 128, 4, 5), (128, 64, 64, 4, 4), (128, 64, 64, 4, 8)]
_MIDDLE += [(256, 32, 64, 8, 6), (256, 64, 64, 8, 5)]
_WIDE = [(128, 128, 64, 8, 5), (128, 128, 64, 4, 3), (128, 128, 64, 4, 6), (128, 256, 64, 8, 4), (256, 128, 64, 8, 4)]
_PACKED_FEW = [(16, 64, 128, 4, stages) for stages in (3, 5, 8, 12)] + [(16, 128, 128, 8, 4)]
_PACKED_MANY = [(32, 64, 128, 4, 8), (64, 64, 128, 4, 5), (64, 128, 128, 8, 4), (128, 64, 128, 4, 4)]
_PACKED_MANY += [(128, 128, 128, 8, 4), (64, 256, 128, 8, 4)]
_DECODE = [(16, 4, 2), (16, 4, 5), (16, 4, 7), (16, 2, 5), (16, 8, 5), (64, 4, 5)]
_PREFILL = [(128, 8, 2), (128, 8, 3), (128, 8, 4), (128, 8, 5), (64, 4, 3), (64, 4, 5)]
_FEW_PAIRS: list[dict[str, int]] = [{"stages": 4}, {"stages": 8}, {"prefetch": 0}, {"outputs": 128, "warps": 8}]
_MANY_PAIRS: list[dict[str, int]] = [{"stages": 4}, {"stages": 5}, {"outputs": 64, "warps": 4}, {"outputs": 256}]


def product_tiles(card: Card, usual: Method, rows: int, *, plain: bool) -> list[Tile]:
    """In every schedule that has room for the sums of `usual`'s splits."""
    if not plain:
        few = [Tile(*sizes)._replace(prefetch=size) for sizes in _PACKED_FEW for size in _PREFETCHES[::2]]
        found = few if rows <= 16 else [Tile(*sizes) for sizes in _PACKED_MANY if sizes[0] < 2 * rows]
    elif rows <= tiles.MOST_NARROW_ROWS:
        fetched = _PREFETCHES if rows <= 16 else _PREFETCHES[1:2]
        found = [Tile(max(16, rows), *sizes, None, size) for sizes in _NARROW for size in fetched]
    else:
        sizes = [*(_MIDDLE if rows <= 512 else ()), *_WIDE]
        found = [Tile(*one)._replace(copy_engine=card.capability[0] == 9) for one in sizes if one[0] < 2 * rows]
    wide = [tile for tile in found if tile.copy_engine and tile.rows * tile.outputs >= 128 * 128 and rows >= 256]
    if usual.splits == 1:
        return found + [tile._replace(persistent=True, stages=stages) for tile in wide for stages in (3, 4)]
    serial = [tile._replace(schedule="serial") for tile in found if tile.rows * tile.outputs <= 2048 * tile.warps]
    return found + serial + [tile._replace(schedule="chained") for tile in wide]


def _random(kind: str, rows: int, columns: int) -> Weight:
    if kind == "16-bit":
        return _activations(rows, columns) / math.sqrt(columns)
    weight: Weight = random_weight(kind, rows, columns).map_tensors(lambda tensor: tensor.to(device()))
    return weight


def _activations(*sizes: int) -> Tensor:
    return torch.randn(sizes, device=device(), dtype=torch.bfloat16)


def matrix_cases(
    modes: list[TritonKernels], kind: str, shape: MatrixShape, ranges: dict[float, int], cold_bytes: int
) -> Iterator[Case]:
    """Each product is followed by a norm, as in a model."""
    (height, inputs, gate), (exact, fast) = shape, modes
    part = _random(kind, part_rows := math.gcd(height, 512), inputs)
    matrices: list[Any] = []
    while not matrices or sum(matrix.nbytes for matrix in matrices) < cold_bytes:
        matrices.append(exact.matrix([part] * (height // part_rows)))
    weights, row, ones = [matrix.weight for matrix in matrices], _activations(1, 64), torch.ones(64, device=device())

    def step(method: Method, x: Tensor, some: list[Any]) -> list[Tensor]:
        for weight in some:
            out = method.multiply(x, weight, None, gate)
            exact.rms_norm(row, ones, 1e-5)
        return [out]

    def with_tile(usual: Method, x: Tensor, some: list[Any], tile: Tile) -> list[Tensor]:
        assert usual.with_tile
        return step(usual.with_tile(tile), x, some)

    for (most, rows), kernels in product(ranges.items(), modes):
        methods = kernels.products.usual_candidates(weights[0]).get(most)
        if not (methods and methods[0].with_tile) or (height > 100_000 and rows > 512):  # a head gets no whole prompt
            continue
        usual, some = methods[0], weights if rows < 1024 else weights[:2]
        x, beside = _activations(rows if cold_bytes else min(rows, 3), inputs), dict[str, Work]()
        if kernels is exact:
            quickest = next(own[0] for limit, own in fast.products.candidates(weights[0]).items() if rows <= limit)
            beside["not deterministic"] = partial(step, quickest, x, some)
        if kind == "16-bit" and usual.splits > 1 and rows > tiles.MOST_NARROW_ROWS:
            unsplit = kernels.products.fused(tiles.large(kernels.products.card, rows, height, inputs))
            beside["unsplit"] = partial(step, unsplit, x, some)
        yield Case(
            problem_name(weights[0], usual, most),
            f"{kind} {gate} {usual.splits > 1}" + f" {inputs} {usual.name}" * (kind != "16-bit"),
            [usual.tile, *product_tiles(kernels.products.card, usual, rows, plain=kind == "16-bit")],
            partial(with_tile, usual, x, some),
            partial(step, methods[-1] if kernels is exact else usual, x, some),
            len(some),
            beside,
        )


def attention_cases(kernels: TritonKernels, heads: int, kv_heads: int, size: int, sizes: Sizes) -> Iterator[Case]:
    most = max(count * length for some in sizes.sequences.values() for count, length in some)
    caches = kernels.new_cache(CacheShape(2 if sizes.cold_bytes else 1, kv_heads, size, 32), most // 32)
    for cache in caches:
        cache.keys.normal_(), cache.values.normal_()
    problem = attention_tiles.Problem(heads // kv_heads, size, False, kernels.deterministic)
    usual = problem.usual_tiles(kernels.products.card)

    def step(name: str, inputs: list[tuple[Tensor, Any]], tile: attention_tiles.Tile) -> list[Tensor]:
        kernels.tuned[name] = tile._asdict()
        kernels.chosen_tiles.clear()
        params = AttentionParams(size**-0.5)
        return [kernels.attention(queries, cache, batch, params) for cache in caches for queries, batch in inputs]

    for phase, tile in usual._asdict().items():
        inputs = []
        for count, length in sizes.sequences[phase]:
            tables = torch.arange(count * length // 32).view(count, -1).tolist()
            spans = [(table, 0 if phase == "prefill" else length - 1, length) for table in tables]
            batch = make_batch(spans, 32, device())
            inputs.append((_activations(len(batch.positions), heads * size), batch))
        others = (
            attention_tiles.Tile(n, tile.keys, *rest) for n, *rest in (_PREFILL if phase == "prefill" else _DECODE)
        )
        run, name = partial(step, problem.name(phase), inputs), problem.name(phase)
        yield Case(
            name,
            name,
            [tile, *others],
            run,
            partial(run, usual.prefill if kernels.deterministic else tile),
            len(caches),
            {},
        )


def expert_cases(kernels: TritonKernels, kind: str, sizes: Sizes) -> Iterator[Case]:
    """A whole layer, with the tile of one of its two products changed. Each launch has other rows and experts."""
    (count, top_k, hidden, inner), card = sizes.experts, kernels.products.card
    operations, up, down = (
        kernels.operations(ExpertOperations),
        _random(kind, 2 * inner, hidden),
        _random(kind, hidden, inner),
    )
    matrices = operations.pack([Expert([up], down)] * count, count, ExpertActivation())
    router = operations.router(torch.randn(count, hidden).bfloat16() / hidden**0.5)

    def step(name: str, inputs: Tensor, tile: Tile) -> list[Tensor]:
        kernels.tuned.clear()
        kernels.tuned[name] = tile._asdict()
        return [operations.experts(x, matrices, operations.route(x, router, Routing(top_k))) for x in inputs]

    for (tile_rows, rows), part in product(sizes.expert_rows.items(), (up, down)):
        if (tile_rows or 0) > tiles.most_expert_rows(card):
            continue
        weight = part if isinstance(part, Tensor) else packing.pack(part, device(), card.capability)
        in_fp8 = not isinstance(weight, Tensor) and kernels.products.has_fp8_arithmetic(weight)
        usual = tiles.for_experts(card, tile_rows or 16, plain=kind == "16-bit", fp8=in_fp8)
        name = experts.problem_name(weight, part.shape[0], tile_rows)
        inputs = _activations(8 if sizes.cold_bytes and rows <= 32 else 1, rows, hidden)
        others = [usual._replace(**changes) for changes in (_FEW_PAIRS if usual.rows == 16 else _MANY_PAIRS)]  # type: ignore[arg-type]
        run = partial(step, name, inputs)
        yield Case(name, name, [usual, *others], run, partial(run, usual), len(inputs), {})


def _all_cases(sizes: Sizes) -> Iterator[Case]:
    card = None if device().type == "cuda" else H100._replace(num_sms=2)
    modes = [TritonKernels(device(), torch.bfloat16, deterministic=on, card=card) for on in (True, False)]
    for kernels in modes:
        kernels.chooser.checks = False
        kernels.tuned.clear()
    for number, ranges in enumerate(sizes.ranges):
        for kind, shape in sizes.matrices:
            yield from matrix_cases(modes, kind, shape, ranges, sizes.cold_bytes)
        if number == 0:
            for heads, kernels in product(sizes.heads, modes):
                yield from attention_cases(kernels, *heads, sizes)
            for kind in ("FP8 by block", "16-bit"):
                yield from expert_cases(modes[0], kind, sizes)


def cases(sizes: Sizes) -> Iterator[Case]:
    """Those that the targets rest on come first. A problem that both modes have is held to the deterministic bits."""
    seen = set()
    for case in _all_cases(sizes):
        if case.name not in seen:
            seen.add(case.name)
            yield case._replace(tiles=list(dict.fromkeys(case.tiles))[: sizes.most_tiles])
