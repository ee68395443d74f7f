"""Windows that stay within one channel: depthwise convolution and pooling.

A task takes a block of pixels, and goes down it with one cache line of channels at a time. Those channels of each line
of the source are staged once, side by side and padded, in a ring that holds a window's lines. Only `fold`, which
computes a line of results from the ring, is specialised on the window.
"""

from typing import Any, NamedTuple

import numpy as np

from astjit.targets.cpu.llvm import jit, target
from astjit.targets.cpu.llvm.registers import Index, Register, Variable
from astjit.targets.cpu.routines.channels_first.stencils import FOLDS
from astjit.targets.cpu.routines.channels_last.finishing import Finisher, Patch
from astjit.targets.cpu.routines.channels_last.geometry import Geometry, share_out
from astjit.targets.cpu.routines.code import LINE_BYTES, Code, Pointer, ceil_div, compiled, larger, round_up

_TAP_COST = 4  # in multiply-adds of a matrix product
_LEAST_LINES = 14  # in a block; fewer would not repay filling the ring
_HALOS = 3  # a block is at least so many windows wide and high, or a dilated one would be mostly staging

# A maximum is padded with the nearest pixel. That leaves even a NaN its effect, which is to erase what came before it.
_FOLDS = FOLDS | {"max": FOLDS["max"]._replace(combine=lambda best, x, _: larger(best, x))}


class Strip(NamedTuple):
    """How many results `fold` holds in registers, and the window along a line."""

    pixels: Any
    taps: Any
    stride: Any
    gap: Any

    def reach(self, pixels: Register) -> Register:
        """The columns of the source that so many results read."""
        return (pixels - 1) * self.stride + (self.taps - 1) * self.gap + 1


class _Line(NamedTuple):
    """What `fold` takes. The ring's sizes and places are counted in elements."""

    sums: Pointer
    ring: Pointer
    weights: Pointer
    wanted: Pointer  # where the results will go, which is fetched unless the step is 0
    wanted_step: Register
    pixels: Register
    channels: Register
    height: Register  # of the window
    first: Register  # where its first line is
    step: Register  # to its next
    size: Register


def _around(position: Register, size: Register) -> Register:
    return (position < size).select(position, position - size)


@compiled
def routine(code: Code, context: Pointer, buffers: Pointer, sizes: Pointer, kind: str) -> None:
    """`kind` is "sum", "max", or "weighted", whose second buffer has the taps of each line of channels.

    A `Geometry` and a strip's pixels are its sizes, and `fold` ends its context.
    """
    geometry, operands = sizes.read(Geometry), 1 + (kind == "weighted")
    strip = Strip(sizes[len(geometry)], geometry.window_width, geometry.stride_x, geometry.gap_x)
    code.return_if(geometry.pixels().compare("eq", 0))
    code.return_if((geometry.height * geometry.width).compare("eq", 0), 1)
    finish = Finisher(code, context[0], buffers + operands, sizes + len(geometry) + 1)
    source, weights = (buffers.follow(index, code.dtype) for index in (0, operands - 1))
    _Rings(code, kind, strip, geometry).emit(source, weights, context[1], finish)


