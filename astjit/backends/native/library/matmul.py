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

_BLOCK_BYTES = 96 << 10  # of B, which stays in the second-level cache while every strip passes over it
_DEPTH = 192
_NEAR_BYTES = 16 << 10
_CACHED_BYTES = 256 << 10
_MOST_AHEAD = 4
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
            is_last = k + depth >= product.depth
            block = _block_of_b(code, order, product, b_matrix, k, column)
            following = code.select(is_last, 0, k + depth), column + code.select(is_last, columns, 0)
            ahead = _block_of_b(code, order, product, b_matrix, *following)
            ahead_rows = ceil_div(depth, last_row - first_row)
            is_large = product.depth * product.columns * code.itemsize > _CACHED_BYTES
            ahead_rows = code.select(is_large & (ahead_rows <= _MOST_AHEAD), ahead_rows, 0)
            if order == "columns":
                distance = tiles.pack_columns(code, panels, block.start, product.b_column, depth, columns)
                block = _Block(panels, panel, distance)
                ahead_rows = code.term(0)
            # A copy pays only if enough strips read it, and the rows are far enough apart to collide in the cache.
            copies = (last_row - first_row > 2 * STRIP_ROWS) & (depth * block.step * code.itemsize > _NEAR_BYTES)
            for row, rows in tiles.strips(code, first_row, last_row):
                c = sums + code.select(is_deep, (row - first_row) * pitch, 0)
                a_strip = a_matrix + (row * product.a_row + k * product.a_step)
                strip = Strip(
                    rows, columns, depth, a_strip, product.a_row, block.start, block.panel, c, pitch
                )._replace(
                    accumulate=code.min(k, 1),
                    a_step=product.a_step,
                    b_step=block.step,
                    ahead=ahead.start + (row - first_row) * ahead_rows * ahead.step,
                    ahead_count=rows * ahead_rows,
                    ahead_step=ahead.step,
                    ahead_panel=ahead.panel,
                )
                if order == "rows":
                    _multiply_through_copy(code, strip, panels, copies, row > first_row)
                else:
                    tiles.multiply(code, strip)
                with code.when(is_last):
                    finish(Patch(c, pitch, outer, inner, row, rows, column, columns))


class _Block(NamedTuple):
    start: Term
    step: Any
    panel: Any


def _block_of_b(code: Code, order: Order, product: Product, b: Term, k: Term, column: Term) -> _Block:
    panel = tiles.panel_width(code)
    if order == "panels":
        return _Block(b + (column * product.depth + k * panel), panel, product.depth * panel)
    return _Block(b + (k * product.b_step + column * product.b_column), product.b_step, panel)


def _multiply_through_copy(code: Code, strip: Strip, panels: Term, copies: Term, is_later: Term) -> None:
    """The first strip copies B as it reads it, which hides the copy behind its arithmetic."""
    panel = tiles.panel_width(code)
    is_copying = copies & ~is_later
    with code.when(is_copying):
        tiles.multiply(code, strip._replace(copy=panels))
    with code.when(~is_copying):
        copied = {"b": panels, "b_step": panel, "b_panel": strip.depth * panel}
        chosen = {field: code.select(copies, value, getattr(strip, field)) for field, value in copied.items()}
        tiles.multiply(code, strip._replace(**chosen))
