"""Attention in float32: `softmax(finish(Q @ K.T)) @ V` for each head, where `finish` is an epilogue.

A few queries at a time are scored against all the keys, so their scores never leave the cache. A whole row is at hand
for its softmax, which can therefore be Paddle's own, down to what becomes of NaN and of a row that is all masked.
"""

from typing import Any, NamedTuple

from astjit.ops.definitions.softmax import HAS_VECTORS, LANES, LOWEST_LOGIT
from astjit.targets.cpu.llvm import elementary
from astjit.targets.cpu.llvm.registers import Register, Variable
from astjit.targets.cpu.routines import tiles, transposing
from astjit.targets.cpu.routines.code import Code, Pointer, ceil_div, compiled, larger, round_up
from astjit.targets.cpu.routines.epilogue import Finisher, Patch
from astjit.targets.cpu.routines.tiles import STRIP_ROWS, Strip

_MOST_QUERIES = 8 * STRIP_ROWS
_ROWS_AT_ONCE = 3  # of a softmax, to hide the latency of its polynomial and of its folds
_HEADS_PER_THREAD = 4  # with fewer, the threads share each head's queries too


class Heads(NamedTuple):
    """The routine's first sizes: a grid of heads, and their shape. Then come the `Place`s of Q, K, V and the result."""

    outer: Any
    middle: Any
    inner: Any
    queries: Any
    keys: Any
    depth: Any
    width: Any


class Place(NamedTuple):
    """Where the heads lie in a buffer. Rows are contiguous, but for those of K, whose columns may be instead."""

    offset: Any
    outer: Any
    middle: Any
    inner: Any
    row: Any
    column: Any


def read_places(code: Code, context: Pointer, buffers: Pointer, sizes: Pointer) -> tuple[list[Place], Finisher]:
    """What follows the `Heads`: the four places, and the epilogue of the scores."""
    first, fields = len(Heads._fields), len(Place._fields)
    places = [(sizes + first + number * fields).read(Place) for number in range(4)]
    return places, Finisher(code, context[0], buffers + 3, sizes + first + len(places) * fields)


class _Matrix(NamedTuple):
    start: Pointer
    row: Register
    column: Register

    @classmethod
    def of(cls, buffer: Pointer, place: Place, head: list[Register]) -> "_Matrix":
        offset = place.offset + sum(index * stride for index, stride in zip(head, place[1:]))
        return cls(buffer + offset, place.row, place.column)


class _Scratch(NamedTuple):
    keys: Any
    values: Any
    queries: Any
    products: Any
    scores: Any
    sums: Any


@compiled
def routine(code: Code, context: Pointer, buffers: Pointer, sizes: Pointer) -> None:
    """The context holds the epilogue of the scores, and the address of a number by which Q is multiplied."""
    heads = sizes.read(Heads)
    places, finish = read_places(code, context, buffers, sizes)
    count = heads.outer * heads.middle * heads.inner
    code.return_if((count * heads.queries * heads.width).compare("eq", 0))
    code.return_if(heads.keys.compare("eq", 0), 1)
    workers = code.thread_count(count * heads.queries * heads.keys * (heads.depth + heads.width))
    sharers = ((workers > 1) & (count < workers * _HEADS_PER_THREAD)).select(workers, 1)
    share = round_up(ceil_div(heads.queries, sharers), STRIP_ROWS)

    writer = _Head(code, heads, finish, context.follow(1, code.dtype))
    tensors = [*(buffers.follow(number, code.dtype) for number in range(3)), finish.result]
    for (*head, part), scratch in code.tasks([*heads[:3], ceil_div(heads.queries, share)], workers, *writer.needs()):
        matrices = [_Matrix.of(tensor, place, head) for tensor, place in zip(tensors, places)]
        writer.emit(head, matrices, part * share, code.min((part + 1) * share, heads.queries), _Scratch(*scratch))


