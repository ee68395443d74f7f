"""Pooling over windows that are large, far apart or of uneven size, and its gradients.

A stencil has a lane for each window, which fails when windows are few. Here lanes lie along the source: the lines of a
row of windows are folded into one, and then each window's part of that. The gradient of a sum is such a sum too, since
the windows that hold an element lie side by side.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from astjit.targets.cpu.llvm.registers import Register, Variable
from astjit.targets.cpu.routines.channels_first import stencils
from astjit.targets.cpu.routines.code import Code, Pointer, as_int32, as_int64, ceil_div, compiled, larger

_TASK_ELEMENTS = 1 << 14
_ELEMENT_COST = 4  # in multiply-adds of a matrix product
_LEAST_AHEAD = 512  # elements
_NOWHERE = (1 << 31) - 1


class Planes(NamedTuple):
    """The routine's first sizes. `Bounds` for the lines and for the columns follow."""

    planes: Any
    height: Any
    width: Any
    windows_down: Any
    windows_across: Any


class Bounds(NamedTuple):
    """Window `i` of an axis is `range((i * step + start) // divisor, (i * step + stop) // divisor)`, clipped."""

    step: Any
    start: Any
    stop: Any
    divisor: Any

    @classmethod
    def sliding(cls, window: int, stride: int, padding: int) -> "Bounds":
        return cls(stride, -padding, window - padding, 1)

    @classmethod
    def adaptive(cls, size: Any, count: Any) -> "Bounds":
        return cls(size, 0, size + count - 1, count)

    def inverse(self) -> "Bounds":
        """For each element, the windows that hold it."""
        reach = self.divisor + self.step - 1
        return Bounds(self.divisor, reach - self.stop, reach - self.start, self.step)


class _Run(NamedTuple):
    """The windows before `end`, and after the run before, which all cover `range(start, stop)`."""

    start: Any
    stop: Any
    end: Any


