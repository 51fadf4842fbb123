"""Times the tile that the triton back end chooses beside the others, for matrices, attention and experts.

No tile changes a result, so a faster one can go straight into `tiles.py` or `TritonKernels.tiles`. One that does give
other bits is marked `!`. It takes about three minutes on an H100 with 16 cores, most of it compiling.
"""

import argparse
import multiprocessing
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import product
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor

from gpu_timing import graph_seconds
from tercet_worker.kernels.base import AttentionParams, CacheShape, Gate
from tercet_worker.kernels.operations.experts import Expert, ExpertActivation, ExpertOperations, Routing
from tercet_worker.kernels.triton import backend
from tercet_worker.kernels.triton.backend import TritonKernels
from tercet_worker.kernels.triton.linear.products import Method
from tercet_worker.kernels.triton.linear.tiles import Tile
from tests.support.batches import make_batch
from tests.worker.gpu.formats import random_weight

MATRICES: list[tuple[int, int, Gate | None]] = [
    *((6144, 4096, None), (4096, 4096, None), (28672, 4096, "silu"), (4096, 14336, None)),
    *((3072, 2048, None), (16384, 2048, "silu"), (2048, 8192, None)),
]
_NARROW = [(16, 256, 2, 6), (16, 512, 2, 4), (32, 256, 4, 4), (32, 256, 4, 7), (32, 512, 4, 3), (32, 128, 4, 8)]
_NARROW += [(64, 128, 4, 3), (64, 128, 4, 5), (64, 128, 4, 10), (64, 256, 4, 5), (128, 64, 4, 4)]
_PREFETCHES = 0, 32 << 10, 128 << 10
_MIDDLE = [(64, 16, 256, 4, 5), (64, 32, 128, 4, 8), (64, 32, 128, 4, 4), (64, 64, 128, 4, 6), (64, 64, 64, 4, 6)]
_MIDDLE += [(64, 128, 64, 4, 4), (64, 128, 64, 4, 8), (128, 32, 128, 4, 5), (128, 64, 64, 4, 4), (128, 64, 64, 4, 8)]
_WIDE = [(128, 128, 64, 8, 5), (128, 128, 64, 4, 3), (128, 256, 64, 8, 4), (256, 128, 64, 8, 4)]
_FP8_FEW = [(16, 64, 128, 4, stages) for stages in (4, 8, 14)]
_FP8_MANY = [(32, 64, 128, 4, 8), (64, 64, 128, 4, 5), (64, 128, 128, 8, 4), (128, 64, 128, 4, 4)]
_FP8_MANY += [(128, 128, 128, 8, 4), (64, 256, 128, 8, 4), (64, 128, 128, 4, 4)]
_DECODE = [(16, 4, 3), (16, 4, 5), (16, 4, 7), (16, 2, 5), (16, 8, 5), (64, 4, 5)]
_PREFILL = [(128, 8, 3), (128, 8, 5), (64, 4, 3), (64, 4, 5), (128, 8, 2)]
_ROWS = 1, 32, 64, 128, 256, 512, 2048, 8192


class Case(NamedTuple):
    name: str
    launches: int
    variants: dict[str, Callable[[], Tensor]]  # the chosen one comes first


def _name(tile: tuple[Any, ...]) -> str:
    return ",".join(str(int(part)) for part in tile if part)


def _plain_methods(kernels: TritonKernels, rows: int, chosen: Method) -> Iterator[Method]:
    products = kernels.products
    if rows <= 32:
        yield from (products.fused(Tile(max(16, rows), *sizes, None, 64 << 10)) for sizes in _NARROW)
        yield from (products.fused(chosen.tile._replace(prefetch=size)) for size in _PREFETCHES if chosen.tile)
    if products.card.capability[0] != 9:
        yield from (products.fused(Tile(*sizes)) for sizes in _MIDDLE + _WIDE if rows > 32)
        return
    yield from (products.large(Tile(*sizes)) for sizes in _MIDDLE if 32 <= rows <= 512)
    yield from (products.large(Tile(*sizes)) for sizes in _WIDE if rows >= 128)
    yield from (products.large(Tile(*sizes[:4], 3)._replace(persistent=True)) for sizes in _WIDE[2:] if rows >= 256)


