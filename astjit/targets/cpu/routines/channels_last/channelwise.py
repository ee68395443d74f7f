"""Windows that stay within one channel: depthwise convolution and pooling.

A task takes a block of pixels, and goes down it with one cache line of channels at a time. Those channels of each line
of the source are staged once, side by side and padded, in a ring that holds a window's lines.
"""

from typing import NamedTuple

import numpy as np

from astjit.targets.cpu.llvm.registers import Register, Variable
from astjit.targets.cpu.routines.channels_last.finishing import Finisher, Patch
from astjit.targets.cpu.routines.channels_last.geometry import Geometry, share_out
from astjit.targets.cpu.routines.code import LINE_BYTES, Code, Pointer, ceil_div, compiled, round_up
from astjit.targets.cpu.routines.stencils import FOLDS, Fold

_TAP_COST = 4  # in multiply-adds of a matrix product
_LEAST_LINES = 14  # in a block; fewer would not repay filling the ring

# A maximum is padded with the nearest pixel. That leaves even a NaN its effect, which is to erase what came before it.
_FOLDS = FOLDS | {"max": Fold(float(np.finfo(np.float32).min), lambda best, x, _: (best > x).select(best, x))}


class Strip(NamedTuple):
    """What the code is specialised on: how many results it holds in registers, and the window along a line."""

    pixels: int
    taps: int
    stride: int
    gap: int

    def reach(self, pixels: Register | int) -> Register | int:
        """The columns of the source that so many results read."""
        return (pixels - 1) * self.stride + (self.taps - 1) * self.gap + 1


@compiled
def routine(code: Code, context: Pointer, buffers: Pointer, sizes: Pointer, kind: str, strip: Strip) -> None:
    """`kind` is "sum", "max", or "weighted", whose second buffer has the taps of each line of channels."""
    geometry = sizes.read(Geometry)
    weights = buffers.follow(1, code.dtype) if kind == "weighted" else None
    code.return_if(geometry.pixels().compare("eq", 0))
    code.return_if((geometry.height * geometry.width).compare("eq", 0), 1)
    finish = Finisher(code, context[0], buffers + (2 if weights else 1), sizes + len(geometry))
    _Rings(code, kind, strip, geometry).emit(buffers.follow(0, code.dtype), weights, finish)


