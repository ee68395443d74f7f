"""The register tile that matrix products and convolutions share, and the packing of its vector operand.

A *strip* is `C[rows, columns] = A[rows, depth] @ B[depth, columns]` for a handful of rows. A is broadcast one element
at a time, so it may lie in memory in any way and is never repacked. B is read in vectors along its columns, which come
in *panels* of a few vectors. C is scratch memory whose rows have room for whole vectors.
"""

from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

from astjit.backends.native import jit, target
from astjit.backends.native.assembly import Register
from astjit.backends.native.library.code import LINE_BYTES, Code, Pointer, ceil_div

STRIP_ROWS = 6
_BUSY_SUMS = 8  # the independent sums that keep two multiply-add units of latency 4 busy
_POINTERS = ("a", "b", "c", "table", "starts", "copy", "ahead")

_linked: list[jit.MachineCode] = []  # routines call strips by name, so none is ever released


class Strip(NamedTuple):
    """Step `k` of the depth is `a_step * k` into A and `b_step * k` into B. Code is made for the pointers given."""

    rows: Any
    columns: Any
    depth: Any
    a: Pointer
    a_row: Any
    b: Pointer
    b_panel: Any
    c: Pointer
    c_row: Any
    accumulate: Any = 0
    a_step: Any = 0
    b_step: Any = 0
    table: Any = None  # for each step, its offsets into A and B, which replace the two above
    starts: Any = None  # for each vector of columns, its offset into B, which replaces `b_panel`
    copy: Any = None  # where a strip of full height leaves B as panels, for the strips that follow
    ahead: Any = None  # memory that is needed soon: each panel fetches `ahead_count` cache lines of it
    ahead_count: Any = 0
    ahead_step: Any = 0
    ahead_panel: Any = 0


def panel_width(code: Code) -> int:
    return code.lanes * code.cpu.vector_registers // 8


def strips(code: Code, start: Any, stop: Any) -> Iterator[tuple[Register, Register]]:
    """The first row and the height of each strip. The last two are evened out, because thin strips are slow."""
    state: list[Register] = []
    for _ in code.repeat(start, stop, state):
        left = stop - state[0]
        rows = (left <= STRIP_ROWS).select(left, code.min(ceil_div(left, 2), STRIP_ROWS))
        yield state[0], rows
        state[0] += rows