class _Rings:
    def __init__(self, code: Code, kind: str, strip: Strip, geometry: Geometry) -> None:
        self.code, self.kind, self.strip, self.geometry = code, kind, strip, geometry
        self.slots = (geometry.window_height - 1) * geometry.gap_y + 1
        fitting = code.cpu.l1_bytes // 2 // LINE_BYTES // strip.stride // self.slots
        least = code.max(2 * strip.pixels, _HALOS * (strip.taps - 1) * strip.gap)
        self.columns = code.even_part(geometry.result_width, code.max(fitting, least), strip.pixels)
        self.slot_size = strip.reach(self.columns) * code.line

    def emit(self, source: Pointer, weights: Pointer, fold: Register, finish: Finisher) -> None:
        code, geometry, strip, line = self.code, self.geometry, self.strip, self.code.line
        taps, parts = geometry.window_height * strip.taps, ceil_div(geometry.channels, line)
        workers = code.thread_count(geometry.pixels() * geometry.channels * taps * _TAP_COST)
        across = ceil_div(geometry.result_width, self.columns)
        touched = self.columns * geometry.channels * (geometry.stride_y * strip.stride + 1)
        most = code.max(code.cpu.l2_bytes // 2 // code.itemsize // touched, code.max(_LEAST_LINES, _HALOS * self.slots))
        height, share = share_out(code, workers, geometry.images * across, geometry.result_height, most, parts)
        together = code.even_part(height, code.cpu.l1_bytes // 4 // LINE_BYTES // self.columns)  # for the epilogue
        row_pitch, size, step = self.columns * line, self.slots * self.slot_size, geometry.gap_y * self.slot_size
        result = finish.places[0]
        is_large = geometry.pixels() * geometry.channels > code.cpu.l3_bytes // 16 // code.itemsize
        wanted_step = is_large.select(result.pixel_step, 0)
        grid = geometry.images, ceil_div(geometry.result_height, height), across, ceil_div(parts, share)
        for (image, down, block, own), (ring, sums) in code.tasks(grid, workers, size, together * row_pitch):
            top, left = down * height, block * self.columns
            bottom = code.min(top + height, geometry.result_height)
            count = code.min(self.columns, geometry.result_width - left)
            x, width = left * strip.stride - geometry.left, strip.reach(round_up(count, strip.pixels))
            for part in code.loop(own * share, code.min((own + 1) * share, parts)):
                channel = part * line
                channels = code.min(line, geometry.channels - channel)
                planes = geometry.at(source, image, 0, 0) + channel
                staged, oldest = Variable(top * geometry.stride_y), Variable(code.constant(0))
                for first in code.loop(top, bottom, together, [staged, oldest]):
                    rows = code.min(together, bottom - first)
                    for row in code.loop(0, rows, carried=[staged, oldest]):
                        stop = (first + row) * geometry.stride_y + self.slots
                        for y in code.loop(code.max(staged.value, stop - self.slots), stop, carried=[oldest]):
                            self._stage(ring + oldest.value, planes, y - geometry.top, x, width, channels)
                            oldest.value = _around(oldest.value + self.slot_size, size)
                        staged.value = stop
                        wanted = result.at(image, (first + row) * geometry.result_width + left) + channel
                        places = sums + row * row_pitch, ring, weights + channel * taps, wanted
                        window = geometry.window_height, oldest.value, step, size
                        code.invoke(fold, *_Line(*places, wanted_step, count, channels, *window))
                    where = image, first * geometry.result_width + left, count, channel, channels
                    finish(Patch(sums, line, *where, rows, row_pitch, geometry.result_width))

    def _stage(
        self, slot: Pointer, image: Pointer, y: Register, left: Register, width: Register, channels: Register
    ) -> None:
        """Stage some channels of a part of a line, which may reach beyond the image."""
        code, geometry, line = self.code, self.geometry, self.code.line
        (start, stop), mask = code.inside(left, width, geometry.width), code.within(0, channels, line)

        def pixel(x: Index) -> Pointer:
            return image + y * geometry.line_step + geometry.pixel_step * x

        if self.kind == "max":
            y = code.min(code.max(y, 0), geometry.height - 1)
            edges = [pixel(x).load_where(mask) for x in (0, geometry.width - 1)]
        else:
            stop = y.compare("ult", geometry.height).select(stop, start)
            edges = [code.constant(0.0, code.dtype, line)] * 2
        for edge, begin, end in (edges[0], code.constant(0), start), (edges[1], stop, width):
            for x in code.loop(begin, end):
                (slot + x * line).store(edge)
        first, is_whole = pixel(left), channels.compare("eq", line)
        for x in code.loop(start, is_whole.select(stop, start)):
            at = first + x * geometry.pixel_step
            (at + geometry.line_step * geometry.stride_y).prefetch()
            (slot + x * line).store(at.load(line))
        for x in code.loop(start, is_whole.select(start, stop)):
            (slot + x * line).store((first + x * geometry.pixel_step).load_where(mask))


def fold(cpu: target.Target, dtype: str, kind: str, strip: Strip) -> jit.MachineCode:
    """The code for a `_Line` of results. Each column of the source is read once for all the windows that hold it."""
    code, (initial, combine) = Code(dtype), _FOLDS[kind]
    line = code.line
    readers: dict[int, list[tuple[int, int]]] = {}
    for pixel, tap in np.ndindex(strip.pixels, strip.taps):
        readers.setdefault(pixel * strip.stride + tap * strip.gap, []).append((pixel, tap))
    with code.function("fold", "int32", *["ptr"] * 4, *["int64"] * (len(_Line._fields) - 4)) as parameters:
        work = _Line._make([*(Pointer(address, dtype) for address in parameters[:4]), *parameters[4:]])
        for x in code.loop(0, work.pixels, strip.pixels):
            for number in code.loop(x, x + (work.wanted_step > 0).select(strip.pixels, 0)):
                (work.wanted + number * work.wanted_step).prefetch()
            for lane in code.loop(0, work.channels, code.lanes):
                states = [Variable(code.filled(initial)) for _ in range(strip.pixels)]
                slot, corner = Variable(work.first), work.ring + (x * (strip.stride * line) + lane)
                for y in code.loop(0, work.height, carried=[*states, slot]):
                    taps, staged = work.weights + (y * (strip.taps * line) + lane), corner + slot.value
                    factors = [kind == "weighted" and (taps + tap * line).load(code.lanes) for tap in range(strip.taps)]
                    for column in sorted(readers):
                        value = (staged + column * line).load(code.lanes)
                        for pixel, tap in readers[column]:
                            states[pixel].value = combine(states[pixel].value, value, factors[tap])
                    slot.value = _around(slot.value + work.step, work.size)
                results = work.sums + (x * line + lane)
                for pixel, state in enumerate(states):
                    (results + pixel * line).store(state.value)
    return code.compile()
