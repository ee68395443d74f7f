"""The elementwise work that a routine does on each strip of its result, while the strip is still in the cache.

Every routine sees its result as five axes: outer, inner, row, line and column. An epilogue's operands and the result
are strided views over them, so one compiled epilogue serves every size and every routine.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from functools import lru_cache
from typing import Any, NamedTuple

from astjit.ir.primitives import COMPARISONS
from astjit.targets.cpu.llvm import elementwise, jit, target
from astjit.targets.cpu.llvm.registers import Index, Register
from astjit.targets.cpu.routines.code import Code, Pointer
from astjit.targets.cpu.routines.tiles import Fetch

COSTLY = frozenset({"exp", "tanh", "erf", "log", "log1p"})
OPERATIONS = COSTLY | COMPARISONS | {"add", "sub", "mul", "div", "neg", "abs", "sqrt", "maximum", "minimum", "select"}
MOST_OPERANDS = 8
LAYOUT_LENGTH = 5  # the offset of a view, and its strides but for the last


class Level(IntEnum):
    """The innermost loop in which a value changes."""

    ROW = 0
    LINE = 1
    COLUMN = 2


class Term(NamedTuple):
    """One value: a primitive on earlier terms, "product", "operand" (position, level) or "number" (hex)."""

    op: str
    arguments: tuple[Any, ...] = ()


@dataclass(frozen=True)
class Epilogue:
    """An expression in the routine's product, whose last term is stored. By default it only copies."""

    terms: tuple[Term, ...] = (Term("product"),)

    @property
    def is_copy(self) -> bool:
        return len(self.terms) == 1

    def levels(self) -> list[Level]:
        levels: list[Level] = []
        for op, arguments in self.terms:
            if op in OPERATIONS:
                levels.append(max(levels[index] for index in arguments))
            else:
                levels.append(arguments[1] if op == "operand" else Level.ROW if op == "number" else Level.COLUMN)
        return levels


class Patch(NamedTuple):
    """A finished part of the result: where it is in scratch memory, and where it belongs."""

    values: Pointer
    row_pitch: Any
    outer: Any
    inner: Any
    row: Any
    rows: Any
    column: Any
    columns: Any
    line_pitch: Any = 0
    line: Any = 0
    lines: Any = 1
    line_step: Any = 1


class Header(NamedTuple):
    """The sizes that come before the layouts. Buffers are counted from the epilogue's first."""

    result: Any
    twin: Any  # an operand that is laid out as the result is, or else the result
    is_copy: Any  # whether the epilogue leaves every value as it is


class Finisher:
    """A routine's handle on its epilogue: the code, and the buffers and sizes that follow the routine's own."""

    def __init__(self, code: Code, function: Register, buffers: Pointer, sizes: Pointer) -> None:
        header = sizes.read(Header)
        self._code, self._operands = code, header.result
        self._arguments = function, buffers, sizes + len(header)
        self.result = buffers.follow(header.result, code.dtype)
        self.twin = buffers.follow(header.twin, code.dtype)
        self.has_twin = header.twin.compare("ne", header.result)
        self.is_copy = header.is_copy > 0

    def __call__(self, patch: Patch) -> None:
        self._code.invoke(*self._arguments, *patch)

    def aside(self, patch: Patch, destination: Pointer) -> None:
        """Finish the lines of one row into memory that is laid out as the patch is, and not into the result."""
        code, count, (function, buffers, layouts) = self._code, self._operands, self._arguments
        own_buffers, own_layouts = (code.variable(0, (MOST_OPERANDS + 1) * words) for words in (1, LAYOUT_LENGTH))
        code.copy(own_buffers.address, buffers.address, count * 8)
        code.copy(own_layouts.address, layouts.address, count * LAYOUT_LENGTH * 8)
        (own_buffers + count).store(destination.address)
        for field, size in enumerate((-(patch.line * patch.line_pitch + patch.column), 0, 0, 0, patch.line_pitch)):
            (own_layouts + count * LAYOUT_LENGTH + field).store(size)
        code.invoke(function, own_buffers, own_layouts, *patch)

    def fetches(self, offset: Register, rows: Register, row_pitch: Register) -> list[Fetch]:
        """What to prefetch while these rows of the result are computed, so that the epilogue does not wait for it."""
        distances = row_pitch * self._code.itemsize, self._code.panel * self._code.itemsize
        return [
            Fetch(self.result + offset, rows, *distances),
            Fetch(self.twin + offset, self.has_twin.select(rows, 0), *distances),
        ]


