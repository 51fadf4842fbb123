"""What comes before and after latent attention: norms, rotation, the write to the cache, and the heads' products."""

import triton
import triton.language as tl

from tercet_worker.kernels.triton import kv_cache
from tercet_worker.kernels.triton.numerics import dot, rounded
from tercet_worker.kernels.triton.overlap import wait_for_inputs


@triton.jit
def partners(dims: tl.tensor, ROTARY: tl.constexpr, INTERLEAVED: tl.constexpr) -> tl.tensor:
    """The value that each is rotated with."""
    return dims ^ 1 if INTERLEAVED else (dims + ROTARY // 2) % ROTARY


@triton.jit
def rotate(
    x: tl.tensor, partner: tl.tensor, dims: tl.tensor, angles: tl.tensor,
    ROTARY: tl.constexpr, INTERLEAVED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Values from `ROTARY` on stay as they are. `angles` points to a row of the table."""
    low = dims % 2 == 0 if INTERLEAVED else dims < ROTARY // 2
    angles += dims // 2 if INTERLEAVED else dims % (ROTARY // 2)
    cos, sin = tl.load(angles, dims < ROTARY, 1.0), tl.load(angles + ROTARY // 2, dims < ROTARY, 0.0)
    return tl.fma(x, cos, partner * tl.where(low, -sin, sin))


@triton.jit
def _rotated(
    source: tl.tensor, dims: tl.tensor, live: tl.tensor, angles: tl.tensor,
    ROTARY: tl.constexpr, INTERLEAVED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """float32."""
    x = tl.load(source + dims, live, 0.0)
    partner = tl.load(source + partners(dims, ROTARY, INTERLEAVED), live & (dims < ROTARY), 0.0)
    return rotate(x.to(tl.float32), partner.to(tl.float32), dims, angles, ROTARY, INTERLEAVED)


@triton.jit
def load_rotated(
    source: tl.tensor, dims: tl.tensor, live: tl.tensor, angles: tl.tensor,
    ROTARY: tl.constexpr, INTERLEAVED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    return rounded(_rotated(source, dims, live, angles, ROTARY, INTERLEAVED), source.dtype.element_ty)


@triton.jit
def _normalize(
    out: tl.tensor, x: tl.tensor, weight: tl.tensor, eps: float, scale: float, SIZE: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    dims = tl.arange(0, BLOCK)
    values = tl.load(x + dims, dims < SIZE, 0.0).to(tl.float32)
    values = values * tl.rsqrt(tl.sum(values * values) / SIZE + eps) * tl.load(weight + dims, dims < SIZE, 0.0)
    kv_cache.write(out + dims, values, dims < SIZE, scale)


@triton.jit(do_not_specialize=["rotary_rows", "slots"])
def cache_latents(
    out: tl.tensor, latents: tl.tensor, x: tl.tensor, query_weight: tl.tensor, latent_weight: tl.tensor, eps: float,
    rotary: tl.tensor, rotary_rows: tl.tensor, slots: tl.tensor, cache_scale: float,
    QUERY: tl.constexpr, SIZE: tl.constexpr, ROTARY: tl.constexpr, INTERLEAVED: tl.constexpr,
    PAGE: tl.constexpr, PAGE_STRIDE: tl.constexpr,
    BLOCK_QUERY: tl.constexpr, BLOCK_SIZE: tl.constexpr, BLOCK_ROTARY: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_inputs(OVERLAP)
    row, dims = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_ROTARY)
    slot, source = tl.load(slots + row), x + row * (QUERY + SIZE + ROTARY)
    target = latents + slot // PAGE * PAGE_STRIDE + slot % PAGE * (SIZE + ROTARY)
    if QUERY > 0:
        _normalize(out + row * QUERY, source, query_weight, eps, 1.0, QUERY, BLOCK_QUERY)
    _normalize(target, source + QUERY, latent_weight, eps, cache_scale, SIZE, BLOCK_SIZE)
    angles = rotary + tl.load(rotary_rows + row) * ROTARY
    key = _rotated(source + QUERY + SIZE, dims, dims < ROTARY, angles, ROTARY, INTERLEAVED)
    kv_cache.write(target + SIZE + dims, key, dims < ROTARY, cache_scale)


@triton.jit(do_not_specialize=["rotary_rows", "rows"])
def multiply_heads(
    out: tl.tensor, x: tl.tensor, weight: tl.tensor, rotary: tl.tensor, rotary_rows: tl.tensor, rows: int,
    HEADS: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, ROTARY: tl.constexpr, INTERLEAVED: tl.constexpr,
    BLOCK: tl.constexpr, BLOCK_ROTARY: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """A square tile of one head's product. The first of a row's tiles also rotates the head's last `ROTARY` values."""
    wait_for_inputs(OVERLAP)
    head, lanes = tl.program_id(1), tl.arange(0, BLOCK)
    row_ids, columns = tl.program_id(2).to(tl.int64) * BLOCK + lanes[:, None], tl.program_id(0) * BLOCK + lanes[None, :]
    source, live = x + (row_ids * HEADS + head) * (INPUTS + ROTARY), row_ids < rows
    target, total = out + (row_ids * HEADS + head) * (OUTPUTS + ROTARY), tl.zeros([BLOCK, BLOCK], tl.float32)
    for start in range(0, INPUTS, BLOCK):
        terms = start + lanes
        a = tl.load(source + terms[None, :], live & (terms[None, :] < INPUTS), 0.0)
        inside = (columns < OUTPUTS) & (terms[:, None] < INPUTS)
        total = dot(a, tl.load(weight + (head * OUTPUTS + columns) * INPUTS + terms[:, None], inside, 0.0), total)
    tl.store(target + columns, rounded(total, out.dtype.element_ty), live & (columns < OUTPUTS))
    if ROTARY > 0:  # noqa: SIM102 (this condition is settled at compile time, and the next is not)
        if tl.program_id(0) == 0:
            dims, angles = (
                tl.arange(0, BLOCK_ROTARY)[None, :],
                rotary + tl.load(rotary_rows + row_ids, live, 0) * ROTARY,
            )
            rotated = load_rotated(source + INPUTS, dims, live & (dims < ROTARY), angles, ROTARY, INTERLEAVED)
            tl.store(target + OUTPUTS + dims, rotated, live & (dims < ROTARY))