class _Head:
    """Writes the work on one head: K and V are laid out as panels, over which blocks of queries then pass."""

    def __init__(self, code: Code, heads: Heads, finish: Finisher, scale: Pointer) -> None:
        self.code, self.heads, self.finish, self.scale = code, heads, finish, scale
        self.pitch = code.odd_lines(heads.keys)
        self.depth, self.width = round_up(heads.depth, code.lanes), round_up(heads.width, code.panel)
        self.key_panel, self.value_panel = transposing.panel_distance(code, heads.depth), heads.keys * code.panel
        # While K and V stay in the second-level cache, a block's scores stay in the first. Longer ones are read in
        # chunks, each of which has to serve many queries.
        self.chunk = code.even_part(
            heads.keys, code.cpu.l2_bytes // 4 // code.itemsize // code.max(self.depth, self.width), code.panel
        )
        strips = code.cpu.l1_bytes // 4 // code.itemsize // STRIP_ROWS // self.pitch
        near = code.min(code.max(strips, 1) * STRIP_ROWS, _MOST_QUERIES)
        self.block = (self.chunk < heads.keys).select(_MOST_QUERIES, near)

    def needs(self) -> _Scratch:
        """The elements of each private buffer."""
        keys, rows = self.heads.keys, self.block + STRIP_ROWS
        panels = ceil_div(keys, self.code.panel) * self.key_panel, keys * self.width
        return _Scratch(*panels, *(rows * size for size in (self.depth, self.pitch, self.pitch, self.width)))

    def emit(
        self, head: list[Register], matrices: list[_Matrix], start: Register, stop: Register, scratch: _Scratch
    ) -> None:
        code, heads, (outer, middle, inner), (q, k, v, result) = self.code, self.heads, head, matrices
        with code.when(k.row.compare("eq", 1)):
            code.subroutine(_pack_rows, scratch.keys, self.key_panel, k.start, k.column, heads.depth, heads.keys)
        with code.when(k.row.compare("ne", 1)):
            code.subroutine(transposing.pack_columns, scratch.keys, k.start, k.row, heads.depth, heads.keys)
        code.subroutine(_pack_rows, scratch.values, self.value_panel, v.start, v.row, heads.keys, heads.width)

        height = Variable(code.constant(0))
        for first in code.loop(start, stop, height):
            # A few queries left over join the last block, in which they need no flat strip.
            rows = height.value = (stop - first < self.block + STRIP_ROWS).select(stop - first, self.block)
            self._stage(q._replace(start=q.start + first * q.row), rows, scratch.queries)
            self._score(
                rows, scratch.queries, scratch.keys, scratch.products.unless(self.finish.is_copy, scratch.scores)
            )
            with code.when(~self.finish.is_copy):
                patch = Patch(scratch.products, 0, outer, middle, inner, 1, 0, heads.keys, self.pitch, first, rows)
                self.finish.aside(patch, scratch.scores)
            code.subroutine(softmax, scratch.scores, self.pitch, rows, heads.keys)
            self._weigh(rows, scratch, result._replace(start=result.start + first * result.row))

    def _stage(self, q: _Matrix, rows: Register, staged: Pointer) -> None:
        code, scale = self.code, self.scale.load()
        for row in code.loop(0, rows):
            for k in code.loop(0, self.heads.depth, code.lanes):
                values = (q.start + row * q.row + k).load_where(code.within(k, self.heads.depth))
                (staged + row * self.depth + k).store(values * scale)

    def _score(self, rows: Register, queries: Pointer, panels: Pointer, scores: Pointer) -> None:
        code = self.code
        for first, count in code.parts(0, self.heads.keys, self.chunk):
            b = panels + first // code.panel * self.key_panel
            columns = round_up(count, min(code.lanes, transposing.SQUARE))  # the panels are filled so far
            block = Strip(
                rows, columns, self.heads.depth, queries, self.depth, b, self.key_panel, scores + first, self.pitch
            )
            self._multiply(block)

    def _weigh(self, rows: Register, scratch: _Scratch, result: _Matrix) -> None:
        code, width = self.code, self.heads.width
        overhangs = (width & code.lanes - 1) > 0
        c, c_row = result.start.unless(overhangs, scratch.sums), overhangs.select(self.width, result.row)
        for first, count in code.parts(0, self.heads.keys, self.chunk):
            a, b = scratch.scores + first, scratch.values + first * code.panel
            columns = round_up(width, code.lanes)
            self._multiply(Strip(rows, columns, count, a, self.pitch, b, self.value_panel, c, c_row, accumulate=first))
        for row in code.loop(0, overhangs.select(rows, 0)):
            code.copy((result.start + row * result.row).address, (c + row * c_row).address, width * code.itemsize)

    def _multiply(self, block: Strip) -> None:
        # It has nothing to fetch, but so it shares the code of the product's strips.
        block = block._replace(a_step=1, b_step=self.code.panel, ahead=block.b.to("int8"))
        for row, rows in tiles.strips(self.code, 0, block.rows):
            strip = block._replace(rows=rows, a=block.a + row * block.a_row, c=block.c + row * block.c_row)
            tiles.multiply(self.code, strip)


def _pack_rows(
    code: Code, packed: Pointer, distance: Register, b: Pointer, b_row: Register, rows: Register, columns: Register
) -> None:
    """Copy `b[row * b_row + column]` into panels that lie `distance` apart, and fill the last with zeros."""
    for column in code.loop(0, columns, code.panel):
        mask, panel = code.within(column, columns, code.panel), packed + column // code.panel * distance
        for row in code.loop(0, rows):
            (panel + row * code.panel).store((b + row * b_row + column).load_where(mask))


def softmax(code: Code, scores: Pointer, pitch: Register, rows: Register, keys: Register) -> None:
    """Turn rows that have room for whole vectors into the probabilities of `softmax.Logits`."""
    lanes, in_lanes = code.lanes, keys & (-LANES if HAS_VECTORS else 0)
    whole = in_lanes & -lanes
    code.copies = _ROWS_AT_ONCE
    for first in code.loop(0, rows, code.copies):
        # Copies advance in step, so those that repeat the last row read it before any of them writes.
        starts = [scores + code.min(first + copy, rows - 1) * pitch for copy in range(code.copies)]
        row = Pointer(code.per_copy([start.address for start in starts]), code.dtype)
        peaks = Variable(row.load().spread(lanes))  # only a NaN that comes first stays
        for key in code.loop(0, whole, lanes, [peaks]):
            peaks.value = larger((row + key).load(lanes), peaks.value)
        for key in code.loop(whole, keys, lanes, [peaks]):
            peaks.value = larger(code.within(key, keys).select((row + key).load(lanes), peaks.value), peaks.value)
        peak, totals = peaks.value.fold(larger).spread(lanes), Variable(code.filled(0.0))

        for start, stop in (0, whole), (whole, keys):
            for key in code.loop(start, stop, lanes, [totals]):
                shifted = (row + key).load(lanes) - peak
                floored = larger(shifted, code.filled(LOWEST_LOGIT))
                if stop is keys:
                    floored = (code.within(key, in_lanes) | (shifted < LOWEST_LOGIT)).select(floored, shifted)
                    weights = code.within(key, keys).select(elementary.moderate_exp(floored), 0.0)
                else:
                    weights = elementary.moderate_exp(floored)
                (row + key).store(weights)
                totals.value += weights
        factor = (code.constant(1.0, code.dtype) / totals.value.fold()).spread(lanes)
        for key in code.loop(0, keys, lanes):
            (row + key).store((row + key).load(lanes) * factor)
