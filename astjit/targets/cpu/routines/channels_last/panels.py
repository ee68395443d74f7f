"""The register tile of these routines: a few pixels by a *panel* of filters, whose packed weights it reads in order.

The source is broadcast an element at a time, from where it lies. A pixel's window is a list of *segments*, each a
contiguous run, so that one tile serves any window, stride and dilation.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from astjit.targets.cpu.llvm import jit, target
from astjit.targets.cpu.llvm.registers import Index, Register, Variable
from astjit.targets.cpu.routines.code import LINE_BYTES, Code, Pointer, ceil_div, round_up

HEIGHT, LEAST_HEIGHT = 6, 4  # of a tile
_PART_BYTES = 256  # of each pixel of the result


class Panels(NamedTuple):
    """How the filters of each group are cut into panels, and those into the *parts* that an epilogue takes at once."""

    groups: Any
    filters: Any  # in a group
    unit: Any  # the filters in a vector; 1 if vectors run along the segments instead
    panel: Any
    part: Any

    @classmethod
    def of(cls, code: Code, groups: int, filters: int, unit: int, most: int) -> "Panels":
        """With panels of about equal width, which have at `most` so many units."""
        units = ceil_div(filters, unit)
        panel = ceil_div(units, ceil_div(units, most)) * unit
        count = ceil_div(filters, panel)
        parts = ceil_div(count, max(_PART_BYTES // code.itemsize // panel, 1))
        return cls(groups, filters, unit, panel, ceil_div(count, parts) * panel)

    def widths(self) -> tuple[int, int]:
        """The units in a panel, and in a group's last."""
        return self.panel // self.unit, ceil_div((self.filters - 1) % self.panel + 1, self.unit)

    def parts(self) -> Any:
        return self.groups * ceil_div(self.filters, self.part)

    def padded(self) -> Any:
        """The filters of a group, with those that fill up its last panel."""
        return round_up(self.filters, self.panel)


class Part(NamedTuple):
    group: Register
    first: Register  # among the group's filters
    column: Register  # among all
    columns: Register
    position: Register  # among the padded ones

    @classmethod
    def numbered(cls, code: Code, panels: Panels, number: Register) -> "Part":
        count = ceil_div(panels.filters, panels.part)
        group = number.apply("udiv", count)
        first = (number - group * count) * panels.part
        columns = code.min(panels.part, panels.filters - first)
        return cls(group, first, group * panels.filters + first, columns, group * panels.padded() + first)


class Pass(NamedTuple):
    """One panel's pass over some pixels, which is `sums = a @ b`. `sums` has room for a tile of pixels more."""

    a: Any
    starts: Any  # each pixel's offset into `a`
    segments: Any  # each segment's further offset
    b: Any
    sums: Any
    ahead: Any  # the weights that come next, which are fetched at so many bytes a step
    first_wanted: Any  # two arrays with a row for each pixel, which are fetched too
    second_wanted: Any
    pixels: Any
    count: Any  # of segments
    run: Any
    panel: Any
    pitch: Any  # of the sums
    accumulate: Any
    ahead_step: Any
    first_step: Any
    second_step: Any


_POINTERS = None, "int64", "int64", None, None, "int8", None, None  # what the first fields hold, if not elements


def each_panel(code: Code, panels: Panels, part: Part, tiles: tuple[Register, ...]) -> Iterator[tuple[Register, Any]]:
    """Loop over a part's panels, and give each one's offset and its function: the usual one, or that of a last."""
    for offset in code.loop(0, part.columns, panels.panel):
        yield offset, (offset + panels.panel <= part.columns).select(*tiles)


def ahead_step(code: Code, panels: Panels, pixels: Index) -> Register:
    """The rate at which a pass over so many pixels fetches just the next panel."""
    return code.min(ceil_div(panels.panel * code.itemsize, ceil_div(pixels, HEIGHT)), LINE_BYTES)


@contextmanager
def passing(code: Code) -> Iterator[Pass]:
    """Write the function `multiply`, which takes the fields of a `Pass`."""
    integers = ["int64"] * (len(Pass._fields) - len(_POINTERS))
    with code.function("multiply", "int32", *["ptr"] * len(_POINTERS), *integers) as parameters:
        pointers = [Pointer(address, kind or code.dtype) for address, kind in zip(parameters, _POINTERS)]
        yield Pass(*pointers, *parameters[len(pointers) :])


def multiply(cpu: target.Target, dtype: str, width: int, unit: int) -> jit.MachineCode:
    """The code of a `Pass`, for a panel of `width` units. Tiles of three heights cover the pixels exactly."""
    code = Code(dtype)
    with passing(code) as work:
        left, done, ahead = ceil_div(work.pixels, HEIGHT), code.constant(0), Variable(work.ahead.address)
        for height in range(HEIGHT, LEAST_HEIGHT - 1, -1):
            count = left if height == LEAST_HEIGHT else code.max(work.pixels - done - left * (height - 1), 0)
            for first in code.loop(done, done + count * height, height, [ahead]):
                pixels = [first + row for row in range(height)]
                _fetch(code, work, first, height, width * unit)
                _tile(code, work, pixels, ahead, width, unit)
            left, done = left - count, done + count * height
    return code.compile()


def _fetch(code: Code, work: Pass, first: Register, height: int, columns: int) -> None:
    for start, step in (work.first_wanted, work.first_step), (work.second_wanted, work.second_step):
        start += first * step
        for _ in range(height):
            for column in range(0, columns, code.line):
                (start + column).prefetch()
            start += step


def _tile(code: Code, work: Pass, pixels: list[Register], ahead: Variable, width: int, unit: int) -> None:
    lanes, step = code.lanes, code.lanes // unit
    read = [code.min(pixel, work.pixels - 1) for pixel in pixels] if len(pixels) == LEAST_HEIGHT else pixels
    rows = [work.a + work.starts[pixel] for pixel in read]
    sums, b = code.sums(len(rows) * width), Variable(work.b.address)
    for segment in code.loop(0, work.count, carried=[*sums, b, ahead]):
        start = work.segments[segment]
        for k in code.loop(start, start + work.run, step, [*sums, b, ahead]):
            weights, fetched = Pointer(b.value, code.dtype), Pointer(ahead.value, "int8")
            fetched.prefetch()
            vectors = [(weights + index * lanes).load(lanes) for index in range(width)]
            factors = ((row + k).load(step).spread(lanes) for row in rows)
            for (factor, vector), total in zip(((factor, vector) for factor in factors for vector in vectors), sums):
                total.value = factor.intrinsic("fmuladd", vector, total.value)
            b.value, ahead.value = (weights + work.panel * step).address, (fetched + work.ahead_step * step).address

    sums = sums if step == 1 else [Variable(total.value.fold()) for total in sums]
    corners = [work.sums + pixels[0] * work.pitch]
    corners += [corners[0] + work.pitch * row for row in range(1, len(pixels))]
    cells = [corner + index * unit for corner in corners for index in range(width)]
    with code.when(work.accumulate > 0, *sums):
        for cell, total in zip(cells, sums):
            total.value += cell.load(unit)
    for cell, total in zip(cells, sums):
        cell.store(total.value)
