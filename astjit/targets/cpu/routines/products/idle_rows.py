"""The two products of a backward pass, without the rows that hardly any gradient reaches.

A loss that reads one token of a sentence, or ignores some labels, leaves the other rows of a gradient zero. Those of
padding are not zero but *faint*, since Paddle's softmax gives no probability below e^-64. Each routine here copies the
remaining rows together, and has the blocked product multiply those. A full gradient costs a glance at each row.

Both take what the blocked product does, and that routine and an epilogue that only copies as the last of their context.
"""

from typing import NamedTuple

import numpy as np

from astjit.ir.graph import Node
from astjit.targets.cpu.llvm.registers import Index, Register, Variable
from astjit.targets.cpu.routines.code import Code, Pointer, compiled
from astjit.targets.cpu.routines.epilogue import Finisher, Header, Patch
from astjit.targets.cpu.routines.products.matmul import Copiers, Product

_FAINT = 2.0**-70
_LEAST_SIDE = 64
_LEAST_WORK = 1 << 25  # multiply-adds, for which two more routines are worth compiling
_LEAST_IDLE_SHARE = 8  # one row in so many repays the copies


def suits(node: Node) -> bool:
    """Whether a product is one of a backward pass, and large enough for a look at its gradient."""
    if "gradient" not in node.kwargs:
        return False
    (rows, depth), columns = node.args[0].tensor.example_shape, node.result.tensor.example_shape[1]
    return min(rows, depth, columns) >= _LEAST_SIDE and rows * depth * columns >= _LEAST_WORK


def routine_for(node: Node, product: Product) -> str | None:
    """The name of the routine for a product that `suits`, if the rows that it would copy are contiguous."""
    if node.kwargs["gradient"] == 0:
        return "input_gradient" if product.a_step == 1 else None
    return "weight_gradient" if product.a_row == product.b_column == 1 else None


class _Matrix(NamedTuple):
    start: Pointer
    pitch: Index
    rows: Index
    width: Index


class _Survey(NamedTuple):
    """What `_survey` finds. A row is *active* if an element's magnitude is over a limit, or is NaN."""

    active: Register  # how many rows are
    peak: Register  # the largest magnitude in the others
    least: Register  # and the least


class _Call:
    """One call of either routine."""

    def __init__(self, code: Code, context: Pointer, buffers: Pointer, sizes: Pointer) -> None:
        self.code = code
        self.product = product = sizes.read(Product)
        self.a = buffers.follow(0, code.dtype) + product.a_offset
        self.b = buffers.follow(1, code.dtype) + product.b_offset
        self.finish = Finisher(code, context[0], buffers + 2, sizes + len(product))
        self.status = code.variable(0)
        self._arguments = context, buffers, sizes
        *self._copiers, self._blocked, self._copying = (context[1 + at] for at in range(len(Copiers._fields) + 2))

    def survey(self, matrix: _Matrix, limit: float, order: Pointer | None = None) -> _Survey:
        """With `order`, list there the numbers of the active rows, and then those of the others from the last back."""
        found = self.code.variable(0, len(_Survey._fields))
        limit_bits = int(np.array(limit, self.code.dtype).view(f"int{8 * self.code.itemsize}"))
        self.code.subroutine(_survey, found, order or found, int(order is not None), limit_bits, *matrix)
        return _Survey(found[0], *((found + at).to(self.code.dtype).load() for at in (1, 2)))

    def finite_survey(self, matrix: _Matrix) -> _Survey:
        """The survey in which only the rows that are not finite are active."""
        return self.survey(matrix, float(np.finfo(self.code.dtype).max))

    def is_worth_it(self, active: Register, rows: Register) -> Register:
        return (rows - active) * _LEAST_IDLE_SHARE >= rows

    def gather(self, together: Pointer, matrix: _Matrix, numbers: Pointer, count: Index) -> None:
        for at in self.code.loop(0, count):
            row = matrix.start + numbers[at] * matrix.pitch
            self.code.copy((together + at * matrix.width).address, row.address, matrix.width * self.code.itemsize)

    def multiply(self, result: Pointer, a: Pointer, b: Pointer, product: Product) -> None:
        """Compute a product of our own, with no epilogue."""
        sizes = *product._replace(a_offset=0, b_offset=0), *Header(0, 0, 1), 0, 0, 0, product.columns, 0
        tables = (self._copying, *self._copiers), [each.address for each in (a, b, result)], sizes
        self._invoke(*map(self.code.table, tables))

    def end(self, is_done: Register) -> None:
        """Unless the result is there, compute all of it as the blocked product does."""
        with self.code.when(~is_done):
            self._invoke(*self._arguments)
        self.code.return_if(self.status.load() > 0, 1)

    def _invoke(self, *tables: Pointer) -> None:
        with self.code.when(self.code.invoke(self._blocked, *tables).compare("ne", 0)):
            self.status.store(1)


