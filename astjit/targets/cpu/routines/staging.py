"""Copying a block of some channels with its padding, into one plane for each phase of the strides."""

from typing import Any, NamedTuple

from astjit.targets.cpu.llvm.registers import Register, Variable
from astjit.targets.cpu.routines import subroutines
from astjit.targets.cpu.routines.code import Code, Pointer

_SHUFFLED_STRIDES = 1, 2


class Crop(NamedTuple):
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


def copy(code: Code, staged: Pointer, source: Pointer, crop: Crop) -> None:
    subroutines.call(code, _copy, staged, source, *crop)


def _copy(code: Code, staged: Pointer, source: Pointer, *fields: Any) -> None:
    crop = Crop(*fields)
    for stride in _SHUFFLED_STRIDES:
        with code.when(crop.stride_x.compare("eq", stride)):
            _Lines(code, crop, stride).emit(staged, source)
    with code.when(crop.stride_x > _SHUFFLED_STRIDES[-1]):
        _Lines(code, crop, None).emit(staged, source)


class _Lines:
    """Writes the copy. Whole vectors are stored in order, so the next line overwrites what spills past a line."""

    def __init__(self, code: Code, crop: Crop, stride: int | None) -> None:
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
