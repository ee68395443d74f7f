"""A large matrix times a vector, which waits on memory.

A core fetches several streams faster than one. So the rows are cut into a few bands, and each step takes a row of each.
"""

from typing import Any, NamedTuple

from astjit.targets.cpu.llvm.registers import Register
from astjit.targets.cpu.routines.code import Code, Pointer, ceil_div, compiled

_BANDS = 4
_VECTORS = 2  # of a row, at a time
_TASK_ELEMENTS = 1 << 16  # of each band
_ELEMENT_COST = 8  # in multiply-adds of a matrix product


class Matrix(NamedTuple):
    """The routine's sizes. Each row is contiguous."""

    rows: Any
    depth: Any
    offset: Any
    row_step: Any


@compiled
def routine(code: Code, context: Pointer, buffers: Pointer, sizes: Pointer) -> None:
    shape = sizes.read(Matrix)
    matrix, vector, result = (buffers.follow(index, code.dtype) for index in range(3))
    code.return_if(shape.rows.compare("eq", 0))
    band = ceil_div(shape.rows, _BANDS)
    block = code.even_part(band, _TASK_ELEMENTS // code.max(shape.depth, 1))
    workers = code.thread_count(shape.rows * shape.depth * _ELEMENT_COST)
    for (task,), _ in code.tasks([ceil_div(band, block)], workers):
        for first in code.loop(task * block, code.min((task + 1) * block, band)):
            _step(code, shape, matrix, vector, result, first, band)


def multiply(code: Code, shape: Matrix, matrix: Pointer, vector: Pointer, result: Pointer) -> None:
    """Write the whole product, for one thread."""
    band = ceil_div(shape.rows, _BANDS)
    for first in code.loop(0, band):
        _step(code, shape, matrix, vector, result, first, band)


def _step(
    code: Code, shape: Matrix, matrix: Pointer, vector: Pointer, result: Pointer, first: Register, band: Register
) -> None:
    whole = shape.depth & -_VECTORS * code.lanes
    rows = [code.min(first + band * number, shape.rows - 1) for number in range(_BANDS)]
    starts = [matrix + (shape.offset + row * shape.row_step) for row in rows]
    sums = code.sums(_VECTORS * _BANDS)
    for k in code.loop(0, whole, _VECTORS * code.lanes, carried=sums):
        for part in range(_VECTORS):
            at = k + part * code.lanes
            factor = (vector + at).load(code.lanes)
            for start, total in zip(starts, sums[part::_VECTORS]):
                total.value = (start + at).load(code.lanes).intrinsic("fmuladd", factor, total.value)
    for k in code.loop(whole, shape.depth, code.lanes, carried=sums):
        mask = code.within(k, shape.depth)
        factor = (vector + k).load_where(mask)
        for start, total in zip(starts, sums[::_VECTORS]):
            total.value = (start + k).load_where(mask).intrinsic("fmuladd", factor, total.value)
    for row, even, odd in zip(rows, sums[::_VECTORS], sums[1::_VECTORS]):
        (result + row).store((even.value + odd.value).fold())
