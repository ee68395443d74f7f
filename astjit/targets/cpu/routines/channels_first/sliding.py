"""The routine that slides a window over images: convolutions, pooling, and their gradients with respect to the source.

A convolution is a matrix product whose depth runs over channels and taps: the weights are A, read where they lie, and
B is the staged source through a table of offsets. A window within one channel is a stencil instead.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

from astjit.targets.cpu.llvm.registers import Index, Register
from astjit.targets.cpu.routines import tiles
from astjit.targets.cpu.routines.channels_first import stencils
from astjit.targets.cpu.routines.channels_first.staging import Blocks
from astjit.targets.cpu.routines.channels_first.windows import Slide
from astjit.targets.cpu.routines.code import Code, Pointer, ceil_div, compiled, round_up
from astjit.targets.cpu.routines.epilogue import Finisher, Patch
from astjit.targets.cpu.routines.tiles import STRIP_ROWS, Strip

DENSE = "dense"
_DEPTH = 144  # so that the weights, the table and the stage of one call fit the first-level cache
_STENCIL_BYTES = 12 << 10
_STAGE_BYTES = 160 << 10
_TWO_OPERANDS = (DENSE, "weighted", "route")


@compiled
def routine(
    code: Code, context: Pointer, buffers: Pointer, sizes: Pointer, kind: str, unrolled_taps: int | None
) -> None:
    """Write the code that slides a window: a convolution if `kind` is DENSE, or else the stencil that it names."""
    slide = sizes.read(Slide)
    operands = [buffers.follow(index, code.dtype) for index in range(2 if kind in _TWO_OPERANDS else 1)]
    finish = Finisher(code, context[0], buffers + len(operands), sizes + len(slide))
    if kind == DENSE:
        sliding: _Sliding = _Dense(code, slide, finish, *operands)
    else:
        sliding = _Stencils(code, slide, finish, operands, kind, unrolled_taps)
    sliding.emit(context.follow(1, "int64"), context.follow(2, "int64"))


class _Task(NamedTuple):
    """A block of one image, and the scratch memory to compute it in."""

    image: Register
    group: Register
    line: Register
    lines: Register
    column: Register
    table: Pointer
    starts: Pointer
    sums: Pointer
    merged: Pointer
    staged: list[Pointer]


class _Phase(NamedTuple):
    """One phase of a strip's result, and the entries of the table that reach it."""

    number: Register
    table: Pointer
    length: Register
    sums: Pointer


class _Sliding(ABC):
    """Writes the tasks. A result sums over `depth` channels of the sources, of which `staged` are staged at once."""

    def __init__(
        self, blocks: Blocks, finish: Finisher, sources: list[Pointer], kind: str, depth: Index, staged: Index
    ) -> None:
        self.blocks = blocks
        self.code = blocks.code
        self.slide = blocks.slide
        self.finish = finish
        self.sources = sources
        self.kind = kind
        self.depth = depth
        self.staged = staged
        self.most_rows: Index = STRIP_ROWS
        self.line_pitch = blocks.pitch
        self.row_pitch = round_up(blocks.lines * blocks.pitch, stencils.OVERRUN * self.code.lanes) + self.code.lanes

    @abstractmethod
    def strips(self, task: _Task, first: Register, last: Register) -> Iterator[tuple[Register, Register]]:
        """The first row and the number of rows of each strip, with its source staged."""

    @abstractmethod
    def compute(self, task: _Task, row: Register, rows: Register, phase: _Phase) -> None:
        """Fill the phase's sums."""

    def emit(self, phase_starts: Pointer, taps: Pointer) -> None:
        code, slide, blocks, phases = self.code, self.slide, self.blocks, self.slide.result_phases_x
        grid, block_rows, workers = blocks.share_out(slide.tap_count * code.max(self.depth, 4))
        tiles.require_offsets(code, self.depth * slide.weight_channel, self.staged * blocks.channel)
        table_size = self.depth * slide.tap_count * code.word
        sums_size = self.row_pitch * self.most_rows * phases
        staged_sizes = [blocks.channel * self.staged + stencils.OVERRUN * code.lanes] * len(self.sources)
        sizes = table_size, self.row_pitch, sums_size, (phases > 1).select(sums_size, 0), *staged_sizes
        for indices, scratch in code.tasks(grid, workers, *sizes):
            row_block, image, group, line_block, column_block = indices
            table, starts, sums, merged, *staged = scratch
            line, column, first_row = line_block * blocks.lines, column_block * blocks.columns, row_block * block_rows
            lines = code.min(blocks.lines, blocks.height - line)
            task = _Task(image, group, line, lines, column, table.to("int64"), starts.to("int64"), sums, merged, staged)
            with code.once():
                self._fill_table(task.table, phase_starts, taps)
            for row, rows in self.strips(task, first_row, code.min(first_row + block_rows, slide.rows)):
                for phase_y in code.loop(0, slide.result_phases_y):
                    for phase_x in code.loop(0, phases):
                        number = phase_y * phases + phase_x
                        start, stop = (phase_starts[number + side] * self.depth for side in (0, 1))
                        phase_sums = sums + phase_x * self.row_pitch * self.most_rows
                        self.compute(task, row, rows, _Phase(number, task.table + start, stop - start, phase_sums))
                    self.finish(self._patch(task, row, rows, phase_y))

    def stage(self, task: _Task, channel: Register, channels: Register) -> None:
        slide = self.slide
        start = (task.image * slide.groups * slide.channels + channel) * (slide.height * slide.width)
        bits = stencils.padding_bits(self.code, self.kind)
        for staged, source in zip(task.staged, self.sources):
            self.blocks.stage(staged, source + start, channels, task.line, task.lines, task.column, bits)

    def length(self, task: _Task) -> Register:
        return (task.lines - 1) * self.line_pitch + self.blocks.columns

    def _fill_table(self, table: Pointer, phase_starts: Pointer, taps: Pointer) -> None:
        """For each result phase, channel and tap: an offset into a row of the weights and one into the stage."""
        code, blocks = self.code, self.blocks
        for phase in code.loop(0, self.slide.result_phases_y * self.slide.result_phases_x):
            start, stop = phase_starts[phase], phase_starts[phase + 1]
            for position in code.loop(start, stop):
                index, offset = blocks.tap(taps, position)
                for channel in code.loop(0, self.depth):
                    entry = tiles.entry(channel * self.slide.weight_channel + index, channel * blocks.channel + offset)
                    (table + (start * self.depth + channel * (stop - start) + position - start)).store(entry)

    def _patch(self, task: _Task, row: Register, rows: Register, phase_y: Register) -> Patch:
        code, slide, blocks = self.code, self.slide, self.blocks
        across, down = slide.result_phases_x, slide.result_phases_y
        blocks.interleave(task.merged, task.sums, self.row_pitch * self.most_rows, rows * self.row_pitch)
        values = task.sums.unless(across > 1, task.merged)
        line, column = task.line * down + phase_y, task.column * across
        columns = code.min(blocks.columns * across, slide.result_width - column)
        lines = code.min(task.lines, ceil_div(slide.result_height - line, down))
        patch = Patch(values, self.row_pitch * across, task.image, task.group, row, rows, column, columns)
        return patch._replace(line_pitch=self.line_pitch * across, line=line, lines=lines, line_step=down)


