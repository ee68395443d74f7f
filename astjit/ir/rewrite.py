"""What the passes share: copying and walking graphs, and simple questions about their values and nodes."""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import TypeVar

from astjit.ir.graph import (
    Block,
    End,
    Graph,
    Join,
    Jump,
    ListType,
    Loop,
    Node,
    Return,
    Switch,
    Target,
    TensorType,
    Value,
)
from astjit.ir.primitives import SCALAR_CALL, SCALARS

T = TypeVar("T")


def reachable(roots: Iterable[T], successors: Callable[[T], Iterable[T]]) -> set[T]:
    """The roots, and all that they lead to."""
    found, pending = set(), list(roots)
    while pending:
        if (item := pending.pop()) not in found:
            found.add(item)
            pending += successors(item)
    return found


def copy_graph(graph: Graph) -> Graph:
    """A graph with blocks, terminators and nodes of its own, and the same Values."""
    blocks = {block: Block([node.copy() for node in block.nodes]) for block in graph.blocks()}
    targets: dict[Target, Target] = {}
    for old, new in blocks.items():
        new.end = copy_end(old.end, blocks.__getitem__, targets)
    return Graph(list(graph.inputs), blocks[graph.body], graph.name, graph.is_mixed)


def copy_end(end: End | None, copy_of: Callable[[Block], Block], targets: dict[Target, Target]) -> End | None:
    """A terminator that leads to the copies of its blocks. `targets` keeps the copies that jumps go to."""
    if isinstance(end, Switch):
        return replace(end, arms={key: copy_of(arm) for key, arm in end.arms.items()})
    if isinstance(end, Target):
        targets[end] = copy = replace(end, body=copy_of(end.body))
        if isinstance(copy, Join):
            copy.after = copy_of(copy.after)
        return copy
    return Jump(targets[end.target], end.values) if isinstance(end, Jump) else end and replace(end)


def blocks_leading_to(target: Target) -> set[Block]:
    """The blocks in a loop's body that lead back to its start, or in a join's that lead to its end."""
    found: set[Block] = set()
    for block in reversed(list(Graph(body=target.body).blocks())):
        if block.target is target or not found.isdisjoint(block.successors):
            found.add(block)
    return found


def end_operands(end: End | None) -> list[Value]:
    """The values that a terminator reads."""
    match end:
        case Return(values=values) | Jump(values=values) | Loop(initial=values):
            return [value for value in values if value is not None]
        case Switch(subject=subject):
            return [subject]
    return []


def count_uses(graph: Graph) -> Counter[Value]:
    """How often each value is read, by nodes and by terminators."""
    uses = Counter(value for node in graph.nodes() for value in node.operands)
    uses.update(value for block in graph.blocks() for value in end_operands(block.end))
    return uses


def map_end_operands(function: Callable[[Value], Value], end: End | None) -> None:
    match end:
        case Return() | Jump():
            end.values = tuple(value and function(value) for value in end.values)
        case Loop():
            end.initial = tuple(map(function, end.initial))
        case Switch():
            end.subject = function(end.subject)


def size_values(value: Value) -> list[Value]:
    """The scalars that give the run-time sizes of a tensor."""
    return [size for size in value.type.shape if isinstance(size, Value)] if isinstance(value.type, TensorType) else []


def is_scalar_node(node: Node) -> bool:
    return node.op in SCALARS or node.op == SCALAR_CALL


def is_tensor(value: object) -> bool:
    return isinstance(value, Value) and isinstance(value.type, TensorType)


def is_list(value: object) -> bool:
    return isinstance(value, Value) and isinstance(value.type, ListType)


def touches_list(node: Node) -> bool:
    """Whether it makes or reads a list, which is always the first argument."""
    return is_list(node.result) or bool(node.args and is_list(node.args[0]))


def holds_memory(value: Value) -> bool:
    return isinstance(value.type, TensorType | ListType)


def requires_grad(value: Value) -> bool:
    kind = value.type.item if isinstance(value.type, ListType) else value.type
    return isinstance(kind, TensorType) and kind.requires_grad


def count_elements(values: Iterable[Value]) -> int:
    """How many elements the tensors among these had when they were recorded."""
    return sum(math.prod(value.tensor.example_shape) for value in values if is_tensor(value))
