"""What eager's autograd does with the calls of a recorded graph, where a program can tell."""

import math
from collections import defaultdict
from collections.abc import Container, Iterable

from astjit.ir.graph import Graph, Jump, Node, Value
from astjit.ir.rewrite import count_elements, is_scalar_node, is_tensor, reachable, requires_grad
from astjit.ops import OPS, effects


def _saves_operands(node: Node) -> bool:
    saves_factors = OPS[node.op].saves == "factors" and sum(map(is_tensor, node.operands)) == 2
    return (OPS[node.op].saves == "operands" or saves_factors) and any(map(requires_grad, node.results))


def free_to_change(graph: Graph, read: Container[int]) -> list[int]:
    """The positions of the inputs that eager may let the caller change before the backward, and that are worth a copy.

    A weight is worth one only if the native backward will `read` it, and no input is if a small part of it is selected.
    """
    origins = {value: value for value in filter(is_tensor, graph.inputs)}
    saved: set[Value] = set()
    touched: dict[Value, int] = defaultdict(int)
    for node in graph.nodes():
        if (base := effects.base_of(node)) in origins:
            origins.update(dict.fromkeys(node.results, origins[base]))
        elif not is_scalar_node(node):
            for value in filter(origins.__contains__, node.operands):
                saved.update([origins[value]] * _saves_operands(node))
                touched[origins[value]] += count_elements(node.results if OPS[node.op].selects else [value])
    return [
        at
        for at, value in enumerate(graph.inputs)
        if is_tensor(value) and value not in saved and (at in read or not value.is_weight)
        if 4 * touched.get(value, math.inf) >= count_elements([value])
    ]


def takes_none_for_zeros(graph: Graph, output: Value) -> bool:
    """Whether the call that made the output goes on if a `PyLayer` gives it no gradient. The others raise, or crash."""
    jumps = [dict(block.bindings) for block in graph.blocks() if isinstance(block.end, Jump)]
    last = reachable([output], lambda value: (given[value] for given in jumps if value in given))
    answers = ((OPS[node.op].takes_none, node) for node in graph.nodes() if not last.isdisjoint(node.results))
    return any(answer(node) if callable(answer) else answer for answer, node in answers)


def visited_with(graph: Graph, wanted: Iterable[Value]) -> set[Value]:
    """The values that a `paddle.grad` by these inputs visits: those that lead from them, and all members of a list."""
    visited = set(wanted)
    leading = set(visited)
    for node in graph.nodes():
        if not leading.isdisjoint(node.operands):
            leading.update(filter(requires_grad, node.results))
    for node in reversed(list(graph.nodes())):
        is_needed = not leading.isdisjoint(node.results)
        if OPS[node.op].takes_list if is_needed else not visited.isdisjoint(node.results):
            visited.update(filter(requires_grad, node.operands))
    return visited
