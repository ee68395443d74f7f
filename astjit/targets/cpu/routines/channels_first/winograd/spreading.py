"""From planes to *points*: each tile of an image becomes 36 rows of channels, one for each of 36 matrix products.

A last row has its *peak*, the largest magnitude in each channel.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from astjit.targets.cpu.llvm.lanes import transposed
from astjit.targets.cpu.llvm.registers import Index, Register
from astjit.targets.cpu.routines.channels_first.windows import Slide
from astjit.targets.cpu.routines.code import Code, Pointer, larger, round_up
from astjit.targets.cpu.routines.transposing import SQUARE
from astjit.targets.cpu.routines.winograd.runs import Grid, Run
from astjit.targets.cpu.routines.winograd.schemes import SCHEMES, weighing

SCHEME = SCHEMES["4x4"]
SIDE, POINTS = SCHEME.results, SCHEME.points  # along one axis
GATHERING = np.array(SCHEME.gather(*np.eye(POINTS)))  # from points to results
WEIGHING = weighing(SCHEME)  # from taps to points
PEAKS, MATRICES = POINTS**2, POINTS**2 + 1  # the matrix of the peaks follows those of the points
WINDOW, TAPS = 3, 9
RUN_TILES = 8

Transform = Callable[..., list[Register]]


def times(matrix: np.ndarray, *vectors: Register) -> list[Register]:
    """A matrix of constants times a column of vectors."""
    results = []
    for row in matrix.tolist():
        terms = [(factor, vector) for factor, vector in zip(row, vectors) if factor]
        (factor, first), *others = sorted(terms, key=lambda term: term[0] != 1)
        results.append(first * factor)
        for factor, vector in others:
            results[-1] = vector.intrinsic("fmuladd", factor, results[-1])
    return results


def times_on_both_axes(matrix: np.ndarray, square: Sequence[Register]) -> Iterator[Register]:
    """The matrix applied to each axis of a square of vectors. Both squares are in row-major order."""
    side = matrix.shape[1]
    columns = [times(matrix, *square[column::side]) for column in range(side)]
    return (value for row in zip(*columns) for value in times(matrix, *row))


class Points(NamedTuple):
    """Scratch memory with a matrix for each point, which has a row of channels for each tile."""

    start: Pointer
    pitch: Any  # from row to row
    distance: Any  # from matrix to matrix

    def at(self, point: Index, row: Index = 0) -> Pointer:
        return self.start + (self.distance * point + self.pitch * row)


class Tiling(Grid):
    """The tiles of a convolution's result, and how to spread what belongs to them."""

    def __init__(self, code: Code, slide: Slide) -> None:
        super().__init__(code, SIDE, slide.images, slide.result_height, slide.result_width)
        self.slide = slide

    def spread_source(self, points: Points, run: Run, source: Pointer, first: Index, channels: Index) -> None:
        """Spread what a run's windows read of some channels."""
        slide = self.slide
        planes = source + (run.image * slide.channels + first) * (slide.height * slide.width)
        crop = _Crop(channels, slide.height, slide.width, run.y + slide.top, run.x + slide.left, run.tiles)
        self.code.subroutine(_spread_source, points.at(0, run.first), points.pitch, points.distance, planes, *crop)

    def spread_gradient(self, points: Points, run: Run, gradient: Pointer, first: Index, channels: Index) -> None:
        """Take the gradient of a run's results back to that of its products."""
        slide = self.slide
        planes = gradient + (run.image * slide.rows + first) * (slide.result_height * slide.result_width)
        crop = _Crop(channels, slide.result_height, slide.result_width, run.y, run.x, run.tiles)
        self.code.subroutine(_spread_gradient, points.at(0, run.first), points.pitch, points.distance, planes, *crop)


class _Crop(NamedTuple):
    channels: Any
    height: Any
    width: Any
    top: Any
    left: Any
    tiles: Any


def _spread_source(code: Code, *arguments: Any) -> None:
    _spread(code, SCHEME.inputs, SCHEME.spread, *arguments)


def _spread_gradient(code: Code, *arguments: Any) -> None:
    _spread(code, SIDE, partial(times, GATHERING.T), *arguments)


def _spread(code: Code, side: int, transform: Transform, *arguments: Any) -> None:
    """For one vector of channels at a time: stage the lines with their padding, and transform them down and across."""
    points, planes, crop, lanes = Points(*arguments[:3]), arguments[3], _Crop(*arguments[4:]), code.lanes
    line = (RUN_TILES * SIDE + side - SIDE + SQUARE) * lanes
    staged, between, peaks = (code.on_stack(lines * line) for lines in (side, POINTS, 1))
    columns = crop.tiles * SIDE + (side - SIDE)
    top, bottom = code.inside(crop.top, side, crop.height)
    left, right = code.inside(crop.left, columns, crop.width)
    for y in code.loop(0, side):
        stop = (y - top).compare("ult", bottom - top).select(right, left)
        for first, last in (0, left), (stop, columns):
            for x in code.loop(first, last):
                (staged + (y * line + x * lanes)).store(code.filled(0.0))

    plane, corner = crop.height * crop.width, planes + ((crop.top + top) * crop.width + crop.left + left)
    for channel, channels in code.parts(0, crop.channels, lanes):
        matrices = Matrices(bottom - top, channels, right - left, crop.width, plane, line, lanes)
        transpose(code, staged + (top * line + left * lanes), corner + channel * plane, matrices)
        for at in code.loop(0, columns * lanes, lanes):
            column = [(staged + at + y * line).load(lanes) for y in range(side)]
            (peaks + at).store(reduce(larger, map(abs, column)))
            for point, value in enumerate(transform(*column)):
                (between + at + point * line).store(value)
        for tile in code.loop(0, crop.tiles):
            row = peaks + tile * (SIDE * lanes)
            (points.at(PEAKS, tile) + channel).store(
                reduce(larger, ((row + x * lanes).load(lanes) for x in range(side)))
            )
        for y in code.loop(0, POINTS):
            for tile in code.loop(0, crop.tiles):
                row, address = between + (y * line + tile * (SIDE * lanes)), points.at(y * POINTS, tile) + channel
                for value in transform(*((row + x * lanes).load(lanes) for x in range(side))):
                    address.store(value)
                    address += points.distance


class Matrices(NamedTuple):
    """Some matrices to transpose, and how far apart they and their rows lie, in the source and in the copy."""

    count: Any
    rows: Any
    columns: Any
    distance: Any
    pitch: Any
    copy_distance: Any
    copy_pitch: Any


def transpose(code: Code, copy: Pointer, source: Pointer, matrices: Matrices) -> None:
    """A copy's rows repeat their last element to fill whole vectors, and rows of zeros fill its last `SQUARE`."""
    code.subroutine(_transpose, copy, source, *matrices)


def _transpose(code: Code, copy: Pointer, source: Pointer, *fields: Register) -> None:
    matrices, side = Matrices(*fields), min(code.lanes, SQUARE)
    for row in code.loop(0, round_up(matrices.rows, code.lanes), side):
        starts = [source + code.min(row + lane, matrices.rows - 1) * matrices.pitch for lane in range(side)]
        for number in code.loop(0, matrices.count):
            for column in code.loop(0, matrices.columns, side):
                mask, offset = code.within(column, matrices.columns, side), number * matrices.distance + column
                address = copy + (number * matrices.copy_distance + column * matrices.copy_pitch + row)
                for values in transposed([(start + offset).load_where(mask) for start in starts]):
                    address.store(values)
                    address += matrices.copy_pitch
