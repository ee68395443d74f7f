"""The epilogue of a routine whose result has its channels last.

It goes down the pixels with one cache line of channels at a time, so that what belongs to a channel stays in registers.
Of an epilogue's five axes, the outer one is the image, the row is the pixel, and the column is the channel. It is
called as any other is, but a patch's lines are further runs of pixels.
"""

from itertools import product
from typing import Any, NamedTuple

from astjit.targets.cpu.llvm import elementary, elementwise, jit, target
from astjit.targets.cpu.llvm.registers import Index, Register
from astjit.targets.cpu.routines import epilogue
from astjit.targets.cpu.routines.code import Code, Pointer, ceil_div
from astjit.targets.cpu.routines.epilogue import COSTLY, LAYOUT_LENGTH, OPERATIONS, Epilogue, Header, Level, Term

_SHORT_CHAIN, _VECTORS = 11, 4
_ONE = Term("number", ((1.0).hex(),))


class Patch(NamedTuple):
    """Finished sums in scratch memory, and where they belong: `rows` runs of `count` pixels, `width` apart."""

    values: Pointer
    pitch: Any  # from pixel to pixel
    image: Any
    pixel: Any
    count: Any
    column: Any
    columns: Any
    rows: Any = 1
    row_pitch: Any = 0
    width: Any = 0


class Place(NamedTuple):
    """Where an operand of the epilogue, or the result, lies."""

    start: Pointer
    image_step: Register
    pixel_step: Register

    @classmethod
    def of(cls, code: Code, buffers: Pointer, layouts: Pointer, index: Index) -> "Place":
        offset, image_step, _, pixel_step = ((layouts + index * LAYOUT_LENGTH)[field] for field in range(4))
        return cls(buffers.follow(index, code.dtype) + offset, image_step, pixel_step)

    def at(self, image: Index, pixel: Index) -> Pointer:
        return self.start + (self.image_step * image + self.pixel_step * pixel)


class Finisher:
    """A routine's handle on its epilogue, and on the `places` that this will wait for unless they are fetched."""

    def __init__(self, code: Code, function: Register, buffers: Pointer, sizes: Pointer) -> None:
        header = sizes.read(Header)
        layouts = sizes + len(header)
        self._code = code
        self._arguments = function, buffers, layouts
        self.places = [Place.of(code, buffers, layouts, index) for index in (header.result, header.twin)]

    def __call__(self, patch: Patch) -> None:
        pixels = patch.values, patch.pitch, patch.image, 0, patch.pixel, patch.count, patch.column, patch.columns
        self._code.invoke(*self._arguments, *epilogue.Patch(*pixels, patch.row_pitch, 0, patch.rows, patch.width))

    def fetch(self, patch: Patch) -> None:
        """Prefetch what it will read and write for one run of pixels."""
        for pixel in self._code.loop(patch.pixel, patch.pixel + patch.count):
            starts = [place.at(patch.image, pixel) + patch.column for place in self.places]
            for column in self._code.loop(0, patch.columns, self._code.line):
                for start in starts:
                    (start + column).prefetch()


def finish(cpu: target.Target, dtype: str, work: Epilogue, steady: tuple[bool, ...]) -> jit.MachineCode:
    """The code that a `Finisher` calls. `steady` tells which operands are the same at every pixel."""
    code = Code(dtype)
    integers = ["int64"] * (len(epilogue.Patch._fields) - 1)
    with code.function("finish", "int32", "ptr", "ptr", "ptr", *integers) as (buffers, layouts, values, *fields):
        tables = Pointer(buffers, "ptr"), Pointer(layouts, "int64")
        places = [Place.of(code, *tables, index) for index in range(len(steady) + 1)]
        _Sweeps(code, work.terms, steady, epilogue.Patch(Pointer(values, dtype), *fields), places).emit()
    return code.compile()


