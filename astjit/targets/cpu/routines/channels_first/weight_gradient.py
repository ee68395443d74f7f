"""The gradient of a convolution's weights: for each tap, the staged source times the result's gradient.

A task owns a part of the weights and passes over the whole batch, so threads never add to the same sums.
"""

from collections.abc import Iterator

from astjit.targets.cpu.llvm.registers import Index, Register
from astjit.targets.cpu.routines import tiles
from astjit.targets.cpu.routines.channels_first.staging import Blocks
from astjit.targets.cpu.routines.channels_first.windows import Slide
from astjit.targets.cpu.routines.code import Code, Pointer, ceil_div, compiled, round_up
from astjit.targets.cpu.routines.tiles import Strip
from astjit.targets.cpu.routines.transposing import pack_columns, panel_distance

_STAGE_BYTES = 160 << 10
_BLOCK_ROWS = 128
_BLOCK_TAPS = 576  # over all of a block's channels
_TAPS_AT_ONCE = 9


@compiled
def routine(code: Code, context: Pointer, buffers: Pointer, sizes: Pointer, is_depthwise: bool) -> None:
    slide = sizes.read(Slide)
    size = slide.groups * slide.rows * slide.channels * slide.tap_count
    code.return_if(size.compare("eq", 0))
    workers = code.thread_count(size * slide.images * slide.result_height * slide.result_width)
    emit = _emit_depthwise if is_depthwise else _emit_dense
    tensors = (buffers.follow(index, code.dtype) for index in range(3))
    emit(code, slide, context.follow(2, "int64"), workers, *tensors)


def _emit_dense(
    code: Code, slide: Slide, taps: Pointer, workers: Register, x: Pointer, dy: Pointer, result: Pointer
) -> None:
    """Write it as a product, whose rows are channels and taps, whose depth is positions, and columns filters."""
    most_channels = code.even_part(slide.channels, _BLOCK_TAPS // slide.tap_count)
    block_channels = code.even_part(ceil_div(slide.channels, workers), most_channels)
    block_rows = code.even_part(slide.rows, _BLOCK_ROWS, code.panel)
    blocks = Blocks(code, slide, _STAGE_BYTES // (most_channels + block_rows))  # it sets the order of the sums
    positions = round_up(blocks.lines * blocks.columns, 8)
    pitch = block_rows + code.lanes
    sums_size = block_channels * slide.tap_count * pitch
    grid = [slide.groups, ceil_div(slide.rows, block_rows), ceil_div(slide.channels, block_channels)]
    staged_size, word = block_channels * blocks.channel, code.word
    scratch = positions * word, block_channels * slide.tap_count * word, staged_size, positions * block_rows, sums_size
    for (group, row_block, channel_block), (table, starts, staged, panels, sums) in code.tasks(grid, workers, *scratch):
        table, starts = table.to("int64"), starts.to("int64")
        with code.once():
            _fill_table(code, blocks, table)
            _fill_starts(code, blocks, taps, block_channels, starts)
        first_row, first_channel = row_block * block_rows, channel_block * block_channels
        rows = code.min(block_rows, slide.rows - first_row)
        channels = code.min(block_channels, slide.channels - first_channel)
        code.clear(sums.address, sums_size * code.itemsize)
        for gradient, lines, columns in _staged_blocks(blocks, x, dy, staged, group, first_channel, channels):
            plane = slide.result_height * slide.result_width
            depth = lines * columns
            code.subroutine(pack_columns, panels, gradient + first_row * plane, plane, depth, rows)
            b_panel = panel_distance(code, depth)
            for first, height in tiles.strips(code, 0, channels * slide.tap_count):
                strip = Strip(height, rows, depth, staged, 0, panels, b_panel, sums + first * pitch, pitch)
                tiles.multiply(code, strip._replace(accumulate=1, table=table, a_starts=starts + first))
        for row in code.loop(0, rows):
            filter_number = group * slide.rows + first_row + row
            weights = result + (filter_number * slide.channels + first_channel) * slide.tap_count
            for index in code.loop(0, channels * slide.tap_count):
                (weights + index).store(sums[index * pitch + row])


def _emit_depthwise(
    code: Code, slide: Slide, taps: Pointer, workers: Register, x: Pointer, dy: Pointer, result: Pointer
) -> None:
    blocks = Blocks(code, slide, _STAGE_BYTES)
    sums_size = (slide.tap_count + _TAPS_AT_ONCE) * code.lanes
    for (group,), (staged, sums) in code.tasks([slide.groups], workers, blocks.channel, sums_size):
        code.clear(sums.address, sums_size * code.itemsize)
        for gradient, lines, columns in _staged_blocks(blocks, x, dy, staged, group, 0, 1):
            for first in code.loop(0, slide.tap_count, _TAPS_AT_ONCE):
                positions = [code.min(first + index, slide.tap_count - 1) for index in range(_TAPS_AT_ONCE)]
                planes = [staged + blocks.tap(taps, position)[1] for position in positions]
                totals = code.sums(len(planes))
                for line in code.loop(0, lines, carried=totals):
                    for column in code.loop(0, columns, code.lanes, carried=totals):
                        mask = code.within(column, columns)
                        factor = (gradient + (line * columns + column)).load_where(mask)
                        for total, plane in zip(totals, planes):
                            values = (plane + (line * blocks.pitch + column)).load_where(mask)
                            total.value = values.intrinsic("fmuladd", factor, total.value)
                for index, total in enumerate(totals):
                    address = sums + (first + index) * code.lanes
                    address.store(address.load(code.lanes) + total.value)
        for tap in code.loop(0, slide.tap_count):
            (result + (group * slide.tap_count + tap)).store((sums + tap * code.lanes).load(code.lanes).fold())


def _staged_blocks(
    blocks: Blocks, x: Pointer, dy: Pointer, staged: Pointer, group: Register, channel: Index, channels: Index
) -> Iterator[tuple[Pointer, Register, Register]]:
    """Stage each block of each image. Gives its gradient in the group's first row, its lines and its columns.

    A block is whole lines or a part of one, so its gradient is contiguous.
    """
    code, slide = blocks.code, blocks.slide
    for image in code.loop(0, slide.images):
        unit = image * slide.groups + group
        source = x + (unit * slide.channels + channel) * (slide.height * slide.width)
        for line, lines in code.parts(0, blocks.height, blocks.lines):
            for column, columns in code.parts(0, blocks.width, blocks.columns):
                blocks.stage(staged, source, channels, line, lines, column)
                yield dy + ((unit * slide.rows * blocks.height + line) * blocks.width + column), lines, columns


def _fill_table(code: Code, blocks: Blocks, table: Pointer) -> None:
    for line in code.loop(0, blocks.lines):
        for column in code.loop(0, blocks.columns):
            position = line * blocks.columns + column
            (table + position).store(tiles.entry(line * blocks.pitch + column, position * code.panel))


def _fill_starts(code: Code, blocks: Blocks, taps: Pointer, channels: Register, starts: Pointer) -> None:
    """For each weight of a filter, where its tap begins in the stage."""
    for position in code.loop(0, blocks.slide.tap_count):
        index, offset = blocks.tap(taps, position)
        for channel in code.loop(0, channels):
            (starts + channel * blocks.slide.tap_count + index).store(channel * blocks.channel + offset)
