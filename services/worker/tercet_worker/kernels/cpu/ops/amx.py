"""Linear layers and embeddings over bfloat16 weights that are packed for AMX. The tile code is called by address.

Tiles multiply bfloat16 numbers, so each activation is split into two, whose sum has its first 16 bits. A step is
`DEPTH` inputs, and a word holds its inputs `i` and `i + DEPTH / 2`:

    weights   [panels, steps, 2 tiles, DEPTH / 2, WIDTH outputs] words
    split     [blocks, steps, BLOCK_ROWS rows, 2 halves, DEPTH / 2] words
"""

from typing import NamedTuple

from tercet_worker.kernels.cpu.operation import Rows, Scratch, Step, num_row_tasks, operation, row_at, task_rows
from tercet_worker.kernels.cpu.ops.embedding import copy_row, token_at
from tercet_worker.kernels.cpu.ops.linear import Epilogue, finish_sums
from tercet_worker.kernels.cpu.simd.intrinsics import (
    FLOATS,
    I64,
    VOID,
    Address,
    Builder,
    Floats,
    Halves,
    Value,
    address_of,
    caller,
    ceil_div,
    intrinsic,
    kernel,
)
from tercet_worker.kernels.cpu.simd.target import LANES, PANEL
from tercet_worker.kernels.cpu.simd.vectors import (
    FLOAT_LANES,
    VECTOR,
    WORD_LANES,
    emit_store,
    float_from_bits,
    load_first,
)

DEPTH, WIDTH, BLOCK_ROWS = 32, PANEL // 2, 16
_WORDS = DEPTH // 2
_BAND_FLOATS = 256 * 1024
"""A band of split rows is about this large: half the L2 cache of a processor with AMX."""
_LEAST_BAND, _MOST_BAND = 2, 16  # in blocks
SCRATCH_FLOATS = _MOST_BAND * BLOCK_ROWS * PANEL
_multiply = caller(5)


def split_shape(rows: int, depth: int) -> tuple[int, int]:
    return -(-rows // BLOCK_ROWS) * BLOCK_ROWS, -(-depth // DEPTH) * DEPTH


@operation
class SplitRows(NamedTuple):
    out: Rows  # used as one run of words
    x: Rows

    def num_tasks(self, step: Step) -> int:
        return num_row_tasks(step)

    def run(self, step: Step, task: int, scratch: Scratch) -> None:
        width = self.x.width
        for row in task_rows(step, task):
            x = row_at(self.x, row)
            out = self.out.data + row // BLOCK_ROWS * BLOCK_ROWS * self.out.width + row % BLOCK_ROWS * DEPTH
            for start in range(0, width, DEPTH):
                for i in range(0, _WORDS, LANES):
                    first = load_first(x + start + i, width - start - i, 0.0)
                    second = load_first(x + start + i + _WORDS, width - start - i - _WORDS, 0.0)
                    _store_halves(out + start * BLOCK_ROWS + i, first, second)


@operation
class AmxLinear(NamedTuple):
    out: Rows
    split: Floats
    weights: Address
    steps: int
    multiply: int
    epilogue: Epilogue

    def num_tasks(self, step: Step) -> int:
        return _count_bands(self, step.num_rows) * _count_panels(self)

    def run(self, step: Step, task: int, scratch: Scratch) -> None:
        """One panel of columns, for one band of rows."""
        panels, bands, blocks = (
            _count_panels(self),
            _count_bands(self, step.num_rows),
            ceil_div(step.num_rows, BLOCK_ROWS),
        )
        panel, band, depth = task % panels, task // panels, self.steps * DEPTH
        row = blocks * band // bands * BLOCK_ROWS
        rows = min(blocks * (band + 1) // bands * BLOCK_ROWS, step.num_rows) - row
        x, weights = address_of(self.split + row * depth), self.weights + 2 * panel * PANEL * depth
        _multiply(self.multiply, address_of(scratch.floats), x, rows, weights, self.steps)
        finish_sums(self.out, self.epilogue, step.adapter_slots, scratch.floats, row, rows, panel * PANEL, PANEL)


@operation
class AmxEmbed(NamedTuple):
    out: Rows
    stand_in: int
    first_token: int
    num_tokens: int
    weights: Halves

    def num_tasks(self, step: Step) -> int:
        return num_row_tasks(step)

    def run(self, step: Step, task: int, scratch: Scratch) -> None:
        width = self.out.width
        for row in task_rows(step, task):
            token, out = token_at(step, row, self.stand_in), row_at(self.out, row)
            index = token - self.first_token
            if token < 0:
                copy_row(out, step.embeds, -1 - token, width)
            elif 0 <= index < self.num_tokens:
                panel = self.weights + index // PANEL * PANEL * ceil_div(width, DEPTH) * DEPTH
                own = panel + index % PANEL // WIDTH * WIDTH * DEPTH + index % WIDTH * 2
                for feature in range(width):
                    place = feature // DEPTH * DEPTH * PANEL + feature % _WORDS * 2 * WIDTH + feature // _WORDS % 2
                    out[feature] = float_from_bits(int(own[place]) << 16)


@kernel
def _count_panels(op: AmxLinear) -> int:
    return ceil_div(2 * op.out.width if op.epilogue.gated else op.out.width, PANEL)


@kernel
def _count_bands(op: AmxLinear, rows: int) -> int:
    blocks = _BAND_FLOATS // (BLOCK_ROWS * op.steps * DEPTH)
    return ceil_div(rows, BLOCK_ROWS * min(max(blocks, _LEAST_BAND), _MOST_BAND))


@intrinsic(VOID, FLOATS, VECTOR, VECTOR)
def _store_halves(builder: Builder, out: Value, first: Value, second: Value) -> None:
    """Write words of the two vectors' nearest bfloat16 numbers, and then words of what those leave."""
    pair = [first, second]
    for half in range(2):
        nearest = [_round_to_bfloat16(builder, vector) for vector in pair]
        low, high = (builder.bitcast(vector, WORD_LANES) for vector in nearest)
        words = builder.or_(builder.lshr(low, WORD_LANES([16] * LANES)), high)
        emit_store(builder, builder.gep(out, [I64(half * _WORDS)]), words)
        pair = list(map(builder.fsub, pair, nearest))


def _round_to_bfloat16(builder: Builder, vector: Value) -> Value:
    """A tie goes away from zero. A NaN is only cut short, since a carry could turn it into zero."""
    bits = builder.bitcast(vector, WORD_LANES)
    raised = builder.add(bits, WORD_LANES([0x8000] * LANES))
    bits = builder.select(builder.fcmp_ordered("==", vector, vector), raised, bits)
    return builder.bitcast(builder.and_(bits, WORD_LANES([-65536] * LANES)), FLOAT_LANES)
