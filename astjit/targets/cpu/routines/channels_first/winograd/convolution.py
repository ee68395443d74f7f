"""A convolution, or its gradient with respect to the source, which is one with the windows turned round.

Some things are common, and spoil too many results to mend them one by one: a tile that is not finite, or has a pixel
far smaller than the rest, as under a window of zeros; a flat part of an image, whose pixels must tie for a maximum; and
weights that alone could make a result zero, exact, or of one sign. For those it gives up at once.
"""

from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from astjit.targets.cpu.llvm.registers import Index, Register, Variable
from astjit.targets.cpu.routines import tiles
from astjit.targets.cpu.routines.channels_first.windows import Slide
from astjit.targets.cpu.routines.channels_first.winograd import doubting, spreading
from astjit.targets.cpu.routines.channels_first.winograd.doubting import Doubts, Magnitudes
from astjit.targets.cpu.routines.channels_first.winograd.spreading import (
    MATRICES,
    PEAKS,
    POINTS,
    RUN_TILES,
    SCHEME,
    SIDE,
    TAPS,
    Matrices,
    Points,
)
from astjit.targets.cpu.routines.code import Code, Pointer, ceil_div, compiled, larger, round_up, smaller
from astjit.targets.cpu.routines.epilogue import Finisher, Patch
from astjit.targets.cpu.routines.tiles import STRIP_ROWS, Strip
from astjit.targets.cpu.routines.transposing import SQUARE
from astjit.targets.cpu.routines.winograd.runs import Run
from astjit.targets.cpu.routines.winograd.schemes import SMALL

_TIED = 2.0**-14  # beside the mean of a tile
_COARSE = 256.0  # weights that are whole when multiplied by this give exact results with whole numbers
_MENDED = 256  # one result in so many may be computed alone
_FACTORS_BYTES = 4 << 20
_LEAST_TILES, _MOST_TILES = 4 * STRIP_ROWS, 16 * STRIP_ROWS  # in a block
_RUN_PIXELS = RUN_TILES * SIDE  # in a line


@compiled
def routine(code: Code, context: Pointer, buffers: Pointer, sizes: Pointer) -> None:
    blocks = _Blocks(code, context, buffers, sizes)
    blocks.emit()
    code.return_if(blocks.doubts.are_few())
    code.ret(code.invoke(context[3], context, buffers, sizes))


