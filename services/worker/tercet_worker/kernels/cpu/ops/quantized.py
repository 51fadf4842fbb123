"""Linear layers and embeddings over quantized weights. They call the routines of `quantized/` by address."""

from typing import NamedTuple

from tercet_worker.kernels.cpu.operation import Rows, Scratch, Step, num_row_tasks, operation, row_at, task_rows
from tercet_worker.kernels.cpu.ops.embedding import copy_row, token_at
from tercet_worker.kernels.cpu.ops.linear import Epilogue, finish_sums
from tercet_worker.kernels.cpu.simd.intrinsics import Address, Floats, Ints, address_of, caller, ceil_div, kernel
from tercet_worker.kernels.cpu.simd.target import LANES, PACKED_ROWS, QUANTIZED_PANEL, STATISTICS_BYTES
from tercet_worker.kernels.cpu.simd.vectors import splat, store

BAND_ROWS = 96
_SUMS = BAND_ROWS * QUANTIZED_PANEL
_unpack, _read_row, _round_row, _multiply = caller(3), caller(4), caller(5), caller(9)


class Panels(NamedTuple):
    """A packed matrix, with what the operations need to know of its `Layout`, and that layout's routines."""

    weights: Address
    column_inputs: Ints  # or null, where each column takes the feature of its own index
    columns: int
    panel_bytes: int
    slab: int
    group: int
    activation_bytes: int
    round_row: int
    read_row: int
    unpack: int
    multiply_packed: int
    multiply_unpacked: int
    tile_rows: int  # the most that `multiply_unpacked` takes
    multiply_band: int = 0  # takes its place, and all of a band's rows at once...
    least_band_rows: int = 0  # ...where there are at least so many


def scratch_floats(columns: int, unpacked_slab_bytes: int) -> int:
    return max(columns, _SUMS + unpacked_slab_bytes // 4)


def rounded_shape(panels: Panels, rows: int) -> tuple[int, int]:
    """Floats enough for `RoundRows`, and for a tile that reads whole blocks of 32 rows."""
    width = panels.columns // panels.group * (panels.activation_bytes + STATISTICS_BYTES) // 4
    return rows + 1 + -(-8 * panels.activation_bytes // width), width


@operation
class RoundRows(NamedTuple):
    out: Rows  # used as one run of bytes
    x: Rows
    panels: Panels

    def num_tasks(self, step: Step) -> int:
        return num_row_tasks(step)

    def run(self, step: Step, task: int, scratch: Scratch) -> None:
        for row in task_rows(step, task):
            round_row(self.panels, self.out.data, step.num_rows, row, row_at(self.x, row), scratch.floats)


@operation
class QuantizedLinear(NamedTuple):
    out: Rows
    rounded: Floats
    panels: Panels
    epilogue: Epilogue

    def num_tasks(self, step: Step) -> int:
        return ceil_div(step.num_rows, BAND_ROWS) * _count_panels(self)

    def run(self, step: Step, task: int, scratch: Scratch) -> None:
        """One panel of columns, for one band of rows. The bands are of equal height."""
        count, bands = _count_panels(self), ceil_div(step.num_rows, BAND_ROWS)
        panel, band = task % count, task // count
        row = step.num_rows * band // bands
        rows, sums = step.num_rows * (band + 1) // bands - row, scratch.floats
        multiply_panel(sums, self.panels, panel, self.rounded, step.num_rows, row, rows)
        first = panel * QUANTIZED_PANEL
        finish_sums(self.out, self.epilogue, step.adapter_slots, sums, row, rows, first, QUANTIZED_PANEL)


@operation
class QuantizedEmbed(NamedTuple):
    out: Rows
    stand_in: int
    first_token: int
    num_tokens: int
    panels: Panels
    row_scales: Floats  # or null for ones

    def num_tasks(self, step: Step) -> int:
        return num_row_tasks(step)

    def run(self, step: Step, task: int, scratch: Scratch) -> None:
        panels, inputs, values = self.panels, self.panels.column_inputs, scratch.floats
        for row in task_rows(step, task):
            token, out = token_at(step, row, self.stand_in), row_at(self.out, row)
            index = token - self.first_token
            if token < 0:
                copy_row(out, step.embeds, -1 - token, self.out.width)
            elif 0 <= index < self.num_tokens:
                panel = panels.weights + index // QUANTIZED_PANEL * panels.panel_bytes
                _read_row(panels.read_row, address_of(values), panel, panels.columns, index % QUANTIZED_PANEL)
                for column in range(panels.columns):
                    feature = inputs[column] if inputs else column
                    if feature >= 0:
                        out[feature] = values[column] * self.row_scales[index] if self.row_scales else values[column]


@kernel
def _count_panels(op: QuantizedLinear) -> int:
    return ceil_div(2 * op.out.width if op.epilogue.gated else op.out.width, QUANTIZED_PANEL)


@kernel
def _rounded_at(panels: Panels, rounded: Floats, num_rows: int, row: int, column: int) -> tuple[int, int, int]:
    """The addresses of a group's codes and statistics, and the pitch: an odd one spreads groups over the cache."""
    pitch, start = num_rows | 1, address_of(rounded)
    index = column // panels.group * pitch + row
    statistics = start + panels.columns // panels.group * pitch * panels.activation_bytes
    return start + index * panels.activation_bytes, statistics + index * STATISTICS_BYTES, pitch


@kernel
def round_row(panels: Panels, rounded: Floats, num_rows: int, row: int, x: Floats, spare: Floats) -> None:
    """`spare` has room for the columns."""
    inputs = panels.column_inputs
    if inputs:
        for column in range(panels.columns):
            spare[column] = x[inputs[column]] if inputs[column] >= 0 else 0
        x = spare
    codes, statistics, pitch = _rounded_at(panels, rounded, num_rows, row, 0)
    _round_row(panels.round_row, codes, statistics, pitch, address_of(x), panels.columns)


@kernel
def multiply_panel(
    sums: Floats, panels: Panels, panel: int, rounded: Floats, num_rows: int, first_row: int, rows: int
) -> None:
    """`sums[rows, QUANTIZED_PANEL]`, for up to `BAND_ROWS` of the rounded rows. `sums` is all the scratch memory."""
    for index in range(0, rows * QUANTIZED_PANEL, LANES):
        store(sums + index, splat(0.0))
    weights, start = panels.weights + panel * panels.panel_bytes, address_of(sums)
    if rows <= PACKED_ROWS:
        codes, statistics, pitch = _rounded_at(panels, rounded, num_rows, first_row, 0)
        _multiply(panels.multiply_packed, start, codes, statistics, pitch, rows, weights, panels.columns, 0, 0)
        return
    routine, tiles, unpacked = panels.multiply_unpacked, ceil_div(rows, panels.tile_rows), address_of(sums + _SUMS)
    if panels.multiply_band and rows >= panels.least_band_rows:
        routine, tiles = panels.multiply_band, 1
    for column in range(0, panels.columns, panels.slab):
        columns = min(panels.slab, panels.columns - column)
        _unpack(panels.unpack, unpacked, weights, columns)
        size = panels.panel_bytes * columns // panels.columns
        weights += size
        codes, statistics, pitch = _rounded_at(panels, rounded, num_rows, first_row, column)
        row, share, lower, higher = 0, size // tiles, rows // tiles, rows % tiles
        for tile in range(tiles):
            height, out = lower + (tile < higher), start + 4 * row * QUANTIZED_PANEL
            x, own = codes + row * panels.activation_bytes, statistics + row * STATISTICS_BYTES
            _multiply(routine, out, x, own, pitch, height, unpacked, columns, weights + tile * share, share)
            row += height
