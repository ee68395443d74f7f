"""The matrix product, for any sizes and strides: blocks that fit the caches, each covered by strips."""

from typing import Any, NamedTuple

from astjit.targets.cpu.llvm.registers import Index, Register, is_null
from astjit.targets.cpu.routines import tiles, transposing
from astjit.targets.cpu.routines.code import Code, Pointer, ceil_div, compiled, round_up
from astjit.targets.cpu.routines.epilogue import Finisher, Patch
from astjit.targets.cpu.routines.products import dots
from astjit.targets.cpu.routines.tiles import STRIP_ROWS, Fetch, Strip

BLOCK_DEPTH = 256
_LEAST_DEPTH = 32
_ROWS = 1024
_COLUMNS = 512
_FEW_COLUMNS = 64
_FEW_ROWS = 2 * STRIP_ROWS
_NEAR_BYTES = 16 << 10  # rows that lie within so much do not collide in the first-level cache
_CACHED_BYTES = 64 << 10  # a smaller result is not worth fetching ahead
_MOST_FETCHED = 4
# So few rows wait on memory alone. They read a few long runs of B side by side, which the CPU foresees by itself.
_STREAMING_ROWS = 3
_STREAMS = 6
_STREAMING_SUMS_BYTES = 32 << 10


class Product(NamedTuple):
    """The routine's sizes: a grid of `outer` by `inner` products, and the strides of both operands.

    Unless B is transposed, it is contiguous within each panel of columns. So a B that `packing` has laid out has a
    panel for its `b_step`, and its depth for its `b_column`.
    """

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


class Copiers(NamedTuple):
    """In the routine's context: for each operand that is transposed, its function in `transposing`, or else null."""

    a: Any
    b: Any


@compiled
def routine(code: Code, context: Pointer, buffers: Pointer, sizes: Pointer) -> None:
    product = sizes.read(Product)
    finish = Finisher(code, context[0], buffers + 2, sizes + len(product))
    copiers = (context + 1).read(Copiers)
    _Blocked(code, product, finish, copiers).emit(buffers.follow(0, code.dtype), buffers.follow(1, code.dtype))


class _Task(NamedTuple):
    """A block of the result, where its operands begin, and the memory to compute it in."""

    patch: Patch
    position: Register  # of its corner in the result
    a: Pointer
    b: Pointer
    panels: Pointer
    gathered: Pointer


