"""The interface between a model and a back end.

Activations are `[rows, features]`: one row for each token of the step, whichever sequence it belongs to.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, is_dataclass
from functools import cached_property
from typing import Any, ClassVar, Literal, NamedTuple, Self, TypeVar, cast

import torch
from torch import Tensor

from tercet_worker.kernels.quantized_weight import Weight

FP8, FP8_MAX = torch.float8_e4m3fn, 448.0
"""A cache in this dtype holds each number over its scale, rounded to the nearest. It saturates, and a NaN becomes 0."""


class Batch(NamedTuple):
    """The tokens of one step. A sequence's rows are adjacent, and their positions consecutive.

    `slots` and `block_starts` have a part for each cache group, end to end. `of_group` picks one.
    """

    token_ids: Tensor  # [rows] like the next five, int64. -1 - r stands for row r of `embeds`
    positions: Tensor  # [rows]
    slots: Tensor  # [rows] where each token's key and value go: block id * block size + offset
    row_starts: Tensor  # [sequences + 1] sequence i has rows row_starts[i] to row_starts[i + 1]
    block_starts: Tensor  # [sequences + 1] the same, into block_ids
    block_ids: Tensor  # the sequences' block tables, end to end
    embeds: Tensor | None = None  # float32 [any, hidden_size]
    # What a launch needs to know without reading the device.
    num_decodes: int = 0  # this many sequences, at the start, are known to have one row each
    max_query_len: int = 0  # of any one sequence
    adapter_slots: Tensor | None = None  # [rows] int64, or NO_ADAPTER. None if no row has one
    rotary_rows: Tensor | None = None  # [rows] int64, the row of the rotary table for each. None means `positions`
    # [rows] int64: for attention that `sees_ahead`, the last position that each sees. None means `positions`.
    horizons: Tensor | None = None
    rotary_positions: Tensor | None = None  # [rows, 3] int64, for M-RoPE. `prepare` makes `rotary_rows` of them

    def of_group(self, group: int) -> "Batch":
        """With the `slots` and `block_starts` of that cache group alone."""
        rows, edges = self.positions.shape[0], self.row_starts.shape[0]
        if self.slots.shape[0] == rows:
            return self
        slots, block_starts = (
            self.slots.narrow(0, group * rows, rows),
            self.block_starts.narrow(0, group * edges, edges),
        )
        return self._replace(slots=slots, block_starts=block_starts)


NO_ADAPTER = -1


class SamplingMetadata(NamedTuple):
    """How to choose one token. The filters apply in this order: temperature, min_p, top_k, top_p."""

    temperature: float  # 0 takes the likeliest token
    min_p: float
    top_k: int  # 0 keeps every token
    top_p: float
    uniform: float  # in [0, 1): the point in the cumulative distribution, taken in order of token id


NO_TOKEN = -1
"""Sampled from a row that holds a NaN or +inf, or nothing but -inf."""


Gate = Literal["silu", "gelu_tanh"]  # the activations that a gated linear layer may have
Activation = Literal[Gate, "gelu", "quick_gelu", "relu"]


class LayerNorm(NamedTuple):
    weight: Tensor  # float32 [features]
    bias: Tensor
    eps: float


class QKNorm(NamedTuple):
    """RMS normalization of each query head and each key head, before rotation."""

    query_weight: Tensor  # float32 [head_size]
    key_weight: Tensor
    eps: float


class AttentionParams(NamedTuple):
    scale: float
    window: int = 0  # a token sees only this many, itself among them. 0 is no limit
    # float32 [heads]: one more score for each head, which is not scaled, takes part in the softmax and has no value.
    sinks: Tensor | None = None
    causal: bool = True  # if not, there is no window, and a token sees as far as its sequence's last row in this step
    sees_ahead: bool = False  # as far as `Batch.horizons`. A window is still counted from the token itself
    # Cross-attention's keys may lie before those of self-attention. Neither of these goes with a window.
    num_keys: int = 0  # if set, a token sees no position from this one on
    first_key: int = 0  # a token at this position or later sees none before it
    # float32 [2, kv_heads], for an FP8 cache: the scales of each head's keys, and of its values. None means 1.
    cache_scales: Tensor | None = None


@dataclass(frozen=True)
class Matrix:
    """A linear layer's parameters. A subclass holds them, in a layout that only the back end that made it knows."""

    in_features: int
    out_features: int  # of `linear`'s result, so half the rows if there is a gate
    gate: Gate | None

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in _tensors_in(self))


def _tensors_in(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple) or is_dataclass(value):
        for part in value if isinstance(value, list | tuple) else vars(value).values():
            yield from _tensors_in(part)


@dataclass(frozen=True)
class DenseMatrix(Matrix):
    """One that is not quantized."""

    weight: Tensor
    bias: Tensor | None = None


