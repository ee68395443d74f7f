"""The product with a narrow weight, for any number of rows.

A task takes a *group* of panels that stays in the second-level cache, and passes strips of rows over it. Meanwhile
those fetch the next group, each its part, so the weight streams from memory once and behind the arithmetic.
"""

from astjit.targets.cpu.llvm.registers import is_null
from astjit.targets.cpu.routines.code import Code, Pointer, ceil_div, compiled
from astjit.targets.cpu.routines.epilogue import Finisher, Patch
from astjit.targets.cpu.routines.products.matmul import Product
from astjit.targets.cpu.routines.products.narrow.formats import Format
from astjit.targets.cpu.routines.products.narrow.tiles import MOST_ROWS, Operands, Weight, bands, panels_together

WIDENING_ROWS = MOST_ROWS  # for more, bfloat16 is better widened once than by every tile

_ROWS = 384
_COLUMNS = 512
_TASKS = 4  # for each thread
_LEAST_ROWS_OF_WORK = 8  # fewer wait on memory just as long


@compiled
def routine(code: Code, context: Pointer, buffers: Pointer, sizes: Pointer, form: Format) -> None:
    """One product, whose rows of A are contiguous, and as `narrow.rows` leaves them if the format needs that.

    After the epilogue, the context may hold a routine for more than `WIDENING_ROWS`.
    """
    product = sizes.read(Product)
    with code.when(~is_null(context[1]) & (product.rows > WIDENING_ROWS)):
        code.ret(code.invoke(context[1], context, buffers, sizes))
    finish = Finisher(code, context[0], buffers + 2, sizes + len(product))
    a = buffers.follow(0, code.dtype) + product.a_offset
    weight = Weight(form, buffers.follow(1, code.dtype), product.depth, product.columns)
    code.return_if(product.rows.compare("eq", 0))
    workers = code.thread_count(code.max(product.rows, _LEAST_ROWS_OF_WORK) * product.depth * product.columns)

    panels, is_one_strip = weight.panels(), product.rows <= MOST_ROWS
    most = code.min(is_one_strip.select(panels, weight.cached_panels(code)), _COLUMNS // form.panel)
    # Threads share out the longer side.
    parts, is_tall = (workers > 1).select(workers * _TASKS, 1), product.rows > product.columns
    height = code.even_part(ceil_div(product.rows, is_tall.select(parts, 1)), _ROWS, MOST_ROWS)
    together = is_one_strip.select(bands(code, form, 1), panels_together(code, form))
    width = code.even_part(ceil_div(panels, is_tall.select(1, parts)), most, together)
    pitch = width * form.panel

    grid = ceil_div(product.rows, height), ceil_div(panels, width)
    for (down, across), (sums,) in code.tasks(grid, workers, MOST_ROWS * pitch):
        starts, one_tap = code.variable(0, MOST_ROWS), code.variable(0)
        for row in range(1, MOST_ROWS):
            (starts + row).store(product.a_row * row)
        group = weight.group(code, across * width, width)
        top, column = down * height, across * pitch
        rows, columns = code.min(height, product.rows - top), code.min(pitch, product.columns - column)
        strips = ceil_div(rows, MOST_ROWS)
        for number in code.loop(0, strips):
            start, stop = (top + rows * edge // strips for edge in (number, number + 1))
            operands = Operands(stop - start, a + start * product.a_row, starts, one_tap, sums, pitch)
            group.multiply(code, operands, number, strips)
            finish(Patch(sums, pitch, 0, 0, start, stop - start, column, columns))
