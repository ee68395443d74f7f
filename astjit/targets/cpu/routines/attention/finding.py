"""The pass that finds attention among the primitives, however a model spells it, and calls its routine instead.

Attention is a product, any elementwise work that an epilogue can do, a softmax along the rows, and another product.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from astjit.ir.graph import Graph, Node, Value
from astjit.ir.primitives import COMPARISONS
from astjit.ir.rewrite import count_uses
from astjit.ir.sizes import Shape
from astjit.ir.verify import verified
from astjit.ops.definitions.softmax import HAS_VECTORS, LOWEST_LOGIT
from astjit.passes.simplify import remove_dead_code
from astjit.targets.cpu.abi import Routine, Symbol
from astjit.targets.cpu.routines import epilogue
from astjit.targets.cpu.routines.absorption import Fusion, fuse
from astjit.targets.cpu.routines.attention import decoding
from astjit.targets.cpu.routines.editor import Editor, View
from astjit.targets.cpu.routines.packing import Frozen

_LEAST_KEYS = 4
_LEAST_DEPTH = 8  # shallower products are better in fused kernels
_LARGE_HEAD = 1 << 21  # elements of K and V, beyond which their copies go to memory
_MANY_QUERIES = 64
_GRID_AXES = 3
_REACH = 512  # nodes from one product to the other, which keeps the pass linear

# What `softmax.Logits` lowers to. A pattern is an operation with the patterns of its operands, a list of patterns of
# which one must fit, a number that fills a tensor, or a name that stands for one value throughout.
_IS_LATER_NAN = "and", ("ne", "logits", "logits"), ("broadcast", ("gt", "places", 0))
_CONTENDERS = ("select", _IS_LATER_NAN, -math.inf, "logits") if HAS_VECTORS else "logits"
_SHIFTED = "sub", "logits", ("broadcast", ("reduce_max", _CONTENDERS))
_IN_LANES = "select", ("gt", _SHIFTED, LOWEST_LOGIT), _SHIFTED, LOWEST_LOGIT
_IN_TAIL = "select", ("lt", _SHIFTED, LOWEST_LOGIT), LOWEST_LOGIT, _SHIFTED
_IN_EITHER = "select", ("broadcast", ("lt", "places", "lanes")), _IN_LANES, _IN_TAIL
_WEIGHTS = "exp", [_IN_LANES, _IN_EITHER] if HAS_VECTORS else _IN_TAIL
_SOFTMAX = "mul", _WEIGHTS, ("broadcast", ("div", 1, ("reduce_sum", _WEIGHTS)))
_USES_OF_LOGITS = 4 if HAS_VECTORS else 2


class _Result(NamedTuple):
    """The order of axes in which the heads are stored: that of the transposition which reads them, if there is one."""

    shape: Shape  # before that transposition
    order: tuple[int, ...]

    @property
    def stored(self) -> Shape:
        return tuple(self.shape[axis] for axis in self.order)

    @property
    def inverse(self) -> tuple[int, ...]:
        return tuple(map(self.order.index, range(len(self.order))))


@verified
def fuse_attention(graph: Graph, frozen: Frozen) -> None:
    """Replace each attention whose scores and probabilities nothing else reads, as a backward pass would."""
    if not any(node.op == "reduce_max" for node in graph.nodes()):
        return
    finder, has_changed = _Finder(graph, frozen), False
    for block in graph.blocks():
        places = {node: place for place, node in enumerate(block.nodes)}
        calls = {node: call for node in block.nodes if (call := finder.call_for(node, block.nodes, places))}
        block.nodes = [new for node in block.nodes for new in calls.get(node, [node])]
        has_changed |= bool(calls)
    if has_changed:
        remove_dead_code(graph)


class _Finder:
    def __init__(self, graph: Graph, frozen: Frozen) -> None:
        self.editor, self.frozen, self.uses = Editor(graph), frozen, count_uses(graph)
        self.readers = {value: node for node in graph.nodes() for value in node.operands if self.uses[value] == 1}

    def call_for(self, weighing: Node, nodes: list[Node], places: dict[Node, int]) -> list[Node] | None:
        """The nodes to put in the place of a product, if it ends an attention that lies among these nodes."""
        editor = self.editor
        if weighing.op != "matmul" or (logits := self._logits(weighing.args[0])) is None:
            return None
        last = places.get(editor.definitions.get(logits, weighing), -1)
        for first in range(last, max(last - _REACH, -1), -1):
            if self._suits(scoring := nodes[first], weighing, logits):
                between = [self._for_epilogue(node, logits) for node in nodes[first + 1 : last + 1]]
                result = self._result(weighing.result)
                grids = self._grids(scoring, between, result)
                for grid in self._arranged(grids, scoring, weighing) if _has_few_queries(scoring) else grids:
                    axes = *grid, *editor.shape(logits)[-2:]
                    fusion = fuse(editor, scoring, axes, between, self.uses)
                    if fusion.nodes[-1].result is logits:
                        self._add_call(weighing, fusion, axes, result)
                        return editor.take(weighing)
        editor.added()
        return None

    def _logits(self, probabilities: Value) -> Value | None:
        """The operand of a softmax that gives only this value."""
        while (node := self.editor.definitions.get(probabilities)) and self.uses[probabilities] == 1:
            if node.op != "reshape":
                names: dict[str, Value] = {}
                is_softmax = self._fits(_SOFTMAX, probabilities, names) and self.uses[node.args[0]] == 2
                return names["logits"] if is_softmax and self.uses[names["logits"]] == _USES_OF_LOGITS else None
            probabilities = node.args[0]
        return None

    def _fits(self, pattern: Any, value: Value, names: dict[str, Value]) -> bool:
        if isinstance(pattern, str):
            return names.setdefault(pattern, value) is value
        if isinstance(pattern, list):
            return any(self._fits(choice, value, names) for choice in pattern)
        if not isinstance(pattern, tuple):
            return bool(self.editor.fill(value) == pattern)
        node, (op, *operands) = self.editor.definitions.get(value), pattern
        if node is None or node.op != op:
            return False
        along_rows = "axes" not in node.kwargs or list(node.kwargs["axes"]) == [len(value.tensor.shape) - 1]
        return along_rows and all(self._fits(inner, arg, names) for inner, arg in zip(operands, node.args))

    def _suits(self, scoring: Node, weighing: Node, logits: Value) -> bool:
        if scoring.op != "matmul" or logits.tensor.dtype != "float32":
            return False
        shapes = {self.editor.shape(value)[-2:] for value in (scoring.result, logits, weighing.args[0])}
        (_, depth), (keys, width) = (value.tensor.example_shape[-2:] for value in (scoring.args[0], weighing.args[1]))
        may_grow = _has_few_queries(scoring) and isinstance(logits.tensor.shape[-1], Value)
        is_large = (keys >= _LEAST_KEYS or may_grow) and min(depth, width) >= _LEAST_DEPTH
        is_packed = any(self.editor.view(node.args[1]).base in self.frozen for node in (scoring, weighing))
        return len(shapes) == 1 and is_large and not is_packed and _repays_copies(scoring, keys, depth + width)

    def _for_epilogue(self, node: Node, logits: Value) -> Node:
        """The node, or if it may be a step on the way to the logits, an equal one whose operands an epilogue reads."""
        count = self.editor.extents.count
        if node.op not in epilogue.OPERATIONS or count(node.result) != count(logits):
            return node
        return replace(node, args=tuple(self._readable(operand, logits) for operand in node.args))

    def _readable(self, value: Value, like: Value) -> Value:
        """The value with contiguous rows, or a mask as a comparison of such. Neither grows by a broadcast first."""
        editor, shape, node = self.editor, value.tensor.shape, self.editor.definitions.get(value)
        if node and node.op in ("broadcast", "reshape"):
            source = self._readable(node.args[0], like)
            return value if source is node.args[0] else editor.add(node.op, value, shape, source)
        is_compared = node and node.op in COMPARISONS and node.args[0].tensor.dtype == like.tensor.dtype
        if value.tensor.dtype == "bool" and not is_compared:
            numbers, zeros = editor.add("cast", like, shape, value), editor.add("full", like, shape, 0.0)
            return editor.add("ne", value, shape, numbers, zeros)
        is_contiguous = not shape or editor.view(value).strides[-1] in (0, 1)
        return value if is_contiguous else editor.add("copy", value, shape, value)

    def _result(self, value: Value) -> _Result:
        shape, reader, count = self.editor.shape(value), self.readers.get(value), self.editor.extents.count
        # Sizes that multiply to another expression may be read, or be checked, only after the attention.
        is_reshaped = reader and reader.op == "reshape" and count(reader.result) == count(value)
        if reader and is_reshaped and self.editor.shape(reader.result)[-2:] == shape[-2:]:
            return self._result(reader.result)
        keeps_rows = reader and reader.op == "transpose" and reader.kwargs["perm"][-1] == len(shape) - 1
        return _Result(shape, tuple(reader.kwargs["perm"] if reader and keeps_rows else range(len(shape))))

    def _grids(self, scoring: Node, between: list[Node], result: _Result) -> Iterator[Shape]:
        """The ways in which the model itself arranges the heads, finest first."""
        editor, count = self.editor, self.editor.extents.count
        reshaped = [
            node.result for node in between if node.op == "reshape" and count(node.result) == count(scoring.result)
        ]
        shapes = [editor.shape(value) for value in (scoring.result, *reshaped)]
        shapes = [result.shape, *(shape for shape in shapes if shape[-2:] == shapes[0][-2:])]
        keys = editor.fine_view(scoring.args[1]).shape  # with one more axis if heads share them
        shapes += [keys] * (keys[-2:] == editor.shape(scoring.args[1])[-2:])
        grids = dict.fromkeys(tuple(size for size in shape[:-2] if size != 1) for shape in shapes)
        for grid in sorted(grids, key=len, reverse=True):
            if len(grid) <= _GRID_AXES:
                yield (*grid, *[1] * (_GRID_AXES - len(grid)))

    def _arranged(self, grids: Iterable[Shape], scoring: Node, weighing: Node) -> Iterator[Shape]:
        """Those grids that the routine for few queries can take, in its way."""
        for grid in grids:
            k, v = self._keys(scoring.args[1], grid), self._heads(weighing.args[1], grid, [-1])
            yield from filter(None, [decoding.arranged(k, v)])

    def _add_call(self, weighing: Node, fusion: Fusion, axes: Shape, result: _Result) -> None:
        editor, (queries, keys), grid = self.editor, fusion.nodes[0].args, axes[:_GRID_AXES]
        queries, scale = self._unscaled(queries)
        q, v = (self._heads(value, grid, [-1]) for value in (queries, weighing.args[1]))
        k = self._keys(keys, grid)
        shape = (*q.shape[:-1], v.shape[-1])
        place = View.dense(weighing.result, result.stored).transposed(result.inverse).reshaped(shape)
        if place is None:
            result, place = _Result(shape, tuple(range(len(shape)))), View.dense(weighing.result, shape)

        count = len(fusion.operands)
        sizes = [*axes, q.shape[-1], v.shape[-1]]
        sizes += [size for view in (q, k, v, place) for size in (view.offset, *view.strides)]
        sizes += epilogue.Header(count, count, int(fusion.epilogue.is_copy))
        sizes += [size for view in fusion.operands for size in (view.offset, *view.strides[:-1])]
        dtype = queries.tensor.dtype
        context: list[Any] = [Symbol("epilogue", (dtype, fusion.epilogue), "finish"), np.array([scale], dtype)]
        code = Symbol("attention.blocked", (dtype,))
        if _has_few_queries(fusion.nodes[0]):
            context += [] if isinstance(axes[-2], int) else [code]
            code = Symbol("attention.decoding", (dtype, decoding.height_for(grid[-1])))
        buffers = [view.base for view in (q, k, v, *fusion.operands)]
        stored = editor.call(Routine(fusion.name("attention"), code, tuple(context)), result.stored, buffers, sizes)
        heads = editor.add("transpose", stored, result.shape, stored, perm=result.inverse)
        editor.reshaped(heads, weighing.result.tensor.shape)

    def _unscaled(self, queries: Value) -> tuple[Value, float]:
        """The queries before a number multiplied them, and that number. Adding zero changes no sum of products."""
        node = self.editor.definitions.get(queries)
        if node and node.op == "add" and self.editor.fill(node.args[1]) == 0:
            return self._unscaled(node.args[0])
        for factor, other in (node.args, node.args[::-1]) if node and node.op == "mul" else ():
            if (scale := self.editor.fill(factor)) is not None and abs(scale) <= 1:
                return other, scale
        return queries, 1.0

    def _keys(self, value: Value, grid: Shape) -> View:
        """The right operand of the scores, with a row for each key."""
        return self._heads(value, grid, [-1, -2]).transposed((0, 1, 2, 4, 3))

    def _heads(self, value: Value, grid: Shape, contiguous: list[int]) -> View:
        """A stack of matrices over the grid: where it lies if it is contiguous along one of these axes, else a copy."""
        shape = *grid, *self.editor.shape(value)[-2:]
        view = self.editor.fine_view(value).reshaped(shape) or self.editor.view(value).reshaped(shape)
        return view if view and any(view.strides[axis] == 1 for axis in contiguous) else View.dense(value, shape)


def _has_few_queries(scoring: Node) -> bool:
    return bool(scoring.result.tensor.example_shape[-2] <= decoding.MOST_QUERIES)


def _repays_copies(scoring: Node, keys: int, per_key: int) -> bool:
    """Whether laying out a head's K and V, if the routine does so, costs less than storing its scores would."""
    has_many_queries = scoring.result.tensor.example_shape[-2] >= max(per_key, _MANY_QUERIES)
    return has_many_queries or _has_few_queries(scoring) or keys * per_key <= _LARGE_HEAD
