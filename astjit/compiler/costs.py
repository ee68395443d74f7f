"""The cost model: it finds the work that takes longer in a native call than outside."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import filterfalse

from astjit.ir.graph import Graph, Node, Return, Value
from astjit.ir.rewrite import count_elements, end_operands, is_scalar_node, requires_grad, touches_list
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
_OPERAND_CHECK = 1.5  # with the Python of Paddle's own functions, which operators go without
_RECURRENCE = 200.0  # a call that makes any number of others
_JOURNAL = 8.0  # with the test for overlap, around a native call that writes
_BACKUP = 10.0  # before a Paddle call that writes
_PICKED_ELEMENT = 0.002  # in the backup of a part
_BACKWARD_CALLS = 4.0  # with gradients, a call's overhead is so many times as much
_BACKWARD_ELEMENT = 0.0005  # what fusion saves of a simple pass and its gradient, for each element read or written
_BIAS_ELEMENT = 0.003  # of a result, over which Paddle sums the gradient of a vector slowly
_JOINING_AUTOGRAD = 140.0
_JOINING_AN_INPUT = 5.0
_JOINING_AN_ELEMENT = _BACKWARD_ELEMENT  # a gradient is copied on its way into a segment, and out of it

_ADDITIONS_IN_A_SERIES = 6
_ROUNDS = 8  # a guess, for any loop
_LARGE = 1 << 17  # elements, over which one pass takes longer than a call of `setitem`


def unprofitable(outer: Graph, segments: Iterable[Segment]) -> Iterator[tuple[Node, str]]:
    """The nodes to give back to Python, each with its reason. The rest of their segment is weighed again."""
    nodes = list(outer.nodes())
    converted = {node.result for node in nodes if node.op == effects.FROM_NUMPY}
    converted.update(node.args[0] for node in nodes if node.op == effects.TO_NUMPY)
    backups = _backups_for(outer)
    for segment in segments:
        work = [node for node in segment.graph.nodes() if not is_scalar_node(node)]
        copied = [value for value in segment.graph.inputs if value in converted or value.is_strided]
        reads = [node for whole in copied for node in _sparse_reads(segment.graph, whole)]
        borders = converted.intersection((*segment.graph.inputs, *segment.call.results))
        if sparse := [*reads, *(node for node in work if _is_sparse_write(node, segment))]:
            yield from ((node, "it touches only a small part of a large tensor") for node in sparse)
        elif not _pays(segment, work, borders, backups.get(segment.call, 0), is_alone=len(nodes) == 1):
            yield from ((node, "too little work to repay a native call") for node in _dearest_part(work, bool(borders)))


def _backups_for(outer: Graph) -> dict[Node, float]:
    """For each native call, the cost of backing up Paddle's earlier writes, where only it could exit after them."""
    costs: dict[Node, float] = {}
    for node in reversed(outer.body.nodes if isinstance(outer.body.end, Return) else []):
        if node.op == effects.NATIVE:
            costs[node] = 0
            continue
        if written := [value for value in node.writes if value in outer.inputs]:
            part = _PICKED_ELEMENT * count_elements(node.operands[1:])
            cost = _BACKUP + (part if OPS[node.op].written_part else _NUMPY_ELEMENT * count_elements(written))
            costs = {call: earlier + cost for call, earlier in costs.items()}
        if effects.may_fail(node):
            break
    return costs


def eager_cost(graph: Graph) -> float:
    """What the calls of a recorded graph cost as statements of Python, less any that no compiler could make quicker."""
    calls = list(filter(effects.is_call, graph.nodes()))
    functions = sum(OPS[node.op].kind is not Kind.OPERATOR or node.op == "operator.matmul" for node in calls)
    if len(calls) == 1 and not functions and not graph.loops():  # nothing to fuse it with
        return _PADDLE_CALL
    on_arrays = [node for node in calls if OPS[node.op].kind is Kind.NUMPY or any(map(effects.is_numpy, node.results))]
    in_paddle = list(filterfalse(set(on_arrays).__contains__, calls))
    cost = sum(map(_cost_in_numpy, on_arrays))
    if not in_paddle and not graph.loops():  # NumPy's calls gain only in native code, to which arrays are converted
        ends = (*graph.inputs, *end_operands(graph.body.end))
        return max(cost - _NATIVE_CALL - sum(map(_cost_of_converting, filter(effects.is_numpy, ends))), 0)
    cost += sum(each if each < math.inf else _RECURRENCE for each in map(_cost_as_a_call, in_paddle))
    return (cost + _OPERAND_CHECK * functions * bool(in_paddle)) * (_ROUNDS if graph.loops() else 1)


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
    op = OPS[node.op]
    is_copied = op.kind is Kind.PURE and op.original and op.original.assignment and node.args[0] in segment.graph.inputs
    if not (is_copied or node.op == "array.changed.setitem") or any(map(requires_grad, node.results)):
        return False
    return count_elements(node.results) > max(_LARGE, 8 * count_elements(node.operands[1:]))


def _pays(segment: Segment, work: list[Node], borders: set[Value], backups: float, is_alone: bool) -> bool:
    """Whether a segment saves more than its call costs. One that is alone also spares the Python around it."""
    if all(map(effects.is_view, work)):
        return False
    if segment.graph.loops():
        return True
    burden = backups + sum(map(_cost_of_converting, borders))
    saving = sum(map(_cost_as_a_call, work)) - burden
    if segment.call.writes:
        return saving > _NATIVE_CALL + _JOURNAL
    if not segment.differentiable_outputs:
        return is_alone or saving > _NATIVE_CALL
    tracked = list(filter(requires_grad, segment.graph.inputs))
    crossing = count_elements((*tracked, *segment.differentiable_outputs))
    joining = _JOINING_AUTOGRAD + _JOINING_AN_INPUT * len(tracked) + _JOINING_AN_ELEMENT * crossing
    return sum(map(_saving_with_gradients, work)) - burden > joining


def _saving_with_gradients(node: Node) -> float:
    op = OPS[node.op]
    if not any(map(requires_grad, node.results)):
        return _cost_as_a_call(node)
    if effects.is_view(node) or touches_list(node):
        return _BACKWARD_CALLS * _PADDLE_CALL
    saving = _BACKWARD_CALLS * _PADDLE_CALL * op.calls + _BACKWARD_ELEMENT * _elements_passed(node)
    return saving + _sums_a_bias(node) * _BIAS_ELEMENT * count_elements(node.results)


def _sums_a_bias(node: Node) -> bool:
    """Whether Paddle's backward pass sums a gradient down to a vector slowly. BatchNorm's kernel does that well."""
    if (OPS[node.op].original or OPS[node.op]).keeps_statistics:
        return False
    given, made = (
        [len(x.tensor.shape) for x in values if requires_grad(x)] for values in (node.operands, node.results)
    )
    return min(given, default=2) <= 1 < max(made)


def _elements_passed(node: Node) -> float:
    """A Paddle call's work, as the elements that simple passes would read and write in the same time."""
    op = OPS[node.op].original or OPS[node.op]
    passes = op.passes or (2 if op.namespace == "F" else 1)  # those are made of several kernels
    return passes * count_elements((*node.operands, *node.results)) + (op.extra_work(node) if op.extra_work else 0)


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
    return op.calls * _PADDLE_CALL + _PADDLE_ELEMENT * _elements_passed(node)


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
