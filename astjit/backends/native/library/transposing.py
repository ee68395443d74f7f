"""Copies of a matrix whose columns are contiguous, as the panels that `tiles` reads."""

from astjit.backends.native.assembly import Register
from astjit.backends.native.library.code import Code, Pointer, ceil_div
from astjit.backends.native.library.tiles import panel_width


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
            for source in sources:
                (source + k + b_column * side).prefetch()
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
