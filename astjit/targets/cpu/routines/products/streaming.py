"""A few rows times a large packed weight, as in decoding, which waits on memory alone.

A core fetches several long streams faster than one, or than short ones. So the panels are cut into a few bands, and
each task takes one panel of every band, a little of each in turn. The next task goes on where those end.
"""

from astjit.targets.cpu.routines import tiles
from astjit.targets.cpu.routines.code import Code, Pointer, ceil_div, compiled, round_up
from astjit.targets.cpu.routines.epilogue import Finisher, Patch
from astjit.targets.cpu.routines.products.matmul import Copiers, Product

MOST_ROWS = 8  # with more, the arithmetic takes longer than the memory
_LEAST_ELEMENTS = 1 << 16  # a smaller weight may well be in a cache
_BANDS = 4
_TURN_BYTES, _LEAST_TURN = 1024, 8  # of one stream, and in steps of the depth, before the next has its turn
_ELEMENT_COST = 16  # in multiply-adds of a matrix product


def suits(product: Product, most_rows: int = MOST_ROWS) -> bool:
    """Whether to call this routine for a product whose B is packed. Rows that vary may come to be few."""
    has_few_rows = not isinstance(product.rows, int) or product.rows <= most_rows
    return has_few_rows and product.outer == product.inner == 1 and product.depth * product.columns >= _LEAST_ELEMENTS


@compiled
def routine(code: Code, context: Pointer, buffers: Pointer, sizes: Pointer, most_rows: int) -> None:
    """It takes what the blocked product does, and last in context the routine for more rows, if there may be more."""
    product, panel = sizes.read(Product), code.panel
    with code.when(product.rows > most_rows):
        code.ret(code.invoke(context[1 + len(Copiers._fields)], context, buffers, sizes))
    code.return_if(product.rows.compare("eq", 0))
    finish = Finisher(code, context[0], buffers + 2, sizes + len(product))
    a, b = buffers.follow(0, code.dtype) + product.a_offset, buffers.follow(1, code.dtype)
    panels, pitch = ceil_div(product.columns, panel), _BANDS * panel
    workers = code.thread_count(product.depth * product.columns * _ELEMENT_COST)
    band = code.min(round_up(ceil_div(panels, _BANDS), workers), panels)
    # With narrow panels, the tile of one row takes all the bands at once, and needs no turns.
    has_no_turns = product.rows.compare("eq", 1) & (panel == 2 * code.lanes)
    turn = has_no_turns.select(product.depth, max(_TURN_BYTES // (panel * code.itemsize), _LEAST_TURN))
    for (first,), (sums,) in code.tasks([band], workers, most_rows * pitch):
        columns, distance = ceil_div(panels - first, band) * panel, band * product.depth * panel
        for k, depth in code.parts(0, product.depth, turn):
            part = b + (first * product.depth + k) * panel
            for row, rows in tiles.strips(code, 0, product.rows):
                factors, c = a + (row * product.a_row + k * product.a_step), sums + row * pitch
                strip = tiles.Strip(rows, columns, depth, factors, product.a_row, part, distance, c, pitch)
                # There is nothing to fetch ahead, but with an address the tile is the one that other products use.
                strip = strip._replace(accumulate=k, a_step=product.a_step, b_step=panel, ahead=sums.to("int8"))
                tiles.multiply(code, strip)
        for offset in code.loop(0, columns, panel):
            column = first * panel + offset * band
            width = code.min(panel, product.columns - column)
            finish(Patch(sums + offset, pitch, 0, 0, 0, product.rows, column, width))
