"""Which results of a tile its rounding error may have spoilt, and the plain sums that replace them.

The error follows the largest terms in a tile, whichever result they belong to. Their size is computed as one more
point: the product of the operands' peaks. A result that is small beside that may truly be zero, or have the other sign.
"""

import math
from typing import NamedTuple

from astjit.targets.cpu.llvm.registers import Register, Variable
from astjit.targets.cpu.routines.channels_first.windows import Slide
from astjit.targets.cpu.routines.channels_first.winograd.spreading import TAPS, WINDOW
from astjit.targets.cpu.routines.code import Code, Pointer, larger, smaller
from astjit.targets.cpu.routines.winograd.schemes import SMALL

_NOISE = 2.0**-17  # more than the error, beside the product of the peaks


class Doubts(NamedTuple):
    """How many more results a call may compute one by one. Below zero, all is left to the direct routine.

    Threads share the count, which only falls, so the outcome does not depend on their number.
    """

    allowance: Pointer

    def spend(self) -> Register:
        """Take one from the allowance, and tell whether there was one."""
        address = self.allowance.address
        return address.code.emit("int64", 1, f"atomicrmw sub {address}, i64 1 monotonic") > 0

    def give_up(self) -> None:
        self.allowance.address.code.write(f"store atomic i64 -1, {self.allowance.address} monotonic, align 8")

    def are_few(self) -> Register:
        return self.allowance.load() >= 0


class Magnitudes:
    """Those of a tile's results, in each lane: their sum, the least and the next to least."""

    def __init__(self, code: Code) -> None:
        self.variables = [Variable(code.filled(number)) for number in (0.0, math.inf, math.inf)]
        self.total, self.least, self.second = self.variables

    def add(self, result: Register) -> None:
        size = abs(result)
        self.total.value += size
        self.second.value = smaller(self.second.value, larger(self.least.value, size))
        self.least.value = smaller(self.least.value, size)

    def limit(self, count: int, peaks: Register) -> Register:
        """The magnitude below which a result is in doubt. One may be small by chance, but two lie in the dark."""
        small = self.total.value * (SMALL / count)
        return larger(peaks * _NOISE, (self.second.value < small).select(small, 0.0))


def is_turned(slide: Slide) -> Register:
    """Whether the convolution is the gradient of a source, which reads each window of weights backwards."""
    return slide.weight_channel > slide.weight_row


def pixel(code: Code, slide: Slide, planes: Pointer, weights: Pointer, y: Register, x: Register) -> Register:
    """One result of a convolution, from one image and one filter."""
    top, left, turned = y + slide.top, x + slide.left, is_turned(slide)
    total = Variable(code.constant(0, code.dtype))
    for row in code.loop(code.max(top, 0), code.min(top + WINDOW, slide.height), carried=[total]):
        for column in code.loop(code.max(left, 0), code.min(left + WINDOW, slide.width), carried=[total]):
            at = (row - top) * WINDOW + (column - left)
            a, b = planes + (row * slide.width + column), weights + turned.select(TAPS - 1 - at, at)
            part = Variable(code.constant(0, code.dtype))
            for channel in code.loop(0, slide.channels, carried=[part]):
                part.value += a[channel * (slide.height * slide.width)] * b[channel * slide.weight_channel]
            total.value += part.value
    return total.value


def tap(code: Code, slide: Slide, source: Pointer, gradient: Pointer, number: Register) -> Register:
    """One element of a weight's gradient, from the first image's planes of its channel and its filter."""
    top, left = slide.top + number // WINDOW, slide.left + number % WINDOW
    first, stop = code.max(-left, 0), code.min(slide.result_width, slide.width - left)
    total, last = Variable(code.filled(0.0)), code.min(slide.result_height, slide.height - top)
    for image in code.loop(0, slide.images, carried=[total]):
        part = Variable(code.filled(0.0))
        for y in code.loop(code.max(-top, 0), last, carried=[part]):
            a = source + ((image * slide.channels * slide.height + y + top) * slide.width + left)
            b = gradient + (image * slide.rows * slide.result_height + y) * slide.result_width
            for x in code.loop(first, stop, code.lanes, [part]):
                mask = code.within(x, stop)
                part.value += (a + x).load_where(mask) * (b + x).load_where(mask)
        total.value += part.value
    return total.value.fold()
