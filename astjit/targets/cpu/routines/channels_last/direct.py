"""Convolution as a product of pixels by filters, whose depth runs over the window.

A task takes a band of lines. Unless the window is one pixel, it first *stages* their source: copies it, with its
padding. An image that has few channels is read as planes, as it comes from the user.
"""

from typing import Any, NamedTuple

from astjit.targets.cpu.llvm.registers import Register, is_null
from astjit.targets.cpu.routines.channels_last.finishing import Finisher, Patch
from astjit.targets.cpu.routines.channels_last.geometry import Geometry, share_out
from astjit.targets.cpu.routines.channels_last.panels import HEIGHT, Panels, Part, Pass, ahead_step, each_panel
from astjit.targets.cpu.routines.code import Code, Pointer, ceil_div, compiled, round_up

MARKS = 1 << 12  # bands share them if there are more


class Depth(NamedTuple):
    """A window's segments: for each plane, each line of the window and each of its `taps`, `pieces` runs in a row."""

    planes: Any
    plane_step: Any
    taps: Any  # 1 if they follow one another in memory
    tap_step: Any
    pieces: Any
    run: Any
    chunk: Any  # the segments whose weights stay in the cache together
    pixels: Any  # in a pass
    is_staged: Any
    marked_lines: Any  # in a band that has a mark


class Links(NamedTuple):
    """The routine's context. The last two are for `winograd`, which has it compute some bands again."""

    finish: Any
    tile: Any
    last_tile: Any
    weights: Any = None  # in place of the second buffer
    marks: Any = None  # a byte for each band, which is skipped if that is 0


def read_sizes(sizes: Pointer) -> tuple[Geometry, Panels, Depth, Pointer]:
    """The routine's sizes, and where its epilogue's begin."""
    geometry = sizes.read(Geometry)
    panels = (sizes := sizes + len(geometry)).read(Panels)
    depth = (sizes := sizes + len(panels)).read(Depth)
    return geometry, panels, depth, sizes + len(depth)


@compiled
def routine(code: Code, context: Pointer, buffers: Pointer, sizes: Pointer) -> None:
    geometry, panels, depth, sizes = read_sizes(sizes)
    links = context.read(Links)
    weights = Pointer(links.weights, code.dtype).unless(is_null(links.weights), buffers.follow(1, code.dtype))
    code.return_if(geometry.pixels().compare("eq", 0))
    finish = Finisher(code, links.finish, buffers + 2, sizes)
    _Bands(code, geometry, panels, depth, links, finish).emit(buffers.follow(0, code.dtype), weights)


