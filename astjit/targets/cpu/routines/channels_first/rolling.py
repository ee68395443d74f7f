"""The common stencils, on the source where it lies: depthwise convolution and pooling with a small, dense window.

A vector of results moves down the plane. Each line of the source is read once, through masks that stand for the
padding, and is folded into all the results whose windows hold it, which wait in registers.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from astjit.targets.cpu.llvm.registers import Register, Variable
from astjit.targets.cpu.routines.channels_first import stencils
from astjit.targets.cpu.routines.channels_first.windows import Window
from astjit.targets.cpu.routines.code import Code, Pointer, ceil_div, compiled
from astjit.targets.cpu.routines.epilogue import Finisher, Patch

_MOST_TAPS = 49
_TAP_COST = 4  # in multiply-adds of a matrix product
_BLOCK_BYTES = 12 << 10  # of the source
_LEAST_LINES = 14  # fewer would not repay filling the registers
_SHUFFLE_BYTES = 16  # a shuffle is cheap if it stays within groups of this size


class Planes(NamedTuple):
    """The routine's sizes. The first window has its corner at `top` and `left`."""

    images: Any
    channels: Any
    height: Any
    width: Any
    result_height: Any
    result_width: Any
    top: Any
    left: Any


class Footprint(NamedTuple):
    """The part of a window that code is specialised on."""

    height: int
    width: int
    stride_y: int
    stride_x: int
    is_flipped: bool


def suits(kind: str, window: Window) -> bool:
    """Whether this routine can compute a stencil. `sliding` computes the others."""
    is_small = window.size[0] > 1 and window.tap_count <= _MOST_TAPS and window.dilations == (1, 1)
    return kind in stencils.FOLDS and is_small and max(window.strides) <= (1 if window.backward else 2)


@compiled
def routine(code: Code, context: Pointer, buffers: Pointer, sizes: Pointer, kind: str, footprint: Footprint) -> None:
    planes = sizes.read(Planes)
    weights = buffers.follow(1, code.dtype) if kind == "weighted" else None
    finish = Finisher(code, context[0], buffers + (2 if weights else 1), sizes + len(planes))
    _Rolling(code, kind, footprint, planes).emit(buffers.follow(0, code.dtype), weights, finish)


class _Block(NamedTuple):
    """Some lines of the results of some planes. `source` is the first plane, and `top` the first line that is read."""

    source: Pointer
    outside: Pointer  # a line of padding
    weights: Pointer | None
    result: Pointer
    top: Register
    channels: Register
    lines: Register


class _Column(NamedTuple):
    """What one vector of results reads on its way down a plane."""

    source: Pointer
    outside: Pointer
    masks: list[Register]
    factors: list[Any]


