"""Weighted sums of rows that indices pick from a table, and their two gradients.

Vectors run along a row, which is the channels of a pixel, so one tap costs a few whole loads wherever it points.
The taps of each *point* are listed, or are the pairs from two lists. A *group* of points reads one table.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from astjit.ir.sizes import Extent
from astjit.targets.cpu.llvm.registers import Index, Register, Variable
from astjit.targets.cpu.routines.code import Code, Pointer, as_int64, ceil_div, compiled

_MOST_VECTORS = 4
_FEWEST_LANES = 2
_TASK_POINTS = 64
_TAP_COST = 8  # for each channel, in multiply-adds of a matrix product


class Tables(NamedTuple):
    """The routine's first sizes. Those of the taps follow."""

    number: Any
    rows: Any
    channels: Any
    offset: Any
    table_step: Any
    row_step: Any
    channel_step: Any


class Strip(NamedTuple):
    """The channels that are taken at a time."""

    lanes: int
    vectors: int
    is_ragged: bool  # whether the last strip of a row may stick out
    is_strided: bool  # whether the tables' channels lie apart

    @classmethod
    def covering(cls, channels: Extent, dtype: str, is_strided: bool) -> Strip:
        lanes, most = Code(dtype).lanes, 1 if is_strided else _MOST_VECTORS
        if not isinstance(channels, int):
            return cls(lanes, most, True, is_strided)
        lanes = min(lanes, max(_FEWEST_LANES, 1 << (channels - 1).bit_length()))
        vectors = max(1, ceil_div(channels, lanes))
        vectors = ceil_div(vectors, ceil_div(vectors, most))
        return cls(lanes, vectors, channels % (lanes * vectors) != 0, is_strided)


class _Tap(NamedTuple):
    row: Register  # which may be out of range
    place: Register  # in the list
    weight: Any  # None where the weights' gradient is wanted


_Taps = Callable[[Sequence[Variable]], Iterator[_Tap]]  # loops over a point's taps, and carries these variables


class _Listed:
    """The taps of `blend`, of which `layers` lie apart and `count` side by side."""

    def __init__(self, code: Code, buffers: Pointer, sizes: Pointer, layers: int, is_weighted: bool) -> None:
        self.code, self.layers, self.is_weighted = code, layers, is_weighted
        self.groups, self.points, self.count = (sizes[at] for at in range(3))
        self.index, self.weights = buffers.follow(0, "int32"), buffers.follow(1, code.dtype)
        self.result = buffers.follow(2, code.dtype)
        self.per_point = self.count * layers

    def table_of(self, group: Register) -> Register:
        return group

    def groups_of(self, table: Register) -> Iterator[Register]:
        yield table

    def at(self, group: Register, point: Register) -> _Taps:
        first, apart = (group * self.points + point) * self.count, self.groups * self.points * self.count

        def taps(carried: Sequence[Variable]) -> Iterator[_Tap]:
            for start in self.code.loop(first, first + self.count, carried=carried):
                for place in (start + apart * layer for layer in range(self.layers)):
                    yield _Tap(as_int64(self.index[place]), place, self.weights[place] if self.is_weighted else None)

        return taps


class _Paired:
    """The taps of `outer_blend`."""

    def __init__(self, code: Code, buffers: Pointer, sizes: Pointer) -> None:
        self.code = code
        self.groups, self.lines, self.down_count, self.columns, self.across_count = (sizes[at] for at in range(5))
        self.which, self.down, self.across = (buffers.follow(at, "int32") for at in (0, 1, 3))
        self.down_weights, self.across_weights, self.result = (buffers.follow(at, code.dtype) for at in (2, 4, 5))
        self.points, self.per_point = self.lines * self.columns, self.down_count * self.across_count

    def table_of(self, group: Register) -> Register:
        return as_int64(self.which[group])

    def groups_of(self, table: Register) -> Iterator[Register]:
        for group in self.code.loop(0, self.groups):
            with self.code.when(self.table_of(group).compare("eq", table)):
                yield group

    def at(self, group: Register, point: Register) -> _Taps:
        code, line = self.code, point // self.columns
        downwards = self._used(self.down, group * self.lines + line, self.down_count)
        sideways = self._used(self.across, (group - line) * self.columns + point, self.across_count)

        def taps(carried: Sequence[Variable]) -> Iterator[_Tap]:
            for first in code.loop(*downwards, carried=carried):
                down, share = as_int64(self.down[first]), self.down_weights[first]
                for second in code.loop(*sideways, carried=carried):
                    across, weight = as_int64(self.across[second]), share * self.across_weights[second]
                    yield _Tap(((down | across) < 0).select(-1, down + across), second, weight)

        return taps

    def _used(self, lists: Pointer, number: Register, length: Register) -> tuple[Register, Register]:
        """Where a list begins, and where it ends but for its padding."""
        start = number * length
        end = Variable(start)
        for place in self.code.loop(start, start + length, carried=[end]):
            end.value = (lists[place] < 0).select(end.value, place + 1)
        return start, end.value