class _Bands:
    def __init__(
        self, code: Code, geometry: Geometry, panels: Panels, depth: Depth, links: Links, finish: Finisher
    ) -> None:
        self.code, self.geometry, self.panels, self.depth = code, geometry, panels, depth
        self.links, self.finish = links, finish
        self.segments = depth.planes * geometry.window_height * depth.taps * depth.pieces
        self.size = self.segments * depth.run  # of a filter
        self.workers = code.thread_count(geometry.pixels() * self.size * panels.groups * panels.filters)
        self.pitch = round_up(panels.part, code.lanes)

        self.is_staged, self.has_marks = depth.is_staged > 0, ~is_null(links.marks)
        self.width = (geometry.result_width - 1) * geometry.stride_x + (geometry.window_width - 1) * geometry.gap_x + 1
        line = self.width * geometry.channels
        fitting = code.cpu.l2_bytes // 8 // code.itemsize // (line * depth.planes * geometry.stride_y)
        most = code.max(ceil_div(self.depth.pixels, geometry.result_width), self.is_staged.select(fitting, 0))
        lines, self.share = share_out(code, self.workers, geometry.images, geometry.result_height, most, panels.parts())
        self.lines = self.has_marks.select(depth.marked_lines, lines)

        # The stage leaves out the lines that a wide dilation skips.
        self.gap = code.min(geometry.gap_y, (self.lines - 1) * geometry.stride_y + 1)
        self.line_step = self.is_staged.select(line, geometry.line_step)
        self.pixel_step = self.is_staged.select(geometry.channels, geometry.pixel_step)
        self.plane = self.is_staged.select(self._staged_lines(self.lines) * line, 0)

    def _staged_lines(self, lines: Register) -> Register:
        return (self.geometry.window_height - 1) * self.gap + (lines - 1) * self.geometry.stride_y + 1

    def emit(self, source: Pointer, weights: Pointer) -> None:
        code, geometry, parts = self.code, self.geometry, self.panels.parts()
        bands, word = ceil_div(geometry.result_height, self.lines), code.word
        grid = ceil_div(parts, self.share), geometry.images, bands
        tables = self.lines * geometry.result_width * word, self.segments * word
        sizes = *tables, self.plane * self.depth.planes, (self.depth.pixels + HEIGHT) * self.pitch
        marks = Pointer(self.links.marks, "int8")
        always = code.variable(-1).to("int8")
        for (share, image, band), (starts, segments, staged, sums) in code.tasks(grid, self.workers, *sizes):
            starts, segments = starts.to("int64"), segments.to("int64")
            with code.once():
                self._fill_tables(starts, segments)
            mark = always.unless(self.has_marks, marks + (image * bands + band & MARKS - 1)).load()
            with code.when(mark.compare("ne", 0)):
                line = band * self.lines
                lines, top = code.min(self.lines, geometry.result_height - line), line * geometry.stride_y
                with code.when(self.is_staged):
                    self._stage(staged, geometry.at(source, image, 0, 0), top - geometry.top, lines)
                a = geometry.at(source, image, top, 0).unless(self.is_staged, staged)
                count, first_part = lines * geometry.result_width, share * self.share
                for first, pixels in code.parts(0, count, code.even_part(count, self.depth.pixels)):
                    patch = Patch(sums, self.pitch, image, line * geometry.result_width + first, pixels, 0, 0)
                    for number in code.loop(first_part, code.min(first_part + self.share, parts)):
                        part = Part.numbered(code, self.panels, number)
                        self._multiply(a, starts + first, segments, weights, part, patch)
                        self.finish(patch._replace(column=part.column, columns=part.columns))

    def _fill_tables(self, starts: Pointer, segments: Pointer) -> None:
        code, geometry, depth = self.code, self.geometry, self.depth
        for y in code.loop(0, self.lines):
            for x in code.loop(0, geometry.result_width):
                start = y * (geometry.stride_y * self.line_step) + x * (geometry.stride_x * self.pixel_step)
                (starts + (y * geometry.result_width + x)).store(start)
        for number in code.loop(0, self.segments):
            tap, piece = number // depth.pieces, number % depth.pieces
            line, x = tap // depth.taps, tap % depth.taps
            plane, y = line // geometry.window_height, line % geometry.window_height
            start = plane * self.plane + y * self.gap * self.line_step + x * depth.tap_step
            (segments + number).store(start + piece * depth.run)

    def _stage(self, staged: Pointer, image: Pointer, top: Register, lines: Register) -> None:
        code, geometry = self.code, self.geometry
        start, inner_stop = code.inside(-geometry.left, self.width, geometry.width)
        is_dense, pixel_bytes = geometry.pixel_step.compare("eq", geometry.channels), geometry.channels * code.itemsize
        for line in code.loop(0, self._staged_lines(lines)):
            y = top + line // self.gap * geometry.gap_y + line % self.gap
            stop = y.compare("ult", geometry.height).select(inner_stop, start)
            together = is_dense.select(code.max(stop - start, 1), 1)
            for plane in code.loop(0, self.depth.planes):
                copy = staged + (plane * self.plane + line * self.line_step)
                original = image + (plane * self.depth.plane_step + y * geometry.line_step)
                code.clear(copy.address, start * pixel_bytes)
                for x in code.loop(start, stop, together):
                    pixel = original + (x - geometry.left) * geometry.pixel_step
                    code.copy((copy + x * geometry.channels).address, pixel.address, together * pixel_bytes)
                code.clear((copy + stop * geometry.channels).address, (self.width - stop) * pixel_bytes)

    def _multiply(
        self, a: Pointer, starts: Pointer, segments: Pointer, weights: Pointer, part: Part, patch: Patch
    ) -> None:
        code, panels, depth = self.code, self.panels, self.depth
        a += part.group * (self.geometry.channels // panels.groups)
        rate, places = ahead_step(code, panels, patch.count), self.finish.places
        corners = [place.at(patch.image, patch.pixel) + part.column for place in places]
        end = panels.groups * panels.padded() * self.size
        for offset, tile in each_panel(code, panels, part, (self.links.tile, self.links.last_tile)):
            for first, count in code.parts(0, self.segments, depth.chunk):
                position = (part.position + offset) * self.size + first * depth.run * panels.panel
                following = position + count * depth.run * panels.panel
                ahead = weights + (following < end).select(following, 0)
                pointers = a, starts, segments + first, weights + position, patch.values + offset, ahead
                numbers = patch.count, count, depth.run, panels.panel, patch.pitch, first, rate
                wanted, steps = [corner + offset for corner in corners], [place.pixel_step for place in places]
                code.invoke(tile, *Pass._make([*pointers, *wanted, *numbers, *steps]))
