"""The matrix product, for any sizes and strides: blocks that fit the caches, each covered by strips."""

from functools import cache
from typing import Any, Literal, NamedTuple

import numpy as np

from astjit.backends.native import jit, target
from astjit.backends.native.library import tiles
from astjit.backends.native.library.code import Code, Term, ceil_div, round_up
from astjit.backends.native.library.epilogue import Finisher, Patch
from astjit.backends.native.library.tiles import STRIP_ROWS, Strip

# Which axis of B is contiguous, or "panels" for a frozen B that `packed` has laid out.
Order = Literal["rows", "columns", "panels"]

_BLOCK_BYTES = 128 << 10  # of B, which stays in the second-level cache while every strip passes over it
_DEPTH = 256
_ROWS = 1024
_COLUMNS = 512


class Product(NamedTuple):
    """The routine's sizes: a grid of `outer` by `inner` products, and the strides of both operands."""

    outer: Any
    inner: Any
    rows: Any
    depth: Any
    columns: Any
    a_offset: Any
    a_outer: Any
    a_inner: Any
    a_row: Any
    a_step: Any
    b_offset: Any
    b_outer: Any
    b_inner: Any
    b_step: Any
    b_column: Any


def packed(b: np.ndarray) -> np.ndarray:
    """A matrix as aligned panels."""
    panel = tiles.panel_width(Code(b.dtype.name))
    depth, columns = b.shape
    panels = np.pad(b, ((0, 0), (0, -columns % panel))).reshape(depth, -1, panel).swapaxes(0, 1)
    memory = np.empty(panels.size + 64, b.dtype)
    result = memory[-memory.ctypes.data % 64 // b.itemsize :][: panels.size].reshape(panels.shape)
    result[:] = panels
    return result


@cache
def load(cpu: target.Target, dtype: str, order: Order) -> jit.MachineCode:
    code = Code(dtype)
    with code.routine() as (context, buffers, sizes):
        product = Product(*(sizes[index] for index in range(len(Product._fields))))
        b = context[1] if order == "panels" else buffers[1]
        finish = Finisher(context[0], buffers + (1 if order == "panels" else 2), sizes + len(product))
        _emit(code, order, product, buffers[0], b, finish)
    return code.load()


def _emit(code: Code, order: Order, product: Product, a: Term, b: Term, finish: Finisher) -> None:
    panel = tiles.panel_width(code)
    batch = product.outer * product.inner
    code.return_if((batch * product.rows * product.columns).compare("eq", 0))
    workers = code.thread_count(batch * code.max(product.rows, 8) * product.depth * product.columns)

    block_depth = code.even_part(product.depth, _DEPTH)
    most_columns = code.min(_BLOCK_BYTES // code.itemsize // block_depth, _COLUMNS)
    # Threads share out the batch if it is large, then the longer side.
    sharers = code.select(batch < workers * 4, workers, 1)
    by_rows = (product.rows > product.columns) & (product.columns <= most_columns * 4)
    row_sharers, column_sharers = code.select(by_rows, sharers, 1), code.select(by_rows, 1, sharers)
    block_rows = code.even_part(ceil_div(product.rows, row_sharers), _ROWS)
    block_columns = code.even_part(ceil_div(product.columns, column_sharers), most_columns, panel)
    pitch = block_columns + code.lanes
    is_deep = product.depth > block_depth

    grid = [product.outer, product.inner, ceil_div(product.columns, block_columns), ceil_div(product.rows, block_rows)]
    scratch = round_up(block_depth, 8) * block_columns, code.select(is_deep, block_rows, STRIP_ROWS) * pitch
    for (outer, inner, column_block, row_block), (panels, sums) in code.tasks(grid, workers, *scratch):
        first_row, column = row_block * block_rows, column_block * block_columns
        last_row = code.min(first_row + block_rows, product.rows)
        columns = code.min(block_columns, product.columns - column)
        a_matrix = a + (product.a_offset + outer * product.a_outer + inner * product.a_inner)
        b_matrix = b + (product.b_offset + outer * product.b_outer + inner * product.b_inner)
        for k in code.range(0, code.max(product.depth, 1), block_depth):
            depth = code.min(block_depth, product.depth - k)
            block, b_step, b_panel = _block_of_b(code, order, product, b_matrix, panels, k, depth, column, columns)
            for row, rows in tiles.strips(code, first_row, last_row):
                c = sums + code.select(is_deep, (row - first_row) * pitch, 0)
                a_strip = a_matrix + (row * product.a_row + k * product.a_step)
                strip = Strip(rows, columns, depth, a_strip, product.a_row, block, b_panel, c, pitch)
                tiles.multiply(code, strip._replace(accumulate=code.min(k, 1), a_step=product.a_step, b_step=b_step))
                with code.when(k + depth >= product.depth):
                    finish(Patch(c, pitch, outer, inner, row, rows, column, columns))


def _block_of_b(
    code: Code, order: Order, product: Product, b: Term, panels: Term, k: Term, depth: Term, column: Term, columns: Term
) -> tuple[Term, Any, Any]:
    """Where strips read this block of B: its start, the distance between its rows, and that between its panels."""
    panel = tiles.panel_width(code)
    if order == "panels":
        return b + (column * product.depth + k * panel), panel, product.depth * panel
    corner = b + (k * product.b_step + column * product.b_column)
    if order == "columns":
        return panels, panel, tiles.pack_columns(code, panels, corner, product.b_column, depth, columns)
    # A copy pays only if enough strips read it, and the rows are far enough apart to collide in the cache.
    is_worth_packing = (product.rows > 2 * STRIP_ROWS) & (product.b_step * depth * code.itemsize > 16 << 10)
    with code.when(is_worth_packing):
        tiles.pack_rows(code, panels, corner, product.b_step, depth, columns)
    return (
        code.select(is_worth_packing, panels, corner),
        code.select(is_worth_packing, panel, product.b_step),
        code.select(is_worth_packing, depth * panel, panel),
    )
