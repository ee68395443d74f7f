"""The gradient of the weights: for each point, the source's tiles times those of the result's gradient.

It gives up for a sum that is not finite, and for a channel whose gradients are far smaller than the sums that
they come from, as where the source is large only beside the pixels that have a gradient.
"""

import math
from functools import reduce
from typing import Any, NamedTuple

from astjit.targets.cpu.llvm.registers import Register, Variable
from astjit.targets.cpu.routines import tiles
from astjit.targets.cpu.routines.channels_first.windows import Slide
from astjit.targets.cpu.routines.channels_first.winograd import doubting, spreading
from astjit.targets.cpu.routines.channels_first.winograd.doubting import Doubts, Magnitudes
from astjit.targets.cpu.routines.channels_first.winograd.spreading import (
    MATRICES,
    PEAKS,
    POINTS,
    RUN_TILES,
    TAPS,
    Matrices,
    Points,
)
from astjit.targets.cpu.routines.code import Code, Pointer, ceil_div, compiled, round_up
from astjit.targets.cpu.routines.tiles import Strip
from astjit.targets.cpu.routines.transposing import SQUARE
from astjit.targets.cpu.routines.winograd.schemes import SMALL

_MENDED = 64  # one element in so many may be computed alone
_MOST_CHANNELS = 128  # of the source, and of the result, in a task
_LEAST_TILES, _MOST_TILES = 48, 128  # in a block
_SHARE_TILES, _MOST_SHARES = 256, 16