class _Table(NamedTuple):
    """The runs of one axis, after a word that counts them."""

    words: Pointer

    def fill(self, code: Code, bounds: Bounds, size: Register, windows: Register, merges: bool) -> None:
        length, start, stop = variables = [Variable(code.constant(number)) for number in (0, -1, -1)]
        for window in code.loop(0, windows, carried=variables):
            ends = [(window * bounds.step + end) // bounds.divisor for end in (bounds.start, bounds.stop)]
            first, last = (code.min(code.max(end, 0), size) for end in ends)
            is_new = first.compare("ne", start.value) | last.compare("ne", stop.value)
            length.value += is_new.select(1, 0) if merges else 1
            start.value, stop.value = first, last
            for field, number in enumerate(_Run(first, last, window + 1)):
                (self._entry(length.value - 1) + field).store(number)
        self.words.store(length.value)

    def runs(self, code: Code) -> Iterator[tuple[Register, _Run]]:
        """Loop over the runs, each with its first window."""
        first = Variable(code.constant(0))
        for number in code.loop(0, self.words[0], carried=[first]):
            run = self._entry(number).read(_Run)
            yield first.value, run
            first.value = run.end

    def _entry(self, number: Register) -> Pointer:
        return self.words + (number * len(_Run._fields) + 1)


@compiled
def routine(code: Code, context: Pointer, buffers: Pointer, sizes: Pointer, kind: str) -> None:
    """Pool by "sum", by "max" with eager's treatment of NaN, or by "max_of_numbers", which passes over NaN.

    "route" takes a source, its maxima and their gradients, and adds each gradient to the first element of its window
    that equals the maximum.
    """
    shape = sizes.read(Planes)
    bounds = [(sizes + len(shape) + axis * len(Bounds._fields)).read(Bounds) for axis in (0, 1)]
    tensors = [buffers.follow(index, code.dtype) for index in range(4 if kind == "route" else 2)]
    area = shape.height * shape.width + shape.windows_down * shape.windows_across
    code.return_if((shape.planes * area).compare("eq", 0))
    code.return_if(area >= _NOWHERE, 1)
    workers = code.thread_count(shape.planes * area * _ELEMENT_COST)
    block = code.even_part(shape.planes, _TASK_ELEMENTS // area)
    axes = (shape.height, shape.windows_down), (shape.width, shape.windows_across)
    table_sizes = [(windows + 1) * (len(_Run._fields) * code.word) for _, windows in axes]
    scratch = shape.width, shape.windows_across, *table_sizes
    for (task,), (folded, line, *memory) in code.tasks([ceil_div(shape.planes, block)], workers, *scratch):
        down, across = (_Table(words.to("int64")) for words in memory)
        with code.once():
            for table, own, axis in zip((down, across), bounds, axes):
                table.fill(code, own, *axis, merges=kind != "route")
        first = task * block
        planes = first, code.min(first + block, shape.planes)
        if kind == "route":
            _route(code, shape, down, across, planes, *tensors)
        else:
            _Pooling(code, kind, shape, folded, line).emit(down, across, planes, *tensors)


class _Pooling(NamedTuple):
    code: Code
    kind: str
    shape: Planes
    folded: Pointer  # the lines of a row of windows, as one
    line: Pointer  # of the result

    def emit(
        self, down: _Table, across: _Table, planes: tuple[Register, Register], source: Pointer, result: Pointer
    ) -> None:
        code, shape = self.code, self.shape
        end = planes[1] * shape.windows_down * shape.windows_across
        for plane in code.loop(*planes):
            image = source + plane * (shape.height * shape.width)
            for first_line, lines in down.runs(code):
                has_nan = self._fold_lines(image, lines)
                for first, columns in across.runs(code):
                    value = Variable(self._fold_columns(columns))
                    if self.kind == "max":
                        with code.when(has_nan, value, is_rare=True):
                            value.value = self._maximum_in_order(image, lines, columns)
                    for position in code.loop(first, columns.end, code.lanes):
                        (self.line + position).store(value.value.spread(code.lanes))
                for line in code.loop(first_line, lines.end):
                    self._store_line(result, (plane * shape.windows_down + line) * shape.windows_across, end)

    @property
    def _initial(self) -> float:
        return stencils.FOLDS["sum" if self.kind == "sum" else "max"].initial

    def _combine(self, state: Register, x: Register) -> Register:
        return state + x if self.kind == "sum" else larger(x, state)

    def _fold_lines(self, image: Pointer, lines: _Run) -> Register:
        """Fill `folded`, and tell whether the lines hold a NaN."""
        code, width = self.code, self.shape.width
        ahead = code.max((lines.stop - lines.start) * width, _LEAST_AHEAD)
        is_nan = Variable(code.constant(False, "bool", code.lanes))
        for x in code.loop(0, width, code.lanes, [is_nan]):
            mask, state = code.within(x, width), Variable(code.filled(self._initial))
            for y in code.loop(lines.start, lines.stop, carried=[state, is_nan]):
                start = image + (y * width + x)
                (start + ahead).prefetch()  # the CPU does not foresee a walk down the lines
                values = start.load_where(mask)
                state.value = self._combine(state.value, values)
                is_nan.value |= values.compare("uno", values)
            (self.folded + x).store(state.value)
        return code.any(is_nan.value)

    def _fold_columns(self, columns: _Run) -> Register:
        code = self.code
        state = Variable(code.constant(self._initial, code.dtype))
        rest = columns.start + (columns.stop - columns.start & -code.lanes)
        with code.when(rest > columns.start, state):
            states = Variable(code.filled(self._initial))
            for x in code.loop(columns.start, rest, code.lanes, [states]):
                states.value = self._combine(states.value, (self.folded + x).load(code.lanes))
            state.value = states.value.fold(self._combine)
        for x in code.loop(rest, columns.stop, carried=[state]):
            state.value = self._combine(state.value, self.folded[x])
        return state.value

    def _maximum_in_order(self, image: Pointer, lines: _Run, columns: _Run) -> Register:
        """As eager finds it: a NaN replaces the maximum so far, and the next element replaces the NaN."""
        code = self.code
        best = Variable(code.constant(self._initial, code.dtype))
        for y in code.loop(lines.start, lines.stop, carried=[best]):
            for x in code.loop(columns.start, columns.stop, carried=[best]):
                value = image[y * self.shape.width + x]
                best.value = larger(best.value, value)
        return best.value

    def _store_line(self, result: Pointer, start: Register, end: Register) -> None:
        """Masked stores are slow, so a vector spills into the next line unless the task's results `end` there."""
        code = self.code
        for x in code.loop(0, self.shape.windows_across, code.lanes):
            values, room = (self.line + x).load(code.lanes), end - (start + x)
            with code.when(room >= code.lanes):
                (result + (start + x)).store(values)
            with code.when(room < code.lanes, is_rare=True):
                (result + (start + x)).store(values, code.within(0, room))


def _route(
    code: Code, shape: Planes, down: _Table, across: _Table, planes: tuple[Register, Register], *tensors: Pointer
) -> None:
    source, maxima, gradients, result = tensors
    area = shape.height * shape.width
    code.clear((result + planes[0] * area).address, (planes[1] - planes[0]) * area * code.itemsize)
    for plane in code.loop(*planes):
        for line, lines in down.runs(code):
            for column, columns in across.runs(code):
                window = (plane * shape.windows_down + line) * shape.windows_across + column
                found = _find(code, maxima[window], source + plane * area, shape.width, lines, columns)
                with code.when(found < _NOWHERE):
                    element = result + (plane * area + found)
                    element.store(element.load() + gradients[window])


def _find(code: Code, wanted: Register, image: Pointer, width: Register, lines: _Run, columns: _Run) -> Register:
    """The position in the image of the window's first element that equals a number, or `_NOWHERE`."""
    found = Variable(code.constant(_NOWHERE, "int32", code.lanes))
    for x in code.loop(columns.start, columns.stop, code.lanes, [found]):
        mask = code.within(x, columns.stop)
        for y in code.loop(lines.start, lines.stop, carried=[found]):
            start = y * width + x
            hits = mask & (image + start).load_where(mask).compare("eq", wanted)
            positions = as_int32(start) + code.vector(range(code.lanes), "int32")
            found.value = found.value.intrinsic("smin", hits.select(positions, _NOWHERE))
    return as_int64(found.value.fold(lambda a, b: a.intrinsic("smin", b)))
