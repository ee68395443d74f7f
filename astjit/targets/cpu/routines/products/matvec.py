"""A large matrix times a vector, or a few, which waits on memory.

A core fetches several streams faster than one. So the rows are cut into a few bands, and each step takes a row of each.
"""

import operator
from functools import reduce
from itertools import chain, product
from typing import Any, NamedTuple

from astjit.targets.cpu.llvm.registers import Register, Variable
from astjit.targets.cpu.routines.code import Code, Pointer, ceil_div, compiled

MOST_VECTORS = 4

_BANDS = 4
_TASK_ELEMENTS = 1 << 16  # of each band
_ELEMENT_COST = 8  # in multiply-adds of a matrix product


class Matrix(NamedTuple):
    """The routine's sizes. Each row is contiguous."""

    rows: Any
    depth: Any
    offset: Any
    row_step: Any


@compiled
def routine(code: Code, context: Pointer, buffers: Pointer, sizes: Pointer, count: int = 1) -> None:
    """So many vectors follow one another, and so do their results."""
    shape = sizes.read(Matrix)
    matrix, vectors, results = (buffers.follow(index, code.dtype) for index in range(3))
    code.return_if(shape.rows.compare("eq", 0))
    bands = min(_BANDS, (code.cpu.vector_registers - 1) // (count + 1))
    band = ceil_div(shape.rows, bands)
    block = code.even_part(band, _TASK_ELEMENTS // code.max(shape.depth, 1))
    workers = code.thread_count(shape.rows * shape.depth * _ELEMENT_COST)
    for (task,), _ in code.tasks([ceil_div(band, block)], workers):
        pairs = [(vectors + shape.depth * number, results + shape.rows * number) for number in range(count)]
        for first in code.loop(task * block, code.min((task + 1) * block, band)):
            _step(code, shape, matrix, pairs, [first + band * number for number in range(bands)])


def multiply(code: Code, shape: Matrix, matrix: Pointer, vector: Pointer, result: Pointer) -> None:
    """Write the whole product, for one thread."""
    band = ceil_div(shape.rows, _BANDS)
    for first in code.loop(0, band):
        _step(code, shape, matrix, [(vector, result)], [first + band * number for number in range(_BANDS)])


def _step(
    code: Code, shape: Matrix, matrix: Pointer, pairs: list[tuple[Pointer, Pointer]], rows: list[Register]
) -> None:
    """Multiply some rows by each vector, into its result. A lone vector has two sums a row, to hide their latency."""
    rows, parts = [code.min(row, shape.rows - 1) for row in rows], 2 if len(pairs) == 1 else 1
    starts = [matrix + (shape.offset + row * shape.row_step) for row in rows]
    sums = [code.sums(len(pairs) * len(rows)) for _ in range(parts)]

    def add(totals: list[Variable], k: Register, mask: Register | None = None) -> None:
        elements = [(start + k).load(code.lanes, mask) for start in starts]
        factors = ((vector + k).load(code.lanes, mask) for vector, _ in pairs)
        for (factor, element), total in zip(((factor, each) for factor in factors for each in elements), totals):
            total.value = element.intrinsic("fmuladd", factor, total.value)

    whole = shape.depth & -parts * code.lanes
    for k in code.loop(0, whole, parts * code.lanes, carried=list(chain(*sums))):
        for part, totals in enumerate(sums):
            add(totals, k + part * code.lanes)
    for k in code.loop(whole, shape.depth, code.lanes, carried=sums[0]):
        add(sums[0], k, code.within(k, shape.depth))
    for ((_, result), row), *totals in zip(product(pairs, rows), *sums):
        (result + row).store(reduce(operator.add, (total.value for total in totals)).fold())