@compiled
def routine(code: Code, context: Pointer, buffers: Pointer, sizes: Pointer) -> None:
    """Many tiles are cut into shares, however many threads there are, and the shares' sums are added in order."""
    slide = sizes.read(Slide)
    source, gradient, result = (buffers.follow(index, code.dtype) for index in range(3))
    tiling, size = spreading.Tiling(code, slide), slide.rows * slide.channels * TAPS
    doubts, windows = Doubts(code.table([size // _MENDED])), slide.rows * slide.channels
    shares = code.min(code.max(tiling.count // _SHARE_TILES, 1), _MOST_SHARES)
    with code.when(tiling.count > 0):
        with code.memory((shares - 1) * size, shares * windows) as (others, limits):
            _emit(tiling, shares, doubts, source, gradient, result, others, limits)
            for number in code.loop(1, shares):
                code.add_to(result, others + (number - 1) * size, size)
                code.add_to(limits, limits + number * windows, windows)
            code.subroutine(_mend, *doubts, sizes, source, gradient, result, limits)
        code.return_if(doubts.are_few())
    code.ret(code.invoke(context[3], context, buffers, sizes))


def _emit(tiling: spreading.Tiling, shares: Register, doubts: Doubts, *tensors: Pointer) -> None:
    code, slide, (source, gradient, result, others, limits) = tiling.code, tiling.slide, tensors
    workers = code.thread_count(tiling.count * POINTS**2 * slide.channels * slide.rows)
    most_rows = code.even_part(slide.rows, _MOST_CHANNELS, code.panel)
    row_blocks, share = ceil_div(slide.rows, most_rows), ceil_div(tiling.count, shares)
    for_each_thread = ceil_div(slide.channels, ceil_div(workers, row_blocks * shares))
    most_channels = code.even_part(slide.channels, code.min(for_each_thread, _MOST_CHANNELS), code.lanes)
    fitting = code.cpu.l2_bytes // 2 // (MATRICES * code.itemsize) // (slide.channels + slide.rows)
    block = code.even_part(share, code.min(code.max(fitting, _LEAST_TILES), _MOST_TILES))

    pitches = most_channels, most_rows, most_rows
    distances = [code.odd_lines(count * pitch) for count, pitch in zip((block, block, most_channels), pitches)]
    grid = shares, row_blocks, ceil_div(slide.channels, most_channels)
    for (own, down, across), memory in code.tasks(grid, workers, *(distance * MATRICES for distance in distances)):
        of_source, of_gradient, sums = map(Points, memory, pitches, distances)
        row, channel, start = down * most_rows, across * most_channels, own * share
        rows, channels = code.min(most_rows, slide.rows - row), code.min(most_channels, slide.channels - channel)
        for first, count in code.parts(start, code.min(start + share, tiling.count), block):
            for run in tiling.runs(first, count, RUN_TILES):
                tiling.spread_source(of_source, run, source, channel, channels)
                tiling.spread_gradient(of_gradient, run, gradient, row, rows)
            _multiply(code, of_source, of_gradient, sums, channels, round_up(rows, code.lanes), count, first - start)
        windows, corner = slide.rows * slide.channels, row * slide.channels + channel
        weights = (others + (own - 1) * windows * TAPS).unless(own.compare("eq", 0), result)
        filters = _Filters(weights + corner * TAPS, limits + (own * windows + corner), slide.channels, rows, channels)
        code.subroutine(_gather, *doubts, *sums, *filters)


def _multiply(code: Code, of_source: Points, of_gradient: Points, sums: Points, *sizes: Register) -> None:
    rows, columns, depth, accumulate = sizes
    share = ceil_div(depth * of_gradient.pitch, rows)
    for point in code.loop(0, MATRICES):
        for first, height in tiles.strips(code, 0, rows):
            a, b, c = of_source.at(point) + first, of_gradient.at(point), sums.at(point, first)
            strip = Strip(height, columns, depth, a, 1, b, code.panel, c, sums.pitch, accumulate)
            strip = strip._replace(a_step=of_source.pitch, b_step=of_gradient.pitch)
            tiles.multiply(
                code, tiles.fetching(code, strip, b + (of_gradient.distance + first * share), height * share)
            )


class _Filters(NamedTuple):
    """A task's part of the result, and for each of its windows the magnitude below which a tap is in doubt."""

    start: Pointer
    limits: Pointer
    pitch: Register  # in windows
    rows: Register
    channels: Register


def _gather(code: Code, allowance: Pointer, *arguments: Any) -> None:
    """From the points' sums to the taps of some filters, a few channels at a time."""
    sums, filters, lanes = Points(*arguments[:3]), _Filters(*arguments[3:]), code.lanes
    pitch, length = _MOST_CHANNELS + lanes, round_up(SQUARE * TAPS, lanes)
    taps, turned = code.on_stack(SQUARE * TAPS * pitch), code.on_stack(_MOST_CHANNELS * length)
    for first, count in code.parts(0, filters.channels, SQUARE):
        for channel in code.loop(0, count):
            peaks = [Variable(code.filled(0.0).reinterpret()) for _ in range(2)]  # as bits, where NaN is the largest
            for row in code.loop(0, filters.rows, lanes, peaks):
                terms = [(sums.at(point, first + channel) + row).load(lanes) for point in range(POINTS**2)]
                results = list(spreading.times_on_both_axes(spreading.WEIGHING.T, terms))
                for peak, values in zip(peaks, (terms, results)):
                    peak.value = reduce(_larger_bits, (abs(value).reinterpret() for value in values), peak.value)
                found, limit = Magnitudes(code), sums.at(PEAKS, first + channel) + row
                for tap, value in enumerate(results):
                    found.add(value)
                    (taps + (channel * (TAPS * pitch) + row) + tap * pitch).store(value)
                limit.store(found.limit(TAPS, limit.load(lanes)))
            term, result = (peak.value.fold(_larger_bits).reinterpret() for peak in peaks)
            with code.when(~((result >= term * SMALL) & (result < math.inf)), is_rare=True):
                Doubts(allowance).give_up()
        spreading.transpose(code, turned, taps, Matrices(1, count * TAPS, filters.rows, 0, pitch, 0, length))
        for row in code.loop(0, filters.rows):
            corner = row * filters.pitch + first
            weights = filters.start + corner * TAPS
            code.copy(weights.address, (turned + row * length).address, count * (TAPS * code.itemsize))
            for channel in code.loop(0, count):
                (filters.limits + (corner + channel)).store(sums.at(PEAKS, first + channel)[row])


def _mend(code: Code, allowance: Pointer, sizes: Pointer, *tensors: Pointer) -> None:
    """Replace each tap that is in doubt by its plain sum."""
    slide, doubts, (source, gradient, result, limits) = sizes.read(Slide), Doubts(allowance), tensors
    for window in code.loop(0, doubts.are_few().select(slide.rows * slide.channels, 0)):
        taps, limit = result + window * TAPS, limits[window]
        with code.when(code.any(abs(taps.load(TAPS - 1)) < limit) | (abs(taps[TAPS - 1]) < limit), is_rare=True):
            planes = source + window % slide.channels * slide.height * slide.width
            gradients = gradient + window // slide.channels * slide.result_height * slide.result_width
            for tap in code.loop(0, TAPS):
                with code.when(abs(taps[tap]) < limit), code.when(doubts.spend()):
                    (taps + tap).store(doubting.tap(code, slide, planes, gradients, tap))


def _larger_bits(first: Register, second: Register) -> Register:
    return first.intrinsic("smax", second)