def fetching(code: Code, strip: Strip, start: Pointer, length: Any) -> Strip:
    """The strip, which also fetches these many contiguous elements, spread over its panels."""
    line = LINE_BYTES // code.itemsize
    count = ceil_div(length, code.max(strip.columns // panel_width(code), 1) * line)
    return strip._replace(ahead=start, ahead_count=count, ahead_step=line, ahead_panel=count * line)


def multiply(code: Code, strip: Strip) -> None:
    given = {field: argument for field, argument in strip._asdict().items() if argument is not None}
    code.invoke(_symbol(code.cpu, code.dtype, tuple(given)), *given.values())


@cache
def _symbol(cpu: target.Target, dtype: str, fields: tuple[str, ...]) -> str:
    code = Code(dtype)
    with code.function("strip", *("ptr" if field in _POINTERS else "int64" for field in fields)) as parameters:
        given: dict[str, Any] = dict(zip(fields, parameters))
        given |= {field: Pointer(given[field], dtype) for field in fields if field in _POINTERS}
        strip = Strip(**given)
        for rows in range(STRIP_ROWS, 0, -1) if strip.copy is None else [STRIP_ROWS]:
            with code.when(strip.rows.compare("eq", rows)):
                _emit_strip(code, strip._replace(rows=rows))
    machine_code = code.compile()
    _linked.append(machine_code)
    variant = [f"{code.lanes}x{cpu.vector_registers}", *(field for field in fields if field in _POINTERS)]
    name = "_".join(["astjit", cpu.cpu.replace("-", "_"), dtype, *variant])
    jit.define_symbol(name, machine_code.address("strip"))
    return name


def _emit_strip(code: Code, strip: Strip) -> None:
    """Cover the columns with the widest tiles that fit, and what is left with single vectors."""
    panel = panel_width(code)
    widest = max(1, _BUSY_SUMS * code.lanes // (strip.rows * panel))
    done: Any = 0
    for width in sorted({widest * panel, panel}, reverse=True):
        stop = strip.columns // width * width
        for column in code.range(done, stop, width):
            if strip.ahead is not None:
                for line in code.range(0, strip.ahead_count):
                    (strip.ahead + (column // panel * strip.ahead_panel + line * strip.ahead_step)).prefetch()
            _emit_tile(code, strip, column // panel, 0, width, None)
        done = stop
    for column in code.range(done, strip.columns, code.lanes):
        _emit_tile(code, strip, done // panel, column - done, code.lanes, code.within(column, strip.columns))


def _emit_tile(
    code: Code, strip: Strip, panels_before: Register, offset: Any, width: int, mask: Register | None
) -> None:
    panel = panel_width(code)
    columns = range(0, width, code.lanes)
    a_starts = [strip.a + strip.a_row * row for row in range(strip.rows)]
    b = strip.b + (panels_before * strip.b_panel + offset)
    b_starts = {column: b + (strip.b_panel * (column // panel) + column % panel) for column in columns}
    if strip.starts is not None:
        first = strip.starts.to("int64") + (panels_before * panel + offset) // code.lanes
        b_starts = {column: strip.b + first[column // code.lanes] for column in columns}
    cells = [(row, column) for row in range(strip.rows) for column in columns]
    sums = [code.filled(0.0) for _ in cells]
    for k in code.range(0, strip.depth, carried=sums):
        if strip.table is None:
            a_offset, b_offset = k * strip.a_step, k * strip.b_step
        else:
            a_offset, b_offset = (strip.table.to("int64")[k * 2 + side] for side in (0, 1))
        # These strips may be the first to read B, down its rows, where the CPU does not foresee the next tile's lines.
        if strip.copy is not None or (strip.table is None and strip.rows < STRIP_ROWS and width == panel):
            for column in range(0, panel, LINE_BYTES // code.itemsize):
                (b + b_offset + (2 * panel + column)).prefetch()
        vectors = {}
        for column, start in b_starts.items():
            address = start + b_offset
            vectors[column] = address.load(code.lanes) if mask is None else address.load_where(mask)
            if strip.copy is not None:
                (strip.copy + ((panels_before * strip.depth + k) * panel + offset + column)).store(vectors[column])
        for cell, (row, column) in enumerate(cells):
            if column == 0:
                factor = a_starts[row][a_offset].spread(code.lanes)
            sums[cell] = factor.intrinsic("fmuladd", vectors[column], sums[cell])
    corner = strip.c + (panels_before * panel + offset)
    for accumulate in (0, 1):
        with code.when(strip.accumulate.compare("eq", accumulate)):
            for total, (row, column) in zip(sums, cells):
                address = corner + strip.c_row * row + column
                address.store(total + address.load(code.lanes) if accumulate else total)


def pack_columns(
    code: Code, packed: Pointer, b: Pointer, b_column: Register, depth: Register, columns: Register
) -> Register:
    """Copy `b[k + column * b_column]` into panels, by square transpositions. Gives the distance between panels."""
    panel = panel_width(code)
    side = min(code.lanes, 8)
    distance = ceil_div(depth, side) * (side * panel)
    for column in code.range(0, columns, side):
        sources = [b + code.min(column + lane, columns - 1) * b_column for lane in range(side)]
        start = packed + (column // panel * distance + (column & panel - 1))
        for k in code.range(0, depth, side):
            mask = code.within(k, depth, side)
            square = _transposed([(source + k).load_where(mask) for source in sources])
            corner = start + k * panel
            for row, values in enumerate(square):
                (corner + row * panel).store(values)
    return distance


def _transposed(rows: list[Register]) -> list[Register]:
    """Swap the off-diagonal blocks of every size in turn."""
    side = len(rows)
    block = 1
    while block < side:
        low = [lane + (side - block if lane & block else 0) for lane in range(side)]
        high = [lane + block for lane in low]
        rows = [rows[row & ~block].shuffle(high if row & block else low, rows[row | block]) for row in range(side)]
        block *= 2
    return rows
