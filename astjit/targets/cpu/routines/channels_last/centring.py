"""Takes out of a narrow convolution what all the pixels of an image have in common.

A channel's mean is often several times its spread. It would use up the few bits of a narrow number, and the weights'
errors would shift every result alike. So only a pixel's distance from the image's *centre* is rounded, and the centre
itself is convolved once, in float32.
"""

import math
from typing import Any

from astjit.targets.cpu.llvm.registers import Register
from astjit.targets.cpu.routines.code import Code, Pointer, as_int32, ceil_div, compiled, round_up
from astjit.targets.cpu.routines.products import matvec
from astjit.targets.cpu.routines.products.narrow.formats import Format
from astjit.targets.cpu.routines.products.narrow.rows import Rows

_SAMPLES = 8  # along each side. Any centre is right, and a rough one is as good as the mean.
_ELEMENT_COST = 8  # in multiply-adds of a matrix product


def length(form: Format, channels: Any, filters: Any) -> Any:
    """Of the routine's result for one image: the centre, and then what each filter makes of it."""
    return form.padded(channels) + round_up(filters, form.panel)


@compiled
def routine(code: Code, context: Pointer, buffers: Pointer, sizes: Pointer, form: Format) -> None:
    """The buffers are the source, the original weight and the result. The filters and taps follow the `Rows`.

    It exits at a centre or a weight that is not finite, which would reach other results than in eager.
    """
    shape = sizes.read(Rows)
    filters, taps = sizes[len(shape)], sizes[len(shape) + 1]
    source, weight, result = (buffers.follow(index, code.dtype) for index in range(3))
    padded, size = form.padded(shape.depth), shape.depth * taps
    workers = code.thread_count(shape.images * filters * size * _ELEMENT_COST)
    share = code.even_part(filters, ceil_div(filters, workers))
    failed = code.variable(0)
    for (image, part), (centre, window) in code.tasks([shape.images, ceil_div(filters, share)], workers, padded, size):
        own = result + image * length(form, shape.depth, filters)
        _find_centre(code, source + (shape.offset + image * shape.image_step), shape, centre, padded)
        with code.when(part.compare("eq", 0)):
            code.copy(own.address, centre.address, padded * code.itemsize)
        for channel in code.loop(0, shape.depth):
            for tap in code.loop(channel * taps, (channel + 1) * taps):
                (window + tap).store(centre[channel])
        first = part * share
        matrix = matvec.Matrix(code.min(share, filters - first), size, first * size, size)
        matvec.multiply(code, matrix, weight, window, own + (padded + first))
        for number in code.loop(first, first + matrix.rows):
            with code.when(~(abs(own[padded + number]) < math.inf), is_rare=True):
                failed.store(1)
    code.ret(as_int32(failed.load()))


def _find_centre(code: Code, image: Pointer, shape: Rows, centre: Pointer, padded: Register) -> None:
    """Write the mean of a grid of pixels, and zeros after it."""
    down, across = code.min(shape.height, _SAMPLES), code.min(shape.width, _SAMPLES)
    code.clear(centre.address, padded * code.itemsize)
    part = code.constant(1.0, code.dtype) / code.max(down * across, 1).convert("sitofp", code.dtype)
    for i in code.loop(0, down):
        for j in code.loop(0, across):
            y, x = (2 * i + 1) * shape.height // (2 * down), (2 * j + 1) * shape.width // (2 * across)
            pixel = image + (y * shape.line_step + x * shape.row_step)
            for k in code.loop(0, shape.depth, code.lanes):
                values = (pixel + k).load_where(code.within(k, shape.depth))
                (centre + k).store(values.intrinsic("fmuladd", part, (centre + k).load(code.lanes)))