def _other_methods(kernels: TritonKernels, name: str, rows: int, chosen: Method) -> Iterator[Method]:
    if name == "16-bit":
        yield from _plain_methods(kernels, rows, chosen)
    elif name.startswith("FP8"):
        few = [Tile(*sizes)._replace(prefetch=size) for sizes in _FP8_FEW for size in _PREFETCHES[::2]]
        some = few if rows == 1 else [Tile(*sizes) for sizes in _FP8_MANY]
        yield from (kernels.products.fused(tile, in_fp8=True) for tile in some)


def matrix_cases(kernels: TritonKernels, fast: TritonKernels, *, small: bool) -> Iterator[Case]:
    """Each product is followed by a norm, as in a model. The weights are together too large for the card's cache."""
    for name, (height, inputs, gate) in [
        *product(["16-bit"], MATRICES),
        *product(["FP8 by block", "int4"], MATRICES[1:4]),
    ]:
        part = torch.randn(512, inputs) / 64 if name == "16-bit" else random_weight(name, 512, inputs)
        part = part.cuda() if isinstance(part, Tensor) else part.map_tensors(Tensor.cuda)
        count = 1 if small else max(3, min(12, 160_000_000 // (height * inputs)))
        weights = [kernels.matrix([part] * (height // 512)).weight for _ in range(count)]  # type: ignore[attr-defined]
        row, ones = torch.randn(1, 4096, device="cuda").bfloat16(), torch.ones(4096, device="cuda")

        def step(method: Method, x: Tensor, weights: list[Any] = weights, gate: Gate | None = gate) -> Tensor:
            for weight in weights:
                out = method.multiply(x, weight, None, gate)
                kernels.rms_norm(row, ones, 1e-5)  # noqa: B023
            return out

        for rows in _ROWS:
            chosen, quickest = (
                next(methods[0] for most, methods in one.products.candidates(weights[0]).items() if rows <= most)
                for one in (kernels, fast)
            )
            others = _other_methods(kernels, name, rows, chosen)
            methods = {f"chosen {_name(chosen.tile or ())}": chosen, f"~{quickest.name}": quickest}
            if name == "16-bit":
                methods["~cuBLAS"] = fast.products.candidates(weights[0])[float("inf")][0]
            methods |= {method.name[4:8] + _name(method.tile or ()): method for method in others}
            x, some = torch.randn(rows, inputs, device="cuda").bfloat16(), weights if rows < 2048 else weights[:2]
            variants = {label: partial(step, method, x, some) for label, method in methods.items()}
            yield Case(f"{name} {height}x{inputs}, {rows} rows", len(some), dict(variants))


def attention_cases(kernels: TritonKernels, *, small: bool) -> Iterator[Case]:
    for size in (128, 64):
        caches = kernels.new_cache(CacheShape(1 if small else 4, 8, size, 32), 4096)
        for cache in caches:
            cache.keys.normal_(), cache.values.normal_()

        def step(tile: backend.Tile | None, queries: Tensor, batch: Any, caches: Any = caches) -> Tensor:
            with patch.object(kernels, "tiles", (lambda *_: (tile, tile)) if tile else kernels.tiles):
                return [kernels.attention(queries, cache, batch, AttentionParams(0.1)) for cache in caches][-1]

        decodes = [(1, 192), (1, 2048), (1, 32768), (32, 192), (32, 4096), (256, 192)]
        for count, length, first in [(4, 2048, 0), (1, 16384, 0), *((n, length, length - 1) for n, length in decodes)]:
            tables = torch.arange(count * length // 32).view(count, -1).tolist()
            batch = make_batch([(table, first, length) for table in tables], 32, "cuda")
            queries = torch.randn(len(batch.positions), 32 * size, device="cuda").bfloat16()
            others = [backend.Tile(rows, 64, *rest) for rows, *rest in (_DECODE if first else _PREFILL)]
            variants = {
                _name(tile) if tile else "chosen": partial(step, tile, queries, batch) for tile in [None, *others]
            }
            name = f"{'decode' if first else 'prefill'} attention, heads of {size}, {count} x {length}"
            yield Case(name, len(caches), dict(variants))


def expert_cases(kernels: TritonKernels, *, small: bool) -> Iterator[Case]:
    """In the shape of Qwen3-30B-A3B. Each launch has other rows, and so other experts."""
    operations = kernels.operations(ExpertOperations)
    for name in ("FP8 by block", "16-bit"):
        up, down = (
            torch.randn(shape, device="cuda") / 45
            if name == "16-bit"
            else random_weight(name, *shape).map_tensors(Tensor.cuda)
            for shape in ((1536, 2048), (2048, 768))
        )
        experts = operations.pack([Expert([up], down)] * 128, 128, ExpertActivation())
        router = operations.router(torch.randn(128, 2048).bfloat16() / 45)

        def step(changes: dict[str, Any], inputs: Tensor, experts: Any = experts, router: Any = router) -> Tensor:
            usual = operations.tile  # type: ignore[attr-defined]
            with patch.object(operations, "tile", lambda *sizes, **kind: usual(*sizes, **kind)._replace(**changes)):
                return [operations.experts(x, experts, operations.route(x, router, Routing(8))) for x in inputs][-1]

        for rows in (1, 32, 256, 8192):
            inputs = torch.randn(1 if small or rows > 256 else 6, rows, 2048, device="cuda").bfloat16()
            others: list[dict[str, Any]] = [{"stages": 3}, {"stages": 8}, {"prefetch": 0}, {"outputs": 128}]
            if rows > 256:
                others = [{"stages": 3}, {"stages": 5}, {"outputs": 64, "warps": 4}, {"outputs": 256}]
            variants = {str(changes or "chosen"): partial(step, changes, inputs) for changes in [{}, *others]}
            yield Case(f"{name} experts, {rows} rows", len(inputs), dict(variants))


def cases(*, small: bool) -> Iterator[Case]:
    kernels, fast = (TritonKernels(torch.device("cuda", 0), torch.bfloat16, deterministic=on) for on in (True, False))
    kernels.chooser.checks = False
    yield from attention_cases(kernels, small=small)
    yield from expert_cases(kernels, small=small)
    yield from matrix_cases(kernels, fast, small=small)


def compile_share(share: int, shares: int) -> None:
    """Into Triton's cache on disk."""
    numbers: dict[tuple[str, str], int] = {}
    for case in cases(small=True):
        for label, variant in case.variants.items():
            if numbers.setdefault((case.name[:6], label), len(numbers)) % shares == share:
                with suppress(Exception):  # the timing will show it
                    variant()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=min(os.cpu_count() or 1, 12), help="processes that compile")
    parser.add_argument("--compile-only", action="store_true")
    arguments = parser.parse_args()
    if arguments.jobs:
        with multiprocessing.get_context("spawn").Pool(arguments.jobs) as pool:
            pool.map(partial(compile_share, shares=arguments.jobs), range(arguments.jobs))
    print("Microseconds a launch: the chosen tile's, and then the others from the fastest. ~ need not give its bits.")
    for name, launches, variants in () if arguments.compile_only else cases(small=False):
        expected, cells = None, []
        for label, variant in variants.items():
            try:
                result = variant()
            except Exception as error:  # it needs too much shared memory, say
                cells.append((float("inf"), f"{label}: {type(error).__name__}"))
                continue
            expected = result if expected is None else expected
            mark, time = (
                "!" * (label[0] != "~" and not torch.equal(result, expected)),
                graph_seconds(variant) / launches,
            )
            cells.append((time, f"{label}{mark} {1e6 * time:.1f}"))
        print(f"{name}: " + " | ".join(cell for _, cell in [cells[0], *sorted(cells[1:])]), flush=True)


if __name__ == "__main__":
    main()
