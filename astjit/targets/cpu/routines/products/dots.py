"""The last few columns of a strip as dot products, because a tile spends a whole vector on them at every step."""

from typing import Any

from astjit.targets.cpu.llvm.registers import Register
from astjit.targets.cpu.routines.code import Code, Pointer
from astjit.targets.cpu.routines.tiles import STRIP_ROWS, Strip

_SUMMING_STEPS = 8  # what it costs to add up the lanes of a strip's sums


def count(code: Code, block: Strip) -> Register:
    """How many columns are better left to `multiply`, for all the strips of a block."""
    spare = block.columns & code.lanes - 1
    steps = spare * (block.depth // code.lanes + _SUMMING_STEPS)
    is_faster = steps * 4 < block.depth * 3  # by enough to repay the gathering
    return (is_faster & block.a_step.compare("eq", 1) & (block.rows > 2 * STRIP_ROWS)).select(spare, 0)


def gather(code: Code, strip: Strip, spare: Register, columns: Pointer) -> None:
    """Copy the columns of B that follow the strip's own, so that each is contiguous."""
    first = strip.b + (strip.columns // code.panel * strip.b_panel + (strip.columns & code.panel - 1))
    for column in code.loop(0, spare):
        for k in code.loop(0, strip.depth):
            (columns + column * strip.depth + k).store((first + column)[k * strip.b_step])


def multiply(code: Code, strip: Strip, spare: Register, columns: Pointer) -> None:
    """Compute the `spare` columns of a strip, from the copy of them that `gather` made."""
    with code.when(spare > 0):
        code.subroutine(_multiply, spare, columns, *strip)


def _multiply(code: Code, spare: Register, columns: Pointer, *fields: Any) -> None:
    strip = Strip(*fields)
    for column in code.loop(0, spare):
        rows = [code.min(row, strip.rows - 1) for row in range(STRIP_ROWS)]
        starts = [strip.a + row * strip.a_row for row in rows]
        sums = code.sums(STRIP_ROWS)
        for k in code.loop(0, strip.depth, code.lanes, carried=sums):
            mask = code.within(k, strip.depth)
            b = (columns + column * strip.depth + k).load_where(mask)
            for a, total in zip(starts, sums):
                total.value = (a + k).load_where(mask).intrinsic("fmuladd", b, total.value)
        cells = [strip.c + (row * strip.c_row + strip.columns + column) for row in rows]
        adds = strip.accumulate > 0
        totals = [terms.value.fold() + adds.select(cell.load(), 0.0) for terms, cell in zip(sums, cells)]
        for cell, total in zip(cells, totals):
            cell.store(total)
