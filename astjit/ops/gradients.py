"""Reverse-mode differentiation of primitives. It is written in primitives, so it can be applied to its own results.

A primitive has one rule for each operand: `rule(g, y, *operands, **attributes)`, where `y` is the primitive's result
and `g` the gradient of `y`. None stands for an operand with no slope.

Each rule is the formula of Paddle's kernel, in its order of operations, since that decides where zero meets infinity.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from astjit.ops.builder import check
from astjit.ops.scalars import example, replaced, same
from astjit.ops.tensors import Tensor, concat, elementwise, emit, full, gated, iota, select

Rule = Callable[..., Tensor] | None


def _zeros_like(x: Tensor) -> Tensor:
    return full(x.shape, 0, x.dtype)


def _transposed(x: Tensor) -> Tensor:
    return x.move(x.ndim - 1, x.ndim - 2)


def _product(a: Tensor, b: Tensor) -> Tensor:
    return emit("matmul", [a, b], a.dtype, [*a.shape[:-1], b.shape[-1]])


def _share(g: Tensor, wins: Tensor, ties: Tensor) -> Tensor:
    return gated(g, wins) + gated(g * 0.5, ties)


def _extremum(g: Tensor, y: Tensor, x: Tensor, axes: Sequence[int]) -> Tensor:
    is_best = x.eq(y)
    ties = is_best.cast(x.dtype).sum(axes)  # none where the result is NaN
    is_alone = (x.size == y.size) * (x.size > 1)  # along axes of size 1 Paddle does not divide
    return gated(g / elementwise("maximum", ties, is_alone), is_best)


def _magnitude(g: Tensor, y: Tensor, x: Tensor) -> Tensor:
    plain = x.detach()
    unit = select(x > 0, full((), 1, x.dtype), -1) + (plain - plain)  # x / abs(x), which is NaN at an infinity
    return select(x.eq(0), 0, g * unit)


def _base(g: Tensor, y: Tensor, base: Tensor, exponent: Tensor) -> Tensor:
    return select(exponent.eq(0), 0, g * (exponent * elementwise("pow", base, exponent - 1)))


def _unbroadcast(g: Tensor, y: Tensor, x: Tensor) -> Tensor:
    return g.sum(axis for axis, size in enumerate(x.shape) if not same(size, y.shape[axis]))


def _reverse_cumsum(g: Tensor, y: Tensor, x: Tensor, axis: int) -> Tensor:
    return emit("cumsum", [g.flip(axis)], g.dtype, g.shape, axis=axis).flip(axis)


def _scatter(g: Tensor, y: Tensor, x: Tensor, index: Tensor, axis: int) -> Tensor:
    if same(index.shape[axis], 1):  # a comparison fuses with its neighbours, which a scatter does not
        return select(iota([x.shape[axis]], dtype=index.dtype).along(axis, x.ndim).eq(index), g, 0)
    return emit("scatter_add", [_zeros_like(x), index, g], x.dtype, x.shape, axis=axis)


def _like(op: str, like: Tensor, operands: Sequence[Tensor], attributes: dict[str, Any]) -> Tensor:
    return emit(op, operands, like.dtype, like.shape, **attributes)


RULES: dict[str, tuple[Rule, ...]] = {
    "neg": (lambda g, y, x: -g,),
    "abs": (_magnitude,),
    **dict.fromkeys(("floor", "ceil", "round"), (lambda g, y, x: g * 0,)),
    "trunc": (lambda g, y, x: _zeros_like(x),),
    "sqrt": (lambda g, y, x: g * 0.5 / y,),
    "exp": (lambda g, y, x: g * y,),
    "expm1": (lambda g, y, x: g * y + g,),
    "log": (lambda g, y, x: g * (1 / x),),
    "log1p": (lambda g, y, x: g * (1 / (x + 1)),),
    "tanh": (lambda g, y, x: g * (1 - y * y),),
    "erf": (lambda g, y, x: g * (2 / math.sqrt(math.pi)) * (-(x * x)).apply("exp"),),
    "sin": (lambda g, y, x: g * x.apply("cos"),),
    "cos": (lambda g, y, x: -g * x.apply("sin"),),
    "atan": (lambda g, y, x: g / (1 + x * x),),
    "add": (lambda g, y, a, b: g, lambda g, y, a, b: g),
    "sub": (lambda g, y, a, b: g, lambda g, y, a, b: -g),
    "mul": (lambda g, y, a, b: g * b, lambda g, y, a, b: g * a),
    "div": (lambda g, y, a, b: g / b, lambda g, y, a, b: -g * y / b),
    "floordiv": (None, None),
    "mod": (lambda g, y, a, b: g, lambda g, y, a, b: -g * (a / b).apply("floor")),
    "pow": (_base, lambda g, y, a, b: g * (a.apply("log") * y)),
    "maximum": (lambda g, y, a, b: _share(g, a > b, a.eq(b)), lambda g, y, a, b: _share(g, b > a, a.eq(b))),
    "minimum": (lambda g, y, a, b: _share(g, a < b, a.eq(b)), lambda g, y, a, b: _share(g, b < a, a.eq(b))),
    "select": (None, lambda g, y, test, a, b: select(test, g, 0), lambda g, y, test, a, b: select(test, 0, g)),
    "cast": (lambda g, y, x: g.cast(x.dtype),),
    "broadcast": (_unbroadcast,),
    "reshape": (lambda g, y, x: g.reshape(x.shape),),
    "transpose": (lambda g, y, x, perm: g.transpose(map(perm.index, range(x.ndim))),),
    "gather": (_scatter, None),
    "scatter_add": (lambda g, y, *_, axis: g, None, lambda g, y, x, index, updates, axis: g.gather(index, axis)),
    "reduce_sum": (lambda g, y, x, axes: g.broadcast(x.shape),),
    "reduce_max": (_extremum,),
    "reduce_min": (_extremum,),
    "cumsum": (_reverse_cumsum,),
    "matmul": (lambda g, y, a, b: _product(g, _transposed(b)), lambda g, y, a, b: _product(_transposed(a), g)),
    "conv": (
        lambda g, y, x, w, **window: _like("conv_input_grad", x, [g, w], window),
        lambda g, y, x, w, **window: _like("conv_weight_grad", w, [x, g], window),
    ),
    "conv_input_grad": (
        lambda g, y, dy, w, **window: _like("conv", dy, [g, w], window),
        lambda g, y, dy, w, **window: _like("conv_weight_grad", w, [g, dy], window),
    ),
    "conv_weight_grad": (
        lambda g, y, x, dy, **window: _like("conv_input_grad", x, [dy, g], window),
        lambda g, y, x, dy, **window: _like("conv", dy, [x, g], window),
    ),
    "pool": (lambda g, y, x, **window: _like("pool_grad", x, [x, g], window),),
}


class _Gradient:
    """What one tensor's readers have given back. Slices are kept apart, to be laid side by side and not added."""

    def __init__(self) -> None:
        self.whole: Tensor | None = None
        self.parts: dict[int, list[tuple[int, Tensor]]] = defaultdict(list)  # for each axis, the starts and contents

    def add(self, g: Tensor) -> None:
        self.whole = g if self.whole is None else self.whole + g

    def add_slice(self, g: Tensor, x: Tensor, starts: Sequence[Any], steps: Sequence[int]) -> None:
        axes = [axis for axis in range(x.ndim) if steps[axis] != 1 or not same(g.shape[axis], x.shape[axis])]
        axis = axes[0] if axes else 0
        if len(axes) == 1 and steps[axis] == 1 and all(type(n) is int for n in (starts[axis], g.shape[axis])):
            self.parts[axis].append((starts[axis], g))
            return
        for axis in axes:
            positions = iota([g.shape[axis]]) * steps[axis] + starts[axis]
            index = positions.along(axis, g.ndim).broadcast(g.shape)
            shape = replaced(g.shape, axis, x.shape[axis])
            g = emit("scatter_add", [full(shape, 0, g.dtype), index, g], g.dtype, shape, axis=axis)
        self.add(g)

    def total(self, x: Tensor) -> Tensor | None:
        while self.parts:
            axis, parts = self.parts.popitem()
            parts.sort(key=lambda part: part[0])
            while parts:
                parts = self._add_one_layer(x, axis, parts)
        return self.whole

    def _add_one_layer(self, x: Tensor, axis: int, parts: list[tuple[int, Tensor]]) -> list[tuple[int, Tensor]]:
        """Gives the parts that overlap one that was used."""
        pieces: list[Tensor] = []
        overlapping: list[Any] = []
        end: Any = 0
        for start, g in [*parts, (x.shape[axis], None)]:
            if g is not None and start < end:
                overlapping.append((start, g))
                continue
            if example(start) != end or start != end:  # an empty gap is taken to stay empty
                pieces.append(full(replaced(x.shape, axis, start - end), 0, x.dtype))
            if g is not None:
                pieces.append(g)
                end = start + g.shape[axis]
        self.add(concat(pieces, axis))
        return overlapping


