"""The routine that slides a window over images: convolutions, pooling, and their gradients with respect to the source.

A convolution is a matrix product whose depth runs over channels and taps: the weights are A, read where they lie, and
B is the staged source through a table of offsets. A window within one channel is a stencil instead.
"""

from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from astjit.backends.native import jit, target
from astjit.backends.native.assembly import Register
from astjit.backends.native.library import stencils, tiles
from astjit.backends.native.library.code import Code, Pointer, ceil_div, round_up
from astjit.backends.native.library.epilogue import Finisher, Patch
from astjit.backends.native.library.tiles import STRIP_ROWS, Strip
from astjit.backends.native.library.windows import Across, Blocks, Limits, Slide

DENSE = "dense"
_DEPTH = 144  # so that the weights, the table and the stage of one call fit the first-level cache
_STENCIL_BYTES = 12 << 10
_STAGE_BYTES = 160 << 10
_SOURCES = {"route": 2}
_WEIGHTED = (DENSE, "weighted")


@cache
def load(cpu: target.Target, dtype: str, kind: str, across: Across, unrolled_taps: int | None) -> jit.MachineCode:
    """`kind` is DENSE or a stencil. A stencil's channels are the rows of a single group."""
    code = Code(dtype)
    with code.routine() as (context, buffers, sizes):
        _Sliding(code, kind, across, unrolled_taps, context, buffers, sizes).emit()
    return code.compile()


class _Task(NamedTuple):
    image: Register
    group: Register
    line: Register
    lines: Register
    column: Register
    table: Pointer
    staged: list[Pointer]
    sums: Pointer
    merged: Pointer


