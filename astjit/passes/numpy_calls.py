"""Let tensors stand for NumPy's arrays and numbers, so that calls on them can be lowered like any other.

Such a call becomes a pseudo-operation on cpu tensors. Conversions are put at the borders: before it, of an array that
something else made, and after it, of a result that something else reads.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import paddle

from astjit.bridge.paddle_api import own_methods
from astjit.bridge.paddle_tensors import array_from_tensor, tensor_from_numpy
from astjit.ir.graph import Block, Graph, Node, ScalarType, TensorType, Value, map_values
from astjit.ir.primitives import DTYPES
from astjit.ir.rewrite import end_operands, is_tensor
from astjit.ops import effects
from astjit.ops.builder import DECOMPOSITIONS
from astjit.ops.definitions.numpy_math import ARRAY, MAY_WARN

_READERS = ("size", "item")  # these serve a tensor as well as an array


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
                    made += [_to_numpy(node, tensors[value], value) for value in _arrays(node) if value in needed]
                originals.update(dict.fromkeys(made, node))
                block.nodes += made
            if node not in chosen or node in replayed:
                block.nodes.append(node)
        pending += [(child, dict(tensors)) for child in block.children]
    return originals


def row_name(node: Node) -> str:
    """Arithmetic on NumPy's numbers is recorded by its target alone."""
    is_operator = node.op == "scalar.call" and getattr(node.target, "__module__", "") == "_operator"
    return f"operator.{node.target.__name__}" if is_operator else node.op


def _arrays(node: Node) -> list[Value]:
    return list(filter(effects.is_numpy, node.results))


def tensor_type(value: Value) -> TensorType:
    if isinstance(value.type, ScalarType):
        return TensorType(np.dtype(value.type.kind).name, ())
    return replace(value.type, device="cpu") if effects.is_numpy(value) else value.type


def _choose(graph: Graph, wanted: Callable[[Node], bool]) -> set[Node]:
    chosen: set[Node] = set()
    made: set[Value] = set()
    for node in graph.nodes():
        if ARRAY + row_name(node) not in DECOMPOSITIONS or node.writes:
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
            fits = not made.isdisjoint(arrays) and all(type_.dtype.startswith("float") for type_ in types)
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
        if tensor_type(node.results[0]).dtype.startswith("float"):
            spoiling = (node.args[at] for at in MAY_WARN.get(row_name(node), ()) if at < len(node.args))
            vouched.update(value for value in spoiling if isinstance(value, Value))
    return vouched


def _rewrite(node: Node, tensors: dict[Value, Value], checked: bool) -> list[Node]:
    nodes = []
    for value in node.operands:
        if effects.is_numpy(value) and value not in tensors:
            tensors[value] = Value(tensor_type(value))
            nodes.append(
                Node(
                    effects.FROM_NUMPY,
                    (value,),
                    {},
                    tensors[value],
                    tensor_from_numpy,
                    node.location,
                    node.grad_enabled,
                )
            )
    tensors.update({value: Value(tensor_type(value)) for value in _arrays(node)})
    args, kwargs, result = map_values(lambda value: tensors.get(value, value), (node.args, node.kwargs, node.result))
    if checked and row_name(node) in MAY_WARN and result.tensor.dtype.startswith("float"):
        kwargs["checked"] = True
    return [*nodes, replace(node, op=ARRAY + row_name(node), args=args, kwargs=kwargs, result=result, target=None)]


def _to_numpy(node: Node, tensor: Value, value: Value) -> Node:
    target = array_from_tensor if is_tensor(value) else _as_number
    return Node(effects.TO_NUMPY, (tensor,), {}, value, target, node.location, node.grad_enabled)


def _as_number(tensor: paddle.Tensor) -> Any:
    return own_methods.numpy(tensor)[()]