class _Pixel(NamedTuple):
    values: dict[int, Register]  # of the terms
    starts: list[Pointer]  # in each operand, and in the result


class _Sweeps:
    def __init__(
        self, code: Code, terms: tuple[Term, ...], steady: tuple[bool, ...], patch: epilogue.Patch, places: list[Place]
    ) -> None:
        self.code = code
        self.terms = terms
        self.patch = patch
        self.places = places
        self.corners = [place.at(patch.outer, patch.row) for place in places]
        self.is_steady: list[bool] = []
        for op, arguments in self.terms:
            is_steady = steady[arguments[0]] if op == "operand" else op == "number"
            self.is_steady.append(all(self.is_steady[term] for term in arguments) if op in OPERATIONS else is_steady)

    def emit(self) -> None:
        code, columns, block = self.code, self.patch.columns, self.code.line
        # Several vectors at a time hide the latency of a long chain, such as a polynomial.
        is_long = self.is_steady.count(False) > _SHORT_CHAIN or any(term.op in COSTLY for term in self.terms)
        vectors = _VECTORS if is_long else 1
        for column in code.loop(0, columns & -block, block):
            self._sweep(column, block, ceil_div(vectors * code.lanes, block), None)
        for column in code.loop(columns & -block, columns, code.lanes):
            start = code.max(code.min(column, columns - code.lanes), 0)  # the last vector overlaps, if it can
            self._sweep(start, code.lanes, ceil_div(vectors, 2), code.within(start, columns))

    def _sweep(self, column: Register, lanes: int, together: int, mask: Register | None) -> None:
        """Finish some channels of all the pixels, so many `together`. The last pixel may be done again."""
        code, patch = self.code, self.patch
        channel, steady = patch.column + column, _Pixel({}, self.corners)
        self._evaluate(True, [steady], channel, lanes, mask)
        for line in code.loop(0, patch.lines):
            firsts = [at + line * patch.line_step * place.pixel_step for at, place in zip(self.corners, self.places)]
            sums = patch.values + (line * patch.line_pitch + column)
            for first in code.loop(0, patch.rows, together):
                pixels = []
                for number in (first, *(code.min(first + more, patch.rows - 1) for more in range(1, together))):
                    starts = [start + number * place.pixel_step for start, place in zip(firsts, self.places)]
                    pixels.append(_Pixel({**steady.values, 0: (sums + number * patch.row_pitch).load(lanes)}, starts))
                self._evaluate(False, pixels, channel, lanes, mask)
                if mask is None:
                    self._store(pixels, channel, None)
                    continue
                is_whole = column + lanes <= patch.columns  # a masked store is slow
                with code.when(is_whole):
                    self._store(pixels, channel, None)
                with code.when(~is_whole):
                    self._store(pixels, channel, mask)

    def _store(self, pixels: list[_Pixel], channel: Register, mask: Register | None) -> None:
        for values, starts in pixels:
            (starts[-1] + channel).store(values[len(self.terms) - 1], mask)

    def _evaluate(
        self, is_steady: bool, pixels: list[_Pixel], channel: Register, lanes: int, mask: Register | None
    ) -> None:
        code = self.code
        for (index, (op, arguments)), (values, starts) in product(enumerate(self.terms), pixels):
            if self.is_steady[index] != is_steady or op == "product":
                continue
            if op == "number":
                values[index] = code.constant(float.fromhex(arguments[0]), code.dtype, lanes)
            elif op == "add" and self.terms[arguments[0]] == _ONE and self.terms[arguments[1]].op == "exp":
                values[index] = elementary.one_plus_exp(values[self.terms[arguments[1]].arguments[0]])
            elif op != "operand":
                values[index] = elementwise.compute(op, code.dtype, *(values[term] for term in arguments))
            elif arguments[1] != Level.COLUMN:
                values[index] = starts[arguments[0]].load().spread(lanes)
            else:
                values[index] = (starts[arguments[0]] + channel).load(lanes, mask)
