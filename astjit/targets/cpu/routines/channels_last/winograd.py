"""3 x 3 convolution by one of `winograd.schemes`: a product of tiles by filters for each point.

A scheme subtracts, so each result has the rounding error of the largest in its tile, and an infinity would turn into
NaN. So every tile is looked at. If one is not finite, or has a pixel far smaller than the rest, as under a window of
zeros, then `direct` computes its lines again. For a weight that `filters` finds unsuited, it computes all of them.
"""

from typing import Any, NamedTuple

from astjit.targets.cpu.llvm.registers import Register, Variable, is_null
from astjit.targets.cpu.routines.channels_last import direct
from astjit.targets.cpu.routines.channels_last.finishing import Finisher, Patch
from astjit.targets.cpu.routines.channels_last.geometry import Geometry, share_out
from astjit.targets.cpu.routines.channels_last.panels import HEIGHT, Panels, Part, Pass, ahead_step, each_panel
from astjit.targets.cpu.routines.code import LINE_BYTES, Code, Pointer, ceil_div, compiled, round_up
from astjit.targets.cpu.routines.winograd.runs import Grid, Run
from astjit.targets.cpu.routines.winograd.schemes import DEAD, HEADER, SCHEMES, SMALL, Scheme

_HUGE = 2.0**64  # below this in the channels that are looked at, the others are taken not to overflow


class Tiling(NamedTuple):
    """The sizes before those of `direct`. The steps lead through the original weight."""

    block: Any  # the most tiles in a task
    group_step: Any
    filter_step: Any
    channel_step: Any
    tap_step: Any
    first_tap: Any


@compiled
def routine(code: Code, context: Pointer, buffers: Pointer, sizes: Pointer, name: str) -> None:
    """It takes what `direct` does, after the original weight. That routine and the points' factors end its context."""
    tiling, links = sizes.read(Tiling), context.read(direct.Links)
    geometry, panels, _, layouts = direct.read_sizes(sizes + len(tiling))
    code.return_if(geometry.pixels().compare("eq", 0))
    factors = buffers.follow(2, code.dtype) + HEADER
    weights, marks = Variable(factors.address), Variable(code.null)
    suits = factors[-HEADER] > 0
    with code.when(suits, weights, marks):
        finish = Finisher(code, links.finish, buffers + 3, layouts)
        blocks = _Blocks(code, SCHEMES[name], geometry, panels, links, finish)
        blocks.emit(tiling.block, buffers.follow(1, code.dtype), factors, context.follow(len(links) + 1, "int64"))
        code.return_if(blocks.has_marks.load().compare("eq", 0))
        marks.value = blocks.marks.address
        weights.value = _as_panels(code, buffers.follow(0, code.dtype), tiling, geometry, panels)
    own_context = code.variable(0, len(links))
    for slot, link in enumerate(links._replace(weights=weights.value, marks=marks.value)):
        (own_context + slot).store(link)
    status = code.invoke(context[len(links)], own_context, buffers + 1, sizes + len(tiling))
    code.call("void", "free", suits.select(weights.value, code.null))
    code.ret(status)


def _as_panels(code: Code, weight: Pointer, tiling: Tiling, geometry: Geometry, panels: Panels) -> Register:
    """The weight as `direct` takes it, in new memory. That is too seldom needed to be kept."""
    channels = geometry.channels // panels.groups
    memory = code.call("ptr", "calloc", panels.padded() * geometry.channels * 9, code.itemsize)
    code.return_if(is_null(memory), 1)
    for number in code.loop(0, panels.groups * panels.filters):
        group, own = number // panels.filters, number % panels.filters
        lane = own % panels.panel
        source = weight + (group * tiling.group_step + own * tiling.filter_step + tiling.first_tap)
        copy = Pointer(memory, code.dtype) + ((group * panels.padded() + own - lane) * channels * 9 + lane)
        steps = channels, tiling.channel_step, tiling.tap_step, panels.panel
        code.subroutine(_copy_filter, copy, source, *steps)
    return memory


def _copy_filter(code: Code, copy: Pointer, source: Pointer, channels: Register, *steps: Register) -> None:
    channel_step, tap_step, panel = steps
    for tap in code.loop(0, 9):
        for channel in code.loop(0, channels):
            (copy + (tap * channels + channel) * panel).store(source[channel * channel_step + tap * tap_step])


class _Cursor:
    """Fetches the source of the next run in the order of its memory, which is not that in which it will be read."""

    def __init__(self, corner: Pointer, geometry: Geometry) -> None:
        self._corner, self._geometry = corner, geometry
        self.state = [Variable(corner.address.code.constant(0)) for _ in range(2)]

    def fetch(self, lines: int, channels: int) -> None:
        (pixel, channel), geometry = self.state, self._geometry
        at = self._corner + (pixel.value + channel.value)
        for _ in range(lines):
            at.prefetch()
            at += geometry.line_step
        is_last = channel.value + channels >= geometry.channels
        pixel.value += is_last.select(geometry.pixel_step, 0)
        channel.value = is_last.select(0, channel.value + channels)