@lru_cache(maxsize=256)
def finish(cpu: target.Target, dtype: str, epilogue: Epilogue) -> jit.MachineCode:
    """The code that applies an epilogue to a `Patch` and stores the result, as a `Finisher` calls it."""
    code = Code(dtype)
    operands = sum(term.op == "operand" for term in epilogue.terms)
    integers = ["int64"] * (len(Patch._fields) - 1)
    with code.function("finish", "int32", "ptr", "ptr", "ptr", *integers) as (buffers, layouts, values, *fields):
        patch = Patch(Pointer(values, dtype), *fields)
        views = [_View.at(patch, buffers, layouts, index) for index in range(operands + 1)]
        _Loops(code, epilogue, patch, views).emit()
    return code.compile()


class _View(NamedTuple):
    corner: Pointer
    row_stride: Register
    line_stride: Register

    @classmethod
    def at(cls, patch: Patch, buffers: Register, layouts: Register, index: int) -> "_View":
        buffer = Pointer(buffers, "ptr").follow(index, patch.values.dtype)
        layout = Pointer(layouts, "int64") + index * LAYOUT_LENGTH
        offset, outer, inner, row, line = (layout[field] for field in range(LAYOUT_LENGTH))
        offset += patch.outer * outer + patch.inner * inner + patch.row * row + patch.line * line
        return cls(buffer + offset, row, line * patch.line_step)


class _Loops:
    def __init__(self, code: Code, epilogue: Epilogue, patch: Patch, views: list[_View]) -> None:
        self.code = code
        self.terms = epilogue.terms
        self.levels = epilogue.levels()
        self.patch = patch
        self.views = views
        self.values: dict[int, Register] = {}

    def emit(self) -> None:
        code, patch, views = self.code, self.patch, self.views
        for row in code.loop(0, patch.rows):
            per_row = [view.corner + row * view.row_stride for view in views]
            self._evaluate(Level.ROW, per_row, Pointer.load)
            for line in code.loop(0, patch.lines):
                per_line = [start + line * view.line_stride for start, view in zip(per_row, views)]
                self._evaluate(Level.LINE, per_line, Pointer.load)
                products = patch.values + (row * patch.row_pitch + line * patch.line_pitch)
                self._line(products, [start + patch.column for start in per_line])

    def _line(self, products: Pointer, starts: list[Pointer]) -> None:
        """Finish one line. Masked stores are slow, so whole vectors cover it if one fits, and the last overlaps."""
        code, scalars, left = self.code, self.values, self.patch.columns
        # Several vectors at a time hide the latency of a long polynomial, and `erf` has two in a row.
        operations = {term.op for term in self.terms}
        vectors = 4 if "erf" in operations and code.cpu.vector_bytes < 64 else 2
        for lanes in [vectors * code.lanes] * bool(operations & COSTLY) + [code.lanes]:
            self.values = {index: value.spread(lanes) for index, value in scalars.items()}
            fits = left >= lanes
            for column in code.loop(0, fits.select(left, 0), lanes):
                self._vector(products, starts, code.min(column, left - lanes), lanes, None)
            left = fits.select(0, left)
        with code.when(left > 0):
            self._vector(products, starts, 0, code.lanes, code.within(0, left))

    def _vector(
        self, products: Pointer, starts: list[Pointer], column: Index, lanes: int, mask: Register | None
    ) -> None:
        def read(start: Pointer) -> Register:
            return (start + column).load(lanes, mask)

        self.values[0] = read(products)
        self._evaluate(Level.COLUMN, starts, read)
        (starts[-1] + column).store(self.values[len(self.terms) - 1], mask)

    def _evaluate(self, level: Level, starts: list[Pointer], read: Callable[[Pointer], Register]) -> None:
        code, values = self.code, self.values
        for index, (op, arguments) in enumerate(self.terms):
            if self.levels[index] != level or op == "product":
                continue
            if op == "number":
                values[index] = code.constant(float.fromhex(arguments[0]), code.dtype)
            elif op == "operand":
                values[index] = read(starts[arguments[0]])
            else:
                values[index] = elementwise.compute(op, code.dtype, *(values[term] for term in arguments))
