"""Sliding windows over NCHW images, arranged so that every tap of a window is one contiguous read.

A block of the source is *staged*: padded, split into one plane for each phase of the stride, and laid out with the
same pitch as the block of the result. Seen as flat arrays, a tap is then the staged plane at a constant offset. The
few positions between the end of a line and the pitch are computed and thrown away.

The gradient with respect to the source is the same thing turned round: the *result* is split into phases, and each
phase has the taps that reach it.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from astjit.backends.native.library.code import Code, Term, ceil_div, round_up

_STAGE_BYTES = 160 << 10
_LEAST_FLAT = 256  # fewer positions in a block would not repay reading the weights
_MOST_FLAT = 1024
_WIDEST_SHUFFLE = 2


class Axis(NamedTuple):
    """Position `j` of a result phase reads the source at `first + (j + shift) * stride + phase` for each of its taps."""

    first: int
    stride: int
    taps: list[list[tuple[int, int, int]]]  # for each result phase: (index in the window, phase, shift)

    @classmethod
    def of(cls, size: int, stride: int, dilation: int, padding: int, backward: bool) -> "Axis":
        reaches = [(index, index * dilation - padding) for index in range(size)]
        offsets = [reaches]
        if backward:
            offsets = [
                [(index, (phase - reach) // stride) for index, reach in reaches if (phase - reach) % stride == 0]
                for phase in range(stride)
            ]
            stride = 1
        first = min(offset for phase in offsets for _, offset in phase)
        taps = [[(index, *divmod(offset - first, stride)[::-1]) for index, offset in phase] for phase in offsets]
        return cls(first, stride, taps)

    @property
    def phases(self) -> int:
        return 1 + max(phase for taps in self.taps for _, phase, _ in taps)

    @property
    def halo(self) -> int:
        return max(shift for taps in self.taps for _, _, shift in taps)


class Across(NamedTuple):
    """What code is specialised on: the horizontal strides of the source and of the result."""

    stride: int
    phases: int
    result_phases: int


class Slide(NamedTuple):
    """The sizes of a windowed routine. `channels` of the source and `rows` of the result are counted per group."""

    images: Any
    groups: Any
    channels: Any
    height: Any
    width: Any
    rows: Any
    result_height: Any
    result_width: Any
    weight_row: Any
    weight_channel: Any
    tap_count: Any
    top: Any
    left: Any
    halo_y: Any
    halo_x: Any
    stride_y: Any
    phases_y: Any
    result_phases_y: Any


@dataclass(frozen=True)
class Window:
    size: tuple[int, int]
    strides: tuple[int, int]
    dilations: tuple[int, int]
    padding: tuple[int, int]  # top and left; the shapes imply the rest
    backward: bool = False

    @property
    def axes(self) -> list[Axis]:
        return [Axis.of(*axis, self.backward) for axis in zip(self.size, self.strides, self.dilations, self.padding)]

    @property
    def across(self) -> Across:
        x = self.axes[1]
        return Across(x.stride, x.phases, len(x.taps))

    @property
    def tap_count(self) -> int:
        return self.size[0] * self.size[1]

    def geometry(self) -> tuple[int, ...]:
        """The last fields of a `Slide`."""
        y, x = self.axes
        return self.tap_count, y.first, x.first, y.halo, x.halo, y.stride, y.phases, len(y.taps)

    def tables(self) -> list[np.ndarray]:
        """Where each result phase's taps begin, and for each tap its index, staged plane, and shift down and across."""
        y, x = self.axes
        starts, taps = [0], []
        for vertical in y.taps:
            for horizontal in x.taps:
                taps += [
                    (row * self.size[1] + column, phase_y * x.phases + phase_x, down, right)
                    for row, phase_y, down in vertical
                    for column, phase_x, right in horizontal
                ]
                starts.append(len(taps))
        return [np.array(starts, np.int64), np.array(taps, np.int64)]


