"""A convolution, or its gradient with respect to the source, which is one with the windows turned round.

Each result has the rounding error of the largest in its tile. So there is doubt about a tile that is not finite, or has
a pixel far smaller than the rest, as under a window of zeros; about a flat part of an image, whose pixels must tie for
a maximum; and about weights that alone could make a result zero or give it a sign.
"""

from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from astjit.targets.cpu.llvm.registers import Index, Register, Variable
from astjit.targets.cpu.routines import tiles
from astjit.targets.cpu.routines.code import Code, Pointer, ceil_div, compiled, round_up
from astjit.targets.cpu.routines.epilogue import Finisher, Patch
from astjit.targets.cpu.routines.tiled import spreading
from astjit.targets.cpu.routines.tiled.spreading import (
    POINTS,
    RUN_TILES,
    SCHEME,
    SIDE,
    TAPS,
    Matrices,
    Points,
    Run,
)
from astjit.targets.cpu.routines.tiles import STRIP_ROWS, Strip
from astjit.targets.cpu.routines.transposing import SQUARE
from astjit.targets.cpu.routines.windows import Slide

_SMALL, _TIED = 2.0**-8, 2.0**-14  # beside the mean of its tile
_FACTORS_BYTES = 4 << 20
_LEAST_TILES, _MOST_TILES = 4 * STRIP_ROWS, 16 * STRIP_ROWS  # in a block
_RUN_PIXELS = RUN_TILES * SIDE  # in a line


@compiled
def routine(code: Code, context: Pointer, buffers: Pointer, sizes: Pointer) -> None:
    slide = sizes.read(Slide)
    blocks = _Blocks(code, slide, Finisher(code, context[0], buffers + 2, sizes + len(slide)))
    blocks.emit(buffers.follow(0, code.dtype), buffers.follow(1, code.dtype))
    code.return_if(blocks.doubts.load().compare("eq", 0))
    code.ret(code.invoke(context[3], context, buffers, sizes))


