"""Rows times a frozen weight, as in a linear layer: the weight comes from memory once, behind the arithmetic.

A task lays out its rows in the order in which tiles read them. Then a piece of one panel at a time stays in the
first-level cache, while all the strips pass over it and fetch the next piece. Where the CPU gains by it, the tiles
take terms in pairs; see `pairing`. A weight in bfloat16 is widened by the first strip, which keeps that for the others.
"""

from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

from astjit.targets.cpu.llvm.registers import Index, Register, Variable
from astjit.targets.cpu.routines.code import LINE_BYTES, Code, Pointer, ceil_div, compiled, round_up
from astjit.targets.cpu.routines.epilogue import Finisher, Patch
from astjit.targets.cpu.routines.products import pairing, streaming
from astjit.targets.cpu.routines.products.matmul import BLOCK_DEPTH, Product
from astjit.targets.cpu.routines.products.narrow.formats import Format
from astjit.targets.cpu.routines.products.narrow.tiles import widened
from astjit.targets.cpu.routines.products.pairing import GROUP, PAIRS

STREAMED_ROWS = 6  # so few are better left to `streaming`, which takes them as one strip

_HEIGHT = 4  # of a strip. A higher one would leave no registers for pairs, and waste more on a short sentence.
_LEAST_DEPTH = 64
_LEAST_COLUMNS = 96  # fewer do not repay laying out the rows
_MANY_ROWS = 64  # from which the blocked product hides the weight's memory too
_LEAST_ROWS = 48  # that a thread should have before it takes rows of its own and not columns
_SLOW_ROWS = 16  # fewer wait on memory
_MOST_ROWS = 128
_COLUMNS = 128  # that are finished together
# The fewer the strips, the more of the next piece each must fetch. Each fetch takes the place of a load.
_FEWEST_STRIPS, _MANY_STRIPS = 2, 8
_LONG_STEPS = 128  # of a piece. With fewer, tiles spend time on their sums.


def suits(depth: int, columns: int) -> bool:
    """Whether the routine takes a weight of this shape."""
    return depth >= _LEAST_DEPTH and columns >= _LEAST_COLUMNS and depth % GROUP == 0


def is_faster(code: Code, depth: int, rows: int, pairs: bool, is_fetched: bool) -> bool:
    """Whether it beats the other routines at about so many rows. A few gain only where the weight has to be fetched."""
    # The blocked product reads such panels from the second-level cache, as it does with AVX-512.
    has_large_panels = min(depth, BLOCK_DEPTH) * code.panel * code.itemsize > code.cpu.l1_bytes
    return (rows > streaming.MOST_ROWS or is_fetched) and (pairs or rows < _MANY_ROWS or has_large_panels)


class _Notes(NamedTuple):
    """What tiles need to know of a strip. Each field is an element for each row."""

    is_paired: Any
    surpluses: Any
    unscales: Any

    @classmethod
    def at(cls, notes: Pointer, strip: Register) -> "_Notes":
        first = notes + strip * (len(cls._fields) * _HEIGHT)
        return cls._make(first + field * _HEIGHT for field in range(len(cls._fields)))


class _Piece(NamedTuple):
    """Some steps of one panel of the weight, and the strips that pass over them."""

    strips: Any
    depth: Any
    a: Any
    b: Any
    c: Any
    c_row: Any
    accumulate: Any
    following: Any  # the next piece
    # Only where terms are paired:
    notes: Any
    surpluses: Any
    # Only for a weight in bfloat16, where `b` is to be filled:
    halves: Any = None
    apart: Any = None  # the words from one of its panels to the next, where a piece spans two


@compiled
def routine(
    code: Code, context: Pointer, buffers: Pointer, sizes: Pointer, pairs: bool, form: Format | None = None
) -> None:
    """It takes what the blocked product does. With `pairs`, the panels are followed by the weight's `survey`."""
    product = sizes.read(Product)
    code.return_if(product.rows.compare("eq", 0))
    finish = Finisher(code, context[0], buffers + 2, sizes + len(product))
    _Tasks(code, product, finish, buffers.follow(1, code.dtype), pairs, form).emit(buffers.follow(0, code.dtype))


class _Block(NamedTuple):
    """A task's rows, and its private memory."""

    row: Register
    rows: Register
    staged: Pointer
    notes: Pointer | None
    sums: Pointer
    piece: Pointer  # for a narrow weight's