class _Rings:
    def __init__(self, code: Code, kind: str, strip: Strip, geometry: Geometry) -> None:
        self.code, self.kind, self.strip, self.geometry = code, kind, strip, geometry
        self.line = LINE_BYTES // code.itemsize
        self.slots = (geometry.window_height - 1) * geometry.gap_y + 1
        fitting = code.cpu.l1_bytes // 2 // LINE_BYTES // strip.stride // self.slots
        self.columns = code.even_part(geometry.result_width, code.max(fitting, 2 * strip.pixels), strip.pixels)
        self.slot_size = code.constant(strip.reach(self.columns)) * self.line

    def emit(self, source: Pointer, weights: Pointer | None, finish: Finisher) -> None:
        code, geometry, strip, line = self.code, self.geometry, self.strip, self.line
        taps, parts = geometry.window_height * strip.taps, ceil_div(geometry.channels, line)
        workers = code.thread_count(geometry.pixels() * geometry.channels * taps * _TAP_COST)
        across = ceil_div(geometry.result_width, self.columns)
        touched = self.columns * geometry.channels * (geometry.stride_y * strip.stride + 1)
        most = code.max(code.cpu.l2_bytes // 2 // code.itemsize // touched, _LEAST_LINES)
        height, share = share_out(code, workers, geometry.images * across, geometry.result_height, most, parts)
        together = code.even_part(height, code.cpu.l1_bytes // 4 // LINE_BYTES // self.columns)  # for the epilogue
        row_pitch, ring_size = self.columns * line, self.slots * self.slot_size
        grid = geometry.images, ceil_div(geometry.result_height, height), across, ceil_div(parts, share)
        for (image, down, block, own), (ring, sums) in code.tasks(grid, workers, ring_size, together * row_pitch):
            top, left = down * height, block * self.columns
            bottom = code.min(top + height, geometry.result_height)
            count = code.min(self.columns, geometry.result_width - left)
            for part in code.loop(own * share, code.min((own + 1) * share, parts)):
                channel = part * line
                channels = code.min(line, geometry.channels - channel)
                own_weights = weights and weights + channel * taps
                staged, oldest = Variable(top * geometry.stride_y), Variable(code.constant(0))
                for first in code.loop(top, bottom, together, [staged, oldest]):
                    rows = code.min(together, bottom - first)
                    for row in code.loop(0, rows, carried=[staged, oldest]):
                        stop = (first + row) * geometry.stride_y + self.slots
                        for y in code.loop(code.max(staged.value, stop - self.slots), stop, carried=[oldest]):
                            self._stage(ring + oldest.value, source + channel, image, y, left, count, channels)
                            oldest.value = self._around(oldest.value + self.slot_size)
                        staged.value = stop
                        self._fold(sums + row * row_pitch, ring, oldest.value, own_weights, count, channels)
                    where = image, first * geometry.result_width + left, count, channel, channels
                    finish(Patch(sums, line, *where, rows, row_pitch, geometry.result_width))

    def _around(self, position: Register) -> Register:
        size = self.slots * self.slot_size
        return (position < size).select(position, position - size)

    def _stage(
        self,
        slot: Pointer,
        source: Pointer,
        image: Register,
        padded_y: Register,
        first: Register,
        count: Register,
        channels: Register,
    ) -> None:
        """Stage what `count` results from `first` on read of a line."""
        code, geometry, strip, line = self.code, self.geometry, self.strip, self.line
        y, left = padded_y - geometry.top, first * strip.stride - geometry.left
        width, mask = strip.reach(round_up(count, strip.pixels)), code.within(0, channels, line)
        start, stop = geometry.inside(code, left, width)
        if self.kind == "max":
            y = code.min(code.max(y, 0), geometry.height - 1)
            edges = [geometry.at(source, image, y, x).load_where(mask) for x in (0, geometry.width - 1)]
        else:
            stop = y.compare("ult", geometry.height).select(stop, start)
            edges = [code.constant(0.0, code.dtype, line)] * 2
        for edge, begin, end in (edges[0], code.constant(0), start), (edges[1], stop, width):
            for x in code.loop(begin, end):
                (slot + x * line).store(edge)
        pixels, is_whole = geometry.at(source, image, y, left), channels.compare("eq", line)
        for x in code.loop(start, is_whole.select(stop, start)):
            pixel = pixels + x * geometry.pixel_step
            (pixel + geometry.line_step * geometry.stride_y).prefetch()
            (slot + x * line).store(pixel.load(line))
        for x in code.loop(start, is_whole.select(start, stop)):
            (slot + x * line).store((pixels + x * geometry.pixel_step).load_where(mask))

    def _fold(
        self,
        sums: Pointer,
        ring: Pointer,
        oldest: Register,
        weights: Pointer | None,
        count: Register,
        channels: Register,
    ) -> None:
        """Compute a line of results. Each column of the source is read once for all the windows that hold it."""
        code, geometry, strip, line, fold = self.code, self.geometry, self.strip, self.line, _FOLDS[self.kind]
        readers: dict[int, list[tuple[int, int]]] = {}
        for pixel, tap in np.ndindex(strip.pixels, strip.taps):
            readers.setdefault(pixel * strip.stride + tap * strip.gap, []).append((pixel, tap))
        for x in code.loop(0, count, strip.pixels):
            for lane in code.loop(0, channels, code.lanes):
                states = [Variable(code.filled(fold.initial)) for _ in range(strip.pixels)]
                slot, corner = Variable(oldest), ring + (x * (strip.stride * line) + lane)
                for y in code.loop(0, geometry.window_height, carried=[*states, slot]):
                    taps = weights and weights + (y * (strip.taps * line) + lane)
                    factors = [taps and (taps + tap * line).load(code.lanes) for tap in range(strip.taps)]
                    staged = corner + slot.value
                    for column in sorted(readers):
                        value = (staged + column * line).load(code.lanes)
                        for pixel, tap in readers[column]:
                            states[pixel].value = fold.combine(states[pixel].value, value, factors[tap])
                    slot.value = self._around(slot.value + geometry.gap_y * self.slot_size)
                results = sums + (x * line + lane)
                for pixel, state in enumerate(states):
                    (results + pixel * line).store(state.value)
