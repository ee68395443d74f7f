"""Primitives that are better written in terms of others before kernels are formed."""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any

from astjit.ir.graph import Node, Size, TensorType, Value

COMBINERS = {"reduce_sum": "add", "reduce_prod": "mul", "reduce_max": "maximum", "reduce_min": "minimum"}
_BEST = {"argmax": "reduce_max", "argmin": "reduce_min"}

# A reduction of so few elements is cheaper written out: it then fuses like any elementwise operation.
_MOST_UNROLLED = 4

# A long reduction to one number is one row, and so one thread's work, unless it is cut into parts.
_MOST_PARTS = 32
_LEAST_CUT = 1 << 18

# Columns are reduced by walking down narrow strips, which no prefetcher follows. A band of rows is a few streams.
_BAND = 16
_LEAST_BANDED = 1 << 21  # elements, below which they come from a cache anyway
_LEAST_BANDED_WIDTH = 256


def expand(nodes: list[Node]) -> Iterator[Node]:
    """The nodes, with some reductions replaced by others and by elementwise work."""
    for node in nodes:
        for part in _expansion(node):
            part.location = node.location
            yield part


def _expansion(node: Node) -> Iterable[Node]:
    if node.op in _BEST:
        return expand(_first_best(node))
    if node.op not in COMBINERS:
        return [node]
    if (sizes := _few_reduced(node)) is not None:
        return _unrolled(node, sizes)
    if (parts := _parts(node)) > 1:
        return _in_parts(node, parts)
    return _in_bands(node) if _suits_bands(node) else [node]


class _Nodes(list[Node]):
    def add(self, op: str, dtype: str, shape: tuple[Size, ...], *args: Any, **kwargs: Any) -> Value:
        self.append(Node(op, args, kwargs, Value(TensorType(dtype, shape))))
        return self[-1].result


def _first_best(node: Node) -> list[Node]:
    """The least index at which the best value stands. A NaN equals nothing, which leaves an index out of range."""
    (x,), (axis,) = node.args, node.kwargs["axes"]
    dtype, shape, kept = x.tensor.dtype, x.tensor.shape, node.result.tensor.shape
    nodes = _Nodes()
    best = nodes.add(_BEST[node.op], dtype, kept, x, axes=(axis,))
    is_best = nodes.add("eq", "bool", shape, x, nodes.add("broadcast", dtype, shape, best))
    # Counting in 32 bits keeps the indices in as few registers as the values.
    counter = "int32" if isinstance(shape[axis], int) and shape[axis] < 2**31 else "int64"
    index, beyond = nodes.add("iota", counter, shape, axis=axis), nodes.add("full", counter, shape, shape[axis])
    candidates = nodes.add("select", counter, shape, is_best, index, beyond)
    first = nodes.add("cast", "int64", kept, nodes.add("reduce_min", counter, kept, candidates, axes=(axis,)))
    return [*nodes, Node("checked", (first,), {"size": shape[axis]}, node.result)]


def _few_reduced(node: Node) -> list[int] | None:
    sizes = [size if axis in node.kwargs["axes"] else 1 for axis, size in enumerate(node.args[0].tensor.shape)]
    is_few = all(isinstance(size, int) for size in sizes) and 0 < math.prod(sizes) <= _MOST_UNROLLED
    return sizes if is_few else None


def _unrolled(node: Node, sizes: list[int]) -> list[Node]:
    dtype, shape = node.args[0].tensor.dtype, node.result.tensor.shape
    nodes = _Nodes()
    total, *others = [
        nodes.add("slice", dtype, shape, node.args[0], starts=starts, steps=(1,) * len(sizes))
        for starts in itertools.product(*map(range, sizes))
    ]
    if node.op == "reduce_sum" and dtype.is_float:  # a sum starts from +0, so it is never -0
        others.append(nodes.add("full", dtype, shape, 0.0))
    for other in others:
        total = nodes.add(COMBINERS[node.op], dtype, shape, total, other)
    nodes[-1].result = node.result
    return nodes


def _parts(node: Node) -> int:
    """How many parts to cut a reduction into. Only its first long axis is cut, which keeps positions affine."""
    kind = node.args[0].tensor
    if not kind.is_static or set(node.result.tensor.shape) != {1} or math.prod(kind.example_shape) < _LEAST_CUT:
        return 1
    return math.gcd(next(size for size in kind.example_shape if size > 1), _MOST_PARTS)


def _in_parts(node: Node, parts: int) -> list[Node]:
    kind, nodes = node.args[0].tensor, _Nodes()
    rows = nodes.add("reshape", kind.dtype, (parts, math.prod(kind.example_shape) // parts), node.args[0])
    dtype = node.result.tensor.dtype
    total = nodes.add(node.op, dtype, (1, 1), nodes.add(node.op, dtype, (parts, 1), rows, axes=(1,)), axes=(0,))
    return [*nodes, Node("reshape", (total,), {}, node.result)]


def _suits_bands(node: Node) -> bool:
    kind, axis = node.args[0].tensor, node.kwargs["axes"][-1]
    if not kind.is_static or math.prod(shape := kind.example_shape) < _LEAST_BANDED:
        return False
    return shape[axis] > _BAND and shape[axis] % _BAND == 0 and math.prod(shape[axis + 1 :]) >= _LEAST_BANDED_WIDTH


def _in_bands(node: Node) -> list[Node]:
    kind, axis, nodes = node.args[0].tensor, node.kwargs["axes"][-1], _Nodes()
    dtype, shape = node.result.tensor.dtype, kind.example_shape
    before, after = (*shape[:axis], shape[axis] // _BAND), shape[axis + 1 :]
    bands = nodes.add("reshape", kind.dtype, (*before, _BAND, *after), node.args[0])
    totals = nodes.add(node.op, dtype, (*before, 1, *after), bands, axes=(axis + 1,))
    rows = nodes.add("reshape", dtype, (*before, *after), totals)
    return [*nodes, Node(node.op, (rows,), node.kwargs, node.result)]
