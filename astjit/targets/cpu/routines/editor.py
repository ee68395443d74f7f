"""What the passes that choose routines know about a graph's values, and how they add nodes to it."""

from collections.abc import Iterable, Sequence, Sized
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise, starmap
from typing import Any

from astjit.ir.graph import Graph, Node, Size, TensorType, Value
from astjit.ir.primitives import VIEWS
from astjit.ir.sizes import Extent, Extents, Shape, dense_strides, quotient, refine
from astjit.targets.cpu.abi import Routine


@dataclass(frozen=True)
class View:
    """A chain of views as strides: `index` is at `offset + index . strides` in dense `base`. Size 1 has stride 0."""

    base: Value
    shape: Shape
    strides: Shape
    offset: Extent = 0

    @classmethod
    def dense(cls, base: Value, shape: Shape) -> "View":
        return cls(base, shape, tuple(0 if size == 1 else step for size, step in zip(shape, dense_strides(shape))))

    def is_contiguous_along(self, axis: int) -> bool:
        return self.strides[axis] == 1 or self.shape[axis] == 1

    def transposed(self, order: Sequence[int]) -> "View":
        shape, strides = (tuple(sizes[axis] for axis in order) for sizes in (self.shape, self.strides))
        return View(self.base, shape, strides, self.offset)

    def sliced(self, starts: Iterable[Extent], steps: Iterable[Extent], shape: Shape) -> "View":
        offset = self.offset + sum(start * stride for start, stride in zip(starts, self.strides))
        strides = tuple(0 if size == 1 else stride * step for size, stride, step in zip(shape, self.strides, steps))
        return View(self.base, shape, strides, offset)

    def reshaped(self, shape: Shape) -> "View | None":
        """The same elements in another shape, or None if that takes a copy."""
        runs = self._runs()
        strides: list[Extent] = []
        for size in reversed(shape):
            if size == 1 or not runs:
                strides.append(0)
                continue
            length, stride = runs.pop()
            strides.append(stride)
            rest = quotient(length, size)
            if rest is None and runs:
                return None
            # The last run holds all that is left, however its length is spelt.
            if rest != 1 or not runs:
                runs.append((1 if rest is None else rest, stride * size))
        return replace(self, shape=shape, strides=tuple(strides[::-1]))

    def _runs(self) -> list[tuple[Extent, Extent]]:
        """The axes as (length, stride), with neighbours that step evenly merged."""
        runs: list[tuple[Extent, Extent]] = []
        for size, stride in zip(self.shape, self.strides):
            if runs and runs[-1][1] == size * stride:
                runs[-1] = runs[-1][0] * size, stride
            elif size != 1:
                runs.append((size, stride))
        return runs


class Editor:
    """Collects the nodes that are to replace one of a graph, and sees the graph's values as views."""

    def __init__(self, graph: Graph) -> None:
        self.definitions = {value: node for node in graph.nodes() for value in node.results}
        self._added: list[Node] = []
        self.extents = Extents(graph)
        self.shape = self.extents.shape

    def add(self, op: str, like: Value, shape: Sequence[Size | Extent], *args: Any, **kwargs: Any) -> Value:
        """Add a primitive whose result has the dtype of `like`, and give that result."""
        result = Value(TensorType(like.tensor.dtype, tuple(map(self.size, shape))))
        self.append(Node(op, args, kwargs, result))
        return result

    def call(self, routine: Routine, shape: Sequence[Any], buffers: list[Value], sizes: Iterable[Extent]) -> Value:
        """Add a call of a routine that takes no epilogue, and give its result."""
        return self.add("routine", buffers[0], shape, *buffers, routine=routine, sizes=tuple(map(self.size, sizes)))

    def reshaped(self, value: Value, shape: Sequence[Any]) -> Value:
        return self.add("reshape", value, shape, value)

    def swapped(self, matrix: Value) -> Value:
        """With the last two axes exchanged."""
        *batch, rows, columns = matrix.tensor.shape
        if 1 in (rows, columns):
            return self.reshaped(matrix, (*batch, columns, rows))
        order = (*range(len(batch)), len(batch) + 1, len(batch))
        return self.add("transpose", matrix, (*batch, columns, rows), matrix, perm=order)

    def append(self, node: Node) -> None:
        self._added.append(node)
        self.definitions[node.result] = node

    def added(self) -> list[Node]:
        added, self._added = self._added, []
        return added

    def take(self, replaced: Node) -> list[Node]:
        """Hand over the nodes added so far, and make the last give the result of `replaced`."""
        added = self.added()
        added[-1].result = replaced.result
        self.definitions[replaced.result] = added[-1]
        for node in added:
            node.location = replaced.location
        return added

    def size(self, extent: Size | Extent) -> int | Value:
        """An extent as a type or an attribute holds it. This adds the nodes that compute it."""
        return self.extents.as_size(extent, self._added)

    def fill(self, value: Value) -> float | None:
        """The number that a value is full of, if that is known."""
        node = self.definitions.get(value)
        return float(node.args[0]) if node and node.op == "full" and not isinstance(node.args[0], Value) else None

    def dense(self, value: Value) -> View:
        return View.dense(value, self.shape(value))

    def view(self, value: Value) -> View:
        """`value` as a view of the earliest tensor that it can be one of."""
        node = self.definitions.get(value)
        if node is None or node.op not in VIEWS:
            return self.dense(value)
        source, shape = self.view(node.args[0]), self.shape(value)
        if node.op == "broadcast":
            return replace(source, shape=shape)
        if node.op == "transpose":
            return source.transposed(node.kwargs["perm"])
        if node.op == "slice":
            starts, steps = (map(self.extents.of, node.kwargs[name]) for name in ("starts", "steps"))
            return source.sliced(starts, steps, shape)
        return source.reshaped(shape) or self.dense(value)

    def fine_view(self, value: Value) -> View:
        """As `view`, but an axis that no one stride describes is cut into several, as that of repeated heads is."""
        return self._cut_axes(value)[0]

    def _cut_axes(self, value: Value) -> tuple[View, list[range]]:
        """The fine view, and which of its axes make up each of the value's."""
        node, shape = self.definitions.get(value), self.shape(value)
        if node and node.op == "transpose":
            source, groups = self._cut_axes(node.args[0])
            groups = [groups[axis] for axis in node.kwargs["perm"]]
            return source.transposed([axis for group in groups for axis in group]), _consecutive(groups)
        if node and node.op == "reshape":
            source = self.fine_view(node.args[0])
            cuts = [cut or (1,) for cut in refine(shape, tuple(length for length, _ in source._runs())) or ()]
            if cuts and (view := source.reshaped(tuple(size for cut in cuts for size in cut))):
                return view, _consecutive(cuts)
        return self.view(value), _consecutive([[size] for size in shape])


def _consecutive(groups: Sequence[Sized]) -> list[range]:
    return list(starmap(range, pairwise(accumulate(map(len, groups), initial=0))))