class _Sliding:
    def __init__(
        self,
        code: Code,
        kind: str,
        across: Across,
        unrolled_taps: int | None,
        context: Pointer,
        buffers: Pointer,
        sizes: Pointer,
    ) -> None:
        self.code = code
        self.kind = kind
        self.across = across
        self.unrolled_taps = unrolled_taps
        self.slide = slide = Slide(*(sizes[index] for index in range(len(Slide._fields))))
        self.sources = [buffers.follow(index, code.dtype) for index in range(_SOURCES.get(kind, 1))]
        self.weights = buffers.follow(1, code.dtype) if kind in _WEIGHTED else None
        self.finish = Finisher(
            code, context[0], buffers + (len(self.sources) + (kind in _WEIGHTED)), sizes + len(slide)
        )
        self.depth_channels = slide.channels if kind == DENSE else code.constant(1)
        self.phase_starts, self.taps = context.follow(1, "int64"), context.follow(2, "int64")
        room = _STAGE_BYTES // code.max(slide.channels, 1) if kind == DENSE else _STENCIL_BYTES
        self.blocks = Blocks(code, slide, across, Limits(room))
        self.pitch = round_up(self.blocks.lines * self.blocks.pitch, stencils.OVERRUN * code.lanes) + code.lanes

    def emit(self) -> None:
        code, slide, blocks = self.code, self.slide, self.blocks
        grid, block_rows, workers = blocks.share_out(slide.tap_count * code.max(self.depth_channels, 4))
        staged_channels = slide.channels if self.kind == DENSE else STRIP_ROWS
        staged_size = blocks.channel * staged_channels + stencils.OVERRUN * code.lanes
        table_size = self.depth_channels * slide.tap_count * (16 // code.itemsize)
        sums_size = self.pitch * (STRIP_ROWS * self.across.result_phases)
        scratch = [table_size, sums_size, sums_size, *(staged_size for _ in self.sources)]
        for indices, (table, sums, merged, *staged) in code.tasks(grid, workers, *scratch):
            row_block, image, group, line_block, column_block = indices
            line = line_block * blocks.lines
            lines = code.min(blocks.lines, blocks.height - line)
            task = _Task(
                image, group, line, lines, column_block * blocks.columns, table.to("int64"), staged, sums, merged
            )
            first_row = row_block * block_rows
            self._fill_table(task.table)
            if self.kind == DENSE:
                self._stage(task, group * slide.channels, slide.channels)
            last_row = code.min(first_row + block_rows, slide.rows)
            for row, rows in self._strips(first_row, last_row):
                if self.kind != DENSE:
                    self._stage(task, row, rows)
                for phase_y in code.range(0, slide.result_phases_y):
                    for phase_x in code.range(0, self.across.result_phases):
                        self._compute(task, row, rows, phase_y, phase_x)
                    self._finish(task, row, rows, phase_y)

    def _strips(self, first: Register, last: Register) -> Iterator[tuple[Register, Register]]:
        code = self.code
        if self.kind == DENSE:
            return tiles.strips(code, first, last)
        fitting = _STENCIL_BYTES // code.itemsize // self.blocks.channel
        return code.parts(first, last, code.max(1, code.min(fitting, STRIP_ROWS)))

    def _fill_table(self, table: Pointer) -> None:
        """For each result phase, channel and tap: an offset into a row of the weights and one into the stage."""
        code, blocks = self.code, self.blocks
        for phase in code.range(0, self.slide.result_phases_y * self.across.result_phases):
            start, stop = self.phase_starts[phase], self.phase_starts[phase + 1]
            for position in code.range(start, stop):
                index, offset = blocks.tap(self.taps, position)
                for channel in code.range(0, self.depth_channels):
                    entry = table + (start * self.depth_channels + channel * (stop - start) + position - start) * 2
                    entry.store(channel * self.slide.weight_channel + index)
                    (entry + 1).store(channel * blocks.channel + offset)

    def _stage(self, task: _Task, channel: Register, channels: Register) -> None:
        slide = self.slide
        start = (task.image * slide.groups * slide.channels + channel) * (slide.height * slide.width)
        fill = stencils.padding(self.code, self.kind)
        for staged, source in zip(task.staged, self.sources):
            self.blocks.stage(staged, source + start, channels, task.line, task.lines, task.column, fill)

    def _compute(self, task: _Task, row: Register, rows: Register, phase_y: Register, phase_x: Register) -> None:
        code, slide, blocks = self.code, self.slide, self.blocks
        phase = phase_y * self.across.result_phases + phase_x
        start, stop = (self.phase_starts[phase + side] * self.depth_channels for side in (0, 1))
        table = task.table + start * 2
        length = (task.lines - 1) * blocks.pitch + blocks.columns
        sums = task.sums + phase_x * self.pitch * STRIP_ROWS
        if self.kind == DENSE:
            assert self.weights is not None
            a = self.weights + (task.group * slide.rows * slide.channels * slide.tap_count + row * slide.weight_row)
            panel = tiles.panel_width(code)
            length = round_up(length, code.lanes)
            step = code.even_part(stop - start, _DEPTH)
            for k in code.range(0, code.max(stop - start, 1), step):
                depth = code.min(step, stop - start - k)
                strip = Strip(rows, length, depth, a, slide.weight_row, task.staged[0], panel, sums, self.pitch)
                strip = tiles.fetching(code, strip, a + rows * (slide.weight_row + k), rows * depth)
                tiles.multiply(code, strip._replace(accumulate=code.min(k, 1), table=table + k * 2))
            return
        for index in code.range(0, rows):
            weights = None if self.weights is None else self.weights + (row + index) * slide.tap_count
            planes = [staged + index * blocks.channel for staged in task.staged]
            stencil = stencils.Stencil(code, planes, weights, table, self.unrolled_taps or stop - start)
            stencil.emit(self.kind, sums + index * self.pitch, length)

    def _finish(self, task: _Task, row: Register, rows: Register, phase_y: Register) -> None:
        code, slide, blocks = self.code, self.slide, self.blocks
        across, down = self.across.result_phases, slide.result_phases_y
        values = task.sums
        if across > 1:
            blocks.interleave(task.merged, task.sums, self.pitch * STRIP_ROWS, rows * self.pitch)
            values = task.merged
        line, column = task.line * down + phase_y, task.column * across
        columns = code.min(blocks.columns * across, slide.result_width - column)
        lines = code.min(task.lines, ceil_div(slide.result_height - line, down))
        patch = Patch(values, self.pitch * across, task.image, task.group, row, rows, column, columns)
        self.finish(patch._replace(line_pitch=blocks.pitch * across, line=line, lines=lines, line_step=down))
