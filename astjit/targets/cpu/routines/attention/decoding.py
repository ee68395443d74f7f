"""Attention for a query or a few, as in decoding, which waits on the memory of the keys and values.

Those are read once and where they lie. Each step takes a key from each of a few bands, so that there are several long
streams, and serves all the heads whose keys lie side by side, and all the *sharers*: the heads that have those keys.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from astjit.ir.sizes import Extent, Shape
from astjit.targets.cpu.llvm.registers import Register
from astjit.targets.cpu.routines.attention.blocked import Heads, Place, read_places, softmax
from astjit.targets.cpu.routines.code import Code, Pointer, ceil_div, compiled
from astjit.targets.cpu.routines.editor import View
from astjit.targets.cpu.routines.epilogue import Patch

MOST_QUERIES = 3  # more repay laying out K and V
_BANDS = 4
_ELEMENT_COST = 16  # in multiply-adds of a matrix product


def arranged(k: View, v: View) -> Shape | None:
    """The grid of these heads as the routine takes it, with the sharers last, or None if it cannot read them.

    The last two axes of both are a key and its elements.
    """
    lanes, grid = Code("float32").lanes, [size for size in k.shape[:-2] if size != 1]
    last = max((axis for axis, size in enumerate(k.shape[:-2]) if size != 1), default=None)
    grid += [1] * (last is None or (k.strides[last], v.strides[last]) != (0, 0))
    in_vectors = all(isinstance(view.shape[-1], int) and view.shape[-1] % lanes == 0 for view in (k, v))
    return (1,) * (3 - len(grid)) + tuple(grid) if in_vectors and k.strides[-1] == 1 and len(grid) <= 3 else None


def height_for(sharers: Extent) -> int:
    """How many of the sharers to take at once."""
    most = (Code("float32").cpu.vector_registers - 1) // (_BANDS + 1)
    return ceil_div(sharers, ceil_div(sharers, most)) if isinstance(sharers, int) and sharers else most


class _Rows(NamedTuple):
    """Private memory with a row for each head of a task."""

    start: Pointer
    pitch: Any

    def row(self, number: Register) -> Pointer:
        return self.start + number * self.pitch


@compiled
def routine(code: Code, context: Pointer, buffers: Pointer, sizes: Pointer, height: int) -> None:
    """It takes what `blocked` does, with the sharers as the inner axis. If queries may be many, that comes last."""
    heads = sizes.read(Heads)
    with code.when(heads.queries > MOST_QUERIES):
        code.ret(code.invoke(context[2], context, buffers, sizes))
    places, finish = read_places(code, context, buffers, sizes)
    passes, (q, k, v, result) = heads.outer * heads.queries, places
    code.return_if((passes * heads.middle * heads.inner).compare("eq", 0))
    code.return_if(heads.keys.compare("eq", 0), 1)
    workers = code.thread_count(passes * heads.middle * heads.keys * (heads.depth + heads.width) * _ELEMENT_COST)
    span = (k.middle < k.row).select(ceil_div(heads.middle, ceil_div(workers, passes)), 1)

    scale = context.follow(1, code.dtype).load()
    pitches = heads.depth, *[code.odd_lines(heads.keys)] * 2, heads.width
    tensors = [*(buffers.follow(number, code.dtype) for number in range(3)), finish.result]
    grid, needs = (heads.outer, heads.queries, ceil_div(heads.middle, span)), [span * heads.inner * n for n in pitches]
    for (outer, query, part), scratch in code.tasks(grid, workers, *needs):
        queries, products, scores, sums = map(_Rows, scratch, pitches)
        task = _Task(code, heads, code.min(span, heads.middle - part * span), height)
        q_start, k_start, v_start, result_start = (
            tensor + (place.offset + outer * place.outer + part * span * place.middle)
            for tensor, place in zip(tensors, places)
        )
        for middle, inner, row in task.rows():
            source = q_start + (middle * q.middle + inner * q.inner + query * q.row)
            for at in code.loop(0, heads.depth, code.lanes):
                (queries.row(row) + at).store((source + at).load(code.lanes) * scale)
        task.score(queries, k_start, k, products._replace(start=products.start.unless(finish.is_copy, scores.start)))
        with code.when(~finish.is_copy):
            for middle, inner, row in task.rows():
                patch = Patch(products.row(row), 0, outer, part * span + middle, inner, 1, 0, heads.keys, line=query)
                finish.aside(patch, scores.row(row))
        code.subroutine(softmax, scores.start, scores.pitch, task.span * heads.inner, heads.keys)
        task.weigh(scores, v_start, v, sums)
        for middle, inner, row in task.rows():
            target = result_start + (middle * result.middle + inner * result.inner + query * result.row)
            code.copy(target.address, sums.row(row).address, heads.width * code.itemsize)


class _Task(NamedTuple):
    """Writes the work of one query on `span` heads of keys and values."""

    code: Code
    heads: Heads
    span: Register
    height: int

    def rows(self) -> Iterator[tuple[Register, Register, Register]]:
        """Loop over the heads of the queries. Gives the head of the keys, the sharer, and the number of the row."""
        for middle in self.code.loop(0, self.span):
            for inner in self.code.loop(0, self.heads.inner):
                yield middle, inner, middle * self.heads.inner + inner

    def _steps(self, start: Pointer, place: Place) -> Iterator[tuple[list[Register], list[Pointer], list[Register]]]:
        """Loop over tiles. Gives their keys, the places of those in K or V, and their rows. The last may repeat."""
        code, heads = self.code, self.heads
        band = heads.keys // _BANDS
        for bands, first, last in (_BANDS, 0, band), (1, band * _BANDS, heads.keys):
            for key in code.loop(first, last):
                keys = [key + band * number for number in range(bands)]
                for middle in code.loop(0, self.span):
                    sources = [start + (key * place.row + middle * place.middle) for key in keys]
                    for inner in code.loop(0, heads.inner, self.height):
                        sharers = [code.min(inner + number, heads.inner - 1) for number in range(self.height)]
                        yield keys, sources, [middle * heads.inner + sharer for sharer in sharers]

    def score(self, queries: _Rows, start: Pointer, place: Place, scores: _Rows) -> None:
        code = self.code
        for keys, sources, rows in self._steps(start, place):
            starts, sums = list(map(queries.row, rows)), code.sums(len(keys) * len(rows))
            for at in code.loop(0, self.heads.depth, code.lanes, carried=sums):
                factors = [(query + at).load(code.lanes) for query in starts]
                vectors = ((source + at).load(code.lanes) for source in sources)
                for (vector, factor), total in zip(((x, y) for x in vectors for y in factors), sums):
                    total.value = vector.intrinsic("fmuladd", factor, total.value)
            targets = list(map(scores.row, rows))
            for (key, target), total in zip(((key, target) for key in keys for target in targets), sums):
                (target + key).store(total.value.fold())

    def weigh(self, weights: _Rows, start: Pointer, place: Place, sums: _Rows) -> None:
        code = self.code
        code.clear(sums.start.address, self.span * self.heads.inner * sums.pitch * code.itemsize)
        for keys, sources, rows in self._steps(start, place):
            starts, targets = list(map(weights.row, rows)), list(map(sums.row, rows))
            factors = [[row[key].spread(code.lanes) for row in starts] for key in keys]
            for at in code.loop(0, self.heads.width, code.lanes):
                totals = [(target + at).load(code.lanes) for target in targets]
                for source, column in zip(sources, factors):
                    vector = (source + at).load(code.lanes)
                    totals = [vector.intrinsic("fmuladd", factor, total) for factor, total in zip(column, totals)]
                for target, total in zip(targets, totals):
                    (target + at).store(total)