class Blocks:
    """How the positions of one result phase are cut into blocks, and how a block's source is staged."""

    def __init__(self, code: Code, slide: Slide, across: Across, context: Term, staged_channels: Any) -> None:
        self.code = code
        self.slide = slide
        self.across = across
        self.phase_starts = context[1].to("i64")
        self._taps = context[2].to("i64")
        self.height = ceil_div(slide.result_height, slide.result_phases_y)
        self.width = ceil_div(slide.result_width, across.result_phases)
        self.columns = code.even_part(self.width, _MOST_FLAT)
        is_whole = self.columns >= self.width

        # The padding on the right of one line can also be that on the left of the next.
        padding = code.min(0 - slide.left, slide.left + self.width + slide.halo_x - slide.width)
        shared = code.max(0, code.min(padding, code.min(slide.halo_x, code.lanes)))
        self.pitch = self.columns + slide.halo_x - (code.select(is_whole, shared, 0) if across.stride == 1 else 0)

        planes = slide.phases_y * across.phases
        fitting = (_STAGE_BYTES // code.itemsize) // (code.max(staged_channels, 1) * planes * self.pitch) - slide.halo_y
        most_lines = code.min(code.max(fitting, _LEAST_FLAT // self.pitch), _MOST_FLAT // self.pitch)
        self.lines = code.even_part(self.height, code.select(is_whole, most_lines, 1))
        self.plane = round_up((self.lines + slide.halo_y) * self.pitch, code.lanes) + code.lanes
        self.channel = self.plane * planes

    @property
    def grid(self) -> list[Term]:
        return [ceil_div(self.height, self.lines), ceil_div(self.width, self.columns)]

    def tap(self, position: Any) -> tuple[Term, Term]:
        """A tap's index in the window, and its offset in a staged channel."""
        index, plane, down, right = (self._taps[position * 4 + field] for field in range(4))
        return index, plane * self.plane + down * self.pitch + right

    def stage(
        self, staged: Term, source: Term, channels: Any, line: Term, lines: Term, column: Term, fill: Term
    ) -> None:
        """Whole vectors are stored in order, so what spills past a line's end is overwritten by the next."""
        code, slide = self.code, self.slide
        left = slide.left + column * self.across.stride
        for channel in code.range(0, channels):
            image = source + channel * (slide.height * slide.width)
            for phase in code.range(0, slide.phases_y):
                planes = staged + (channel * self.channel + phase * (self.plane * self.across.phases))
                top = slide.top + line * slide.stride_y + phase
                for index in code.range(0, lines + slide.halo_y):
                    y = top + index * slide.stride_y
                    width = code.select(y.compare("ult", slide.height), slide.width, 0)
                    self._stage_line(planes + index * self.pitch, image + y * slide.width, left, width, fill)
                (planes + (lines + slide.halo_y) * self.pitch).store(fill)

    def _stage_line(self, planes: Term, source: Term, left: Term, width: Term, fill: Term) -> None:
        code, stride = self.code, self.across.stride
        if stride > _WIDEST_SHUFFLE:
            for phase in code.range(0, self.across.phases):
                for position in code.range(0, self.pitch):
                    x = left + position * stride + phase
                    value = (source + x).load_where(code.within(x, width, 1), fill.shuffle(fill, [0]))
                    (planes + (phase * self.plane + position)).store(value)
            return
        for position in code.range(0, self.pitch, code.lanes):
            starts = [left + position * stride + part * code.lanes for part in range(stride)]
            parts = [(source + x).load_where(code.within(x, width), fill) for x in starts]
            for phase in range(self.across.phases):
                values = parts[0].shuffle(parts[-1], range(phase, stride * code.lanes, stride))
                (planes + (self.plane * phase + position)).store(values)

    def interleave(self, merged: Term, phases: Term, phase_pitch: Term, count: Term) -> None:
        """Merge the result's horizontal phases, which hold `count` positions each."""
        code, stride = self.code, self.across.result_phases
        if stride == 2:
            order = [lane + side for lane in range(code.lanes) for side in (0, code.lanes)]
            for position in code.range(0, count, code.lanes):
                even, odd = ((phases + position + offset).load(code.lanes) for offset in (0, phase_pitch))
                (merged + position * 2).store(even.shuffle(odd, order))
            return
        for phase in code.range(0, stride):
            for position in code.range(0, count):
                (merged + (position * stride + phase)).store(phases[phase * phase_pitch + position])
