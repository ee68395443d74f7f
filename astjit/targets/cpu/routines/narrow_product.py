"""The product with a narrow weight, for any number of rows.

A task takes a *group* of panels that stays in the second-level cache, and passes strips of rows over it. Meanwhile
those fetch the next group, each its part, so the weight streams from memory once and behind the arithmetic.
"""

from typing import Any, NamedTuple

from astjit.targets.cpu.routines import narrow_tiles
from astjit.targets.cpu.routines.code import Code, Pointer, ceil_div, compiled
from astjit.targets.cpu.routines.epilogue import Finisher, Patch
from astjit.targets.cpu.routines.narrow_formats import Format
from astjit.targets.cpu.routines.narrow_tiles import MOST_ROWS, PANELS, Strip

_ROWS = 384
_COLUMNS = 512
_GROUPS_IN_CACHE = 4  # this one, the next, and room for the rows
_TASKS = 4  # for each thread
_LEAST_ROWS_OF_WORK = 8  # fewer wait on memory just as long
_LEAD_BYTES = 8 << 10  # by which a single strip fetches ahead of itself


class Product(NamedTuple):
    """The routine's sizes. Each row of A is contiguous, and as `narrow_rows` leaves it if its format needs that."""

    rows: Any
    depth: Any
    columns: Any
    a_offset: Any
    a_row: Any


@compiled
def routine(code: Code, context: Pointer, buffers: Pointer, sizes: Pointer, form: Format) -> None:
    product = sizes.read(Product)
    finish = Finisher(code, context[0], buffers + 2, sizes + len(product))
    a = buffers.follow(0, code.dtype) + product.a_offset
    b = buffers.follow(1, code.dtype) + form.header_words(product.depth)
    code.return_if(product.rows.compare("eq", 0))
    workers = code.thread_count(code.max(product.rows, _LEAST_ROWS_OF_WORK) * product.depth * product.columns)

    panels, panel_words = ceil_div(product.columns, form.panel), form.panel_words(product.depth)
    is_one_strip = product.rows <= MOST_ROWS
    cached = code.cpu.l2_bytes // _GROUPS_IN_CACHE // code.itemsize // panel_words
    most = code.min(is_one_strip.select(panels, cached), _COLUMNS // form.panel)
    # Threads share out the longer side.
    parts, is_tall = (workers > 1).select(workers * _TASKS, 1), product.rows > product.columns
    height = code.even_part(ceil_div(product.rows, is_tall.select(parts, 1)), _ROWS, MOST_ROWS)
    group = code.even_part(ceil_div(panels, is_tall.select(1, parts)), most, is_one_strip.select(PANELS[1], 2))
    pitch, step_bytes = group * form.panel, form.step_words * code.itemsize

    grid = ceil_div(product.rows, height), ceil_div(panels, group)
    for (down, across), (sums,) in code.tasks(grid, workers, MOST_ROWS * pitch):
        top, first = down * height, across * group
        rows, count = code.min(height, product.rows - top), code.min(group, panels - first)
        own, column, strips = b + first * panel_words, first * form.panel, ceil_div(rows, MOST_ROWS)
        following = (own + count * panel_words).unless(first + count >= panels, b)
        ahead = following.to("int8").unless(is_one_strip, own.to("int8") + _LEAD_BYTES)
        ahead_step = ceil_div(step_bytes, strips)
        for number in code.loop(0, strips):
            start, stop = (top + rows * edge // strips for edge in (number, number + 1))
            strip = Strip(
                stop - start,
                count,
                product.depth,
                a + start * product.a_row,
                product.a_row,
                own,
                sums,
                pitch,
                ahead + number * count * form.steps(product.depth) * ahead_step,
                ahead_step,
            )
            narrow_tiles.multiply(code, strip, form)
            finish(Patch(sums, pitch, 0, 0, start, strip.rows, column, code.min(pitch, product.columns - column)))