class _Channels:
    """One strip of any row. `nowhere` stands for the rows that are out of range."""

    def __init__(self, code: Code, strip: Strip, tables: Tables, first: Register, nowhere: Pointer) -> None:
        self.code, self.strip, self.tables, self.first, self.nowhere = code, strip, tables, first, nowhere
        starts = [first + number * strip.lanes for number in range(strip.vectors)]
        self.masks = [code.within(start, tables.channels, strip.lanes) if strip.is_ragged else None for start in starts]

    def load(self, start: Pointer) -> list[Register]:
        parts = ((start + number * self.strip.lanes, mask) for number, mask in enumerate(self.masks))
        return [part.load(self.strip.lanes, mask) for part, mask in parts]

    def store(self, start: Pointer, vectors: Sequence[Register]) -> None:
        for number, (vector, mask) in enumerate(zip(vectors, self.masks)):
            (start + number * self.strip.lanes).store(vector, mask)

    def of_row(self, table: Pointer, rows: Index, row: Register) -> Pointer:
        start = table + self.first * self.tables.channel_step + row * self.tables.row_step
        return start.unless(row.compare("uge", rows), self.nowhere)

    def read(self, table: Pointer, rows: Index, row: Register) -> list[Register]:
        start, lanes = self.of_row(table, rows, row), self.strip.lanes
        if not self.strip.is_strided:
            return self.load(start)
        is_inside, (mask,) = row.compare("ult", rows).spread(lanes), self.masks
        each = start + self.code.vector(range(lanes), "int64") * self.tables.channel_step
        return [each.load_where(is_inside & mask if mask else is_inside)]


class _Blending:
    """Writes the three kinds of routine. `first` is the tables, or for `spread` the gradient of the sums."""

    def __init__(
        self, code: Code, buffers: Pointer, sizes: Pointer, kind: str, strip: Strip, layers: int | None
    ) -> None:
        self.code, self.strip, self.width = code, strip, strip.lanes * strip.vectors
        self.tables, self.first = sizes.read(Tables), buffers.follow(0, code.dtype)
        rest = buffers + 1, sizes + len(Tables._fields)
        self.taps = taps = _Paired(code, *rest) if layers is None else _Listed(code, *rest, layers, kind != "dots")
        self.workers = code.thread_count(taps.groups * taps.points * taps.per_point * self.tables.channels * _TAP_COST)

    def sum(self) -> None:
        code, strip = self.code, self.strip
        for table, rows, taps, at, zeros in self._points():
            for channels in self._strips(zeros):
                sums = [Variable(code.constant(0.0, code.dtype, strip.lanes)) for _ in range(strip.vectors)]
                for tap in taps(sums):
                    for total, part in zip(sums, channels.read(table, rows, tap.row)):
                        total.value = part.intrinsic("fmuladd", tap.weight, total.value)
                channels.store(self.taps.result + at + channels.first, [total.value for total in sums])

    def dots(self) -> None:
        code = self.code
        assert isinstance(self.taps, _Listed)
        gradient = self.taps.weights  # which it is given in their place
        for table, rows, taps, at, zeros in self._points():
            for tap in taps(()):
                total = Variable(code.constant(0.0, code.dtype, self.strip.lanes))
                for channels in self._strips(zeros, total):
                    factors = channels.load(gradient + at + channels.first)
                    for part, factor in zip(channels.read(table, rows, tap.row), factors):
                        total.value = part.intrinsic("fmuladd", factor, total.value)
                (self.taps.result + tap.place).store(total.value.fold())

    def spread(self) -> None:
        """A task adds to one strip of one table, so its order of additions is that of the taps."""
        code, tables, taps = self.code, self.tables, self.taps
        for (number, strip), _ in code.tasks([tables.number, ceil_div(tables.channels, self.width)], self.workers):
            table = taps.result + number * tables.table_step
            channels = _Channels(code, self.strip, tables, strip * self.width, self._zeros())
            zeros = [code.constant(0.0, code.dtype, self.strip.lanes)] * self.strip.vectors
            for row in code.loop(0, tables.rows):
                channels.store(channels.of_row(table, tables.rows, row), zeros)
            for group in taps.groups_of(number):
                for point in code.loop(0, taps.points):
                    given = channels.load(self.first + (group * taps.points + point) * tables.channels + channels.first)
                    for tap in taps.at(group, point)(()):
                        start = channels.of_row(table, tables.rows, tap.row)
                        pairs = zip(given, channels.load(start))
                        channels.store(start, [part.intrinsic("fmuladd", tap.weight, old) for part, old in pairs])

    def _points(self) -> Iterator[tuple[Pointer, Register, _Taps, Register, Pointer]]:
        """Loop over all points. Gives the table, how many rows it has, the taps, the place of the sum, and zeros."""
        code, tables, taps = self.code, self.tables, self.taps
        for (group, block), _ in code.tasks([taps.groups, ceil_div(taps.points, _TASK_POINTS)], self.workers):
            number, zeros = taps.table_of(group), self._zeros()
            table = self.first + (tables.offset + number * tables.table_step)
            rows = number.compare("ult", tables.number).select(tables.rows, 0)
            for point in code.loop(block * _TASK_POINTS, code.min((block + 1) * _TASK_POINTS, taps.points)):
                yield table, rows, taps.at(group, point), (group * taps.points + point) * tables.channels, zeros

    def _strips(self, zeros: Pointer, *carried: Variable) -> Iterator[_Channels]:
        for first in self.code.loop(0, self.tables.channels, self.width, carried):
            yield _Channels(self.code, self.strip, self.tables, first, zeros)

    def _zeros(self) -> Pointer:
        size = self.width * self.code.itemsize
        self.code.clear(zeros := self.code.stack(size), size)
        return Pointer(zeros, self.code.dtype)


@compiled
def routine(
    code: Code, context: Pointer, buffers: Pointer, sizes: Pointer, kind: str, strip: Strip, layers: int | None
) -> None:
    """`kind` is "sum", "dots" or "spread". Without `layers`, the taps are pairs."""
    getattr(_Blending(code, buffers, sizes, kind, strip, layers), kind)()