class _Blocks:
    """Writes the tasks. Each spreads a block of tiles, and then multiplies and gathers them, part by part."""

    def __init__(
        self, code: Code, scheme: Scheme, geometry: Geometry, panels: Panels, links: direct.Links, finish: Finisher
    ) -> None:
        self.code, self.scheme, self.geometry, self.panels = code, scheme, geometry, panels
        self.links, self.finish = links, finish
        self.points = scheme.points**2
        self.grid = Grid(code, scheme.results, geometry.images, geometry.result_height, geometry.result_width)
        self.channels = geometry.channels // panels.groups
        self.point_pitch = round_up(geometry.channels, code.lanes)
        self.tile_pitch, self.sums_pitch = (
            code.odd_lines(pitch * self.points) for pitch in (self.point_pitch, panels.part)
        )
        room = code.cpu.l1_bytes // 2 // code.itemsize
        self.spread_tiles = room // (code.line * scheme.points * scheme.results * scheme.stride)
        self.gathered_tiles = code.max(room // 2 // scheme.results**2 // panels.part, 1)
        self.marks, self.has_marks = Pointer(code.stack(direct.MARKS), "int8"), code.variable(0)
        code.clear(self.marks.address, direct.MARKS)

    def emit(self, most: Register, source: Pointer, factors: Pointer, which: Pointer) -> None:
        code, scheme, geometry, panels = self.code, self.scheme, self.geometry, self.panels
        total, parts = self.grid.count, panels.parts()
        workers = code.thread_count(total * self.points * geometry.channels * panels.filters)
        block, share = share_out(code, workers, 1, total, most, parts)
        columns = (self.spread_tiles - 1) * scheme.results * scheme.stride + scheme.inputs
        halfway = code.max(panels.part * scheme.results, columns * code.line) * scheme.points
        finished = self.gathered_tiles * scheme.results**2 * panels.part
        sizes = block * code.word, code.line, block * self.tile_pitch, (block + HEIGHT) * self.sums_pitch
        grid = ceil_div(parts, share), ceil_div(total, block)
        for (own, number), scratch in code.tasks(grid, workers, *sizes, halfway, finished):
            starts, zeros, points, sums, between, results = scratch
            starts, first = starts.to("int64"), number * block
            with code.once():
                code.clear(zeros.address, LINE_BYTES)
                for index in code.loop(0, block):
                    (starts + index).store(index * self.tile_pitch)
            count = code.min(block, total - first)
            for run in self.grid.runs(first, count, self.spread_tiles):
                self._spread(run, source, zeros, between, points + run.first * self.tile_pitch)
            for index in code.loop(own * share, code.min((own + 1) * share, parts)):
                part = Part.numbered(code, panels, index)
                pitch = round_up(part.columns, code.lanes)
                self._multiply(points, starts, count, factors, which, part, sums, pitch)
                for run in self.grid.runs(first, count, self.gathered_tiles):
                    self._gather(run, sums + run.first * self.sums_pitch, pitch, between, results, part)

    def _spread(self, run: Run, source: Pointer, zeros: Pointer, between: Pointer, points: Pointer) -> None:
        """From the source to the points: down each column once, though tiles share some, and then across."""
        code, scheme, geometry, line = self.code, self.scheme, self.geometry, self.code.line
        advance, column_pitch = scheme.results * scheme.stride, scheme.points * line
        top, left = run.y * scheme.stride - geometry.top, run.x * scheme.stride - geometry.left
        columns = (run.tiles - 1) * advance + scheme.inputs
        start, stop = code.inside(left, columns, geometry.width)
        for first, last in (0, start), (stop, columns):
            with code.when(last > first):
                code.clear((between + first * column_pitch).address, (last - first) * column_pitch * code.itemsize)
        corner = geometry.at(source, run.image, top, left + start)
        are_inside = [(top + y).compare("ult", geometry.height) for y in range(scheme.inputs)]
        steps = [is_inside.select(geometry.pixel_step, 0) for is_inside in are_inside]
        following = _Cursor(corner + (stop - start) * geometry.pixel_step, geometry)
        for nominal in code.loop(0, geometry.channels, line, following.state):
            channel = code.min(nominal, geometry.channels - line)  # the last line overlaps
            firsts = (corner + (geometry.line_step * y + channel) for y in range(scheme.inputs))
            lines = [Variable(zeros.unless(is_inside, first).address) for is_inside, first in zip(are_inside, firsts)]
            for x in code.loop(start, stop, carried=[*lines, *following.state]):
                following.fetch(scheme.inputs, line)
                pixels = [Pointer(each.value, code.dtype) for each in lines]
                for lane in range(0, line, code.lanes):
                    for point, value in enumerate(scheme.spread(*((at + lane).load(code.lanes) for at in pixels))):
                        (between + x * column_pitch + (point * line + lane)).store(value)
                for each, pixel, step in zip(lines, pixels, steps):
                    each.value = (pixel + step).address
            for tile in code.loop(0, run.tiles):
                for y in code.loop(0, scheme.points):
                    row = between + (tile * (advance * column_pitch) + y * line)
                    at = points + (tile * self.tile_pitch + y * scheme.points * self.point_pitch + channel)
                    for value in scheme.spread(*((row + x * column_pitch).load(line) for x in range(scheme.inputs))):
                        at.store(value)
                        at += self.point_pitch

    def _multiply(
        self,
        points: Pointer,
        starts: Pointer,
        count: Register,
        factors: Pointer,
        which: Pointer,
        part: Part,
        sums: Pointer,
        pitch: Register,
    ) -> None:
        """A product for each point. Each fetches the factors and the points of the next."""
        code, panels, channels = self.code, self.panels, self.channels
        size, rate = panels.groups * panels.padded() * channels, ahead_step(code, panels, count)
        own, following = part.position * channels, (part.position + round_up(part.columns, panels.panel)) * channels
        following = (following < size).select(following, 0)
        points += part.group * channels
        for point in code.loop(0, self.points):
            is_last = point.compare("eq", self.points - 1)
            onward = factors + (which[is_last.select(0, point + 1)] * size + is_last.select(following, own))
            a, b = points + point * self.point_pitch, factors + (which[point] * size + own)
            for offset, tile in each_panel(code, panels, part, (self.links.tile, self.links.last_tile)):
                weights, c = b + offset * channels, sums + (point * pitch + offset)
                ahead = onward.unless(offset + panels.panel < part.columns, weights + panels.panel * channels)
                # The one segment begins at 0, as the first tile does.
                pointers = a, starts, starts, weights, c, ahead, c, a + self.point_pitch + offset
                numbers = count, 1, channels, panels.panel, self.sums_pitch, 0, rate, self.sums_pitch, self.tile_pitch
                code.invoke(tile, *Pass._make([*pointers, *numbers]))

    def _gather(self, run: Run, sums: Pointer, pitch: Register, between: Pointer, results: Pointer, part: Part) -> None:
        """From the products to the results: across, and then down."""
        code, scheme, geometry, size = self.code, self.scheme, self.geometry, self.scheme.results
        rows = code.min(size, geometry.result_height - run.y)
        count = code.min(run.tiles * size, geometry.result_width - run.x)
        row_pitch, pixel = run.tiles * size * pitch, run.y * geometry.result_width + run.x
        for tile in code.loop(0, run.tiles):
            for y in code.loop(0, scheme.points):
                row = sums + (tile * self.sums_pitch + y * scheme.points * pitch)
                self._combine(between + y * size * pitch, pitch, row, pitch)
            corner = results + tile * size * pitch
            self._combine(corner, row_pitch, between, size * pitch)
            with code.when(part.first.compare("eq", 0)):
                is_doubtful = self._is_doubtful(corner, pitch, row_pitch, rows, code.min(size, count - tile * size))
                with code.when(is_doubtful, is_rare=True):
                    (self.marks + (run.band & direct.MARKS - 1)).store(code.constant(1, "int8"))
                    self.has_marks.store(1)
        where = run.image, pixel, count, part.column, part.columns
        self.finish(Patch(results, pitch, *where, rows, row_pitch, geometry.result_width))

    def _combine(self, results: Pointer, pitch: Register, terms: Pointer, length: Register) -> None:
        """Gather along one axis. Each term is a run of this length, and so is each result."""
        code = self.code
        for position in code.loop(0, length, code.lanes):
            values = [(terms + position + length * point).load(code.lanes) for point in range(self.scheme.points)]
            for index, value in enumerate(self.scheme.gather(*values)):
                (results + position + pitch * index).store(value)

    def _is_doubtful(
        self, corner: Pointer, pitch: Register, row_pitch: Register, rows: Register, columns: Register
    ) -> Register:
        """Whether a tile may be wrong. Every filter reads all the channels, so a line of them speaks for all."""
        code, size, line = self.code, self.scheme.results, self.code.line
        total = Variable(code.constant(0.0, code.dtype, line))
        for y in code.loop(0, size, carried=[total]):
            sizes = [abs((corner + y * row_pitch + pitch * x).load(line)) for x in range(size)]
            total.value += sum(sizes[1:], sizes[0])
        least = total.value * (SMALL / size**2) + DEAD
        has_small = Variable(code.constant(False, "bool"))
        for y in code.loop(0, rows, carried=[has_small]):
            for x in code.loop(0, columns, carried=[has_small]):
                has_small.value |= ~code.any(abs((corner + (y * row_pitch + x * pitch)).load(line)) > least)
        return has_small.value & code.any(total.value > 0.0) | code.any(total.value.compare("uge", _HUGE))