class _Blocks:
    """Writes the tasks. Each makes the factors of a *slab* of filters, and takes blocks of tiles through them."""

    def __init__(self, code: Code, slide: Slide, finish: Finisher) -> None:
        self.code, self.slide, self.finish = code, slide, finish
        self.tiling = spreading.Tiling(code, slide)
        self.doubts = code.variable(0)
        self.is_gradient = (slide.weight_channel > slide.weight_row).select(1, 0)
        code.return_if(self.tiling.count.compare("eq", 0))

    def emit(self, source: Pointer, weight: Pointer) -> None:
        code, slide, tiling, count = self.code, self.slide, self.tiling, self.tiling.count
        point_bytes = POINTS**2 * code.itemsize
        workers = code.thread_count(count * POINTS**2 * slide.channels * slide.rows)
        # Threads share the tiles if there are enough, and else the filters.
        sharers = code.min(workers, ceil_div(count, _LEAST_TILES))
        most = code.min(_FACTORS_BYTES // point_bytes // slide.channels, ceil_div(slide.rows, workers // sharers))
        slab, share = code.even_part(slide.rows, most, code.panel), ceil_div(count, sharers)
        fitting = code.cpu.l2_bytes // 2 // point_bytes // (slide.channels + slab)
        block = code.even_part(share, code.min(code.max(fitting, _LEAST_TILES), _MOST_TILES), STRIP_ROWS)

        pitches = round_up(slide.channels, code.lanes), slab, code.panel
        sizes = block * pitches[0], block * slab, slide.channels * slab
        distances = [Points.spacing(code, size) for size in sizes]
        scratch = [distance * POINTS**2 for distance in distances]
        for (number, own), memory in code.tasks([ceil_div(slide.rows, slab), sharers], workers, *scratch):
            points, sums, factors = map(Points, memory, pitches, distances)
            row = number * slab
            rows = code.min(slab, slide.rows - row)
            steps = slide.weight_row, slide.weight_channel
            filters = _Filters(weight + row * slide.weight_row, rows, slide.channels, *steps, self.is_gradient)
            code.subroutine(_weigh, self.doubts, *factors, *filters)
            stop = count - own * share  # last to first, since padding that raises a doubt is mostly at the bottom
            for done, length in code.parts(0, code.min(share, stop), block):
                first = stop - done - length
                with code.when(self.doubts.load().compare("eq", 0)):
                    for run in tiling.runs(first, length):
                        tiling.spread_source(points, run, source, 0, slide.channels)
                    self._multiply(points, factors, sums, length, rows)
                    for run in tiling.runs(first, length):
                        self._gather(sums, run, row, rows)

    def _multiply(self, points: Points, factors: Points, sums: Points, count: Register, rows: Register) -> None:
        code, depth = self.code, self.slide.channels
        columns, share = round_up(rows, code.lanes), ceil_div(factors.distance, count)
        for point in code.loop(0, POINTS**2):
            for first, height in tiles.strips(code, 0, count):
                a, b, c = points.at(point, first), factors.at(point), sums.at(point, first)
                strip = Strip(height, columns, depth, a, points.pitch, b, depth * code.panel, c, sums.pitch)
                strip, following = strip._replace(a_step=1, b_step=code.panel), b + (factors.distance + first * share)
                tiles.multiply(code, tiles.fetching(code, strip, following, height * share))

    def _gather(self, sums: Points, run: Run, first_row: Register, count: Register) -> None:
        code, slide = self.code, self.slide
        lines, columns = (
            code.min(SIDE, slide.result_height - run.y),
            code.min(run.tiles * SIDE, slide.result_width - run.x),
        )
        planes = spreading.on_stack(code, code.lanes * SIDE * _RUN_PIXELS)
        for offset, rows in code.parts(0, count, code.lanes):
            row = first_row + offset
            # Every filter reads all the channels, so the first few speak for the rest.
            pixels = _Pixels(run.tiles, columns, row.compare("eq", 0).select(lines, 0), 1 - self.is_gradient)
            own = sums._replace(start=sums.at(0, run.first) + offset)
            code.subroutine(_gather, self.doubts, planes, *own, *pixels)
            patch = Patch(planes, SIDE * _RUN_PIXELS, run.image, 0, row, rows, run.x, columns)
            self.finish(patch._replace(line_pitch=_RUN_PIXELS, line=run.y, lines=lines))


def _larger(first: Register, second: Register) -> Register:
    return (first > second).select(first, second)


def _smaller(first: Register, second: Register) -> Register:
    return (first < second).select(first, second)


class _Filters(NamedTuple):
    start: Pointer
    rows: Register
    channels: Register
    row_step: Register
    channel_step: Register
    is_turned: Register


def _weigh(code: Code, doubts: Pointer, *arguments: Any) -> None:
    """Make the factors of some filters, in panels.

    Each filter must have both signs, and no weight that vanishes in its window but for one, which may be chance.
    """
    factors, filters = Points(*arguments[:3]), _Filters(*arguments[3:])
    lanes, channels = code.lanes, filters.channels
    window = round_up(TAPS, SQUARE) * lanes
    taps = spreading.on_stack(code, SQUARE * window)
    first_tap, tap_step = (filters.is_turned > 0).select((TAPS - 1) * lanes, 0), (1 - 2 * filters.is_turned) * lanes
    for row, rows in code.parts(0, filters.rows, lanes):
        panel = (row & -code.panel) * channels + (row & code.panel - 1)
        lowest, highest, gaps = tallies = code.sums(3)
        for first in code.loop(0, channels, SQUARE, tallies):
            count, steps = code.min(SQUARE, channels - first), (filters.channel_step, filters.row_step)
            weights = filters.start + (row * filters.row_step + first * filters.channel_step)
            spreading.transpose(code, taps, weights, Matrices(count, rows, TAPS, *steps, window, lanes))
            for channel in code.loop(0, count, carried=tallies):
                values = [(taps + (channel * window + first_tap) + tap_step * tap).load(lanes) for tap in range(TAPS)]
                low, high = reduce(_smaller, values), reduce(_larger, values)
                noise = _larger(high, -low) * float(np.finfo(code.dtype).eps / 2)
                lowest.value, highest.value = _smaller(lowest.value, low), _larger(highest.value, high)
                gaps.value += (reduce(_smaller, map(abs, values)) > noise).select(code.filled(0.0), 1.0)
                address = factors.at(0, first + channel) + panel
                for factor in spreading.times_on_both_axes(spreading.WEIGHING, values):
                    address.store(factor)
                    address += factors.distance
        with code.when(code.any(~((lowest.value < 0.0) & (highest.value > 0.0) & (gaps.value <= 1.0)))):
            doubts.store(1)
            code.ret()


class _Pixels(NamedTuple):
    """Those of a run of tiles."""

    tiles: Register
    columns: Register
    lines: Register  # to look at
    may_tie: Register


def _gather(code: Code, doubts: Pointer, planes: Pointer, *arguments: Any) -> None:
    """From the products of a run of tiles to a vector's worth of planes."""
    sums, run, lanes = Points(*arguments[:3]), _Pixels(*arguments[3:]), code.lanes
    line = _RUN_PIXELS * lanes
    between, pixels = spreading.on_stack(code, POINTS * line), spreading.on_stack(code, SIDE * line)
    for y in code.loop(0, POINTS):
        for tile in code.loop(0, run.tiles):
            row = sums.at(y * POINTS, tile)
            for x, value in enumerate(SCHEME.gather(*((row + sums.distance * x).load(lanes) for x in range(POINTS)))):
                (between + (y * line + tile * (SIDE * lanes)) + x * lanes).store(value)
    zero_if_finite = Variable(code.filled(0.0))
    for at in code.loop(0, run.tiles * (SIDE * lanes), lanes, [zero_if_finite]):
        values = SCHEME.gather(*((between + at + y * line).load(lanes) for y in range(POINTS)))
        for number, value in enumerate(values):
            (pixels + at + number * line).store(value)
        zero_if_finite.value += sum(values[1:], values[0]) * 0.0
    with code.when(code.any(zero_if_finite.value.compare("ne", 0.0))):
        doubts.store(1)
    for first, columns in code.parts(0, (run.lines > 0).select(run.columns, 0), SIDE):
        with code.when(_is_doubtful(code, pixels + first * lanes, line, run._replace(columns=columns)), is_rare=True):
            doubts.store(1)
    matrices = Matrices(SIDE, run.columns, lanes, line, lanes, _RUN_PIXELS, SIDE * _RUN_PIXELS)
    spreading.transpose(code, planes, pixels, matrices)


def _is_doubtful(code: Code, tile: Pointer, line: int, pixels: _Pixels) -> Register:
    """Whether one of a tile's pixels is small in every lane, or as good as equal to the one before or above it."""

    def at(y: Index, x: Index) -> Register:
        return (tile + (y * line + x * code.lanes)).load(code.lanes)

    total, is_doubtful = Variable(code.filled(0.0)), Variable(code.constant(False, "bool"))
    for y in code.loop(0, SIDE, carried=[total]):
        total.value = sum((abs(at(y, column)) for column in range(SIDE)), total.value)
    mean = total.value * (1 / SIDE**2)
    for y in code.loop(0, pixels.lines, carried=[is_doubtful]):
        for x in code.loop(0, pixels.columns, carried=[is_doubtful]):
            value = at(y, x)
            is_doubtful.value |= ~code.any(abs(value) > mean * _SMALL)
            for place, neighbour in (x, at(y, code.max(x - 1, 0))), (y, at(code.max(y - 1, 0), x)):
                is_doubtful.value |= (place * pixels.may_tie > 0) & ~code.any(abs(value - neighbour) > mean * _TIED)
    return is_doubtful.value & code.any(mean > 0.0)