class _Blocks:
    """Writes the tasks. Each makes the factors of a *slab* of filters, and takes blocks of tiles through them."""

    def __init__(self, code: Code, context: Pointer, buffers: Pointer, sizes: Pointer) -> None:
        self.code, self.sizes, self.slide = code, sizes, sizes.read(Slide)
        self.finish = Finisher(code, context[0], buffers + 2, sizes + len(self.slide))
        self.source, self.weight = (buffers.follow(index, code.dtype) for index in range(2))
        self.tiling = spreading.Tiling(code, self.slide)
        self.doubts = Doubts(code.table([self.tiling.count * SIDE**2 * self.slide.rows // _MENDED]))
        self.is_gradient = doubting.is_turned(self.slide).select(1, 0)
        code.return_if(self.tiling.count.compare("eq", 0))

    def emit(self) -> None:
        code, slide, tiling, count = self.code, self.slide, self.tiling, self.tiling.count
        point_bytes = MATRICES * code.itemsize
        workers = code.thread_count(count * POINTS**2 * slide.channels * slide.rows)
        # Threads share the tiles if there are enough, and else the filters.
        sharers = code.min(workers, ceil_div(count, _LEAST_TILES))
        most = code.min(_FACTORS_BYTES // point_bytes // slide.channels, ceil_div(slide.rows, workers // sharers))
        slab, share = code.even_part(slide.rows, most, code.panel), ceil_div(count, sharers)
        fitting = code.cpu.l2_bytes // 2 // point_bytes // (slide.channels + slab)
        block = code.even_part(share, code.min(code.max(fitting, _LEAST_TILES), _MOST_TILES), STRIP_ROWS)

        pitches = round_up(slide.channels, code.lanes), slab, code.panel
        sizes = block * pitches[0], block * slab, slide.channels * slab
        distances = [code.odd_lines(size) for size in sizes]
        scratch = [distance * MATRICES for distance in distances]
        for (number, own), memory in code.tasks([ceil_div(slide.rows, slab), sharers], workers, *scratch):
            points, sums, factors = map(Points, memory, pitches, distances)
            row = number * slab
            rows = code.min(slab, slide.rows - row)
            steps = slide.weight_row, slide.weight_channel
            filters = _Filters(self.weight + row * slide.weight_row, rows, slide.channels, *steps, self.is_gradient)
            code.subroutine(_weigh, *self.doubts, *factors, *filters)
            stop = count - own * share  # last to first, since padding that raises a doubt is mostly at the bottom
            for done, length in code.parts(0, code.min(share, stop), block):
                first = stop - done - length
                with code.when(self.doubts.are_few()):
                    for run in tiling.runs(first, length, RUN_TILES):
                        tiling.spread_source(points, run, self.source, 0, slide.channels)
                    self._multiply(points, factors, sums, length, rows)
                    for run in tiling.runs(first, length, RUN_TILES):
                        self._gather(sums, run, row, rows)

    def _multiply(self, points: Points, factors: Points, sums: Points, count: Register, rows: Register) -> None:
        code, depth = self.code, self.slide.channels
        columns, share = round_up(rows, code.lanes), ceil_div(factors.distance, count)
        for point in code.loop(0, MATRICES):
            for first, height in tiles.strips(code, 0, count):
                a, b, c = points.at(point, first), factors.at(point), sums.at(point, first)
                strip = Strip(height, columns, depth, a, points.pitch, b, depth * code.panel, c, sums.pitch)
                strip, following = strip._replace(a_step=1, b_step=code.panel), b + (factors.distance + first * share)
                tiles.multiply(code, tiles.fetching(code, strip, following, height * share))

    def _gather(self, sums: Points, run: Run, first_row: Register, count: Register) -> None:
        code, slide = self.code, self.slide
        lines = code.min(SIDE, slide.result_height - run.y)
        columns = code.min(run.tiles * SIDE, slide.result_width - run.x)
        pixels, planes = (code.on_stack(code.lanes * SIDE * _RUN_PIXELS) for _ in range(2))
        image = self.source + run.image * slide.channels * slide.height * slide.width
        for offset, rows in code.parts(0, count, code.lanes):
            row, own = first_row + offset, sums._replace(start=sums.at(0, run.first) + offset)
            code.subroutine(_gather, *self.doubts, pixels, run.tiles, *own)
            with code.when(row.compare("eq", 0)):  # every filter reads all the channels, so a few speak for the rest
                code.subroutine(_glance, *self.doubts, pixels, lines, columns, 1 - self.is_gradient)
            place = _Place(self.sizes, image, self.weight + row * slide.weight_row, rows, run.y, run.x, lines, columns)
            code.subroutine(_mend, *self.doubts, pixels, own.at(PEAKS), own.pitch, *place)
            line = _RUN_PIXELS * code.lanes
            matrices = Matrices(SIDE, columns, code.lanes, line, code.lanes, _RUN_PIXELS, SIDE * _RUN_PIXELS)
            spreading.transpose(code, planes, pixels, matrices)
            patch = Patch(planes, SIDE * _RUN_PIXELS, run.image, 0, row, rows, run.x, columns)
            self.finish(patch._replace(line_pitch=_RUN_PIXELS, line=run.y, lines=lines))


class _Filters(NamedTuple):
    start: Pointer
    rows: Register
    channels: Register
    row_step: Register
    channel_step: Register
    is_turned: Register


def _weigh(code: Code, allowance: Pointer, *arguments: Any) -> None:
    """Make the factors of some filters, in panels.

    Each filter must have both signs, not only coarse weights, and no weight that vanishes in its window but for one,
    which may be chance.
    """
    factors, filters = Points(*arguments[:3]), _Filters(*arguments[3:])
    lanes, channels = code.lanes, filters.channels
    window = round_up(TAPS, SQUARE) * lanes
    taps = code.on_stack(SQUARE * window)
    first_tap, tap_step = (filters.is_turned > 0).select((TAPS - 1) * lanes, 0), (1 - 2 * filters.is_turned) * lanes
    for row, rows in code.parts(0, filters.rows, lanes):
        panel = (row & -code.panel) * channels + (row & code.panel - 1)
        lowest, highest, gaps, fractions = tallies = code.sums(4)
        for first in code.loop(0, channels, SQUARE, tallies):
            count, steps = code.min(SQUARE, channels - first), (filters.channel_step, filters.row_step)
            weights = filters.start + (row * filters.row_step + first * filters.channel_step)
            spreading.transpose(code, taps, weights, Matrices(count, rows, TAPS, *steps, window, lanes))
            for channel in code.loop(0, count, carried=tallies):
                values = [(taps + (channel * window + first_tap) + tap_step * tap).load(lanes) for tap in range(TAPS)]
                low, high = reduce(smaller, values), reduce(larger, values)
                peak = larger(high, -low)
                noise = peak * float(np.finfo(code.dtype).eps / 2)
                fractions.value += peak * _COARSE - (peak * _COARSE).intrinsic("floor")
                lowest.value, highest.value = smaller(lowest.value, low), larger(highest.value, high)
                gaps.value += (reduce(smaller, map(abs, values)) > noise).select(code.filled(0.0), 1.0)
                address = factors.at(0, first + channel) + panel
                for factor in (*spreading.times_on_both_axes(spreading.WEIGHING, values), peak):
                    address.store(factor)
                    address += factors.distance
        suits = (lowest.value < 0.0) & (highest.value > 0.0) & (gaps.value <= 1.0) & (fractions.value > 0.0)
        with code.when(code.any(~suits)):
            Doubts(allowance).give_up()
            code.ret()


def _gather(code: Code, allowance: Pointer, pixels: Pointer, count: Register, *fields: Any) -> None:
    """From the products of a run of tiles to its lines of pixels, each a vector of filters."""
    sums, lanes = Points(*fields), code.lanes
    line = _RUN_PIXELS * lanes
    between = code.on_stack(POINTS * line)
    for y in code.loop(0, POINTS):
        for tile in code.loop(0, count):
            row = sums.at(y * POINTS, tile)
            for x, value in enumerate(SCHEME.gather(*((row + sums.distance * x).load(lanes) for x in range(POINTS)))):
                (between + (y * line + tile * (SIDE * lanes)) + x * lanes).store(value)
    zero_if_finite = Variable(code.filled(0.0))
    for at in code.loop(0, count * (SIDE * lanes), lanes, [zero_if_finite]):
        values = SCHEME.gather(*((between + at + y * line).load(lanes) for y in range(POINTS)))
        for number, value in enumerate(values):
            (pixels + at + number * line).store(value)
        zero_if_finite.value += sum(values[1:], values[0]) * 0.0
    with code.when(code.any(zero_if_finite.value.compare("ne", 0.0))):
        Doubts(allowance).give_up()


def _pixel(code: Code, pixels: Pointer, y: Index, x: Index) -> Pointer:
    return pixels + (y * _RUN_PIXELS + x) * code.lanes


def _glance(code: Code, allowance: Pointer, pixels: Pointer, *sizes: Register) -> None:
    """Give up if a pixel is small in every lane, or as good as equal to the one before or above it."""
    lines, columns, may_tie = sizes
    for first, count in code.parts(0, columns, SIDE):

        def at(y: Index, x: Index, first: Register = first) -> Register:
            return _pixel(code, pixels, y, first + x).load(code.lanes)

        total, is_doubtful = Variable(code.filled(0.0)), Variable(code.constant(False, "bool"))
        for y in code.loop(0, SIDE, carried=[total]):
            total.value = sum((abs(at(y, column)) for column in range(SIDE)), total.value)
        mean = total.value * (1 / SIDE**2)
        for y in code.loop(0, lines, carried=[is_doubtful]):
            for x in code.loop(0, count, carried=[is_doubtful]):
                value = at(y, x)
                is_doubtful.value |= ~code.any(abs(value) > mean * SMALL)
                for place, neighbour in (x, at(y, code.max(x - 1, 0))), (y, at(code.max(y - 1, 0), x)):
                    is_doubtful.value |= (place * may_tie > 0) & ~code.any(abs(value - neighbour) > mean * _TIED)
        with code.when(is_doubtful.value & code.any(mean > 0.0), is_rare=True):
            Doubts(allowance).give_up()


class _Place(NamedTuple):
    """Where the pixels of a run come from."""

    sizes: Pointer
    image: Pointer
    filters: Pointer
    rows: Register
    y: Register
    x: Register
    lines: Register
    columns: Register


def _mend(code: Code, allowance: Pointer, pixels: Pointer, peaks: Pointer, pitch: Register, *fields: Any) -> None:
    """Replace each result that is in doubt by its plain sum."""
    place, limits = _Place(*fields), code.on_stack(code.lanes)
    for first, count in code.parts(0, place.columns, SIDE):
        found = Magnitudes(code)
        for y in code.loop(0, place.lines, carried=found.variables):
            for x in code.loop(first, first + count, carried=found.variables):
                found.add(_pixel(code, pixels, y, x).load(code.lanes))
        limit = found.limit(SIDE**2, (peaks + first // SIDE * pitch).load(code.lanes))
        with code.when(code.any(found.least.value < limit), is_rare=True):
            limits.store(limit)
            for y in code.loop(0, place.lines):
                for x in code.loop(first, first + count):
                    _mend_pixel(code, Doubts(allowance), _pixel(code, pixels, y, x), limits, place, y, x)


def _mend_pixel(code: Code, doubts: Doubts, pixel: Pointer, limits: Pointer, place: _Place, *at: Register) -> None:
    is_any = code.any(abs(pixel.load(code.lanes)) < limits.load(code.lanes))
    for row in code.loop(0, is_any.select(place.rows, 0)):
        with code.when(abs(pixel[row]) < limits[row]), code.when(doubts.spend()):
            slide, (y, x) = place.sizes.read(Slide), at
            weights = place.filters + row * slide.weight_row
            (pixel + row).store(doubting.pixel(code, slide, place.image, weights, place.y + y, place.x + x))
