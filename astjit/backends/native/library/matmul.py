"""The matrix product, for any sizes and strides: blocks that fit the caches, each covered by strips."""

from functools import cache
from typing import Any, Literal, NamedTuple

from astjit.backends.native import jit, target
from astjit.backends.native.assembly import Index, Register
from astjit.backends.native.library import tiles
from astjit.backends.native.library.code import Code, Pointer, ceil_div, round_up
from astjit.backends.native.library.epilogue import Finisher, Patch
from astjit.backends.native.library.tiles import STRIP_ROWS, Strip

# Which axis of B is contiguous, or "panels" for a B that `packing` has laid out.
Order = Literal["rows", "columns", "panels"]

_BLOCK_BYTES = 96 << 10  # of B, which stays in the second-level cache while every strip passes over it
_DEPTH = 192
_ROWS = 1024
_COLUMNS = 512
_NEAR_BYTES = 16 << 10  # rows that lie within so much do not collide in the first-level cache
_CACHED_BYTES = 64 << 10  # a smaller B is not worth fetching ahead
_MOST_FETCHED = 4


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


@cache
def load(cpu: target.Target, dtype: str, order: Order) -> jit.MachineCode:
    code = Code(dtype)
    with code.routine() as (context, buffers, sizes):
        product = Product(*(sizes[index] for index in range(len(Product._fields))))
        finish = Finisher(code, context[0], buffers + 2, sizes + len(product))
        _Blocked(code, order, product, finish).emit(buffers.follow(0, dtype), buffers.follow(1, dtype))
    return code.compile()


class _Block(NamedTuple):
    """A part of B: its corner, and the distances between its rows and between its panels."""

    corner: Pointer
    step: Any
    panel: Any


