"""Activations times packed weights."""

from typing import NamedTuple

from kvferry_engine.kernels.compiler import inlined, kernel
from kvferry_engine.kernels.panels import PANEL_WIDTH, load_panels
from kvferry_engine.kernels.storage import Floats, Stored
from kvferry_engine.kernels.tiles import (
    MAX_ROWS,
    MAX_WIDTH,
    Tile,
    add_outer_product,
    by_height,
    load_tile,
    store_tile,
    width,
)
from kvferry_engine.kernels.vectors import prefetch

STRIP = MAX_WIDTH
"""Columns are handed out, and matrices padded, in multiples of this."""


class Matrix(NamedTuple):
    """Where one matrix lies in the arrays that hold them all."""

    start: int
    bias_start: int
    inputs: int
    strips: int


@by_height
@inlined
def _multiply_strip(
    zeros: Tile,
    x: Floats,
    weights: Stored,
    biases: Floats,
    matrix: Matrix,
    out: Floats,
    row: int,
    strip: int,
    ahead: int,
    pace: int,
) -> None:
    """One strip for one tile's rows, prefetching `pace` weights from `ahead` on for each input."""
    for column in range(strip * STRIP, (strip + 1) * STRIP, width(zeros)):
        tile = load_tile(zeros, biases, matrix.bias_start + column, 0)
        start = matrix.start + column * matrix.inputs
        step = pace * width(zeros) // STRIP
        for k in range(matrix.inputs):
            prefetch(weights, ahead, 2)
            if width(zeros) == STRIP and len(zeros) < MAX_ROWS:
                prefetch(weights, ahead + step // 2, 2)
            ahead += step
            panel_size = PANEL_WIDTH * matrix.inputs
            factors = load_panels(weights, start + k * PANEL_WIDTH, panel_size, width(zeros))
            tile = add_outer_product(tile, x, row * x.shape[1] + k, x.shape[1], factors)
        store_tile(out, row * out.shape[1] + column, out.shape[1], tile)


@kernel
def multiply(
    x: Floats,
    weights: Stored,
    biases: Floats,
    matrix: Matrix,
    out: Floats,
    rows: tuple[int, int],
    strips: tuple[int, int],
) -> None:
    """`out = x @ matrix.T + bias`, for the given ranges of rows and strips."""
    count = rows[1] - rows[0]
    tiles = -(-count // MAX_ROWS)
    strip_size = STRIP * matrix.inputs
    # While this strip is used from the cache, each tile brings in its share of the next one, so
    # that memory and arithmetic are both busy all the time.
    pace = -(-STRIP // tiles)
    for strip in range(strips[0], strips[1]):
        row = rows[0]
        for index in range(tiles):
            height = (count + index) // tiles
            ahead = matrix.start + (strip + 1) * strip_size + index * strip_size // tiles
            _multiply_strip(height, x, weights, biases, matrix, out, row, strip, ahead, pace)
            row += height
