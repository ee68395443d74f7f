"""The elementwise work that a routine does on each strip of its result, while the strip is still in the cache.

Every routine sees its result as five axes: outer, inner, row, line and column. An epilogue's operands and the result
are strided views over them, so one compiled epilogue serves every size and every routine.
"""

from dataclasses import dataclass
from enum import IntEnum
from functools import lru_cache
from typing import Any, NamedTuple

from astjit.backends.native import arithmetic, jit, target
from astjit.backends.native.assembly import Register
from astjit.backends.native.library.code import Code, Pointer
from astjit.ops.primitives import COMPARISONS

_COSTLY = frozenset({"exp", "tanh", "erf", "log", "log1p"})
OPERATIONS = _COSTLY | COMPARISONS | {"add", "sub", "mul", "div", "neg", "abs", "sqrt", "maximum", "minimum", "select"}
_LAYOUT_LENGTH = 5  # the offset of a view, and its strides but for the last


class Level(IntEnum):
    """The innermost loop in which a value changes."""

    ROW = 0
    LINE = 1
    COLUMN = 2


class Step(NamedTuple):
    """`op` is a primitive on earlier steps, "product", "operand" (its position, its level) or "number" (its hex)."""

    op: str
    arguments: tuple[Any, ...] = ()


@dataclass(frozen=True)
class Epilogue:
    steps: tuple[Step, ...] = (Step("product"),)

    @property
    def operand_count(self) -> int:
        return sum(step.op == "operand" for step in self.steps)

    def levels(self) -> list[Level]:
        levels: list[Level] = []
        for op, arguments in self.steps:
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


class Finisher(NamedTuple):
    """A routine's handle on its epilogue: the code, and the buffers and sizes that follow the routine's own."""

    code: Code
    function: Register
    buffers: Pointer
    layouts: Pointer

    def __call__(self, patch: Patch) -> None:
        self.code.invoke(self.function, self.buffers, self.layouts, *patch)


@lru_cache(maxsize=256)
def load(cpu: target.Target, dtype: str, epilogue: Epilogue) -> jit.MachineCode:
    code = Code(dtype)
    integers = ["int64"] * (len(Patch._fields) - 1)
    with code.function("finish", "ptr", "ptr", "ptr", *integers) as (buffers, layouts, values, *fields):
        patch = Patch(Pointer(values, dtype), *fields)
        views = [
            _View.at(
                patch,
                Pointer(buffers, "ptr").follow(position, dtype),
                Pointer(layouts, "int64") + position * _LAYOUT_LENGTH,
            )
            for position in range(epilogue.operand_count + 1)
        ]
        # Masked stores are slow, so a line is covered by overlapping vectors of the greatest width that fits in it.
        # Two at a time hide the latency of a long polynomial.
        widest = code.lanes * (2 if any(step.op in _COSTLY for step in epilogue.steps) else 1)
        for lanes in [*(width for width in (32, 16, 8, 4) if width <= widest), 1]:
            fits = patch.columns >= lanes
            with code.when(fits):
                _emit_loops(code, epilogue, patch, views, lanes)
            code.return_if(fits)
    return code.compile()


class _View(NamedTuple):
    corner: Pointer
    row_stride: Register
    line_stride: Register

    @classmethod
    def at(cls, patch: Patch, buffer: Pointer, layout: Pointer) -> "_View":
        offset, outer, inner, row, line = (layout[index] for index in range(_LAYOUT_LENGTH))
        offset += patch.outer * outer + patch.inner * inner + patch.row * row + patch.line * line
        return cls(buffer + offset, row, line * patch.line_step)


def _emit_loops(code: Code, epilogue: Epilogue, patch: Patch, views: list[_View], lanes: int) -> None:
    levels = epilogue.levels()
    values: dict[int, Register] = {}

    def evaluate(level: Level, addresses: list[Pointer]) -> None:
        for index, (op, arguments) in enumerate(epilogue.steps):
            if levels[index] != level or op == "product":
                continue
            if op == "number":
                values[index] = code.filled(float.fromhex(arguments[0]), lanes)
            elif op == "operand":
                address = addresses[arguments[0]]
                values[index] = address.load(lanes) if level == Level.COLUMN else address.load().spread(lanes)
            else:
                values[index] = arithmetic.compute(op, code.dtype, *(values[argument] for argument in arguments))

    last_column = patch.columns - lanes
    for row in code.range(0, patch.rows):
        rows = [view.corner + row * view.row_stride for view in views]
        evaluate(Level.ROW, rows)
        for line in code.range(0, patch.lines):
            lines = [start + line * view.line_stride for start, view in zip(rows, views)]
            evaluate(Level.LINE, lines)
            lines = [start + patch.column for start in lines]
            products = patch.values + (row * patch.row_pitch + line * patch.line_pitch)
            for column in code.range(0, patch.columns, lanes):
                column = code.min(column, last_column)
                values[0] = (products + column).load(lanes)
                evaluate(Level.COLUMN, [start + column for start in lines])
                (lines[-1] + column).store(values[len(levels) - 1])
