"""3 x 3 convolution by Winograd's F(2 x 2, 3 x 3): 16 multiplications for four results, in place of 36.

Its only coefficients are 1 and 1/2, and a result depends on no input outside its window, so it rounds much as the
direct sum does, and a window of zeros gives exactly zero. But it subtracts. That leaves rounding errors of either sign
where the weights alone make a result zero or positive, so it is only for weights that `suits` has seen. And it would
turn an infinity into NaN: when a result is not finite, the direct routine computes the convolution again.
"""

import numpy as np

from astjit.targets.cpu.llvm.registers import Register, Variable
from astjit.targets.cpu.routines import tiles
from astjit.targets.cpu.routines.code import Code, Pointer, ceil_div, compiled, round_up
from astjit.targets.cpu.routines.epilogue import Finisher, Patch
from astjit.targets.cpu.routines.tiles import Strip
from astjit.targets.cpu.routines.windows import Blocks, Slide

_POINTS = 16
_BLOCK_TILES = 128
_ROWS = 64  # that use each plane of the source while it is in the second-level cache
_SUM_ROWS = _ROWS + 1  # keeps the planes of sums out of each other's cache sets
_ONE_AXIS = np.array([[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]])


def weight_transform(dtype: str, backward: bool) -> np.ndarray:
    """The 16 x 9 matrix that takes a window's weights to their factors."""
    matrix = _ONE_AXIS[:, ::-1] if backward else _ONE_AXIS
    return np.kron(matrix, matrix).astype(dtype)


def suits(filters: np.ndarray) -> bool:
    """Whether each filter has both signs, and no weight that is zero or vanishes beside the largest of its window.

    The axes are group, filter, channel and tap.
    """
    sizes = np.abs(np.moveaxis(filters, -1, 0), order="C")  # NumPy is slow to reduce a short last axis
    is_dense = (sizes.min(0) > sizes.max(0) * (np.finfo(filters.dtype).eps / 2)).all()
    return bool(is_dense and (filters.min((2, 3)) < 0).all() and (filters.max((2, 3)) > 0).all())


def is_faster(images: int, channels: int, rows: int, height: int, width: int) -> bool:
    """Whether this beats the direct routine, by a model of the cycles spent on each window of weights."""
    if min(channels, rows) < 16:
        return False
    direct = images * round_up(height * (width + 1), 8) * 9 / 16
    products = images * round_up(ceil_div(height, 2) * ceil_div(width, 2), 8)
    return products * (1 + 8 / channels + 8 / rows) + 8 < direct


@compiled
def routine(code: Code, context: Pointer, buffers: Pointer, sizes: Pointer) -> None:
    """It takes what the direct routine does, with the factors as a first buffer and that routine last in context."""
    slide = sizes.read(Slide)
    finish = Finisher(code, context[0], buffers + 3, sizes + len(slide))
    factors, all_finite = buffers.follow(0, code.dtype), code.variable(1)
    with code.when(factors[0].compare("ord", 0.0)):  # a NaN marks a weight that does not suit
        _emit(code, slide, factors, buffers.follow(1, code.dtype), finish, all_finite)
        code.return_if(all_finite.load() > 0)
    code.return_if(code.invoke(context[3], context, buffers + 1, sizes).compare("ne", 0), 1)


