"""Restates pooling as sums and maxima, and chooses between a stencil and `boxes` for them."""

import math
from typing import Any

from astjit.ir.graph import Node, Value
from astjit.ir.sizes import product
from astjit.targets.cpu.abi import Routine, Symbol
from astjit.targets.cpu.routines.channels_first import rolling, stencils
from astjit.targets.cpu.routines.channels_first.boxes import Bounds, Planes
from astjit.targets.cpu.routines.channels_first.staging import staging_cycles
from astjit.targets.cpu.routines.channels_first.windows import Window
from astjit.targets.cpu.routines.code import Code, ceil_div, round_up
from astjit.targets.cpu.routines.editor import Editor

_BOX_CYCLES = 8  # for each window, beside reading it


def rewrite(editor: Editor, node: Node) -> None:
    """Add what computes a pooling or its gradient."""
    x, *gradient = node.args
    kind, pooled = node.kwargs["kind"], (gradient[0] if gradient else node.result).tensor.shape
    is_adaptive = "window" not in node.kwargs
    way = _Boxes(editor, node, pooled) if is_adaptive or _suits_boxes(node) else _Stencils(editor, node, pooled)
    if kind == "max" and gradient:
        way.route(x, *gradient)
    elif kind == "max":
        way.pool("max_of_numbers" if is_adaptive else "max", x)
    else:
        if is_adaptive or (kind == "avg" and any(node.kwargs["padding"])):
            ones = editor.add("full", x, (1, 1, *x.tensor.shape[2:]), 1.0)
            counts = editor.add("broadcast", x, pooled, way.pool("sum", ones))
        else:
            counts = editor.add("full", x, pooled, float(math.prod(node.kwargs["window"])))
        quotients = editor.add("div", x, pooled, gradient[0] if gradient else way.pool("sum", x), counts)
        if gradient:
            way.spread(quotients)


def _suits_boxes(node: Node) -> bool:
    """Whether `boxes` takes fewer cycles for a plane than a stencil, which pays for each tap in each of its lanes."""
    kind, size, strides = (node.kwargs[name] for name in ("kind", "window", "strides"))
    is_gradient, lanes = node.op == "pool_grad", Code(node.result.tensor.dtype).lanes
    if rolling.suits("sum", Window(size, strides, (1, 1), (0, 0), is_gradient)) and not (is_gradient and kind == "max"):
        return False
    source, pooled = (value.tensor.example_shape[2:] for value in (node.args[0], (node.result, *node.args[1:])[-1]))
    halos = [(length - 1) // stride for length, stride in zip(size, strides)]

    def stencil(lines: int, columns: int) -> float:
        vectors = round_up(lines * (columns + halos[1]), stencils.OVERRUN * lanes) / lanes
        return vectors * math.prod(size) + math.prod(source) * staging_cycles(strides[1])

    forward = stencil(*pooled)
    backward = stencil(*map(ceil_div, source, strides))
    stencil_cycles = forward if not is_gradient else 2 * (forward + backward) if kind == "max" else backward
    reading = size[0] * ceil_div(source[1], lanes) + pooled[1] * (_BOX_CYCLES + sum(divmod(size[1], lanes)))
    search = pooled[1] * (_BOX_CYCLES + 2 * size[0] * ceil_div(size[1], lanes)) if is_gradient else 0
    return pooled[0] * (reading + search) < stencil_cycles


class _Stencils:
    """Adds the nodes for which `choices` picks a stencil."""

    def __init__(self, editor: Editor, node: Node, pooled: tuple[Any, ...]) -> None:
        self.editor = editor
        self.node = node
        self.pooled = pooled

    def pool(self, kind: str, x: Value) -> Value:
        return self._add("pool", kind, (*x.tensor.shape[:2], *self.pooled[2:]), x)

    def spread(self, gradient: Value) -> None:
        self._add("pool_grad", "sum", self.node.result.tensor.shape, gradient)

    def route(self, x: Value, gradient: Value) -> None:
        self._add("pool_grad", "route", x.tensor.shape, gradient, self.pool("argmax", x))

    def _add(self, op: str, kind: str, shape: tuple[Any, ...], *args: Value) -> Value:
        return self.editor.add(op, args[0], shape, *args, **{**self.node.kwargs, "kind": kind})


class _Boxes:
    """Adds calls of `boxes`."""

    def __init__(self, editor: Editor, node: Node, pooled: tuple[Any, ...]) -> None:
        self.editor = editor
        self.node = node
        self.source = editor.shape(node.args[0])[2:]
        self.pooled = tuple(map(editor.extents.of, pooled[2:]))
        if "window" in node.kwargs:
            self.bounds = list(map(Bounds.sliding, *(node.kwargs[name] for name in ("window", "strides", "padding"))))
        else:
            self.bounds = list(map(Bounds.adaptive, self.source, self.pooled))

    def pool(self, kind: str, x: Value) -> Value:
        return self._call(kind, [x], self.bounds, self.pooled, self.pooled)

    def spread(self, gradient: Value) -> None:
        self._call("sum", [gradient], [axis.inverse() for axis in self.bounds], self.source, self.source)

    def route(self, x: Value, gradient: Value) -> None:
        maxima = self.pool("max" if "window" in self.node.kwargs else "max_of_numbers", x)
        self._call("route", [x, maxima, gradient], self.bounds, self.pooled, self.source)

    def _call(self, kind: str, buffers: list[Value], bounds: list[Bounds], windows: Any, plane: Any) -> Value:
        images, channels, *source = self.editor.shape(buffers[0])
        sizes = *Planes._make([product([images, channels]), *source, *windows]), *bounds[0], *bounds[1]
        routine = Routine(self.node.op, Symbol("channels_first.boxes", (buffers[0].tensor.dtype, kind)))
        return self.editor.call(routine, (images, channels, *plane), buffers, sizes)
