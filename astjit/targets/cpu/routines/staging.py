"""Copying a block of some channels with its padding, into one plane for each phase of the strides."""

from typing import Any, NamedTuple

from astjit.targets.cpu.llvm.assembly import Register
from astjit.targets.cpu.routines import subroutines
from astjit.targets.cpu.routines.code import Code, Pointer

_SHUFFLED_STRIDES = 1, 2


class Stage(NamedTuple):
    """The block begins at `top` and `left` of the source, and fills `lines` of each plane, `pitch` apart."""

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


def copy(code: Code, staged: Pointer, source: Pointer, stage: Stage) -> None:
    subroutines.call(code, _copy, staged, source, *stage)


def _copy(code: Code, staged: Pointer, source: Pointer, *fields: Any) -> None:
    stage = Stage(*fields)
    for stride in _SHUFFLED_STRIDES:
        with code.when(stage.stride_x.compare("eq", stride)):
            _Lines(code, stage, stride).emit(staged, source)
    with code.when(stage.stride_x > _SHUFFLED_STRIDES[-1]):
        _Lines(code, stage, None).emit(staged, source)


class _Lines:
    """Whole vectors are stored in order, so what spills past a line's end is overwritten by the next."""

    def __init__(self, code: Code, stage: Stage, stride: int | None) -> None:
        self.code = code
        self.stage = stage
        self.stride = stride
        bits = stage.padding_bits if code.itemsize == 8 else stage.padding_bits.convert("trunc", "int32")
        self.fill = bits.reinterpret().spread(code.lanes)
        self.first_positions = code.positions(stage.left, code.lanes)
        self.widths = code.positions(stage.width, code.lanes, 0), code.positions(0, code.lanes, 0)

    def emit(self, staged: Pointer, source: Pointer) -> None:
        code, stage = self.code, self.stage
        for channel in code.range(0, stage.channels):
            image = source + (channel * (stage.height * stage.width) + stage.left)
            for phase in code.range(0, stage.phases_y):
                planes = staged + (channel * stage.phases_y + phase) * (stage.plane * stage.phases_x)
                for line in code.range(0, stage.lines):
                    y = stage.top + phase + line * stage.stride_y
                    copy_line = self._by_vectors if self.stride else self._by_elements
                    copy_line(planes + line * stage.pitch, image + y * stage.width, y.compare("ult", stage.height))
                (planes + stage.lines * stage.pitch).store(self.fill)

    def _by_vectors(self, planes: Pointer, source: Pointer, is_inside: Register) -> None:
        code, stage, stride = self.code, self.stage, self.stride or 1
        width, state = is_inside.select(*self.widths), [self.first_positions]
        for position in code.range(0, stage.pitch, code.lanes, carried=state):
            start = source + position * stride
            (start + stage.height * stage.width).prefetch()  # the next channel
            parts = []
            for part in range(stride):
                parts.append((start + part * code.lanes).load_where(state[0] < width, self.fill))
                state[0] += code.lanes
            # Where no tap reads the odd phase, it has no plane, and the even one overwrites it.
            for phase in reversed(range(stride)):
                values = parts[0].shuffle(range(phase, stride * code.lanes, stride), parts[-1])
                (planes + position + (phase and stage.plane * (stage.phases_x - 1))).store(values)

    def _by_elements(self, planes: Pointer, source: Pointer, is_inside: Register) -> None:
        code, stage = self.code, self.stage
        width, fill = is_inside.select(stage.width, 0), self.fill.lane(0)
        for phase in code.range(0, stage.phases_x):
            for position in code.range(0, stage.pitch):
                x = position * stage.stride_x + phase
                is_read = (stage.left + x).compare("ult", width)
                value = is_read.select(planes.unless(is_read, source + x).load(), fill)
                (planes + (phase * stage.plane + position)).store(value)
