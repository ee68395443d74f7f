"""Which work costs more in a native call than it does outside."""

import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import filterfalse

from astjit.ir.graph import Graph, Node, Value
from astjit.ir.rewrite import end_operands, is_scalar_node, is_tensor, requires_grad
from astjit.ops import effects
from astjit.ops.definitions.mutation import PURE
from astjit.ops.definitions.numpy_math import ARRAY
from astjit.ops.numpy_catalogue import CHANGED
from astjit.passes.outline import Segment

# Rough costs in microseconds.
_PADDLE_CALL = 3.0
_PADDLE_ELEMENT = 0.001
_NUMPY_CALL = 0.7
_NUMPY_ELEMENT = 0.0003
_CONVERSION = 3.0
_CONVERTED_ELEMENT = 3 * _NUMPY_ELEMENT  # the copy reads and writes it, and so does a kernel once more
_NATIVE_CALL = 5.0
_BACKWARD_FACTOR = 4.0
_JOINING_AUTOGRAD = 140.0
_JOINING_AN_INPUT = 5.0

# Functions with these words in their names run several operations, and much Python between them.
_LAYERS = ("linear", "conv", "norm", "loss", "entropy", "attention", "interpolate", "pool")
_CALLS_IN_A_LAYER = 6
_ALWAYS_DEAR = frozenset({effects.GRAD, "_C_ops.rnn"})  # one call that runs many operations

# NumPy's functions that take several times as long as an addition.
_SERIES = re.compile(r"numpy\.(exp(2|m1)?|log(2|10|1p)?|(arc)?(sin|cos|tan)[h2]?|power|var|std)")
_ADDITIONS_IN_A_SERIES = 6
_SELECTIONS = frozenset({"operator.getitem", "numpy.take", "numpy.take_along_axis"})
_LARGE = 1 << 17  # elements, over which one pass takes longer than a call of `setitem`


def unprofitable(outer: Graph, segments: Iterable[Segment]) -> Iterator[Node]:
    """What to give back to Python. The rest of its segment is weighed again without it."""
    nodes = list(outer.nodes())
    converted = {node.result for node in nodes if node.op == effects.FROM_NUMPY}
    converted.update(node.args[0] for node in nodes if node.op == effects.TO_NUMPY)
    for segment in segments:
        work = [node for node in segment.graph.nodes() if not is_scalar_node(node)]
        copied = [value for value in segment.graph.inputs if value in converted or value.is_strided]
        reads = [node for whole in copied for node in _sparse_reads(segment.graph, whole)]
        borders = converted.intersection((*segment.graph.inputs, *segment.call.results))
        if sparse := [*reads, *filter(_is_sparse_write, work)]:
            yield from sparse
        elif not _pays(segment, work, borders, is_alone=len(nodes) == 1):
            yield from _dearest_part(work, has_borders=bool(borders))


def _dearest_part(work: list[Node], has_borders: bool) -> list[Node]:
    """Of a segment that does not pay. Work that needs no conversion, or no gradient, may yet find a place."""
    on_arrays = [node for node in work if has_borders and node.op.startswith(ARRAY)]
    return on_arrays or [node for node in work if any(map(requires_grad, node.results))] or work


def _sparse_reads(graph: Graph, whole: Value) -> set[Node]:
    """The views and selections of an input that must be copied, if the parts that they pick are cheaper to copy."""
    picking, picked = set(), {whole}
    for node in graph.body.nodes:
        if not picked.isdisjoint(node.operands[:1]) and _picks(node):
            picking.add(node)
            picked.update(node.results)
    used = {value for block in graph.blocks() for value in end_operands(block.end)}
    for node in filterfalse(is_scalar_node, graph.nodes()):
        used.update(node.operands[1:] if node in picking else node.operands)
    parts = picked & used
    is_sparse = 2 * _elements(parts) < _elements([whole])
    is_cheaper = sum(map(_cost_of_converting, parts)) < _cost_of_converting(whole)
    may_grow = not whole.tensor.is_static
    return picking if is_sparse and (is_cheaper or may_grow) else set()


def _picks(node: Node) -> bool:
    call = _as_called(node)
    return call.op in _SELECTIONS or effects.is_view(call)


def _is_sparse_write(node: Node) -> bool:
    """A kernel passes over all of a tensor to write a little of it. So does Paddle, but only to find a gradient."""
    if not node.op.endswith(".setitem") or any(map(requires_grad, node.results)):
        return False
    return _elements(node.results) > max(_LARGE, 8 * _elements(node.operands[1:]))


def _pays(segment: Segment, work: list[Node], borders: set[Value], is_alone: bool) -> bool:
    """A segment that is alone in its graph also spares the Python function around it."""
    if all(map(effects.is_view, work)):
        return False
    if segment.loops:
        return True
    saving = sum(map(_cost_as_a_call, work)) - sum(map(_cost_of_converting, borders))
    if not segment.differentiable_outputs:
        return is_alone or saving > _NATIVE_CALL
    tracked = sum(map(requires_grad, segment.graph.inputs))
    return _BACKWARD_FACTOR * saving > _JOINING_AUTOGRAD + _JOINING_AN_INPUT * tracked


def _elements(values: Iterable[Value]) -> int:
    return sum(math.prod(value.tensor.example_shape) for value in values if is_tensor(value))


def _cost_of_converting(value: Value) -> float:
    return _CONVERSION + _CONVERTED_ELEMENT * _elements([value])


def _cost_as_a_call(node: Node) -> float:
    if node.op.startswith(ARRAY):
        return _cost_in_numpy(node)
    if effects.is_view(node):
        return _PADDLE_CALL
    if node.op in _ALWAYS_DEAR:
        return math.inf
    is_composite = node.op.startswith(("F.", PURE + "F."))
    calls = _CALLS_IN_A_LAYER if any(word in node.op for word in _LAYERS) else 1
    return calls * _PADDLE_CALL + (1 + is_composite) * _PADDLE_ELEMENT * _elements((*node.operands, *node.results))


def _as_called(node: Node) -> Node:
    return replace(node, op=node.op.removeprefix(ARRAY))


def _cost_in_numpy(node: Node) -> float:
    call = _as_called(node)
    if call.op in ("paddle.to_tensor", "Tensor.numpy"):
        return _cost_of_converting(node.result)
    if effects.is_view(call) or call.op == "numpy.zeros":  # whose pages are not touched
        return _NUMPY_CALL
    if call.op == CHANGED + "setitem":
        touched = 2 * _elements(node.operands[1:])
    else:
        touched = _elements((*(node.results if call.op in _SELECTIONS else node.operands), *node.results))
    return _NUMPY_CALL + _NUMPY_ELEMENT * touched * (_ADDITIONS_IN_A_SERIES if _SERIES.fullmatch(call.op) else 1)
