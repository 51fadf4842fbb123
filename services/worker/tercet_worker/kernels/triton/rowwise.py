"""Kernels that treat each row alone. All arithmetic is float32, and offsets are 64-bit."""

import triton
import triton.language as tl

from tercet_worker.kernels.triton.kv_cache import to_fp8
from tercet_worker.kernels.triton.numerics import rounded
from tercet_worker.kernels.triton.overlap import wait_for_inputs


@triton.jit
def rms_norm(
    out: tl.tensor, total: tl.tensor, x: tl.tensor, residual: tl.tensor, weight: tl.tensor, eps: float,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, ADD: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    columns = tl.arange(0, BLOCK)
    offsets, inside = tl.program_id(0).to(tl.int64) * WIDTH + columns, columns < WIDTH
    factors = tl.load(weight + columns, inside, 0.0)
    wait_for_inputs(OVERLAP)
    values = tl.load(x + offsets, inside, 0.0).to(tl.float32)
    if ADD:
        summed = (values + tl.load(residual + offsets, inside, 0.0).to(tl.float32)).to(total.dtype.element_ty)
        tl.store(total + offsets, summed, inside)
        values = summed.to(tl.float32)
    scale = tl.rsqrt(tl.sum(values * values) / WIDTH + eps)
    tl.store(out + offsets, values * scale * factors, inside)


@triton.jit
def gated(gate: tl.tensor, up: tl.tensor, GATE: tl.constexpr) -> tl.tensor:
    wide = gate.to(tl.float32)
    logit = wide
    if GATE == "gelu_tanh":  # (1 + tanh(y)) / 2 is sigmoid(2y), and this factor is 2 * sqrt(2 / pi)
        logit = 1.5957691216057308 * tl.fma(0.044715 * wide * wide, wide, wide)
    return rounded(wide * tl.sigmoid(logit) * up.to(tl.float32), gate.dtype)


@triton.jit
def act_and_mul(
    out: tl.tensor, x: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr, GATE: tl.constexpr, OVERLAP: tl.constexpr
) -> None:
    wait_for_inputs(OVERLAP)
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    gate, up = tl.load(x + row * 2 * WIDTH + columns, inside), tl.load(x + (row * 2 + 1) * WIDTH + columns, inside)
    tl.store(out + row * WIDTH + columns, gated(gate, up, GATE), inside)


@triton.jit(do_not_specialize=["rotary_rows", "slots"])
def rope_and_cache(
    queries: tl.tensor, keys: tl.tensor, values: tl.tensor, qkv: tl.tensor, rotary: tl.tensor,
    rotary_rows: tl.tensor, slots: tl.tensor, block_stride: int, cache_scales: tl.tensor,
    query_weight: tl.tensor, key_weight: tl.tensor, eps: float,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, HALF: tl.constexpr, NORM: tl.constexpr,
    PAGE: tl.constexpr, BLOCK_HEADS: tl.constexpr, BLOCK_SIZE: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """A few of one row's query and key heads. Whoever has a key head copies its value too."""
    wait_for_inputs(OVERLAP)
    row = tl.program_id(0).to(tl.int64)
    slot, rotary_row = tl.load(slots + row), tl.load(rotary_rows + row)
    heads = (tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS))[:, None]
    dims = tl.arange(0, BLOCK_SIZE)[None, :]
    in_head = dims < SIZE
    is_query, is_key = (heads < HEADS) & in_head, (heads >= HEADS) & (heads < HEADS + KV_HEADS) & in_head
    source = qkv + (row * (HEADS + 2 * KV_HEADS) + heads) * SIZE
    x = tl.load(source + dims, is_query | is_key, 0.0).to(tl.float32)
    value = tl.load(source + KV_HEADS * SIZE + dims, is_key, 0.0)
    if NORM:
        scale = tl.rsqrt(tl.sum(x * x, 1) / SIZE + eps)[:, None]
        weight = tl.where(heads < HEADS, query_weight, key_weight)
        x = x * scale * tl.load(weight + dims, in_head, 0.0)
    if HALF > 0:
        low, rotates = dims < HALF, dims < 2 * HALF
        partners = tl.where(low, dims + HALF, dims - HALF)
        y = tl.load(source + partners, (is_query | is_key) & rotates, 0.0).to(tl.float32)
        if NORM:
            y = y * scale * tl.load(weight + partners, rotates, 0.0)
        angles = rotary + rotary_row * 2 * HALF + tl.where(low, dims, partners)
        cos, sin = tl.load(angles, rotates, 1.0), tl.load(angles + HALF, rotates, 0.0)
        x = x * cos + y * tl.where(low, -sin, sin)
    tl.store(queries + (row * HEADS + heads) * SIZE + dims, x, is_query)
    offsets = slot // PAGE * block_stride + (slot % PAGE * KV_HEADS + heads - HEADS) * SIZE + dims
    if keys.dtype.element_ty == tl.uint8:
        key_scale, value_scale = 1.0, 1.0
        if cache_scales is not None:
            own = cache_scales + tl.minimum(tl.maximum(heads - HEADS, 0), KV_HEADS - 1)
            key_scale, value_scale = tl.load(own), tl.load(own + KV_HEADS)
        x, value = to_fp8(x, key_scale), to_fp8(value, value_scale)
    tl.store(keys + offsets, x, is_key)
    tl.store(values + offsets, value, is_key)


@triton.jit
def log_softmax(out: tl.tensor, logits: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    first, lanes = tl.program_id(0).to(tl.int64) * WIDTH, tl.arange(0, BLOCK)
    tops, sums = tl.full([BLOCK], -float("inf"), tl.float32), tl.zeros([BLOCK], tl.float32)
    for start in range(0, WIDTH, BLOCK):
        tops = tl.maximum(tops, tl.load(logits + first + start + lanes, start + lanes < WIDTH, -float("inf")))
    top = tl.max(tops)
    for start in range(0, WIDTH, BLOCK):
        sums += tl.exp(tl.load(logits + first + start + lanes, start + lanes < WIDTH, -float("inf")) - top)
    log_total = tl.log(tl.sum(sums))
    for start in range(0, WIDTH, BLOCK):
        offsets, inside = first + start + lanes, start + lanes < WIDTH
        tl.store(out + offsets, tl.load(logits + offsets, inside, 0.0) - top - log_total, inside)


@triton.jit(do_not_specialize=["rows", "bitmask"])
def apply_token_bitmask(
    logits: tl.tensor, rows: tl.tensor, bitmask: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    mask, tokens = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    byte = tl.load(bitmask + mask * ((WIDTH + 7) // 8) + tokens // 8, tokens < WIDTH, 255).to(tl.int32)
    tl.store(logits + tl.load(rows + mask) * WIDTH + tokens, -float("inf"), ((byte >> tokens % 8) & 1) == 0)
