"""The register tile that matrix products and convolutions share.

A *strip* is `C[rows, columns] = A[rows, depth] @ B[depth, columns]` for a handful of rows. A is broadcast one element
at a time, so it may lie in memory in any way and is never repacked. B is read in vectors along its columns, which come
in *panels* of a few vectors. The rows of C have room for whole vectors.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from astjit.targets.cpu.llvm.registers import Register, Variable
from astjit.targets.cpu.routines.code import LINE_BYTES, Code, Pointer, ceil_div

STRIP_ROWS = 6
_OFFSET_LIMIT = 1 << 32
_THIN_ROWS = 4
_HEIGHTS = [(1, 1), (2, 2), (1, _THIN_ROWS), (_THIN_ROWS + 1, STRIP_ROWS)]  # the least and most rows of each tile
_BUSY_SUMS = 8  # the independent sums that keep two multiply-add units of latency 4 busy


class Fetch(NamedTuple):
    """Memory that is needed soon: the tile of each panel asks for a run of addresses. Distances are in bytes."""

    start: Any
    count: Any
    step: Any
    panel: Any


class Fetches(NamedTuple):
    words: Pointer
    length: Register


class Strip(NamedTuple):
    """The operands of a strip. Step `k` of the depth is `a_step * k` into A and `b_step * k` into B.

    The subroutine is specialised on which of the optional pointers are given.
    """

    rows: Any
    columns: Any
    depth: Any
    a: Any
    a_row: Any
    b: Any
    b_panel: Any
    c: Any
    c_row: Any
    accumulate: Any = 0
    a_step: Any = 0
    b_step: Any = 0
    table: Any = None  # for each step, an `entry` that replaces the two above
    a_starts: Any = None  # for each row, its offset into A, which replaces `a_row`
    starts: Any = None  # for each vector of columns, its offset into B, which replaces `b_panel`
    copy: Any = None  # where B is left as panels, for the strips that follow
    ahead: Any = None  # a `Fetch` that has an address for each step of the depth, and so never stalls the tile
    ahead_step: Any = 0
    ahead_panel: Any = 0


def strips(code: Code, start: Any, stop: Any, most: Any = STRIP_ROWS) -> Iterator[tuple[Register, Register]]:
    """Loop over the first row and height of each strip. Seven or eight rows make two, as a flat one is slow."""
    height = Variable(code.constant(0))
    for row in code.loop(start, stop, height):
        left = stop - row
        height.value = (left <= most).select(left, (left <= 2 * _THIN_ROWS).select(_THIN_ROWS, most))
        yield row, height.value


def entry(a_offset: Register, b_offset: Register) -> Register:
    """An entry of a strip's table: both offsets in one word, because a tile with a table is short of loads."""
    return a_offset + b_offset * _OFFSET_LIMIT


def require_offsets(code: Code, *sizes: Register) -> None:
    """Fail if an entry could not reach across operands of these sizes."""
    code.return_if(code.max(*sizes) >= _OFFSET_LIMIT, 1)


def offsets_of(entry: Register) -> tuple[Register, Register]:
    return entry & _OFFSET_LIMIT - 1, entry.apply("udiv", _OFFSET_LIMIT)