def _input_gradient(call: _Call) -> None:
    """The gradient times a weight. A row of zeros gives zeros, if the weight is finite."""
    code, product = call.code, call.product
    rows, depth, columns = product.rows, product.depth, product.columns
    gradient, is_done = _Matrix(call.a, product.a_row, rows, depth), Variable(code.constant(False, "bool"))
    by_rows, by_columns = (product.b_step, depth, columns), (product.b_column, columns, depth)
    weight = _Matrix(call.b, *map(product.b_column.compare("eq", 1).select, by_rows, by_columns))
    with code.memory(rows * code.word) as (order,):
        order = order.to("int64")
        active = call.survey(gradient, 0.0, order).active
        with code.when(call.is_worth_it(active, rows), is_done):
            is_done.value = call.finite_survey(weight).active.compare("eq", 0)
        with code.when(is_done.value), code.memory(active * depth, (active + 1) * columns) as (together, sums):
            call.gather(together, gradient, order, active)
            call.multiply(sums, together, call.b, product._replace(rows=active, a_row=depth))
            code.clear((sums + active * columns).address, columns * code.itemsize)
            for (at,), _ in code.tasks([rows], code.thread_count(rows * columns * _LEAST_SIDE)):
                call.finish(Patch(sums + code.min(at, active) * columns, 0, 0, 0, order[at], 1, 0, columns))
    call.end(is_done.value)


def _weight_gradient(call: _Call) -> None:
    """An input, transposed, times the gradient. Faint rows are added after all, if they would show in any sum."""
    code, product, finish = call.code, call.product, call.finish
    rows, size = product.depth, product.rows * product.columns
    x = _Matrix(call.a, product.a_step, rows, product.rows)
    gradient = _Matrix(call.b, product.b_step, rows, product.columns)
    is_done, reach = Variable(code.constant(False, "bool")), Variable(code.constant(0, code.dtype))

    def add_up(result: Pointer, numbers: Pointer, count: Register) -> None:
        with code.memory(count * x.width, count * gradient.width) as (a, b):
            call.gather(a, x, numbers, count)
            call.gather(b, gradient, numbers, count)
            call.multiply(result, a, b, product._replace(depth=count, a_step=x.width, b_step=gradient.width))

    with code.memory(rows * code.word) as (order,):
        order = order.to("int64")
        active, faintest, _ = call.survey(gradient, _FAINT, order)
        with code.when(call.is_worth_it(active, rows), is_done, reach):
            unbounded, peak, _ = call.finite_survey(x)
            is_done.value = unbounded.compare("eq", 0)
            idle = (rows - active).convert("sitofp", code.dtype)
            reach.value = idle * (4 / float(np.finfo(code.dtype).eps)) * faintest * peak  # above it, they round away
        with code.when(is_done.value), code.memory(finish.is_copy.select(0, size)) as (spare,):
            sums = spare.unless(finish.is_copy, finish.result)
            add_up(sums, order, active)
            with code.when(reach.value > 0):
                least = call.finite_survey(_Matrix(sums, product.columns, product.rows, product.columns))
                with code.when((least.least < reach.value) | (least.active > 0)), code.memory(size) as (rest,):
                    add_up(rest, order + active, rows - active)
                    code.add_to(sums, rest, size)
            with code.when(~finish.is_copy):
                finish(Patch(sums, product.columns, 0, 0, 0, product.rows, 0, product.columns))
    call.end(is_done.value)


@compiled
def routine(code: Code, context: Pointer, buffers: Pointer, sizes: Pointer, name: str) -> None:
    write = {"input_gradient": _input_gradient, "weight_gradient": _weight_gradient}[name]
    write(_Call(code, context, buffers, sizes))


def _survey(code: Code, found: Pointer, order: Pointer, lists: Register, limit: Register, *fields: Register) -> None:
    """Magnitudes are compared by their bits, which puts NaN above all. An active row is read only until that shows."""
    matrix, lanes = _Matrix._make(fields), code.lanes
    integer, top = f"int{8 * code.itemsize}", (1 << 8 * code.itemsize - 1) - 1
    limit = limit if integer == "int64" else limit.convert("trunc", integer)
    active, peaks, leasts = (
        Variable(x) for x in (code.constant(0), *(code.constant(n, integer, lanes) for n in (0, top)))
    )
    for row in code.loop(0, matrix.rows, carried=[active, peaks, leasts]):
        start = matrix.start + row * matrix.pitch
        step, peak, least = map(Variable, (row, peaks.value, leasts.value))
        for column in code.loop(0, matrix.width, step, [peak, least]):
            mask = code.within(column, matrix.width)
            bits = (start + column).load_where(mask).reinterpret() & top
            peak.value = peak.value.intrinsic("smax", bits)
            least.value = least.value.intrinsic("smin", mask.select(bits, top))
            step.value = code.constant(lanes)
            with code.when(code.any(bits > limit), step, is_rare=True):
                step.value = code.constant(matrix.width)
        is_active = code.any(peak.value > limit)
        with code.when(lists > 0):
            (order + is_active.select(active.value, matrix.rows - 1 - (row - active.value))).store(row)
        active.value += is_active.convert("zext", "int64")
        peaks.value = is_active.select(peaks.value, peak.value)
        leasts.value = is_active.select(leasts.value, least.value)
    found.store(active.value)
    (found + 1).store(peaks.value.fold(lambda a, b: a.intrinsic("smax", b)))
    (found + 2).store(leasts.value.fold(lambda a, b: a.intrinsic("smin", b)))
