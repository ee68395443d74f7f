"""Let tensors stand for NumPy's arrays and numbers, so that calls on them can be lowered like any other.

Such a call becomes its array form, on cpu tensors. Conversions are put at the borders: before it, of an array that
something else made, and after it, of a result that something else reads.
"""

import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from astjit.bridge.callees import function_of
from astjit.ir.graph import Block, Graph, Node, ScalarType, TensorType, Value, map_values
from astjit.ir.primitives import DTYPES, SCALAR_CALL
from astjit.ir.rewrite import end_operands, is_tensor
from astjit.ir.verify import verified
from astjit.ops import OPS, effects
from astjit.ops.arguments import CHECKED
from astjit.ops.registry import Kind, OpDef

_ON_NUMBERS = {getattr(operator, op.attribute): op.on_arrays for op in OPS.values() if op.kind is Kind.OPERATOR}
_READERS = ("size", "item")  # these serve a tensor as well as an array


@verified
def stand_in_tensors(graph: Graph, wanted: Callable[[Node], bool]) -> dict[Node, Node]:
    """Rewrite the wanted NumPy calls in place. Gives, for each new node, the call that it is there for."""
    chosen = _choose(graph, wanted)
    if not chosen:
        return {}
    replayed, needed = _find_needs(graph, chosen)
    originals: dict[Node, Node] = {}
    pending: list[tuple[Block, dict[Value, Value]]] = [(graph.body, {})]
    while pending:
        block, tensors = pending.pop()
        vouched = _vouched_for(block, chosen)
        calls, block.nodes = block.nodes, []
        for node in calls:
            if node.op in _READERS and node.args[0] not in needed:
                node.args = (tensors.get(node.args[0], node.args[0]), *node.args[1:])
            if node in chosen:
                made = _rewrite(node, tensors, checked=node.results[0] not in vouched)
                if node not in replayed:
                    leaving = filter(needed.__contains__, _arrays(node))
                    made += [_added(node, effects.TO_NUMPY, (tensors[x], not is_tensor(x)), x) for x in leaving]
                originals.update(dict.fromkeys(made, node))
                block.nodes += made
            if node not in chosen or node in replayed:
                block.nodes.append(node)
        pending += [(child, dict(tensors)) for child in block.children]
    return originals


def array_form(node: Node) -> OpDef | None:
    """The operation that does a NumPy call's work on tensors, if there is one."""
    if node.op == SCALAR_CALL:  # as arithmetic on NumPy's numbers is recorded
        return _ON_NUMBERS.get(function_of(node))
    return OPS[node.op].on_arrays


def _arrays(node: Node) -> list[Value]:
    return list(filter(effects.is_numpy, node.results))


def tensor_type(value: Value) -> TensorType:
    """The type of the tensor that stands for an array or a number."""
    if isinstance(value.type, ScalarType):
        return TensorType(np.dtype(value.type.kind).name, ())
    return replace(value.type, device="cpu") if effects.is_numpy(value) else value.type


def _choose(graph: Graph, wanted: Callable[[Node], bool]) -> set[Node]:
    chosen: set[Node] = set()
    made: set[Value] = set()
    for node in graph.nodes():
        if not array_form(node) or node.writes:
            continue
        values = [*node.operands, *node.results]
        arrays = [value for value in values if effects.is_numpy(value)]
        types = [tensor_type(value) for value in values if value in arrays or is_tensor(value)]
        if not arrays or any(type_.dtype not in DTYPES or type_.device != "cpu" for type_ in types):
            continue
        if node.op == "paddle.to_tensor":
            fits = made.issuperset(arrays)  # otherwise it is itself the border
        elif not all(map(effects.is_numpy, node.results)):
            fits = False
        elif any(map(is_tensor, arrays)):
            fits = node.op == "Tensor.numpy" or len(types) == len(arrays)
        else:  # integers warn when they overflow, unless they are in an array
            fits = not made.isdisjoint(arrays) and all(type_.dtype.is_float for type_ in types)
        if fits and wanted(node):
            chosen.add(node)
            made.update(node.results)
    return chosen


def _find_needs(graph: Graph, chosen: set[Node]) -> tuple[set[Node], set[Value]]:
    """The chosen calls that NumPy must make all the same, and the values that must exist as NumPy's own.

    A view that is needed is taken by NumPy from the real array, so that the two share memory as they do in eager.
    A call that only NumPy's side needs is no longer chosen. Nor is one whose result is needed in a layout other than
    C's, as that of `a.T + 1` is.
    """
    replayed: set[Node] = set()
    needed: set[Value] = set()
    read_as_tensors: set[Value] = set()
    made = {value for node in chosen for value in node.results}
    for block in reversed(list(graph.blocks())):
        needed.update(end_operands(block.end))
        for node in reversed(block.nodes):
            if node.op in _READERS and node.args[0] in made:
                continue
            is_cheap = node in chosen and (node.op == "Tensor.numpy" or _is_view(node))
            if is_cheap and not needed.isdisjoint(node.results):
                replayed.add(node)
                if read_as_tensors.isdisjoint(node.results):
                    chosen.remove(node)
            elif node in chosen and any(value.is_strided and value in needed for value in node.results):
                chosen.remove(node)
            if node in chosen:
                read_as_tensors.update(node.operands)
            if node not in chosen or node in replayed:
                needed.update(node.operands)
    return replayed, needed


def _is_view(node: Node) -> bool:
    return any(map(is_tensor, node.operands)) and all(map(is_tensor, node.results)) and effects.is_view(node)


def _vouched_for(block: Block, chosen: set[Node]) -> set[Value]:
    """The values that are finite if a later one is, so that only the last of a chain of arithmetic is checked."""
    vouched: set[Value] = set()
    for node in filter(chosen.__contains__, block.nodes):
        if (form := array_form(node)) and tensor_type(node.results[0]).dtype.is_float:
            spoiling = (node.args[at] for at in form.warns or () if at < len(node.args))
            vouched.update(value for value in spoiling if isinstance(value, Value))
    return vouched


def _rewrite(node: Node, tensors: dict[Value, Value], checked: bool) -> list[Node]:
    nodes = []
    for value in node.operands:
        if effects.is_numpy(value) and value not in tensors:
            tensors[value] = Value(tensor_type(value))
            nodes.append(_added(node, effects.FROM_NUMPY, (value,), tensors[value]))
    tensors.update({value: Value(tensor_type(value)) for value in _arrays(node)})
    args, kwargs, result = map_values(lambda value: tensors.get(value, value), (node.args, node.kwargs, node.result))
    form = array_form(node)
    assert form
    if checked and form.warns is not None and result.tensor.dtype.is_float:
        kwargs[CHECKED] = True
    return [*nodes, replace(node, op=form.name, args=args, kwargs=kwargs, result=result)]


def _added(call: Node, op: str, args: tuple[Any, ...], result: Value) -> Node:
    return Node(op, args, result=result, location=call.location, grad_enabled=call.grad_enabled)
