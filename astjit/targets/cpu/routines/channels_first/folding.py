"""Copies the windows of images into a matrix, or adds such a matrix back into images.

The matrix has a row for each position of each image, and a column for each channel and tap. If `is_transposed` it lies
the other way round, so that what is contiguous in it runs along a line of positions instead of a line of taps.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from astjit.targets.cpu.llvm.registers import Register
from astjit.targets.cpu.routines.code import Code, Pointer, ceil_div, compiled

NARROW_VECTOR = 4
_TASK_CHANNELS = 32
_ELEMENT_COST = 16  # in multiply-adds of a matrix product


class Axis(NamedTuple):
    """The routine's sizes are the images, the channels, and one of these for the lines and for the columns."""

    size: Any
    positions: Any
    taps: Any
    stride: Any
    dilation: Any
    padding: Any


@compiled
def routine(
    code: Code, context: Pointer, buffers: Pointer, sizes: Pointer, is_folding: bool, is_transposed: bool
) -> None:
    images, channels = sizes[0], sizes[1]
    y, x = ((sizes + 2 + axis * len(Axis._fields)).read(Axis) for axis in (0, 1))
    planes, matrix = (buffers.follow(index, code.dtype) for index in ((1, 0) if is_folding else (0, 1)))
    rows, columns, area = images * y.positions * x.positions, channels * y.taps * x.taps, y.size * x.size
    code.return_if((images * channels).compare("eq", 0))
    workers = code.thread_count(rows * columns * _ELEMENT_COST)
    row_step, column_step = (1, rows) if is_transposed else (columns, 1)
    # A line of the image is copied in runs: one for each tap along the positions, or for each position along the taps.
    by_tap, by_position = (x.taps, x.dilation, column_step), (x.positions, x.stride, row_step)
    (runs, run_step, run_pitch), (length, step, _) = (by_tap, by_position) if is_transposed else (by_position, by_tap)

    for (image, block), _ in code.tasks([images, ceil_div(channels, _TASK_CHANNELS)], workers):
        first = block * _TASK_CHANNELS
        last = code.min(first + _TASK_CHANNELS, channels)
        if is_folding:
            code.clear((planes + (image * channels + first) * area).address, (last - first) * area * code.itemsize)
        for run in code.loop(0, runs):
            left = run * run_step - x.padding
            start, stop = (code.min(ceil_div(code.max(edge - left, 0), step), length) for edge in (0, x.size))
            for channel in code.loop(first, last):
                for position in code.loop(0, y.positions):
                    for tap in code.loop(0, y.taps):
                        line = position * y.stride + tap * y.dilation - y.padding
                        elements = planes + (((image * channels + channel) * y.size + line) * x.size + left)
                        row, column = (image * y.positions + position) * x.positions, (channel * y.taps + tap) * x.taps
                        cells = matrix + (row * row_step + column * column_step + run * run_pitch)
                        inside = start, line.compare("ult", y.size).select(stop, start)
                        _move(code, elements, step, cells, *inside, None if is_folding else length)


def _move(
    code: Code, elements: Pointer, step: Register, cells: Pointer, start: Register, stop: Register, length: Any
) -> None:
    """Copy the part of a run that is inside the image and clear the rest, or without a `length` add that part back."""
    for at, lanes in _pieces(code, start, stop, step.compare("eq", 1)):
        element, cell = elements + (at * step if lanes == 1 else at), cells + at
        if length is None:
            element.store(element.load(lanes) + cell.load(lanes))
        else:
            cell.store(element.load(lanes))
    if length is not None:
        with code.when(stop - start < length):
            for first, last in (code.constant(0), start), (stop, length):
                for at, lanes in _pieces(code, first, last, code.constant(True, "bool")):
                    (cells + at).store(code.constant(0.0, code.dtype, lanes))


def _pieces(code: Code, start: Register, stop: Register, is_dense: Register) -> Iterator[tuple[Register, int]]:
    """Cover a range with ever narrower vectors, or if it is not dense with single elements."""
    for lanes in dict.fromkeys((code.lanes, min(code.lanes, NARROW_VECTOR), 1)):
        end = stop if lanes == 1 else is_dense.select((stop - start & -lanes) + start, start)
        for at in code.loop(start, end, lanes):
            yield at, lanes
        start = end