@dataclass(frozen=True)
class LoraSlots:
    """One `Matrix`'s adapters, each of which adds `x @ lora_a.T @ lora_b.T`. The layout is the back end's."""

    lora_a: DenseMatrix
    lora_b: DenseMatrix
    num_slots: int
    gated: bool  # that matrix has a gate


@dataclass(frozen=True)
class CacheShape:
    """Of a group of equal layers, which are allocated together."""

    num_layers: int
    num_kv_heads: int
    head_size: int
    block_size: int


@dataclass(frozen=True)
class LayerCache:
    """One layer's keys and values. The block id comes first; the rest of the layout is the back end's.

    In every kind of cache a block is contiguous, and blocks lie `stride(0)` apart. What has not been written, or has
    left a window, may hold anything, NaN included.
    """

    keys: Tensor
    values: Tensor
    shape: CacheShape
    group: int = 0


@dataclass(frozen=True)
class LatentCache:
    """One layer's compressed keys, in `cache_dtype`. A back end may order the values within a block as it likes."""

    latents: Tensor  # [blocks, block_size, width]
    index_keys: Tensor | None = None  # [blocks, block_size, size], if the layer has an indexer
    group: int = 0


@dataclass(frozen=True)
class StateCache:
    """One layer's recurrent states. A back end may order the values within a slot as it likes.

    In its group, a sequence's block table is two numbers: the slot to start from, or `NO_STATE` for zeros, and how many
    rows to run from the sequence's first. That is usually its own rows. Draft tokens are sequences of one row that
    follow their parent: it runs their rows too, and they run none. `slots` says where to keep the state after each row,
    or is `NO_STATE`. A sequence may write to the slot that it starts from, but not to one that another starts from.
    """

    states: tuple[Tensor, ...]  # float32 [slots, ...]
    group: int = 0


NO_STATE = -1
Cache = LayerCache | LatentCache | StateCache


Forward = Callable[[Batch], Tensor]


class Operations:
    """Operations that only some models use. The class that declares them has them in plain torch, as the reference."""

    graphable: ClassVar[bool] = False
    """They read no tensor's values on the host, so `Kernels.graph` can take them."""

    def __init__(self, kernels: "Kernels") -> None:
        self.kernels = kernels

    def sample_results(self) -> dict[str, Tensor]:
        """Of every operation, on fixed random inputs. At start-up a GPU's are compared with the reference's."""
        raise NotImplementedError


_Operations = TypeVar("_Operations", bound=Operations)