class _Blocked:
    """A task is a block of the result. It takes B in blocks along the depth, and passes its strips over each."""

    def __init__(self, code: Code, order: Order, product: Product, finish: Finisher) -> None:
        self.code = code
        self.order = order
        self.product = product
        self.finish = finish
        self.panel = tiles.panel_width(code)
        batch = product.outer * product.inner
        code.return_if((batch * product.rows * product.columns).compare("eq", 0))
        self.workers = code.thread_count(batch * code.max(product.rows, 8) * product.depth * product.columns)

        self.depth = code.even_part(product.depth, self._most_depth())
        most_columns = code.min(_BLOCK_BYTES // code.itemsize // self.depth, _COLUMNS)
        # Threads share out the batch if it is large, and else the longer side.
        sharers = (batch < self.workers * 4).select(self.workers, 1)
        by_rows = (product.rows > product.columns) & (product.columns <= most_columns * 4)
        self.rows = code.even_part(ceil_div(product.rows, by_rows.select(sharers, 1)), _ROWS)
        self.columns = code.even_part(ceil_div(product.columns, by_rows.select(1, sharers)), most_columns, self.panel)

    def _most_depth(self) -> Index:
        """With few rows, memory is the limit, and B is read in long runs that the CPU fetches ahead by itself."""
        product = self.product
        if self.order == "rows":
            return ((product.rows <= 2) & (product.columns >= _COLUMNS)).select(_DEPTH // 6, _DEPTH)
        return (product.rows <= 2 * STRIP_ROWS).select(_DEPTH * 8, _DEPTH) if self.order == "columns" else _DEPTH

    def emit(self, a: Pointer, b: Pointer) -> None:
        code, product = self.code, self.product
        pitch = self.columns + code.lanes
        is_deep = product.depth > self.depth
        grid = product.outer, product.inner, ceil_div(product.columns, self.columns), ceil_div(product.rows, self.rows)
        scratch = round_up(self.depth, 8) * self.columns, is_deep.select(self.rows, STRIP_ROWS) * pitch, self.depth * 8
        for (outer, inner, across, down), (panels, sums, gathered) in code.tasks(grid, self.workers, *scratch):
            first_row, column = down * self.rows, across * self.columns
            rows, columns = (
                code.min(self.rows, product.rows - first_row),
                code.min(self.columns, product.columns - column),
            )
            a_rows = a + (
                product.a_offset + outer * product.a_outer + inner * product.a_inner + first_row * product.a_row
            )
            b_matrix = b + (product.b_offset + outer * product.b_outer + inner * product.b_inner)
            for k in code.range(0, code.max(product.depth, 1), self.depth):
                depth = code.min(self.depth, product.depth - k)
                is_last = k + depth >= product.depth
                block = self._block(b_matrix, k, column)
                if self.order == "columns":
                    distance = tiles.pack_columns(code, panels, block.corner, product.b_column, depth, columns)
                    block = _Block(panels, self.panel, distance)
                following = self._block(b_matrix, is_last.select(0, k + depth), column + is_last.select(columns, 0))
                share = self._rows_to_fetch(depth, rows)
                for row, height in tiles.strips(code, 0, rows):
                    a_strip = a_rows + (row * product.a_row + k * product.a_step)
                    c = sums + is_deep.select(row * pitch, 0)
                    strip = Strip(height, columns, depth, a_strip, product.a_row, block.corner, block.panel, c, pitch)
                    strip = strip._replace(
                        accumulate=code.min(k, 1),
                        a_step=product.a_step,
                        b_step=block.step,
                        ahead=following.corner + row * share * following.step,
                        ahead_count=height * share,
                        ahead_step=following.step,
                        ahead_panel=following.panel,
                    )
                    self._multiply(self._gathered(strip, gathered), panels, row, rows)
                    with code.when(is_last):
                        self.finish(Patch(c, pitch, outer, inner, first_row + row, height, column, columns))

    def _block(self, b: Pointer, k: Register, column: Register) -> _Block:
        product = self.product
        if self.order == "panels":
            return _Block(b + (column * product.depth + k * self.panel), self.panel, product.depth * self.panel)
        return _Block(b + (k * product.b_step + column * product.b_column), product.b_step, self.panel)

    def _rows_to_fetch(self, depth: Register, rows: Register) -> Index:
        """How many rows of the following block each row of A fetches. Too many at once would only stall."""
        if self.order == "columns":
            return 0
        share = ceil_div(depth, rows)
        is_large = self.product.depth * self.product.columns * self.code.itemsize > _CACHED_BYTES
        return (is_large & (share <= _MOST_FETCHED)).select(share, 0)

    def _gathered(self, strip: Strip, gathered: Pointer) -> Strip:
        """A transposed A has a cache line for each step, so a strip that every panel reads is copied together."""
        code = self.code
        gathers = strip.a_row.compare("eq", 1) & self._is_scattered(strip.depth, strip.a_step)
        gathers &= strip.columns > 2 * self.panel
        with code.when(gathers):
            mask = code.within(0, strip.rows, 8)
            for k in code.range(0, strip.depth):
                (gathered + k * 8).store((strip.a + k * strip.a_step).load_where(mask))
        return strip._replace(a=strip.a.unless(gathers, gathered), a_step=gathers.select(8, strip.a_step))

    def _multiply(self, strip: Strip, panels: Pointer, row: Register, rows: Register) -> None:
        """If enough strips follow, the first copies B as it reads it, which hides the copy behind its arithmetic."""
        code = self.code
        if self.order != "rows":
            tiles.multiply(code, strip)
            return
        copies = (rows > 2 * STRIP_ROWS) & self._is_scattered(strip.depth, strip.b_step)
        is_copying = copies & row.compare("eq", 0)
        with code.when(is_copying):
            tiles.multiply(code, strip._replace(copy=panels))
        with code.when(~is_copying):
            step, distance = (
                copies.select(self.panel, strip.b_step),
                copies.select(strip.depth * self.panel, self.panel),
            )
            tiles.multiply(code, strip._replace(b=strip.b.unless(copies, panels), b_step=step, b_panel=distance))

    def _is_scattered(self, depth: Register, step: Register) -> Register:
        return depth * step * self.code.itemsize > _NEAR_BYTES
