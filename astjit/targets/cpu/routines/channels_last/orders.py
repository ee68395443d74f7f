"""Carries an order of axes in memory through a graph, so that tensors are transposed only where they have to be.

A *moved* value is computed as another, which holds its axes in some `Order`. What reads it is moved too if it can be:
`relu(transpose(x))` becomes `transpose(relu(x))`. Where two transpositions meet, nothing is left of them.
"""

import math
from collections.abc import Collection, Sequence
from itertools import accumulate, pairwise
from operator import mul
from typing import Any, NamedTuple

from astjit.ir.graph import Graph, Node, Value
from astjit.ir.primitives import ELEMENTWISE, REDUCTIONS, VIEWS
from astjit.ir.rewrite import count_elements, end_operands
from astjit.ir.sizes import Shape
from astjit.targets.cpu.routines.editor import Editor

Order = tuple[int, ...]  # a value's axes, from the outermost in memory

MOVABLE = ELEMENTWISE | VIEWS | REDUCTIONS | {"concat", "gather"}

_LONG_ROW = 64  # a shorter one is reduced faster across rows
_UNCACHED = 1 << 16  # elements


class Moved(NamedTuple):
    stored: Value
    order: Order


def _permuted(items: Sequence[Any], order: Order) -> tuple[Any, ...]:
    return tuple(items[axis] for axis in order)


def _long_axes(shape: Sequence[Any], order: Sequence[int]) -> list[int]:
    return [axis for axis in order if shape[axis] != 1]


class Mover:
    """Takes the nodes of a graph in order, and adds what replaces each to the editor.

    `wanted` values lead to a node that asks for them moved. Any other stays moved only while that costs nothing.
    """

    def __init__(self, editor: Editor, wanted: Collection[Value]) -> None:
        self.editor = editor
        self.moved: dict[Value, Moved] = {}
        self._wanted = wanted
        self._read: set[Value] = set()  # in their own order
        self._crossings: dict[Value, int] = {}  # the elements that are transposed

    def keep(self, node: Node) -> None:
        self._read.update(node.operands)
        self.editor.append(node)

    def visit(self, node: Node) -> None:
        """Add a node, which is moved if an operand is."""
        sources = [value for value in node.args if value in self.moved] if node.op in MOVABLE else []
        if node.op == "gather":
            sources = [value for value in sources if value is node.args[0]]
        if not sources or not (node.result in self._wanted or self._is_free(node, sources[0])):
            return self.keep(node)
        stored, order = self.moved[sources[0]]
        if node.op == "transpose":
            return self.adopt(node.result, stored, tuple(map(list(node.kwargs["perm"]).index, order)))
        if node.op == "reshape":
            if (new := _reshaped(order, *map(self.editor.shape, (sources[0], node.result)))) is None:
                return self.keep(node)
            return self.adopt(node.result, self.editor.reshaped(stored, _permuted(node.result.tensor.shape, new)), new)
        operands, settings = [self.in_order(value, order) for value in node.args], dict(node.kwargs)
        settings |= {name: _permuted(settings[name], order) for name in ("starts", "steps") if name in settings}
        if "axis" in settings:
            settings["axis"] = order.index(settings["axis"])
        if "axes" in settings:
            settings["axes"] = tuple(sorted(map(order.index, settings["axes"])))
            operands = [self._reduced_within_lines(node, stored, settings["axes"])]
        shape = _permuted(node.result.tensor.shape, order)
        return self.adopt(node.result, self.editor.add(node.op, node.result, shape, *operands, **settings), order)

    def _is_free(self, node: Node, source: Value) -> bool:
        """Whether moving a node leaves no more to transpose, and no short rows to reduce."""
        if node.op in REDUCTIONS:
            last = _long_axes(source.tensor.shape, self.moved[source].order)[-1]
            return last not in node.kwargs["axes"] or source.tensor.example_shape[last] >= _LONG_ROW
        return node.op != "gather" and count_elements([node.result]) <= count_elements([source])

    def _reduced_within_lines(self, node: Node, stored: Value, axes: tuple[int, ...]) -> Value:
        """A large operand with the last of its axes reduced. Whole planes would be walked down once for each strip."""
        shape = stored.tensor.shape
        if len(_long_axes(shape, axes)) < 2 or axes[-1] == len(shape) - 1 or count_elements([stored]) < _UNCACHED:
            return stored
        shape = tuple(1 if axis == axes[-1] else size for axis, size in enumerate(shape))
        return self.editor.add(node.op, node.result, shape, stored, axes=axes[-1:])

    def in_order(self, value: Value, order: Order) -> Value:
        """A value with its axes in this order."""
        stored, own = self.moved.get(value, (value, tuple(range(len(order)))))
        self._read.add(stored)
        shape = value.tensor.shape
        if own == order:
            return stored
        if (source := self.editor.definitions.get(value)) and source.op == "full":
            return self.editor.add("full", value, _permuted(shape, order), *source.args)
        if _long_axes(shape, own) == _long_axes(shape, order):
            return self.editor.reshaped(stored, _permuted(shape, order))
        view = self.editor.view(stored)
        sizes = [size for size, stride in zip(stored.tensor.example_shape, view.strides) if stride != 0]
        self._crossings[stored] = math.prod(sizes) if sum(size > 1 for size in sizes) > 1 else 0
        return self.editor.add("transpose", value, _permuted(shape, order), stored, perm=tuple(map(own.index, order)))

    def adopt(self, value: Value, stored: Value, order: Order) -> None:
        """Define a value as another, which holds its axes in this order."""
        long_axes = _long_axes(value.tensor.shape, order)
        if long_axes == sorted(long_axes):
            self.editor.append(Node("reshape", (stored,), {}, value))
            return
        self.moved[value] = Moved(stored, order)
        self.editor.append(Node("transpose", (stored,), {"perm": tuple(map(order.index, sorted(order)))}, value))

    def finish(self, graph: Graph) -> int:
        """Drop the transpositions that nothing reads, and tell how many elements the others move."""
        self._read.update(value for block in graph.blocks() for value in end_operands(block.end))
        unread = self.moved.keys() - self._read
        for block in graph.blocks():
            block.nodes = [node for node in block.nodes if unread.isdisjoint(node.results)]
        return sum(self._crossings.values()) + count_elements(self.moved.keys() - unread)


def _reshaped(order: Order, source: Shape, shape: Shape) -> Order | None:
    """The order in which a reshape moves no element, if the axes that it merges are neighbours in memory."""
    old, new = (_long_axes(sizes, range(len(sizes))) for sizes in (source, shape))
    ends = {count: end for end, count in enumerate(accumulate((source[axis] for axis in old[:-1]), mul), 1)}
    counts = enumerate(accumulate((shape[axis] for axis in new[:-1]), mul), 1)
    cuts = [(0, 0), *((ends[count], end) for end, count in counts if count in ends), (len(old), len(new))]
    in_memory, runs = _long_axes(source, order), []
    for (start, new_start), (stop, new_stop) in pairwise(cuts):
        position = in_memory.index(old[start])
        if start == stop or in_memory[position : position + stop - start] != old[start:stop]:
            return None
        runs.append((position, new[new_start:new_stop]))
    result = [axis for _, axes in sorted(runs) for axis in axes]
    # An axis of size 1 may yet be broadcast, as by upsampling. So it follows its neighbour, but is never the innermost.
    for axis in (axis for axis, size in enumerate(shape) if size == 1):
        position = result.index(axis - 1) + 1 if axis else 0
        result.insert(position % max(len(result), 1), axis)
    return tuple(result)