def _emit(code: Code, slide: Slide, factors: Pointer, source: Pointer, finish: Finisher, all_finite: Pointer) -> None:
    tiled = slide._replace(result_height=ceil_div(slide.result_height, 2), result_width=ceil_div(slide.result_width, 2))
    tiled = tiled._replace(halo_y=1, halo_x=1, stride_y=2, stride_x=2, phases_y=2, phases_x=2, result_phases_x=1)
    blocks = Blocks(code, tiled, 0, _BLOCK_TILES, _BLOCK_TILES)
    grid, block_rows, workers = blocks.share_out(slide.channels * _POINTS)
    pitch = round_up(blocks.lines * blocks.columns, code.lanes) + code.lanes
    # The extra vectors keep the sixteen planes out of each other's cache sets.
    point_pitch = slide.channels * pitch + 2 * code.lanes
    scratch = blocks.channel + code.lanes, point_pitch * _POINTS, pitch * (_SUM_ROWS * _POINTS), pitch * (_ROWS * 4)
    for indices, (staged, points, sums, results) in code.tasks(grid, workers, *scratch):
        row_block, image, group, line_block, column_block = indices
        line, column = line_block * blocks.lines, column_block * blocks.columns
        lines = code.min(blocks.lines, blocks.height - line)
        count = lines * blocks.columns
        for channel in code.loop(0, slide.channels):
            start = ((image * slide.groups + group) * slide.channels + channel) * (slide.height * slide.width)
            blocks.stage(staged, source + start, 1, line, lines, column)
            _transform_source(blocks, staged, lines, points + channel * pitch, point_pitch)

        windows = slide.rows * slide.channels
        a_row, a_step = slide.weight_row // 9, slide.weight_channel // 9
        first_row = row_block * block_rows
        for row, rows in code.parts(first_row, code.min(first_row + block_rows, slide.rows), _ROWS):
            for point in code.loop(0, _POINTS):
                b = points + point * point_pitch
                for start, height in tiles.strips(code, 0, rows):
                    a = factors + ((point * slide.groups + group) * windows + (row + start) * a_row)
                    c = sums + (point * _SUM_ROWS + start) * pitch
                    strip = Strip(height, count, slide.channels, a, a_row, b, code.panel, c, pitch)
                    strip = strip._replace(a_step=a_step, b_step=pitch)
                    following = (start + height < rows).select(height * a_row, slide.groups * windows - start * a_row)
                    tiles.multiply(code, tiles.fetching(code, strip, a + following, height * slide.channels))
            with code.when(_transform_sums(code, sums, pitch, rows, count, results)):
                all_finite.store(0)
            for phase in code.loop(0, 2):
                first, left = line * 2 + phase, column * 2
                columns = code.min(blocks.columns * 2, slide.result_width - left)
                patch = Patch(results + phase * pitch * 2, pitch * 4, image, group, row, rows, left, columns)
                height = code.min(lines, ceil_div(slide.result_height - first, 2))
                finish(patch._replace(line_pitch=blocks.columns * 2, line=first, lines=height, line_step=2))


def _transform_source(blocks: Blocks, staged: Pointer, lines: Register, points: Pointer, point_pitch: Register) -> None:
    """From one staged channel to its sixteen planes, in which the tiles of all lines follow one another."""
    code = blocks.code

    def combine(a: Register, b: Register, c: Register, d: Register) -> list[Register]:
        return [a - c, b + c, c - b, b - d]

    for line in code.loop(0, lines):
        for column in code.loop(0, blocks.columns, code.lanes):
            corner = staged + (line * blocks.pitch + column)
            starts = [corner + blocks.plane * (y % 2 * 2) + blocks.pitch * (y // 2) for y in range(4)]
            square = [[(row + blocks.plane * (x % 2) + x // 2).load(code.lanes) for x in range(4)] for row in starts]
            across = [combine(*values) for values in square]
            address = points + (line * blocks.columns + column)
            for values in zip(*(combine(*values) for values in zip(*across))):
                for value in values:
                    address.store(value)
                    address += point_pitch


def _transform_sums(
    code: Code, sums: Pointer, pitch: Register, rows: Register, count: Register, results: Pointer
) -> Register:
    """From sixteen planes to the even and the odd lines of each row. Tells whether any result is not finite."""

    def combine(a: Register, b: Register, c: Register, d: Register) -> list[Register]:
        return [a + b + c, b - c - d]

    zero_if_finite = Variable(code.filled(0.0))
    for position in code.loop(0, count, code.lanes, carried=[zero_if_finite]):
        total = Variable(code.filled(0.0))
        for row in code.loop(0, rows, carried=[total]):
            corner = sums + (row * pitch + position)
            values = [(corner + pitch * (point * _SUM_ROWS)).load(code.lanes) for point in range(_POINTS)]
            across = [combine(*values[start : start + 4]) for start in range(0, _POINTS, 4)]
            for phase, (even, odd) in enumerate(zip(*(combine(*values) for values in zip(*across)))):
                (results + ((row * 2 + phase) * pitch + position) * 2).store(even.interleave(odd))
                total.value += even + odd
        zero_if_finite.value += code.within(position, count).select(total.value * 0.0, 0.0)
    return zero_if_finite.value.fold().compare("ne", 0.0)