class _Rolling:
    def __init__(self, code: Code, kind: str, footprint: Footprint, planes: Planes) -> None:
        self.code = code
        self.kind = kind
        self.footprint = footprint
        self.planes = planes
        self.taps = footprint.height * footprint.width
        lanes, stride = code.lanes, footprint.stride_x
        self.offsets = [x + part * lanes for x in range(0, footprint.width, stride) for part in range(stride)]
        # Which element of the vectors read each lane takes. Only finished results are put in their true order.
        group = _SHUFFLE_BYTES // code.itemsize
        self.order = sorted(range(0, stride * lanes, stride), key=lambda element: element % lanes // group)

    def emit(self, source: Pointer, weights: Pointer | None, finish: Finisher) -> None:
        """Write the tasks. Each is some whole planes, or some lines of one, so its source and result are contiguous."""
        code, planes, footprint = self.code, self.planes, self.footprint
        result_plane = planes.result_height * planes.result_width
        size = planes.images * planes.channels * result_plane
        code.return_if(size.compare("eq", 0))
        workers = code.thread_count(size * (self.taps * _TAP_COST))
        room = _BLOCK_BYTES // code.itemsize // (footprint.stride_y * footprint.stride_x)
        most_lines = code.even_part(planes.result_height, code.max(room // planes.result_width, _LEAST_LINES))
        most_channels = code.even_part(planes.channels, room // result_plane)
        grid = planes.images, ceil_div(planes.channels, most_channels), ceil_div(planes.result_height, most_lines)
        scratch = most_channels * most_lines * planes.result_width, self.offsets[-1] + code.lanes
        for (image, channel_block, line_block), (sums, outside) in code.tasks(grid, workers, *scratch):
            for offset in self.offsets:
                (outside + offset).store(stencils.padding(code, self.kind))
            channel, line = channel_block * most_channels, line_block * most_lines
            channels = code.min(most_channels, planes.channels - channel)
            lines = code.min(most_lines, planes.result_height - line)
            plane, position = image * planes.channels + channel, line * planes.result_width
            block = _Block(
                source=source + plane * planes.height * planes.width,
                outside=outside,
                weights=weights and weights + channel * self.taps,
                result=finish.result + (plane * result_plane + position),
                top=planes.top + line * footprint.stride_y,
                channels=channels,
                lines=lines,
            )
            self._fill(sums, block)
            length = lines * planes.result_width
            finish(Patch(sums, length, image, 0, channel, channels, position, length))

    def _fill(self, sums: Pointer, block: _Block) -> None:
        """Compute a block from the right, so that what a line's last vector spills into the next is overwritten."""
        code, planes, lanes = self.code, self.planes, self.code.lanes
        stride, length = self.footprint.stride_y * self.footprint.stride_x, block.lines * planes.result_width
        following = block.source + (block.top * planes.width + block.channels * length * stride)
        for back in code.loop(0, planes.result_width, lanes):
            x = (planes.result_width - 1 & -lanes) - back
            left = planes.left + x * self.footprint.stride_x
            masks = [code.within(left + offset, planes.width) for offset in self.offsets]
            for channel in code.loop(0, block.channels):
                weights = block.weights and block.weights + channel * self.taps
                factors = [weights and weights[tap].spread(lanes) for tap in range(self.taps)]
                factors = factors[::-1] if self.footprint.is_flipped else factors
                source = block.source + (channel * planes.height * planes.width + left)
                for line, values in self._roll(_Column(source, block.outside, masks, factors), block.top, block.lines):
                    (sums + (channel * length + x) + line * planes.result_width).store(values)
                    # The CPU cannot foresee this order, so the result and the next block are fetched in theirs.
                    done = (back * block.channels + channel * lanes) * block.lines + line * lanes
                    (block.result + done).prefetch()
                    for offset in range(0, stride * lanes, code.line):
                        (following + done * stride + offset).prefetch()

    def _roll(self, column: _Column, top: Register, lines: Register) -> Iterator[tuple[Register, Register]]:
        """Loop over lines of results. A step begins one window and ends another, at the last line that it reads."""
        code, stride = self.code, self.footprint.stride_y
        waiting: list[Register] = []
        ahead = ceil_div(self.footprint.height, stride) - 1
        top -= (ahead + 1) * stride - self.footprint.height
        for step in range(ahead):
            self._step(column, top + step * stride, waiting)
        carried = list(map(Variable, waiting))
        for line in code.loop(0, lines, carried=carried):
            waiting = [variable.value for variable in carried]
            self._step(column, top + (line + ahead) * stride, waiting)
            finished = waiting.pop()
            for variable, value in zip(carried, waiting):
                variable.value = value
            yield line, finished.shuffle([self.order.index(element) for element in sorted(self.order)])

    def _step(self, column: _Column, y: Register, waiting: list[Register]) -> None:
        """Fold the next lines of the source into the `waiting` windows, of which the youngest is first."""
        code, footprint, fold = self.code, self.footprint, stencils.FOLDS[self.kind]
        waiting.insert(0, code.filled(fold.initial))
        skipped = -footprint.height % footprint.stride_y
        for down in range(footprint.stride_y):
            is_inside = (y + down).compare("ult", self.planes.height)
            start = column.outside.unless(is_inside, column.source + (y + down) * self.planes.width)
            fill = stencils.padding(code, self.kind)
            read = [(start + offset).load_where(mask, fill) for offset, mask in zip(self.offsets, column.masks)]
            for x in range(footprint.width):
                phase = x % footprint.stride_x
                parts = read[x - phase : x - phase + footprint.stride_x]
                elements = parts[0].shuffle([element + phase for element in self.order], parts[-1])
                for age, state in enumerate(waiting):
                    if (row := age * footprint.stride_y + down - skipped) >= 0:
                        waiting[age] = fold.combine(state, elements, column.factors[row * footprint.width + x])
