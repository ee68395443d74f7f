"""Convolution in int8 or bfloat16, on pixels that `narrow.rows` has rounded and padded.

As in the narrow product, a task passes some pixels over one group of panels.
"""

from typing import Any, NamedTuple

from astjit.targets.cpu.llvm.registers import Register, Variable
from astjit.targets.cpu.routines.channels_last import centring
from astjit.targets.cpu.routines.channels_last.finishing import Finisher, Patch
from astjit.targets.cpu.routines.channels_last.geometry import share_out
from astjit.targets.cpu.routines.code import Code, Pointer, ceil_div, compiled
from astjit.targets.cpu.routines.products.narrow.formats import Format
from astjit.targets.cpu.routines.products.narrow.tiles import MOST_ROWS, Operands, Weight, panels_together

_PIXELS = 384  # in a task
_FILTERS = 256  # in a group


class Windows(NamedTuple):
    """The routine's sizes. Steps lead through the words of the source, from one window or tap to the next."""

    images: Any
    height: Any  # of the result
    width: Any
    filters: Any
    group_filters: Any  # that read the same channels. Unless they are all, they fill whole panels.
    channels: Any  # that a filter reads
    window_height: Any
    window_width: Any
    image_step: Any
    line_step: Any
    pixel_step: Any
    tap_line_step: Any
    tap_step: Any


@compiled
def routine(code: Code, context: Pointer, buffers: Pointer, sizes: Pointer, form: Format, is_centred: bool) -> None:
    """The buffers are the pixels and the packed weight, and perhaps the result of `centring`."""
    shape = sizes.read(Windows)
    finish = Finisher(code, context[0], buffers + (2 + is_centred), sizes + len(shape))
    source = buffers.follow(0, code.dtype)
    pixels, tap_count = shape.height * shape.width, shape.window_height * shape.window_width
    code.return_if((shape.images * pixels).compare("eq", 0))
    workers = code.thread_count(shape.images * pixels * tap_count * shape.channels * shape.filters)

    weight = Weight(form, buffers.follow(1, code.dtype), shape.channels, shape.filters, tap_count)
    panels = weight.panels()
    most = code.min(weight.cached_panels(code), _FILTERS // form.panel)
    width = (shape.group_filters < shape.filters).select(1, code.even_part(panels, most, panels_together(code, form)))
    pitch, groups = width * form.panel, ceil_div(panels, width)
    block, _ = share_out(code, workers, shape.images * groups, pixels, _PIXELS, 1)
    finished = code.cpu.l1_bytes // 2 // code.itemsize // MOST_ROWS // pitch  # strips at once
    grid, word = (shape.images, ceil_div(pixels, block), groups), code.word
    scratch = block * word, tap_count * word, finished * MOST_ROWS * pitch
    for (image, down, across), (starts, taps, sums) in code.tasks(grid, workers, *scratch):
        starts, taps, top, column = starts.to("int64"), taps.to("int64"), down * block, across * pitch
        count, columns = code.min(block, pixels - top), code.min(pitch, shape.filters - column)
        _list_grid(code, starts, top, count, shape.width, shape.line_step, shape.pixel_step)
        _list_grid(code, taps, code.constant(0), tap_count, shape.window_width, shape.tap_line_step, shape.tap_step)
        group = weight.group(code, across * width, width)
        a = source + (image * shape.image_step + column // shape.group_filters * form.steps(shape.channels))
        strips = ceil_div(count, MOST_ROWS)
        for first, several in code.parts(0, strips, code.even_part(strips, finished)):
            begin, end = (count * edge // strips for edge in (first, first + several))
            for number in code.loop(first, first + several):
                start, stop = (count * edge // strips for edge in (number, number + 1))
                c = sums + (start - begin) * pitch
                finish.fetch(Patch(c, pitch, image, top + start, stop - start, column, columns))
                group.multiply(code, Operands(stop - start, a, starts + start, taps, c, pitch), number, strips)
            patch = Patch(sums, pitch, image, top + begin, end - begin, column, columns)
            if is_centred:
                centre = buffers.follow(2, code.dtype) + image * centring.length(form, shape.channels, shape.filters)
                _add_to_each(code, patch, centre + (form.padded(shape.channels) + column))
            finish(patch)


def _add_to_each(code: Code, patch: Patch, pixel: Pointer) -> None:
    for column in code.loop(0, patch.columns, 2 * code.lanes):
        addend = (pixel + column).load(2 * code.lanes)
        for place in (patch.values + at for at in code.loop(column, patch.count * patch.pitch, patch.pitch)):
            place.store(place.load(2 * code.lanes) + addend)


def _list_grid(
    code: Code, table: Pointer, first: Register, count: Register, width: Register, line_step: Register, step: Register
) -> None:
    """Write the offsets of some points of a grid, which are numbered along its lines."""
    x, line = Variable(first % width), Variable(first // width * line_step)
    for number in code.loop(0, count, carried=[x, line]):
        (table + number).store(line.value + x.value * step)
        is_last = x.value + 1 >= width
        x.value, line.value = is_last.select(0, x.value + 1), line.value + is_last.select(line_step, 0)