class _Tasks:
    """Writes the product as tasks, each for a block of rows. Threads share its columns too if the rows are few."""

    def __init__(
        self, code: Code, product: Product, finish: Finisher, weight: Pointer, pairs: bool, form: Format | None
    ) -> None:
        self.code, self.product, self.finish, self.weight, self.form = code, product, finish, weight, form
        padded = round_up(product.columns, code.panel)
        size = form.weight_words(product.depth, product.columns) if form else padded * product.depth
        self.surpluses = weight + size if pairs else None
        self.usual = self.surpluses + padded if self.surpluses else None
        # The next piece and a strip pass through the first-level cache too. Wide panels leave them less of it.
        fitting = code.cpu.l1_bytes // (code.panel * code.itemsize)
        steps = min(max(fitting * 3 // 8, _LONG_STEPS), fitting * 2 // 3)
        self.depth = code.even_part(product.depth, steps, GROUP)
        self.pitch = _COLUMNS + code.line

    def emit(self, a: Pointer) -> None:
        code, product = self.code, self.product
        workers = code.thread_count(product.rows * product.depth * product.columns)
        cached = code.min(code.cpu.l2_bytes // 2 // code.itemsize // self.depth, _MOST_ROWS)
        down = (product.rows >= workers * _LEAST_ROWS).select(workers, 1)
        height = code.even_part(ceil_div(product.rows, down), cached, _HEIGHT)
        width = round_up(ceil_div(product.columns, workers // down), code.panel)
        # Few rows are in the cache anyway, and wait on the weight, which comes fastest in the order in which it lies.
        together = (height < _SLOW_ROWS).select(code.panel, _COLUMNS)
        grid = ceil_div(product.rows, height), ceil_div(product.columns, width)
        scratch = (
            height * product.depth,
            height * len(_Notes._fields),
            height * self.pitch,
            self.depth * code.panel if self.form else 0,
        )
        for (number, share), (staged, notes, sums, piece) in code.tasks(grid, workers, *scratch):
            row = number * height
            block = _Block(
                row, code.min(height, product.rows - row), staged, notes if self.usual else None, sums, piece
            )
            source = a + (product.a_offset + row * product.a_row), product.a_row, block.rows, product.depth
            code.subroutine(_stage, staged, *source, self.depth, block.notes, self.usual)
            for column, columns in code.parts(share * width, code.min((share + 1) * width, product.columns), _COLUMNS):
                for first, count in code.parts(0, columns, together):
                    self._multiply(block._replace(sums=sums + first), column + first, count)
                self.finish(Patch(sums, self.pitch, 0, 0, row, block.rows, column, columns))

    def _multiply(self, block: _Block, column: Register, columns: Register) -> None:
        code, product, panel = self.code, self.product, self.code.panel
        strips = ceil_div(block.rows, _HEIGHT)
        for k, depth in code.parts(0, product.depth, self.depth):
            is_last = k + depth >= product.depth
            next_round = self._at(column + is_last.select(columns, 0), is_last.select(0, k + depth))
            for offset in code.loop(0, columns, panel):
                piece = _Piece(
                    strips=strips,
                    depth=depth,
                    a=block.staged + k * strips * _HEIGHT,
                    b=self._at(column + offset, k),
                    c=block.sums + offset,
                    c_row=self.pitch,
                    accumulate=k,
                    following=next_round.unless(offset + panel < columns, self._at(column + offset + panel, k)),
                    notes=block.notes,
                    surpluses=self.surpluses + (column + offset) if self.surpluses else None,
                )
                if self.form:  # beyond its last panel, it repeats that
                    has_next = column + offset + self.form.panel < product.columns
                    apart = has_next.select(self.form.panel_words(product.depth), 0)
                    piece = piece._replace(b=block.piece, halves=piece.b, apart=apart)
                code.subroutine(_pass_strips, *piece)

    def _at(self, column: Register, k: Register) -> Pointer:
        """Where a step lies of the panel that begins at this column."""
        if self.form:
            return self.weight + (column * self.product.depth + k * self.form.panel).apply("udiv", 2)
        return self.weight + (column * self.product.depth + k * self.code.panel)


def _stage(
    code: Code,
    staged: Pointer,
    a: Pointer,
    a_row: Register,
    rows: Register,
    depth: Register,
    most_depth: Register,
    notes: Pointer | None,
    usual: Pointer | None,
) -> None:
    """Copy rows by piece, strip, group of steps and row. The last strip is filled up with the last row."""
    strips = ceil_div(rows, _HEIGHT)
    if notes:
        pairing.free_registers(code)
    for strip in code.loop(0, strips):
        starts = [a + code.min(strip * _HEIGHT + row, rows - 1) * a_row for row in range(_HEIGHT)]
        factors, surpluses = [], []
        if notes and usual:
            is_paired, scales = pairing.scales(*_norms(code, starts, depth, _HEIGHT * a_row), depth, usual.load())
            factors, surpluses = [scales.lane(row).spread(GROUP) for row in range(_HEIGHT)], _zeros(code, _HEIGHT)
        for first in code.loop(0, depth, most_depth, surpluses):
            steps = code.min(most_depth, depth - first)
            piece = staged + (first * strips + strip * steps) * _HEIGHT
            for k in code.loop(0, steps, GROUP, surpluses):
                for row, start in enumerate(starts):
                    group = (start + first + k).load(GROUP)
                    if factors:
                        group *= factors[row]
                        surpluses[row].value = pairing.surplus(code, group, surpluses[row].value)
                    (piece + k * _HEIGHT + row * GROUP).store(group)
        if notes:
            one = code.constant(1.0, code.dtype, _HEIGHT)
            for place, note in zip(
                _Notes.at(notes, strip), (is_paired.select(one, 0.0), _folded(surpluses), one / scales)
            ):
                place.store(note)


def _norms(code: Code, starts: list[Pointer], depth: Register, ahead: Register) -> tuple[Register, Register]:
    """For each row, the sum of its elements' sizes and that of their squares."""
    masses, squares = _zeros(code, len(starts)), _zeros(code, len(starts))
    for k in code.loop(0, depth, GROUP, [*masses, *squares]):
        for start, mass, square in zip(starts, masses, squares):
            (start + ahead + k).prefetch()
            group = (start + k).load(GROUP)
            mass.value, square.value = mass.value + abs(group), group.intrinsic("fmuladd", group, square.value)
    return _folded(masses), _folded(squares)


def _zeros(code: Code, count: int) -> list[Variable]:
    return [Variable(code.constant(0.0, code.dtype, GROUP)) for _ in range(count)]


def _folded(sums: Sequence[Variable]) -> Register:
    """The sums of some vectors, as the lanes of one."""
    vectors = [each.value for each in sums]
    while len(vectors) > 1 or vectors[0].lanes > len(sums):
        lanes = vectors[0].lanes * min(len(vectors), 2)
        pairs = zip(vectors[::2], vectors[1::2] or vectors)
        vectors = [x.shuffle(range(0, lanes, 2), y) + x.shuffle(range(1, lanes, 2), y) for x, y in pairs]
    return vectors[0]


def _runs(code: Code, piece: _Piece) -> list[Index]:
    """The words from the beginning of a piece of the weight to that of each of its contiguous parts."""
    return [0, piece.apart] if piece.halves and code.panel > 2 * code.lanes else [0]


class _Pace:
    """How some strips fetch a piece evenly: a `distance` of each of its runs in each group of steps."""

    def __init__(self, code: Code, piece: _Piece) -> None:
        size = GROUP * (code.lanes if piece.halves else code.panel) * code.itemsize
        self._usual, self._most = (ceil_div(size // LINE_BYTES, count) for count in (_MANY_STRIPS, _FEWEST_STRIPS))
        self._code, self._is_hurried = code, piece.strips * self._usual < size // LINE_BYTES
        fetches = self._is_hurried.select(self._most, self._usual)
        stride = code.min(ceil_div(code.constant(size), piece.strips * fetches), LINE_BYTES)
        runs = [run * code.itemsize for run in _runs(code, piece)]
        self._offsets = [[stride * fetch + run if fetch else run for run in runs] for fetch in range(self._most)]
        self.distance = stride * fetches

    def fetch(self, start: Pointer) -> None:
        for offset in chain(*self._offsets[: self._usual]):
            (start + offset).prefetch()
        with self._code.when(self._is_hurried):
            for offset in chain(*self._offsets[self._usual :]):
                (start + offset).prefetch()


def _pass_strips(code: Code, *fields: Any) -> None:
    piece = _Piece(*fields)
    pace = _Pace(code, piece)
    if piece.halves:
        _Tile(code, piece, code.constant(0), pace).emit()
    for strip in code.loop(1 if piece.halves else 0, piece.strips):
        _Tile(code, piece._replace(halves=None), strip, pace).emit()


def _opaque(address: Register) -> Register:
    """The same address. LLVM would else derive it from a loop's counter, and loads with an index are slower."""
    return address.code.emit("ptr", 1, f'call ptr asm "", "=r,0"({address})')


class _Tile(NamedTuple):
    """A strip times a piece. In each group of steps it fetches a few addresses of the next piece."""

    code: Code
    piece: _Piece
    strip: Register
    pace: _Pace

    def emit(self) -> None:
        if self.piece.notes is None:
            return self._multiply(None)
        notes = _Notes.at(self.piece.notes, self.strip)
        is_paired = notes.is_paired.load() > 0.0
        with self.code.when(is_paired):
            self._multiply(notes)
        with self.code.when(~is_paired):
            self._multiply(None)

    def _multiply(self, notes: _Notes | None) -> None:
        """With notes, it pairs terms."""
        code, piece = self.code, self.piece
        rows = [code.sums(code.panel // code.lanes) for _ in range(_HEIGHT)]
        sums = [total for row in rows for total in row]
        first_ahead = piece.following.to("int8") + self.strip * piece.depth.apply("udiv", GROUP) * self.pace.distance
        starts = [piece.a + self.strip * piece.depth * _HEIGHT, first_ahead, piece.b, *filter(None, [piece.halves])]
        steps: tuple[Index, ...] = GROUP * _HEIGHT, self.pace.distance, GROUP * code.panel, GROUP * code.lanes
        cursors = [Variable(start.address) for start in starts]
        for _ in code.loop(0, piece.depth, GROUP, [*sums, *cursors]):
            a, ahead, *weight = places = [Pointer(cursor.value, start.dtype) for cursor, start in zip(cursors, starts)]
            self.pace.fetch(ahead)
            self._group(a, weight, rows, PAIRS if notes else {})
            for cursor, place, step in zip(cursors, places, steps):
                cursor.value = _opaque((place + step).address)
        self._store(sums, notes)

    def _store(self, sums: list[Variable], notes: _Notes | None) -> None:
        """The first piece takes the surpluses away, and each is scaled back."""
        code, piece = self.code, self.piece
        columns = range(0, code.panel, code.lanes)
        cells = [piece.c + (self.strip * _HEIGHT + row) * piece.c_row + at for row in range(_HEIGHT) for at in columns]
        unscales = [
            notes.unscales[row].spread(code.lanes) if notes else None for row in range(_HEIGHT) for _ in columns
        ]
        with code.when(piece.accumulate > 0):
            for cell, total, unscale in zip(cells, sums, unscales):
                earlier = cell.load(code.lanes)
                cell.store(total.value.intrinsic("fmuladd", unscale, earlier) if unscale else total.value + earlier)
        with code.when(piece.accumulate <= 0):
            values = [total.value for total in sums]
            if notes:
                of_columns = [(piece.surpluses + column).load(code.lanes) for column in columns]
                of_rows = [notes.surpluses[row].spread(code.lanes) for row in range(_HEIGHT)]
                surpluses = (of_row + of_column for of_row in of_rows for of_column in of_columns)
                values = [(value - surplus) * unscale for value, surplus, unscale in zip(values, surpluses, unscales)]
            for cell, value in zip(cells, values):
                cell.store(value)

    def _vectors(self, step: int, b: Pointer, halves: Pointer | None = None) -> list[Register]:
        """A step of the weight. If it comes from `halves`, it is left in `b`."""
        code = self.code
        places = [b + (step * code.panel + at) for at in range(0, code.panel, code.lanes)]
        if halves is None:
            return [place.load(code.lanes) for place in places]
        vectors = [each for run in _runs(code, self.piece) for each in widened(code, halves + run + step * code.lanes)]
        for place, vector in zip(places, vectors, strict=True):
            place.store(vector)
        return vectors

    def _group(self, a: Pointer, weight: list[Pointer], rows: list[list[Variable]], pairs: dict[int, float]) -> None:
        code = self.code
        for first in (step for step in range(GROUP) if step - 1 not in pairs):
            steps = range(first, first + 1 + (first in pairs))
            vectors = [self._vectors(step, *weight) for step in steps]
            for row, totals in enumerate(rows):
                factors = [a[row * GROUP + step].spread(code.lanes) for step in steps]
                if first in pairs:
                    pairing.add_pair(factors, vectors, pairs[first], totals)
                    continue
                for vector, total in zip(vectors[0], totals):
                    total.value = factors[0].intrinsic("fmuladd", vector, total.value)