class Kernels(ABC):
    name: ClassVar[str]
    overrides: ClassVar[Mapping[type[Operations], type[Operations]]] = {}
    """The back end's own subclass of each kind."""
    block_multiple: ClassVar[int] = 1
    """The cache's block size must be a multiple of this."""

    device: torch.device
    dtype: torch.dtype
    """Of the weights that are not quantized."""
    activation_dtype: torch.dtype
    plain_cache_dtype: torch.dtype
    """Of a cache that is not quantized."""
    hardware: str
    """What the kernels run on, as far as it can change their results."""
    has_fp8_cache = False

    def with_fp8_cache(self, wanted: bool = True) -> Self:
        """Before any model is built."""
        self.has_fp8_cache = wanted
        return self

    @property
    def cache_dtype(self) -> torch.dtype:
        """Of a model's cache. Each operation goes by the dtype of the cache that it is given."""
        return FP8 if self.has_fp8_cache else self.plain_cache_dtype

    @cached_property
    def operations_in_use(self) -> dict[type[Operations], Operations]:
        return {}

    def operations(self, kind: type[_Operations]) -> _Operations:
        if kind not in self.operations_in_use:
            self.operations_in_use[kind] = self._new_operations(kind)
        return cast(_Operations, self.operations_in_use[kind])

    def _new_operations(self, kind: type[Operations]) -> Operations:
        return self.overrides.get(kind, kind)(self)

    @abstractmethod
    def matrix(
        self, weights: Weight | Sequence[Weight], bias: Tensor | None = None, gate: Gate | None = None
    ) -> Matrix:
        """Copy `[out_features, in_features]` weights for `linear` or `embed`. The caller's tensors can be freed.

        Several parts are stacked by rows, and may differ in format. Quantized ones stay so. With a `gate`, the first
        half of the rows is the gate projection's and the rest the up projection's; a part may lie across the middle.
        The tensors may be views that are not contiguous.
        """

    def compact_matrix(self, weights: Weight | Sequence[Weight], bias: Tensor | None = None) -> Matrix:
        """As `matrix`, and with the same results, for weights that may have been saved wider than they were trained."""
        return self.matrix(weights, bias)

    def new_cache_memory(self, num_bytes: int) -> Tensor:
        """uint8. On a CPU it takes up memory only as it is written."""
        return torch.empty(num_bytes, dtype=torch.uint8, device=self.device)

    @abstractmethod
    def new_cache(
        self, shape: CacheShape, num_blocks: int, memory: Tensor | None = None, *, plain: bool = False
    ) -> list[LayerCache]:
        """In `memory`, if given: a part of some `new_cache_memory`, in `cache_dtype`, with a row for each block.

        A `plain` one has no such memory, and is never quantized.
        """

    def neutral_views(self, cache: LayerCache | LatentCache) -> list[Tensor]:
        """Its tensors with their axes in the order in which blocks leave a worker. After the block id, keys are
        `[heads, head_size, slots]`, values `[heads, slots, head_size]`, latents `[slots, width]` and an indexer's keys
        `[size, slots]`. That is a CPU's own order, since a GPU transposes for next to nothing."""
        if isinstance(cache, LayerCache):
            return [cache.keys.permute(0, 2, 3, 1), cache.values.transpose(1, 2)]
        return [cache.latents] if cache.index_keys is None else [cache.latents, cache.index_keys.mT]

    @abstractmethod
    def embed(self, table: Matrix, batch: Batch, stand_in: int = -1) -> Tensor:
        """A negative id gets its row of `batch.embeds`, or that of the token `stand_in` if one is given."""

    @abstractmethod
    def input_embeds(self, batch: Batch, width: int) -> Tensor:
        """`batch.embeds` as activations, where it has a row for each token."""

    @abstractmethod
    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The norm of `x`, or of `x + residual`, and what was normalized. `weight` is float32."""

    @abstractmethod
    def layer_norm(self, x: Tensor, norm: LayerNorm, residual: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """As `rms_norm`."""

    @abstractmethod
    def linear(self, x: Tensor, matrix: Matrix, activation: Activation | None = None) -> Tensor:
        """`activation(x @ weight.T + bias)`. A matrix with a gate takes no activation: `gate(first half) * second`."""

    @abstractmethod
    def new_lora(self, matrix: Matrix, rank: int, num_slots: int) -> LoraSlots:
        """`rank` is a multiple of 16."""

    @abstractmethod
    def load_lora(self, lora: LoraSlots, slot: int, lora_a: Tensor, lora_b: Tensor) -> None:
        """float32 `[rank, in_features]` and `[the matrix's rows, rank]`, whose values float16 can hold."""

    @abstractmethod
    def lora_linear(self, x: Tensor, matrix: Matrix, lora: LoraSlots, batch: Batch) -> Tensor:
        """`linear`, plus each row's adapter. A row with none gets exactly its result."""

    @abstractmethod
    def rope_and_cache(
        self,
        qkv: Tensor,
        rotary: Tensor,
        cache: LayerCache,
        batch: Batch,
        norms: QKNorm | None = None,
        cache_scales: Tensor | None = None,
    ) -> Tensor:
        """Rotate queries and keys, write keys and values to the cache, and return the queries.

        `rotary` is float32 `[any, width]`: the cosines, then the sines. It rotates the first `width` values of each
        head, pairing value `i` with `i + width / 2`, and leaves the rest. The width may be zero.
        `cache_scales` are those that `AttentionParams` will have.
        """

    @abstractmethod
    def attention(self, queries: Tensor, cache: LayerCache, batch: Batch, params: AttentionParams) -> Tensor:
        """Attention over the cache, which must hold this step's tokens already."""

    @abstractmethod
    def log_softmax(self, logits: Tensor) -> Tensor:
        """Of float32 rows."""

    @abstractmethod
    def apply_token_bitmask(self, logits: Tensor, rows: list[int], bitmask: bytearray) -> None:
        """In each of these rows, set to -inf the tokens whose bit is clear. Each row's bits start at a whole byte."""

    @abstractmethod
    def sample(self, logits: Tensor, metadata: list[SamplingMetadata]) -> Tensor:
        """One int64 token, or `NO_TOKEN`, for each float32 row. Tokens that tie at a filter's edge are all kept."""

    def capture(self, forward: Forward, max_rows: int) -> Forward:
        """Return a faster `forward`, whose result is valid only until its next call.

        `forward` must touch activations through this object's operations alone.
        """
        return forward

    def graph(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """As `capture`, for a step whose shapes and buffers never change. It may use any torch operation."""
        return step

    def upload(self, tensor: Tensor) -> Tensor:
        """To the device, without waiting for the work that is queued there."""
        return tensor if self.device.type == "cpu" else tensor.pin_memory().to(self.device, non_blocking=True)

    def download(self, tensor: Tensor) -> Callable[[], list[Any]]:
        """Start copying to the host. What is returned waits for that copy alone, not for work queued after it."""
        if self.device.type == "cpu":
            return tensor.tolist
        host, copied = tensor.to("cpu", non_blocking=True), torch.cuda.Event()
        copied.record()

        def wait() -> list[Any]:
            copied.synchronize()
            return host.tolist()

        return wait

    def expect_weights(self, size: int) -> None:  # noqa: B027
        """Matrices of about this many bytes are about to be made."""

    def close(self) -> None:  # noqa: B027 (most back ends hold nothing)
        """Stop any threads."""
