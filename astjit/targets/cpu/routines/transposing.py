"""Copies of the transposed operands of a product, in the layouts that `tiles` reads fastest."""

from astjit.targets.cpu.llvm import jit, target
from astjit.targets.cpu.llvm.lanes import transposed
from astjit.targets.cpu.llvm.registers import Register
from astjit.targets.cpu.routines.code import Code, Pointer, load_subroutine, round_up
from astjit.targets.cpu.routines.tiles import STRIP_ROWS

GATHERED_STRIPS = 4
GATHERED_ROWS = STRIP_ROWS + 2  # with room for the last strip, which need not begin at a multiple of the full height
SQUARE = 8


def subroutine(cpu: target.Target, dtype: str, name: str) -> jit.MachineCode:
    """The code of `gather_strips` or `pack_columns`, which a product is given only if it needs them."""
    copy = {"gather_strips": gather_strips, "pack_columns": pack_columns}[name]
    return load_subroutine(cpu, dtype, copy, (dtype, dtype, int, int, int))[1]


def panel_distance(code: Code, depth: Register) -> Register:
    return round_up(depth, SQUARE) * code.panel


def gather_strips(code: Code, gathered: Pointer, a: Pointer, a_step: Register, depth: Register, rows: Register) -> None:
    """Copy the first strips of `a[row + k * a_step]`, each to `GATHERED_ROWS` elements for every step."""
    masks = [code.within(number * STRIP_ROWS, rows, GATHERED_ROWS) for number in range(GATHERED_STRIPS)]
    for k in code.loop(0, depth):
        for number, mask in enumerate(masks):
            values = (a + k * a_step + number * STRIP_ROWS).load_where(mask)
            (gathered + (depth * number + k) * GATHERED_ROWS).store(values)


def pack_columns(
    code: Code, packed: Pointer, b: Pointer, b_column: Register, depth: Register, columns: Register
) -> None:
    """Copy `b[k + column * b_column]` into panels that lie `panel_distance` apart."""
    panel, side, distance = code.panel, min(code.lanes, SQUARE), panel_distance(code, depth)
    for column in code.loop(0, columns, side):
        sources = [b + code.min(column + lane, columns - 1) * b_column for lane in range(side)]
        start = packed + (column // panel * distance + (column & panel - 1))
        for k in code.loop(0, depth, side):
            mask = code.within(k, depth, side)
            for source in sources:
                (source + k + b_column * side).prefetch()  # the next square's columns
            square = transposed([(source + k).load_where(mask) for source in sources])
            corner = start + k * panel
            for row, values in enumerate(square):
                (corner + row * panel).store(values)
