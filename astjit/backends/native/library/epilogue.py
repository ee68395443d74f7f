"""The elementwise work that a routine does on each strip of its result, while the strip is still in the cache.

Every routine sees its result as five axes: outer, inner, row, line and column. An epilogue's operands and the result
are strided views over them, so one compiled epilogue serves every size and every routine.
"""

from dataclasses import dataclass
from enum import IntEnum
from functools import lru_cache
from typing import Any, NamedTuple

from astjit.backends.native import jit, target
from astjit.backends.native.library.code import Code, Term
from astjit.ops.primitives import COMPARISONS

_INTRINSICS = {"abs": "fabs", "sqrt": "sqrt"}
OPERATIONS = frozenset({"add", "sub", "mul", "div", "neg", "maximum", "minimum", "select", *_INTRINSICS, *COMPARISONS})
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

    values: Term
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

    function: Term
    buffers: Term
    layouts: Term

    def __call__(self, patch: Patch) -> None:
        self.function.code.call("i32", self.function, self.buffers, self.layouts, *patch)


@lru_cache(maxsize=256)
def load(cpu: target.Target, dtype: str, epilogue: Epilogue) -> jit.MachineCode:
    code = Code(dtype)
    integers = ["i64"] * (len(Patch._fields) - 1)
    with code.function("finish", "ptr", "ptr", "ptr", *integers) as (buffers, layouts, *fields):
        patch = Patch(*fields)
        views = [
            _View.at(patch, buffers.to("ptr")[position], layouts.to("i64") + position * _LAYOUT_LENGTH)
            for position in range(epilogue.operand_count + 1)
        ]
        # Masked stores are slow, so a line is covered by overlapping vectors of the greatest width that fits in it.
        for lanes in [*(width for width in (16, 8, 4) if width <= code.lanes), 1]:
            fits = patch.columns >= lanes
            with code.when(fits):
                _emit_loops(code, epilogue, patch, views, lanes)
            code.return_if(fits)
    return code.load()


class _View(NamedTuple):
    corner: Term
    row_stride: Term
    line_stride: Term

    @classmethod
    def at(cls, patch: Patch, buffer: Term, layout: Term) -> "_View":
        offset, outer, inner, row, line = (layout[index] for index in range(_LAYOUT_LENGTH))
        offset += patch.outer * outer + patch.inner * inner + patch.row * row + patch.line * line
        return cls(buffer + offset, row, line * patch.line_step)


def _emit_loops(code: Code, epilogue: Epilogue, patch: Patch, views: list[_View], lanes: int) -> None:
    levels = epilogue.levels()
    values: dict[int, Term] = {}

    def evaluate(level: Level, addresses: list[Term]) -> None:
        for index, (op, arguments) in enumerate(epilogue.steps):
            if levels[index] != level or op == "product":
                continue
            if op == "number":
                values[index] = code.filled(float.fromhex(arguments[0]), lanes)
            elif op == "operand":
                address = addresses[arguments[0]]
                values[index] = address.load(lanes) if level == Level.COLUMN else address.load().splat(lanes)
            else:
                values[index] = _apply(code, op, [values[argument] for argument in arguments])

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


def _apply(code: Code, op: str, operands: list[Term]) -> Term:
    first = operands[0]
    if op in COMPARISONS:
        return first.compare(op, operands[1])
    if op in _INTRINSICS:
        return code.intrinsic(_INTRINSICS[op], first)
    if op == "select":
        return code.select(*operands)
    if op == "neg":
        return code.emit(first.type, f"fneg {first}")
    if op in ("maximum", "minimum"):
        return code.intrinsic(op, *operands)
    return first.operate(op, operands[1])