class _Blocked:
    """Writes the product as tasks. Each takes B in blocks along the depth, and passes its strips over each block."""

    def __init__(self, code: Code, product: Product, finish: Finisher, copiers: Copiers) -> None:
        self.code = code
        self.copiers = copiers
        self.is_transposed = ~is_null(copiers.b)
        self.product = product
        self.finish = finish
        batch = product.outer * product.inner
        code.return_if((batch * product.rows * product.columns).compare("eq", 0))
        self.workers = code.thread_count(batch * code.max(product.rows, 8) * product.depth * product.columns)

        self.is_wide = (product.columns >= _COLUMNS) & (product.b_column <= 1)
        self.streams = self.is_wide & ~self.is_transposed & (product.rows <= _STREAMING_ROWS)
        self.depth = code.even_part(product.depth, self.streams.select(_STREAMS, self._most_depth()))
        usual = code.cpu.l2_bytes * 3 // 16  # of B, which stays in that cache while every strip passes over it
        block_bytes = (product.a_step > 1).select(2 * usual, usual)  # each block gathers a transposed A
        most_columns = code.max(_FEW_COLUMNS, code.min(block_bytes // code.itemsize // self.depth, _COLUMNS))
        is_read_once = ~self.is_transposed & (product.rows <= STRIP_ROWS)
        most_columns = is_read_once.select(_COLUMNS, most_columns)
        most_columns = self.streams.select(_STREAMING_SUMS_BYTES // code.itemsize // product.rows, most_columns)
        # Threads share out the batch if it is large, and else the longer side.
        sharers = (batch < self.workers * 4).select(self.workers, 1)
        by_rows = (product.rows > product.columns) & (product.columns <= most_columns * 4)
        self.rows = code.even_part(ceil_div(product.rows, by_rows.select(sharers, 1)), _ROWS)
        self.columns = code.even_part(ceil_div(product.columns, by_rows.select(1, sharers)), most_columns, code.panel)

        # With nothing for the epilogue to do, and no vector that would overhang a row, sums go straight to the result.
        self.is_direct = finish.is_copy & (product.columns & code.lanes - 1).compare("eq", 0)
        self.keeps_all_rows = self.is_direct | (product.depth > self.depth)

    def _most_depth(self) -> Index:
        """The deepest block. With few rows or columns memory is the limit, so long runs of it are read."""
        code, product = self.code, self.product
        # A transposed A has a cache line for each step.
        usual = (product.a_step > 1).select(BLOCK_DEPTH * 3 // 4, BLOCK_DEPTH)
        deep = (product.rows <= _FEW_ROWS).select(BLOCK_DEPTH * 8, usual)
        shallow = self.is_wide.select(code.min(code.max(product.rows * _MOST_FETCHED, _LEAST_DEPTH), usual), usual)
        is_narrow = (product.columns <= _FEW_COLUMNS) & (product.a_step <= 1)
        return is_narrow.select(BLOCK_DEPTH * 16 // code.itemsize, self.is_transposed.select(deep, shallow))

    def emit(self, a: Pointer, b: Pointer) -> None:
        code, product = self.code, self.product
        pitch = self.is_direct.select(product.columns, self.columns + code.lanes)
        grid = product.outer, product.inner, ceil_div(product.columns, self.columns), ceil_div(product.rows, self.rows)
        sums_size = self.is_direct.select(0, self.keeps_all_rows.select(self.rows, STRIP_ROWS) * pitch)
        gathered_size = self.depth * (transposing.GATHERED_STRIPS * transposing.GATHERED_ROWS)
        scratch = sums_size, round_up(self.depth, 8) * self.columns, gathered_size
        for (outer, inner, across, down), (sums, panels, gathered) in code.tasks(grid, self.workers, *scratch):
            row, column = down * self.rows, across * self.columns
            rows, columns = code.min(self.rows, product.rows - row), code.min(self.columns, product.columns - column)
            position = ((outer * product.inner + inner) * product.rows + row) * product.columns + column
            sums = sums.unless(self.is_direct, self.finish.result + position)
            a_corner = product.a_offset + outer * product.a_outer + inner * product.a_inner + row * product.a_row
            b_corner = product.b_offset + outer * product.b_outer + inner * product.b_inner + column * product.b_column
            patch = Patch(sums, pitch, outer, inner, row, rows, column, columns)
            task = _Task(patch, position, a + a_corner, b + b_corner, panels, gathered)
            for k in code.loop(0, code.max(product.depth, 1), self.depth):
                self._add_block(task, k)

    def _add_block(self, task: _Task, k: Register) -> None:
        code, product, patch = self.code, self.product, task.patch
        depth = code.min(self.depth, product.depth - k)
        is_last = k + depth >= product.depth
        a, b, b_panel = task.a + k * product.a_step, task.b + k * product.b_step, product.b_column * code.panel
        block = Strip(patch.rows, patch.columns, depth, a, product.a_row, b, b_panel, patch.values, patch.row_pitch)
        block = block._replace(accumulate=k, a_step=product.a_step, b_step=product.b_step)
        with code.when(self.is_transposed):
            code.invoke(self.copiers.b, task.panels, b, product.b_column, depth, patch.columns)
        block = block._replace(
            b=b.unless(self.is_transposed, task.panels),
            b_step=self.is_transposed.select(code.panel, product.b_step),
            b_panel=self.is_transposed.select(transposing.panel_distance(code, depth), b_panel),
        )
        spare = dots.count(code, block._replace(rows=product.rows))  # the same however threads share the rows
        block = block._replace(columns=patch.columns - spare)
        dots.gather(code, block, spare, task.gathered)

        following = task.b + is_last.select(patch.columns * product.b_column, (k + depth) * product.b_step)
        share = self._rows_to_fetch(block, ~is_last | (patch.column + patch.columns < product.columns))
        is_large = product.rows * product.columns * code.itemsize > _CACHED_BYTES
        fetches_result = is_large & self.is_direct.select(k.compare("eq", 0), is_last)
        for row, rows in tiles.strips(code, 0, patch.rows):
            c = patch.values + self.keeps_all_rows.select(row * patch.row_pitch, 0)
            strip = self._fetching_next_rows(block._replace(rows=rows, a=a + row * product.a_row, c=c))
            position = task.position + row * product.columns
            fetches = self.finish.fetches(position, fetches_result.select(rows, 0), product.columns)
            distances = block.b_step * code.itemsize, block.b_panel * code.itemsize
            fetches.append(Fetch(following + row * share * block.b_step, rows * share, *distances))
            self._multiply(self._gathered(strip, task, row), task, row.compare("eq", 0), tiles.listed(code, fetches))
            dots.multiply(code, strip, spare, task.gathered)
            with code.when(is_last & ~self.is_direct):
                self.finish(patch._replace(values=c, row=patch.row + row, rows=rows))

    def _rows_to_fetch(self, block: Strip, has_following: Register) -> Register:
        """How many rows of the following block of B each row of A fetches. Too many at once would only stall."""
        share = ceil_div(block.depth, block.rows)
        return (has_following & ~self.is_transposed & ~self.streams & (share <= _MOST_FETCHED)).select(share, 0)

    def _fetching_next_rows(self, strip: Strip) -> Strip:
        """The strip, which also fetches the next one's part of A: evenly if that is contiguous, or a row a panel."""
        size = self.code.itemsize
        even = tiles.fetching(self.code, strip, strip.a + strip.rows * strip.a_row, strip.rows * strip.depth)
        is_contiguous = strip.a_row.compare("eq", strip.depth)
        return even._replace(
            ahead_step=is_contiguous.select(even.ahead_step, size),
            ahead_panel=is_contiguous.select(even.ahead_panel, strip.a_row * size),
        )

    def _gathered(self, strip: Strip, task: _Task, row: Register) -> Strip:
        """The strip, reading a copy of A if A is transposed and so has a cache line for each step of every panel."""
        code, height = self.code, transposing.GATHERED_ROWS
        gathers = ~is_null(self.copiers.a) & self._is_scattered(strip.depth, strip.a_step)
        gathers &= strip.columns > 2 * code.panel
        within = row.apply("urem", transposing.GATHERED_STRIPS * STRIP_ROWS)
        with code.when(gathers & within.compare("eq", 0)):
            code.invoke(self.copiers.a, task.gathered, strip.a, strip.a_step, strip.depth, task.patch.rows - row)
        number = within.apply("udiv", STRIP_ROWS)
        copy = task.gathered + (number * (strip.depth * height - STRIP_ROWS) + within)
        return strip._replace(a=strip.a.unless(gathers, copy), a_step=gathers.select(height, strip.a_step))

    def _multiply(self, strip: Strip, task: _Task, is_first: Register, fetches: tiles.Fetches) -> None:
        """Compute a strip. If many follow, the first copies B as it reads it, hiding the copy behind arithmetic."""
        code = self.code
        is_scattered = self._is_scattered(strip.depth, strip.b_step) & (strip.b_step > code.panel)
        copies = is_scattered & (task.patch.rows > _FEW_ROWS)
        # The first strip reads B down its rows, where the CPU does not foresee the next tile's lines.
        leads, follows = is_scattered & is_first, copies & ~is_first
        strip = strip._replace(
            ahead=strip.ahead.unless(leads, strip.b + 2 * code.panel),
            ahead_step=leads.select(strip.b_step * code.itemsize, strip.ahead_step),
            ahead_panel=leads.select(code.panel * code.itemsize, strip.ahead_panel),
            b=strip.b.unless(follows, task.panels),
            b_step=follows.select(code.panel, strip.b_step),
            b_panel=follows.select(strip.depth * code.panel, strip.b_panel),
        )
        with code.when(copies & is_first):
            tiles.multiply(code, strip._replace(copy=task.panels), fetches)
        with code.when(~(copies & is_first)):
            tiles.multiply(code, strip, fetches)

    def _is_scattered(self, depth: Register, step: Register) -> Register:
        return depth * step * self.code.itemsize > _NEAR_BYTES
