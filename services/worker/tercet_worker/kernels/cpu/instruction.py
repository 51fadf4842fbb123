"""The records through which Python tells the kernels what to do. Arrays are addresses; strides count elements."""

from typing import NamedTuple

import numpy as np
from numba import from_dtype

from tercet_worker.kernels.base import SamplingMetadata
from tercet_worker.kernels.cpu.native import record_reader

EMBED, NORM, LINEAR, GATED_LINEAR, SLOT_LINEAR, ROTATE, ATTEND, LOG_SOFTMAX, RESTRICT, SAMPLE = range(10)
BFLOAT16, FLOAT16, FLOAT32, INT8 = range(4)
NO_ACTIVATION, SILU, GELU_TANH, GELU, QUICK_GELU, RELU = range(6)


class Instruction(NamedTuple):
    """One operation, for any number of rows."""

    operation: int
    out: int = 0
    out_stride: int = 0
    out_width: int = 0
    x: int = 0
    x_stride: int = 0
    x_width: int = 0
    weight: int = 0  # a packed matrix, a norm's weights or the queries', the sinks, row numbers, or the draws
    weight_format: int = 0
    scales: int = 0  # of an int8 matrix
    bias: int = 0  # a norm that has one is a layer norm
    activation: int = 0
    slot_stride: int = 0  # in `weight`, for a linear layer that has a matrix for each adapter's slot
    residual: int = 0  # a linear layer adds this to rows that have an adapter. A norm adds it to x...
    residual_stride: int = 0
    total: int = 0  # ...and keeps the sum here, with the stride of out
    rotary: int = 0
    rotary_stride: int = 0
    rotary_width: int = 0
    key_weight: int = 0
    window: int = 0
    looks_ahead: int = 0
    keys: int = 0
    values: int = 0
    block_stride: int = 0
    block_size: int = 0
    num_kv_heads: int = 0
    head_size: int = 0
    scalar: float = 0.0  # a norm's epsilon, or attention's scale


INSTRUCTION = np.dtype(list(Instruction.__annotations__.items()))
DRAW = np.dtype(list(SamplingMetadata.__annotations__.items()))
BATCH_ARRAYS = (
    *("token_ids", "positions", "slots", "row_starts", "block_starts", "block_ids"),
    *("embeds", "adapter_slots", "rotary_rows"),  # these may be null
)
STEP = np.dtype([(name, int) for name in ("rows", "sequences", *BATCH_ARRAYS)])
"""What changes from one run of a program to the next."""

instruction_at = record_reader(from_dtype(INSTRUCTION))
draw_at = record_reader(from_dtype(DRAW))
step_at = record_reader(from_dtype(STEP))
