"""Copies of blocks of the source, arranged so that every tap of a window is one contiguous read.

A *staged* block is padded, split into one plane for each phase of the stride, and laid out with the same pitch as the
block of the result. Seen as flat arrays, a tap is then the staged plane at a constant offset. The few positions between
the end of a line and the pitch are computed and thrown away.
"""

from typing import Any, NamedTuple

from astjit.targets.cpu.llvm.registers import Register, Variable
from astjit.targets.cpu.routines.channels_first.windows import Slide
from astjit.targets.cpu.routines.code import Code, Pointer, ceil_div, round_up

LEAST_POSITIONS = 256  # in a block; fewer would not repay reading the weights
_SHUFFLED_STRIDES = 1, 2


def staging_cycles(stride: int) -> float:
    """Roughly what it costs to stage an element, or to merge one of a result, at this stride along the lines."""
    return 0.4 if stride in _SHUFFLED_STRIDES else 2.0


class Blocks:
    """How the positions of one result phase are cut into blocks, and how a block's source is staged."""

    def __init__(self, code: Code, slide: Slide, room: Any, least: int = LEAST_POSITIONS, most: int = 1024) -> None:
        """A block has `least` to `most` positions, and within that, as many as fit `room` bytes per channel."""
        self.code = code
        self.slide = slide
        self.height = ceil_div(slide.result_height, slide.result_phases_y)
        self.width = ceil_div(slide.result_width, slide.result_phases_x)
        planes = slide.phases_y * slide.phases_x
        room = room // (planes * code.itemsize)
        widest = code.min(code.max(room // (slide.halo_y + 1), least), most)
        self.columns = code.even_part(self.width, widest)
        is_whole = self.columns >= self.width

        # The padding on the right of one line can also be that on the left of the next.
        padding = code.min(0 - slide.left, slide.left + self.width + slide.halo_x - slide.width)
        shared = code.max(0, code.min(padding, code.min(slide.halo_x, code.lanes)))
        can_share = is_whole & code.constant(slide.stride_x).compare("eq", 1)
        self.pitch = self.columns + slide.halo_x - can_share.select(shared, 0)

        fitting = room // self.pitch - slide.halo_y
        most_lines = code.min(code.max(fitting, least // self.pitch), most // self.pitch)
        self.lines = code.even_part(self.height, is_whole.select(most_lines, 1))
        self.plane = round_up((self.lines + slide.halo_y) * self.pitch, code.lanes) + code.lanes
        self.channel = self.plane * planes

    def share_out(self, depth: Register) -> tuple[list[Register], Register, Register]:
        """The grid of tasks (rows, image, group, lines, columns), the rows in each, and the threads to use.

        Each task stages its own source, so rows are split only when the rest would leave threads idle. Returns from
        the routine if there is nothing to do.
        """
        code, slide = self.code, self.slide
        size = slide.images * slide.groups * slide.rows * self.height * self.width
        code.return_if(size.compare("eq", 0))
        workers = code.thread_count(size * depth)
        grid = [slide.images, slide.groups, ceil_div(self.height, self.lines), ceil_div(self.width, self.columns)]
        count = grid[0] * grid[1] * grid[2] * grid[3]
        is_balanced = (count >= workers * 8) | count.compare("eq", round_up(count, workers))
        rows = ceil_div(slide.rows, is_balanced.select(1, workers))
        return [ceil_div(slide.rows, rows), *grid], rows, workers

    def tap(self, taps: Pointer, position: Any) -> tuple[Register, Register]:
        """A tap's index in the window, and its offset in a staged channel."""
        index, plane, down, right = (taps[position * 4 + field] for field in range(4))
        return index, plane * self.plane + down * self.pitch + right

    def stage(
        self, staged: Pointer, source: Pointer, channels: Any, line: Any, lines: Any, column: Any, bits: int = 0
    ) -> None:
        """Stage what the block at this line and column reads. `bits` are those of the padding."""
        slide = self.slide
        corner = slide.top + line * slide.stride_y, slide.left + column * slide.stride_x
        phases = slide.stride_y, slide.stride_x, slide.phases_y, slide.phases_x
        layout = lines + slide.halo_y, self.pitch, self.plane
        crop = _Crop(channels, slide.height, slide.width, *corner, *phases, *layout, bits)
        self.code.subroutine(_copy, staged, source, *crop)

    def interleave(self, merged: Pointer, phases: Pointer, phase_pitch: Register, count: Register) -> None:
        """Merge the result's horizontal phases, which hold `count` positions each."""
        code, stride = self.code, self.slide.result_phases_x
        for position in code.loop(0, stride.compare("eq", 2).select(count, 0), code.lanes):
            even, odd = ((phases + position + offset).load(code.lanes) for offset in (0, phase_pitch))
            (merged + position * 2).store(even.interleave(odd))
        for phase in code.loop(0, (stride > 2).select(stride, 0)):
            for position in code.loop(0, count):
                (merged + (position * stride + phase)).store(phases[phase * phase_pitch + position])


class _Crop(NamedTuple):
    """A block to stage. It begins at `top` and `left` of the source, and fills `lines` of each plane, `pitch` apart."""

    channels: Any
    height: Any
    width: Any
    top: Any
    left: Any
    stride_y: Any
    stride_x: Any
    phases_y: Any
    phases_x: Any
    lines: Any
    pitch: Any
    plane: Any
    padding_bits: Any


def _copy(code: Code, staged: Pointer, source: Pointer, *fields: Any) -> None:
    """Copy a `_Crop` of some channels with its padding, into one plane for each phase of the strides."""
    crop = _Crop(*fields)
    for stride in _SHUFFLED_STRIDES:
        with code.when(crop.stride_x.compare("eq", stride)):
            _Lines(code, crop, stride).emit(staged, source)
    with code.when(crop.stride_x > _SHUFFLED_STRIDES[-1]):
        _Lines(code, crop, None).emit(staged, source)


class _Lines:
    """Writes the copy. Whole vectors are stored in order, so the next line overwrites what spills past a line."""

    def __init__(self, code: Code, crop: _Crop, stride: int | None) -> None:
        self.code = code
        self.crop = crop
        self.stride = stride
        bits = crop.padding_bits if code.itemsize == 8 else crop.padding_bits.convert("trunc", "int32")
        self.fill = bits.reinterpret().spread(code.lanes)
        self.first_positions = code.positions(crop.left, code.lanes)
        self.widths = code.positions(crop.width, code.lanes, 0), code.positions(0, code.lanes, 0)

    def emit(self, staged: Pointer, source: Pointer) -> None:
        code, crop = self.code, self.crop
        for channel in code.loop(0, crop.channels):
            image = source + (channel * (crop.height * crop.width) + crop.left)
            for phase in code.loop(0, crop.phases_y):
                planes = staged + (channel * crop.phases_y + phase) * (crop.plane * crop.phases_x)
                for line in code.loop(0, crop.lines):
                    y = crop.top + phase + line * crop.stride_y
                    copy_line = self._by_vectors if self.stride else self._by_elements
                    copy_line(planes + line * crop.pitch, image + y * crop.width, y.compare("ult", crop.height))
                (planes + crop.lines * crop.pitch).store(self.fill)

    def _by_vectors(self, planes: Pointer, source: Pointer, is_inside: Register) -> None:
        code, crop, stride = self.code, self.crop, self.stride or 1
        width, xs = is_inside.select(*self.widths), Variable(self.first_positions)
        for position in code.loop(0, crop.pitch, code.lanes, carried=[xs]):
            start = source + position * stride
            (start + crop.height * crop.width).prefetch()  # the next channel
            parts = []
            for part in range(stride):
                parts.append((start + part * code.lanes).load_where(xs.value < width, self.fill))
                xs.value += code.lanes
            # Where no tap reads the odd phase, it has no plane, and the even one overwrites it.
            for phase in reversed(range(stride)):
                values = parts[0].shuffle(range(phase, stride * code.lanes, stride), parts[-1])
                (planes + position + (phase and crop.plane * (crop.phases_x - 1))).store(values)

    def _by_elements(self, planes: Pointer, source: Pointer, is_inside: Register) -> None:
        code, crop = self.code, self.crop
        width, fill = is_inside.select(crop.width, 0), self.fill.lane(0)
        for phase in code.loop(0, crop.phases_x):
            for position in code.loop(0, crop.pitch):
                x = position * crop.stride_x + phase
                is_read = (crop.left + x).compare("ult", width)
                value = is_read.select(planes.unless(is_read, source + x).load(), fill)
                (planes + (phase * crop.plane + position)).store(value)