def fetching(code: Code, strip: Strip, start: Pointer, length: Any) -> Strip:
    """The strip, which also fetches these many contiguous elements, a little at each step."""
    steps = code.max(strip.columns // code.panel * strip.depth, 1)
    step = code.min(ceil_div(length * code.itemsize, steps), LINE_BYTES)
    return strip._replace(ahead=start.to("int8"), ahead_step=step, ahead_panel=step * strip.depth)


def listed(code: Code, fetches: Sequence[Fetch]) -> Fetches:
    """The fetches as a table on the stack, without those that have nothing to fetch."""
    words = code.variable(0, len(Fetch._fields) * len(fetches))
    length = code.constant(0)
    for fetch in fetches:
        entry = words + length
        for slot, item in enumerate(fetch._replace(start=fetch.start.address)):
            (entry + slot).store(item)
        length += (fetch.count > 0).select(len(fetch), 0)
    return Fetches(words, length)


def multiply(code: Code, strip: Strip, fetches: Fetches | None = None) -> None:
    """Write a call of the subroutine that computes a strip."""
    code.subroutine(_multiply, *(fetches or (strip.c.to("int64"), 0)), *strip)


def _multiply(code: Code, words: Pointer, length: Register, *strip: Any) -> None:
    _Tiles(code, Strip(*strip), Fetches(words, length)).emit()


class _Tiles(NamedTuple):
    """Writes a strip as tiles. One that is too high repeats the last row, so few shapes serve and compile quickly."""

    code: Code
    strip: Strip
    fetches: Fetches

    def emit(self) -> None:
        """Cover the columns with the flattest tiles that serve, and what is left with narrower ones."""
        code, strip, panel = self.code, self.strip, self.code.panel
        whole = strip.columns.apply("udiv", panel)
        done = Variable(code.constant(0))
        for least, most in _HEIGHTS if strip.copy is None else [(STRIP_ROWS, STRIP_ROWS)]:
            with code.when((strip.rows - least).compare("ule", most - least), done):
                rows = self._rows(least, most)
                panels = max(1, _BUSY_SUMS * code.lanes // (most * panel))
                start, done.value = done.value, whole & -panels
                for index in code.loop(start, done.value, panels):
                    if most >= _THIN_ROWS:
                        self._fetch(index)
                    self._tile(rows, index, 0, panels * panel, None)
        with code.when(whole * panel < strip.columns):
            rows, left = self._rows(1, STRIP_ROWS), strip.columns & panel - 1
            half = code.constant(0)
            if panel > 2 * code.lanes:  # single vectors would wait on the latency of their few sums
                with code.when((half := left & panel // 2) > 0):
                    self._tile(rows, whole, 0, panel // 2, None)
            for offset in code.loop(half, left, code.lanes):
                self._tile(rows, whole, offset, code.lanes, code.within(offset, left))

    def _rows(self, least: int, most: int) -> list[tuple[Pointer, Pointer]]:
        """The start of each row of A and of C, for a strip whose height is within these."""
        strip = self.strip
        rows = [row if row < least else self.code.min(row, strip.rows - 1) for row in range(most)]
        a_starts = [strip.a_row * row if strip.a_starts is None else strip.a_starts[row] for row in rows]
        return [(strip.a + start, strip.c + strip.c_row * row) for start, row in zip(a_starts, rows)]

    def _fetch(self, panel_index: Register) -> None:
        for position in self.code.loop(0, self.fetches.length, len(Fetch._fields)):
            words = self.fetches.words + position
            fetch = Fetch(words.to("ptr").follow(0, "int8"), words[1], words[2], words[3])
            start = fetch.start + panel_index * fetch.panel
            for line in self.code.loop(0, fetch.count):
                (start + line * fetch.step).prefetch()

    def _tile(
        self, rows: list[tuple[Pointer, Pointer]], panel_index: Register, offset: Any, width: int, mask: Register | None
    ) -> None:
        code, strip, panel = self.code, self.strip, self.code.panel
        columns = range(0, width, code.lanes)
        left = panel_index * panel + offset
        if strip.starts is None:
            b = strip.b + (panel_index * strip.b_panel + offset)
            b_starts = [b + (strip.b_panel * (column // panel) + column % panel) for column in columns]
        else:
            starts = strip.starts + left // code.lanes
            b_starts = [strip.b + starts[index] for index in range(len(columns))]
        sums = code.sums(len(rows) * len(columns))
        for k in code.loop(0, strip.depth, carried=sums):
            if strip.table is None:
                a_offset, b_offset = k * strip.a_step, k * strip.b_step
            else:
                a_offset, b_offset = offsets_of(strip.table[k])
            if strip.ahead is not None and width == panel:
                (strip.ahead + panel_index * strip.ahead_panel + k * strip.ahead_step).prefetch()
            addresses = [start + b_offset for start in b_starts]
            idle = code.idle(code.dtype, code.lanes)
            vectors = [at.load(code.lanes) if mask is None else at.load_where(mask, idle) for at in addresses]
            if strip.copy is not None:
                copy = strip.copy + ((panel_index * strip.depth + k) * panel + offset)
                for column, vector in zip(columns, vectors):
                    (copy + column).store(vector)
            factors = (a[a_offset].spread(code.lanes) for a, _ in rows)
            pairs = ((factor, vector) for factor in factors for vector in vectors)
            for (factor, vector), total in zip(pairs, sums):
                total.value = factor.intrinsic("fmuladd", vector, total.value)

        corners = [c + left for _, c in rows]
        cells = [corner + column for corner in corners for column in columns]
        with code.when(strip.accumulate > 0, *sums):
            for cell, total in zip(cells, sums):
                total.value += cell.load(code.lanes)
        for cell, total in zip(cells, sums):
            cell.store(total.value)
