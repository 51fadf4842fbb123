"""Launches the Triton kernels. Plain weights and the cache are laid out as in the reference back end."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import triton
from torch import Tensor

from tercet_worker.kernels import self_check
from tercet_worker.kernels.base import (
    FP8,
    Activation,
    AttentionParams,
    Batch,
    DenseMatrix,
    Gate,
    LayerCache,
    LoraSlots,
    Matrix,
    Operations,
    QKNorm,
    SamplingMetadata,
)
from tercet_worker.kernels.operations.experts import ExpertOperations
from tercet_worker.kernels.quantized_weight import QuantizedWeight, Weight, as_parts
from tercet_worker.kernels.reference import ReferenceKernels, rotary_rows
from tercet_worker.kernels.triton import attention, attention_tiles, rowwise, sampling, tuned
from tercet_worker.kernels.triton.attention_tiles import Tile, Tiles
from tercet_worker.kernels.triton.cache import install as install_cache
from tercet_worker.kernels.triton.kv_cache import for_reading, for_writing
from tercet_worker.kernels.triton.linear.methods import MethodChooser, Methods, PackedMatrix, multiply
from tercet_worker.kernels.triton.linear.packing import PackedWeight, pack, stack
from tercet_worker.kernels.triton.linear.products import Products
from tercet_worker.kernels.triton.linear.tiles import Card
from tercet_worker.kernels.triton.operations import OVERRIDES
from tercet_worker.kernels.triton.operations.experts import TritonExperts

_MAX_SPLITS = 32
_VOCABULARY_BLOCK = 4096


@dataclass(frozen=True)
class _MixedMatrix(Matrix):
    """Its rows differ in format, so each part has a product of its own."""

    parts: tuple[Matrix, ...]


def _power_of_two(least: int) -> int:
    return max(16, 1 << (least - 1).bit_length())


def _card_of(device: torch.device) -> Card:
    if device.type != "cuda":
        return Card((8, 0), 8)
    found = torch.cuda.get_device_properties(device)
    return Card((found.major, found.minor), found.multi_processor_count)


class TritonKernels(ReferenceKernels):
    """With `deterministic`, a token's bits depend on nothing but its own sequence."""

    name = "triton"
    overrides = OVERRIDES | {ExpertOperations: TritonExperts}

    def __init__(
        self, device: torch.device, dtype: torch.dtype, *, deterministic: bool = False, card: Card | None = None
    ) -> None:
        """`card` is one to stand in for, under the interpreter."""
        super().__init__(device, dtype)
        install_cache()
        self.deterministic = deterministic
        self._graph_pool: Any = None
        card = card or _card_of(device)
        self.num_sms, self.overlaps = card.num_sms, device.type == "cuda" and card.capability >= (9, 0)
        self.tuned = tuned.load(torch.cuda.get_device_name(device)) if device.type == "cuda" else {}
        self.chosen_tiles: dict[tuple[int, ...], Tiles] = {}
        self.products = Products(self.launch, device, dtype, card, self.tuned, deterministic=deterministic)
        self.chooser = MethodChooser(self.products, dtype, checks=device.type == "cuda", deterministic=deterministic)
        self.hardware += ", deterministic" if deterministic else ""

    def launch(self, kernel: Any, grid: Any, /, *arguments: Any, **constants: Any) -> None:
        """Every launch passes through here, so that a test can compile them for cards that it does not have."""
        kernel[grid](*arguments, **self.launch_options(kernel) | constants)

    def launch_options(self, kernel: Any) -> dict[str, bool]:
        if "OVERLAP" not in kernel.arg_names:
            return {"enable_fp_fusion": True}
        return {"enable_fp_fusion": True, "OVERLAP": self.overlaps, "launch_pdl": self.overlaps}

    def _new_operations(self, kind: type[Operations]) -> Operations:
        """A kind that fails its check falls back alone."""
        own = super()._new_operations(kind)
        if type(own) is kind or not self.chooser.checks:
            return own
        what, reference = kind.__name__, kind(self_check.reference_for(self))
        if self.chooser.passes(what, "a kernel", lambda: not self_check.operations_mismatch(own, reference)):
            return own
        self.chooser.give_up(what)
        return kind(self)

    def graph(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        if self.device.type != "cuda":
            return step
        step()  # compiles, and lets cuBLAS and NCCL set themselves up, none of which can be captured
        graph, self._graph_pool = torch.cuda.CUDAGraph(), self._graph_pool or torch.cuda.graph_pool_handle()
        with torch.cuda.graph(graph, self._graph_pool, capture_error_mode="thread_local"):
            result = step()

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None) -> tuple[Tensor, Tensor]:
        x, (rows, width) = x.contiguous(), x.shape
        out, total = torch.empty_like(x), x if residual is None else torch.empty_like(x)
        block = _power_of_two(width)
        warps = min(max(block // 512, 1), 16)
        shape = {"WIDTH": width, "BLOCK": block, "ADD": residual is not None, "num_warps": warps}
        added = x if residual is None else residual.contiguous()
        self.launch(rowwise.rms_norm, (rows,), out, total, x, added, weight, eps, **shape)
        return out, total

    def matrix(
        self, weights: Weight | Sequence[Weight], bias: Tensor | None = None, gate: Gate | None = None
    ) -> Matrix:
        if all(isinstance(part, Tensor) for part in as_parts(weights)):
            return self._plain(weights, bias, gate)
        matrices, first, runs = [], 0, self._runs(as_parts(weights))
        own_gate = gate if len(runs) == 1 else None
        for parts, packed in runs:
            rows = slice(first, first := first + sum(part.shape[0] for part in parts))
            own_bias = None if bias is None else self._copy(bias[rows], self.dtype)
            quantized = [part for part in parts if isinstance(part, QuantizedWeight)]
            matrix = self.chooser.matrix(stack(packed), quantized, own_bias, own_gate) if packed else None
            matrices.append(matrix or self._plain(parts, own_bias, own_gate))
        if len(matrices) == 1:
            return matrices[0]
        return _MixedMatrix(matrices[0].in_features, first // 2 if gate else first, gate, tuple(matrices))

    def _plain(self, weights: Weight | Sequence[Weight], bias: Tensor | None, gate: Gate | None) -> Matrix:
        """As the reference lays it out."""
        if isinstance(matrix := super().matrix(weights, bias, gate), DenseMatrix):
            self._methods(matrix)
        return matrix

    def _methods(self, matrix: Matrix) -> Methods | None:
        """None leaves it to the reference."""
        if isinstance(matrix, DenseMatrix):
            return self.chooser.for_plain(matrix.weight, matrix.bias, matrix.gate)
        return matrix.methods if isinstance(matrix, PackedMatrix) else None

    def new_lora(self, matrix: Matrix, rank: int, num_slots: int) -> LoraSlots:
        lora = super().new_lora(matrix, rank, num_slots)
        for own in (lora.lora_a, lora.lora_b):  # zeros would pass any check
            own.weight.normal_(std=0.05, generator=torch.Generator(self.device).manual_seed(0))
            self._methods(own)
            own.weight.zero_()
        return lora

    def _runs(self, parts: list[Weight]) -> list[tuple[list[Weight], list[PackedWeight]]]:
        """Adjacent parts that can be stacked, as they were and packed. A plain one stands alone."""
        runs: list[tuple[list[Weight], list[PackedWeight]]] = []
        for part in parts:
            packed = [] if isinstance(part, Tensor) else [pack(part, self.device, self.products.card.capability)]
            if not (packed and runs and runs[-1][1] and packed[0].stacks_on(runs[-1][1][-1])):
                runs.append(([], []))
            runs[-1][0].append(part)
            runs[-1][1].extend(packed)
        return runs

    def _rows(self, matrix: Matrix, token_ids: Tensor) -> Tensor:
        if isinstance(matrix, PackedMatrix):
            return matrix.rows(self.products, token_ids)
        if not isinstance(matrix, _MixedMatrix):
            return super()._rows(matrix, token_ids)
        out, first = token_ids.new_zeros((), dtype=self.dtype), 0
        for part in matrix.parts:
            rows = self._rows(part, (token_ids - first).clamp(0, part.out_features - 1))
            out, first = torch.where(token_ids[:, None] >= first, rows, out), first + part.out_features
        return out

    def linear(self, x: Tensor, matrix: Matrix, activation: Activation | None = None) -> Tensor:
        if matrix.gate and isinstance(matrix, DenseMatrix | PackedMatrix) and (methods := self._methods(matrix)):
            return multiply(methods, x, matrix.weight, matrix.bias, matrix.gate)
        return super().linear(x, matrix, activation)

    def _matmul(self, x: Tensor, matrix: Matrix) -> Tensor:
        if isinstance(matrix, _MixedMatrix):
            return torch.cat([self._matmul(x, part) for part in matrix.parts], dim=1)
        if isinstance(matrix, DenseMatrix | PackedMatrix) and (methods := self._methods(matrix)):
            return multiply(methods, x, matrix.weight, matrix.bias, None)
        return super()._matmul(x, matrix)

    def _act_and_mul(self, gate_up: Tensor, activation: Gate) -> Tensor:
        return self.products.act_and_mul(gate_up, activation)

    def rope_and_cache(
        self,
        qkv: Tensor,
        rotary: Tensor,
        cache: LayerCache,
        batch: Batch,
        norms: QKNorm | None = None,
        cache_scales: Tensor | None = None,
    ) -> Tensor:
        size, kv_heads = cache.shape.head_size, cache.shape.num_kv_heads
        heads, block = qkv.shape[1] // size - 2 * kv_heads, _power_of_two(size)
        queries, block_heads = qkv.new_empty(len(qkv), heads * size), max(1, min(1024 // block, 16))
        self.launch(
            *(rowwise.rope_and_cache, (len(qkv), triton.cdiv(heads + kv_heads, block_heads))),
            *(queries, for_writing(cache.keys), for_writing(cache.values)),
            *(qkv.contiguous(), rotary, rotary_rows(batch)),
            *(batch.of_group(cache.group).slots, cache.keys.stride(0), cache_scales, *(norms or (rotary, rotary, 0.0))),
            PAGE=cache.shape.block_size,
            HEADS=heads,
            KV_HEADS=kv_heads,
            SIZE=size,
            HALF=rotary.shape[1] // 2,
            NORM=norms is not None,
            BLOCK_HEADS=block_heads,
            BLOCK_SIZE=block,
        )
        return queries

    def attention(self, queries: Tensor, cache: LayerCache, batch: Batch, params: AttentionParams) -> Tensor:
        scale, window, sinks, causal = params[:4]
        if params.num_keys:  # a real sequence's rows all come after those keys, so each sees what its last row does
            batch, causal = batch._replace(positions=batch.positions.clamp(max=params.num_keys - 1)), False
        queries, size, kv_heads = queries.contiguous(), cache.shape.head_size, cache.shape.num_kv_heads
        out, heads, block = torch.empty_like(queries), queries.shape[1] // size, _power_of_two(size)
        decodes, prefills = batch.num_decodes, batch.row_starts.shape[0] - 1 - batch.num_decodes
        batch, window = batch.of_group(cache.group), min(window or attention.NO_WINDOW, attention.NO_WINDOW)
        keys, values = (for_reading(part, self.products.card) for part in (cache.keys, cache.values))
        segments = attention.max_segments(len(batch.block_ids) * cache.shape.block_size, window)
        # A fused multiply-add rounds once, so the compiler must not choose where there is one.
        shared = {"HEADS": heads, "KV_HEADS": kv_heads, "SIZE": size, "BLOCK_SIZE": block, "enable_fp_fusion": False}
        shared |= {"WINDOW_SHIFT": attention.window_shift(window), "FIRST_KEY": params.first_key}

        def attend(tile: Tile, first: int, grid: tuple[int, int], out: Tensor, masses: Tensor | None = None) -> None:
            horizons = batch.horizons if params.sees_ahead and first == decodes else None  # a decode sees no further
            self.launch(
                *(attention.paged_attention, grid, out, masses, queries, keys, values, sinks),
                *(batch.positions, horizons, batch.row_starts, batch.block_starts, batch.block_ids),
                *(params.cache_scales, scale, first, window, cache.keys.stride(0), segments),
                PAGE=cache.shape.block_size,
                CAUSAL=causal,
                SEGMENTED=self.deterministic or masses is not None,
                BLOCK_QUERIES=tile.queries,
                BLOCK_KEYS=tile.keys,
                num_warps=tile.warps,
                num_stages=tile.stages,
                **shared,
            )

        tiles = self._attention_tiles(heads, cache)
        if prefills:
            tokens = tiles.prefill.queries // (heads // kv_heads)
            attend(tiles.prefill, decodes, (prefills * kv_heads, triton.cdiv(batch.max_query_len, tokens)), out)
        # It depends on the batch alone, and not on the sequences' lengths, so that a graph can hold it.
        splits = min(2 * self.num_sms // (decodes * kv_heads), _MAX_SPLITS) if decodes else 0
        if splits > 1:
            masses = queries.new_empty(decodes * heads * segments, 2, dtype=torch.float32)
            parts = masses.new_empty(len(masses), size)
            attend(tiles.split_decode, 0, (decodes * kv_heads, splits), parts, masses)
            arguments = out, parts, masses, sinks, batch.positions, params.cache_scales, window, segments
            self.launch(attention.merge_segments, (decodes * heads,), *arguments, **shared)
        elif decodes:
            attend(tiles.decode, 0, (decodes * kv_heads, 1), out)
        return out

    def _attention_tiles(self, heads: int, cache: LayerCache) -> Tiles:
        """They are checked when a shape first comes, which is never while a graph is captured."""
        shape, fp8 = cache.shape, cache.keys.dtype == FP8
        if (key := (heads, shape.num_kv_heads, shape.head_size, shape.block_size, fp8)) not in self.chosen_tiles:

            def sample(tiles: Tiles) -> list[Tensor]:
                self.chosen_tiles[key] = tiles
                try:
                    return self_check.attention_samples(self, heads, replace(shape, num_layers=1), plain=not fp8)
                finally:
                    del self.chosen_tiles[key]

            sizes = heads // shape.num_kv_heads, _power_of_two(shape.head_size)
            problem = attention_tiles.Problem(*sizes, fp8, self.deterministic)
            chosen = attention_tiles.choose(problem, self.products.card, self.tuned, self.chooser, sample)
            self.chosen_tiles[key] = chosen
        return self.chosen_tiles[key]

    def log_softmax(self, logits: Tensor) -> Tensor:
        out, (rows, width) = torch.empty_like(logits := logits.contiguous()), logits.shape
        block = min(_power_of_two(width), _VOCABULARY_BLOCK)
        self.launch(rowwise.log_softmax, (rows,), out, logits, WIDTH=width, BLOCK=block, num_warps=16)
        return out

    def apply_token_bitmask(self, logits: Tensor, rows: list[int], bitmask: bytearray) -> None:
        indices, masks = self.upload(torch.tensor(rows)), self.upload(torch.frombuffer(bitmask, dtype=torch.uint8))
        grid = (len(rows), triton.cdiv(logits.shape[1], 2048))
        self.launch(rowwise.apply_token_bitmask, grid, logits, indices, masks, WIDTH=logits.shape[1], BLOCK=2048)

    def sample(self, logits: Tensor, metadata: list[SamplingMetadata]) -> Tensor:
        (rows, width), logits, size = logits.shape, logits.contiguous(), int(sampling.GROUP.value)
        groups, settings = triton.cdiv(width, size), self.upload(torch.tensor(metadata, dtype=torch.float32))
        out, summaries = logits.new_empty(rows, dtype=torch.int64), logits.new_empty(rows, 2, groups)
        grid, shape = (rows, triton.cdiv(groups, sampling.GROUPS_AT_ONCE.value)), {"WIDTH": width, "GROUPS": groups}
        self.launch(sampling.summarize, grid, summaries, logits, settings, **shape)
        weights = logits.new_empty(rows, groups * size)
        scratch = weights, *(logits.new_empty(rows, count, dtype=torch.int32) for count in (groups * size, groups))
        shape |= {"BLOCK_GROUPS": _power_of_two(groups), "num_warps": 8}
        self.launch(sampling.sample, (rows,), out, logits, settings, summaries, *scratch, **shape)
        return out