class _Dense(_Sliding):
    def __init__(self, code: Code, slide: Slide, finish: Finisher, source: Pointer, weights: Pointer) -> None:
        blocks = Blocks(code, slide, _STAGE_BYTES // code.max(slide.channels, 1))
        super().__init__(blocks, finish, [source], DENSE, slide.channels, slide.channels)
        self.weights = weights
        # A stage that outgrows the cache is taken a part at a time, by several strips.
        is_large = blocks.channel * slide.channels * code.itemsize > 2 * _STAGE_BYTES
        self.most_rows = is_large.select(8 * STRIP_ROWS, STRIP_ROWS)
        # Where whole vectors cover a line, they skip the gap that follows it.
        self.line_pitch = code.min(round_up(blocks.columns, code.lanes), blocks.pitch)

    def strips(self, task: _Task, first: Register, last: Register) -> Iterator[tuple[Register, Register]]:
        code = self.code
        for position in code.loop(0, self.length(task), code.lanes):
            gaps = position // self.line_pitch * (self.blocks.pitch - self.line_pitch)
            (task.starts + position // code.lanes).store(position + gaps)
        self.stage(task, task.group * self.slide.channels, self.slide.channels)
        return tiles.strips(code, first, last, self.most_rows)

    def compute(self, task: _Task, row: Register, rows: Register, phase: _Phase) -> None:
        code, slide = self.code, self.slide
        a = self.weights + (task.group * slide.rows * slide.channels * slide.tap_count + row * slide.weight_row)
        length = round_up(self.length(task), code.lanes)
        step = code.even_part(phase.length, _DEPTH)
        for k in code.loop(0, code.max(phase.length, 1), step):
            depth = code.min(step, phase.length - k)
            for first, height in tiles.strips(code, 0, rows):
                weights, c = a + first * slide.weight_row, phase.sums + first * self.row_pitch
                strip = Strip(height, length, depth, weights, slide.weight_row, task.staged[0], 0, c, self.row_pitch)
                strip = strip._replace(accumulate=k, table=phase.table + k, starts=task.starts)
                fetched = (k + depth >= phase.length).select(height, 0)
                fetches = self._result_fetches(task, row + first, fetched, phase.number)
                tiles.multiply(code, strip, tiles.listed(code, fetches))

    def _result_fetches(self, task: _Task, row: Register, rows: Register, phase: Register) -> list[tiles.Fetch]:
        """What to prefetch of the block's result: an equal share for each phase."""
        slide, across = self.slide, self.slide.result_phases_x
        plane, share = slide.result_height * slide.result_width, task.lines * self.blocks.columns
        offset = ((task.image * slide.groups + task.group) * slide.rows + row) * plane + phase * share
        offset += task.line * slide.result_phases_y * slide.result_width + task.column * across
        return self.finish.fetches(offset, rows, plane)


class _Stencils(_Sliding):
    def __init__(
        self, code: Code, slide: Slide, finish: Finisher, operands: list[Pointer], kind: str, unrolled_taps: int | None
    ) -> None:
        self.unrolled_taps = unrolled_taps
        self.weights = operands.pop() if kind == "weighted" else None
        blocks = Blocks(code, slide, _STENCIL_BYTES)
        super().__init__(blocks, finish, operands, kind, 1, STRIP_ROWS)

    def strips(self, task: _Task, first: Register, last: Register) -> Iterator[tuple[Register, Register]]:
        code = self.code
        fitting = _STENCIL_BYTES // code.itemsize // self.blocks.channel
        for row, rows in code.parts(first, last, code.max(1, code.min(fitting, STRIP_ROWS))):
            self.stage(task, row, rows)
            yield row, rows

    def compute(self, task: _Task, row: Register, rows: Register, phase: _Phase) -> None:
        for index in self.code.loop(0, rows):
            weights = None if self.weights is None else self.weights + (row + index) * self.slide.tap_count
            planes = [staged + index * self.blocks.channel for staged in task.staged]
            stencil = stencils.Stencil(self.code, planes, weights, phase.table, self.unrolled_taps or phase.length)
            stencil.emit(self.kind, phase.sums + index * self.row_pitch, self.length(task))
