"""The cost model: it finds the work that takes longer in a native call than outside."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import filterfalse

from astjit.ir.graph import Graph, Node, Value
from astjit.ir.rewrite import count_elements, end_operands, is_scalar_node, requires_grad
from astjit.ops import OPS, effects
from astjit.ops.registry import Kind
from astjit.passes.outline import Segment

# Rough costs in microseconds.
_PADDLE_CALL = 3.0
_PADDLE_ELEMENT = 0.001
_NUMPY_CALL = 0.7
_NUMPY_ELEMENT = 0.0003
_CONVERSION = 3.0
_CONVERTED_ELEMENT = 3 * _NUMPY_ELEMENT  # the copy reads and writes it, and so does a kernel once more
_NATIVE_CALL = 5.0
_JOURNAL = 8.0  # with the test for overlap, around a native call that writes
_BACKWARD_FACTOR = 4.0
_JOINING_AUTOGRAD = 140.0
_JOINING_AN_INPUT = 5.0

_ADDITIONS_IN_A_SERIES = 6
_LARGE = 1 << 17  # elements, over which one pass takes longer than a call of `setitem`


def unprofitable(outer: Graph, segments: Iterable[Segment]) -> Iterator[tuple[Node, str]]:
    """The nodes to give back to Python, each with its reason. The rest of their segment is weighed again."""
    nodes = list(outer.nodes())
    converted = {node.result for node in nodes if node.op == effects.FROM_NUMPY}
    converted.update(node.args[0] for node in nodes if node.op == effects.TO_NUMPY)
    for segment in segments:
        work = [node for node in segment.graph.nodes() if not is_scalar_node(node)]
        copied = [value for value in segment.graph.inputs if value in converted or value.is_strided]
        reads = [node for whole in copied for node in _sparse_reads(segment.graph, whole)]
        borders = converted.intersection((*segment.graph.inputs, *segment.call.results))
        if sparse := [*reads, *(node for node in work if _is_sparse_write(node, segment))]:
            yield from ((node, "it touches only a small part of a large tensor") for node in sparse)
        elif not _pays(segment, work, borders, is_alone=len(nodes) == 1):
            yield from ((node, "too little work to repay a native call") for node in _dearest_part(work, bool(borders)))


def _dearest_part(work: list[Node], has_borders: bool) -> list[Node]:
    """What to give back first of a segment that does not pay: writes, conversions or gradients. The rest yet may."""
    costly = [node for node in work if node.writes or (has_borders and OPS[node.op].kind is Kind.ARRAY)]
    return costly or [node for node in work if any(map(requires_grad, node.results))] or work


def _sparse_reads(graph: Graph, whole: Value) -> set[Node]:
    """The views and selections of an input that must be copied, if the parts that they pick are cheaper to copy."""
    picking, picked = set(), {whole}
    for node in graph.body.nodes:
        call = None if picked.isdisjoint(node.operands[:1]) else _as_called(node)
        if call and (_selects(call) or effects.is_view(call)):
            picking.add(node)
            picked.update(node.results)
    used = {value for block in graph.blocks() for value in end_operands(block.end)}
    for node in filterfalse(is_scalar_node, graph.nodes()):
        used.update(node.operands[1:] if node in picking else node.operands)
    parts = picked & used
    is_sparse = 2 * count_elements(parts) < count_elements([whole])
    is_cheaper = sum(map(_cost_of_converting, parts)) < _cost_of_converting(whole)
    may_grow = not whole.tensor.is_static
    return picking if is_sparse and (is_cheaper or may_grow) else set()


def _is_sparse_write(node: Node, segment: Segment) -> bool:
    """Whether a large tensor or array would be copied to write a little of it, as Paddle does only for a gradient."""
    is_copied = node.op == "pure.operator.setitem" and node.args[0] in segment.graph.inputs
    if not (is_copied or node.op == "array.changed.setitem") or any(map(requires_grad, node.results)):
        return False
    return count_elements(node.results) > max(_LARGE, 8 * count_elements(node.operands[1:]))


def _pays(segment: Segment, work: list[Node], borders: set[Value], is_alone: bool) -> bool:
    """Whether a segment saves more than its call costs. One that is alone also spares the Python around it."""
    if all(map(effects.is_view, work)):
        return False
    if segment.graph.loops():
        return True
    saving = sum(map(_cost_as_a_call, work)) - sum(map(_cost_of_converting, borders))
    if segment.call.writes:
        return saving > _NATIVE_CALL + _JOURNAL
    if not segment.differentiable_outputs:
        return is_alone or saving > _NATIVE_CALL
    tracked = sum(map(requires_grad, segment.graph.inputs))
    return _BACKWARD_FACTOR * saving > _JOINING_AUTOGRAD + _JOINING_AN_INPUT * tracked


def _cost_of_converting(value: Value) -> float:
    return _CONVERSION + _CONVERTED_ELEMENT * count_elements([value])


def _cost_as_a_call(node: Node) -> float:
    if OPS[node.op].kind is Kind.ARRAY:
        return _cost_in_numpy(node)
    if effects.is_view(node):
        return _PADDLE_CALL
    op = OPS[node.op]
    if node.writes:  # less what native code spends on a backup
        return _PADDLE_CALL - _PADDLE_ELEMENT * count_elements(node.operands[1:] if op.assignment else node.writes)
    passes = 2 if (op.original or op).namespace in ("F", "F.conv") else 1  # those are made of several kernels
    return op.calls * _PADDLE_CALL + passes * _PADDLE_ELEMENT * count_elements((*node.operands, *node.results))


def _as_called(node: Node) -> Node:
    op = OPS[node.op]
    return replace(node, op=op.original.name) if op.kind is Kind.ARRAY and op.original else node


def _selects(call: Node) -> bool:
    return call.op == "operator.getitem" or (OPS[call.op].kind is Kind.NUMPY and OPS[call.op].selects)


def _cost_in_numpy(node: Node) -> float:
    call = _as_called(node)
    if call.op in ("paddle.to_tensor", "Tensor.numpy"):
        return _cost_of_converting(node.result)
    if effects.is_view(call) or call.op == "numpy.zeros":  # whose pages are not touched
        return _NUMPY_CALL
    if call.op == "changed.setitem":
        touched = 2 * count_elements(node.operands[1:])
    else:
        touched = count_elements((*(node.results if _selects(call) else node.operands), *node.results))
    return _NUMPY_CALL + _NUMPY_ELEMENT * touched * (_ADDITIONS_IN_A_SERIES if OPS[call.op].is_series else 1)