def history(outputs: Sequence[Tensor]) -> list[Tensor]:
    """The tensors that gradients of the outputs flow to, each before those that it was made from."""
    order: list[Tensor] = []
    seen: set[Tensor] = set()
    pending = [(output, False) for output in outputs]
    while pending:
        tensor, is_finished = pending.pop()
        if is_finished:
            order.append(tensor)
        elif tensor.requires_grad and tensor not in seen:
            seen.add(tensor)
            pending.append((tensor, True))
            pending += [(x, False) for x in _operands(tensor)]
    return order[::-1]


def _operands(tensor: Tensor) -> list[Tensor]:
    return [x for x in tensor.source.operands if isinstance(x, Tensor)] if tensor.source else []


def variable(x: Tensor) -> Tensor:
    """A copy to take a partial derivative by, whatever else `x` feeds and whether or not it requires a gradient."""
    copy = emit("reshape", [x], x.dtype, x.shape)
    copy.requires_grad = True
    return copy


def gradients(outputs: Sequence[Tensor], seeds: Sequence[Tensor], inputs: Sequence[Tensor]) -> list[Tensor | None]:
    """As in eager, an input that the outputs do not depend on gets None, and one with no slope gets zeros."""
    order = history(outputs)
    leads_to_input = set(inputs).intersection(order)
    for tensor in reversed(order):
        if not leads_to_input.isdisjoint(_operands(tensor)):
            leads_to_input.add(tensor)

    found: dict[Tensor, _Gradient] = defaultdict(_Gradient)
    for output, seed in zip(outputs, seeds):
        found[output].add(seed)
    for y in order:
        g = found[y].total(y)
        if g is not None and y.source:
            _propagate(g, y, {x: found[x] for x in _operands(y) if x in leads_to_input})

    totals = [found[x].whole for x in inputs]
    return [_zeros_like(x) if g is None and x in leads_to_input else g for x, g in zip(inputs, totals)]


def _propagate(g: Tensor, y: Tensor, wanted: dict[Tensor, _Gradient]) -> None:
    assert y.source
    op, operands, attributes = y.source
    check(op in RULES or op in ("slice", "concat", "custom") or not wanted)
    start: Any = 0
    for position, x in enumerate(operands if wanted else ()):
        if op == "concat":
            axis = attributes["axis"]
            if x in wanted:
                wanted[x].add(g.slice(axis, start, x.shape[axis]))
            start += x.shape[axis]
        elif op == "slice":
            wanted[x].add_slice(g, x, **attributes)
        elif op == "custom":  # see `with_gradient`
            if x in wanted:
                wanted[x].add(attributes["rules"][position](g))
        elif x in wanted and (rule := RULES[op][position]):
            wanted[x].add(rule(g, y, *operands, **attributes))
