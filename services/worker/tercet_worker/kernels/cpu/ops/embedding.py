"""The first activations of a step."""

from typing import NamedTuple

from tercet_worker.kernels.cpu.operation import Rows, Scratch, Step, num_row_tasks, operation, row_at, task_rows
from tercet_worker.kernels.cpu.ops.linear import PackedMatrix
from tercet_worker.kernels.cpu.simd.intrinsics import Floats, floats_at, halves_at, kernel
from tercet_worker.kernels.cpu.simd.target import LANES, PANEL
from tercet_worker.kernels.cpu.simd.tiles import BFLOAT16, FLOAT16
from tercet_worker.kernels.cpu.simd.vectors import float_from_bits, from_half


@operation
class Embed(NamedTuple):
    out: Rows
    stand_in: int
    first_token: int  # the table may be one part of several
    num_tokens: int
    table: PackedMatrix

    def num_tasks(self, step: Step) -> int:
        return num_row_tasks(step)

    def run(self, step: Step, task: int, scratch: Scratch) -> None:
        for row in task_rows(step, task):
            token, out, width = token_at(step, row, self.stand_in), row_at(self.out, row), self.out.width
            if token < 0:
                copy_row(out, step.embeds, -1 - token, width)
            elif 0 <= token - self.first_token < self.num_tokens:
                _unpack_row(out, self.table, token - self.first_token, width)


@operation
class InputEmbeds(NamedTuple):
    out: Rows

    def num_tasks(self, step: Step) -> int:
        return num_row_tasks(step)

    def run(self, step: Step, task: int, scratch: Scratch) -> None:
        for row in task_rows(step, task):
            copy_row(row_at(self.out, row), step.embeds, row, self.out.width)


@kernel
def token_at(step: Step, row: int, stand_in: int) -> int:
    token: int = step.token_ids[row]
    return stand_in if token < 0 <= stand_in else token


@kernel
def copy_row(out: Floats, embeds: Floats, row: int, width: int) -> None:
    for feature in range(width):
        out[feature] = embeds[row * width + feature]


@kernel
def _unpack_row(out: Floats, table: PackedMatrix, token: int, width: int) -> None:
    """Read a token's row back out of a packed matrix, so that tied embeddings are stored once."""
    column = token % PANEL
    if table.format == BFLOAT16:
        column = column // (2 * LANES) * (2 * LANES) + column % LANES * 2 + column // LANES % 2
    first = token // PANEL * width * PANEL + column
    for feature in range(width):
        index = first + feature * PANEL
        if table.format == BFLOAT16:
            out[feature] = float_from_bits(int(halves_at(table.weight)[index]) << 16)
        elif table.format == FLOAT16:
            out[feature] = from_half(halves_at(table.weight)[index])
        else:
            out[feature] = floats_at(table.weight)[index]
