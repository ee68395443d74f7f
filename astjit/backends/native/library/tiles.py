"""The register tile that matrix products and convolutions share, and the packing of its vector operand.

A *strip* is `C[rows, columns] = A[rows, depth] @ B[depth, columns]` for a handful of rows. A is broadcast one element
at a time, so it may lie in memory in any way and is never repacked. B is read in vectors along its columns, which come
in *panels* of a few vectors. C is scratch memory whose rows have room for whole vectors.
"""

from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

from astjit.backends.native import jit, target
from astjit.backends.native.library.code import Code, Term, ceil_div

STRIP_ROWS = 6
_BUSY_SUMS = 8  # the independent sums that keep two multiply-add units of latency 4 busy


class Strip(NamedTuple):
    """Step `k` of the depth is `a_step * k` into A and `b_step * k` into B, unless a table of pairs gives both."""

    rows: Any
    columns: Any
    depth: Any
    a: Term
    a_row: Any
    b: Term
    b_panel: Any
    c: Term
    c_row: Any
    accumulate: Any = 0
    a_step: Any = 0
    b_step: Any = 0
    table: Any = None


def panel_width(code: Code) -> int:
    return code.lanes * code.cpu.vector_registers // 8


def strips(code: Code, start: Any, stop: Any) -> Iterator[tuple[Term, Term]]:
    """The first row and the height of each strip. The last two are evened out, because thin strips are slow."""
    state: list[Term] = []
    for _ in code.repeat(start, stop, state):
        left = stop - state[0]
        rows = code.select(left <= STRIP_ROWS, left, code.min(ceil_div(left, 2), STRIP_ROWS))
        yield state[0], rows
        state[0] += rows


def multiply(code: Code, strip: Strip) -> None:
    name, _ = _load(code.cpu, code.dtype, strip.table is not None)
    code.call("i32", name, *(argument for argument in strip if argument is not None))


@cache
def _load(cpu: target.Target, dtype: str, indexed: bool) -> tuple[str, jit.MachineCode]:
    code = Code(dtype)
    pointers = ("a", "b", "c", "table")
    fields = Strip._fields if indexed else Strip._fields[:-1]
    with code.function("strip", *("ptr" if field in pointers else "i64" for field in fields)) as parameters:
        strip = Strip(*parameters)
        for rows in range(STRIP_ROWS, 0, -1):
            with code.when(strip.rows.compare("eq", rows)):
                _emit_strip(code, strip._replace(rows=rows))
    machine_code = code.load()
    name = f"astjit_strip_{cpu.cpu}_{dtype}_{'indexed' if indexed else 'strided'}".replace("-", "_")
    jit.define_symbol(name, machine_code.address("strip"))
    return name, machine_code


def _emit_strip(code: Code, strip: Strip) -> None:
    """Cover the columns with the widest tiles that fit, and what is left with single vectors."""
    panel = panel_width(code)
    widest = max(1, _BUSY_SUMS * code.lanes // (strip.rows * panel))
    done: Any = 0
    for width in sorted({widest * panel, panel}, reverse=True):
        stop = strip.columns // width * width
        for column in code.range(done, stop, width):
            b = strip.b + column // panel * strip.b_panel
            starts = [b + (strip.b_panel * (at // panel) + at % panel) for at in range(0, width, code.lanes)]
            _emit_tile(code, strip, column, starts, None)
        done = stop
    for column in code.range(done, strip.columns, code.lanes):
        b = strip.b + (done // panel * strip.b_panel + column - done)
        _emit_tile(code, strip, column, [b], code.within(column, strip.columns))


def _emit_tile(code: Code, strip: Strip, column: Term, b_starts: list[Term], mask: Term | None) -> None:
    a_starts = [strip.a + strip.a_row * row for row in range(strip.rows)]
    cells = [(row, index) for row in range(strip.rows) for index in range(len(b_starts))]
    sums = [code.filled(0.0) for _ in cells]
    for k in code.range(0, strip.depth, carried=sums):
        if strip.table is None:
            a_offset, b_offset = k * strip.a_step, k * strip.b_step
        else:
            a_offset, b_offset = (strip.table.to("i64")[k * 2 + side] for side in (0, 1))
        addresses = [start + b_offset for start in b_starts]
        vectors = [address.load(code.lanes) if mask is None else address.load_where(mask) for address in addresses]
        for cell, (row, index) in enumerate(cells):
            if index == 0:
                factor = a_starts[row][a_offset].splat(code.lanes)
            sums[cell] = code.intrinsic("fmuladd", factor, vectors[index], sums[cell])
    corner = strip.c + column
    for accumulate in (0, 1):
        with code.when(strip.accumulate.compare("eq", accumulate)):
            for total, (row, index) in zip(sums, cells):
                address = corner + strip.c_row * row + index * code.lanes
                address.store(total + address.load(code.lanes) if accumulate else total)


def pack_rows(code: Code, packed: Term, b: Term, b_step: Term, depth: Term, columns: Term) -> None:
    """Copy `b[k * b_step + column]` into panels of `depth` rows each."""
    panel = panel_width(code)
    whole = columns // panel * panel
    for k in code.range(0, depth):
        row = b + k * b_step
        for column in code.range(0, whole, panel):
            (packed + (column * depth + k * panel)).store((row + column).load(panel))
        with code.when(whole < columns):
            (packed + (whole * depth + k * panel)).store((row + whole).load_where(code.within(whole, columns, panel)))


def pack_columns(code: Code, packed: Term, b: Term, b_column: Term, depth: Term, columns: Term) -> Term:
    """Copy `b[k + column * b_column]` into panels, by square transpositions. Gives the distance between panels."""
    panel = panel_width(code)
    side = min(code.lanes, 8)
    distance = ceil_div(depth, side) * (side * panel)
    for column in code.range(0, columns, side):
        starts = [b + code.min(column + lane, columns - 1) * b_column for lane in range(side)]
        index, offset = divmod(column, panel)
        for k in code.range(0, depth, side):
            mask = code.within(k, depth, side)
            square = _transposed([(start + k).load_where(mask) for start in starts])
            corner = packed + (index * distance + k * panel + offset)
            for row, values in enumerate(square):
                (corner + row * panel).store(values)
    return distance


def _transposed(rows: list[Term]) -> list[Term]:
    """Swap the off-diagonal blocks of every size in turn."""
    side = len(rows)
    block = 1
    while block < side:
        low = [lane + (side - block if lane & block else 0) for lane in range(side)]
        high = [lane + block for lane in low]
        rows = [
            rows[row - block].shuffle(rows[row], high) if row & block else rows[row].shuffle(rows[row + block], low)
            for row in range(side)
        ]
        block *= 2
    return rows
