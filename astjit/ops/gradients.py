"""Reverse-mode differentiation of primitives. It is written in primitives, so it can be applied to its own results."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from astjit.ops.builder import BUILDER, check
from astjit.ops.registry import OPS
from astjit.ops.scalars import example, replaced, same
from astjit.ops.tensors import Tensor, concat, emit, full, iota


def zeros_like(x: Tensor) -> Tensor:
    return full(x.shape, 0, x.dtype)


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
        """Add the parts that do not overlap, as one concatenation. Gives the others."""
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
    """The gradient of each input, given those of the outputs.

    As in eager, an input that the outputs do not depend on gets None, and one with no slope gets zeros.
    """
    order = history(outputs)
    leads_to_input = set(inputs).intersection(order)
    for tensor in reversed(order):
        if not leads_to_input.isdisjoint(_operands(tensor)):
            leads_to_input.add(tensor)

    found: dict[Tensor, _Gradient] = defaultdict(_Gradient)
    for output, seed in zip(outputs, seeds):
        found[output].add(seed)
    builder = BUILDER.get()
    for y in order:
        builder.location = y.location  # the work of a gradient is put down to the line that made the tensor
        g = found[y].total(y)
        if g is not None and y.source:
            _propagate(g, y, {x: found[x] for x in _operands(y) if x in leads_to_input})

    totals = [found[x].whole for x in inputs]
    return [zeros_like(x) if g is None and x in leads_to_input else g for x, g in zip(inputs, totals)]


def _propagate(g: Tensor, y: Tensor, wanted: dict[Tensor, _Gradient]) -> None:
    assert y.source
    op, operands, attributes = y.source
    rules = OPS[op].gradient if op in OPS else None
    check(rules or op in ("slice", "concat", "custom") or not wanted, f"`{op}` has no gradient")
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
        elif rules and x in wanted and (rule := rules[position]):
            wanted[x].add(rule(g, y, *operands, **attributes))
