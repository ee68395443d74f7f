"""Give a `paddle.grad` its own copy of the calls that it differentiates, where results of those leave the graph.

A tensor that leaves ends a segment, and a native gradient cannot see past the start of its own. The copy changes no
gradient as long as eager's would not flow through that tensor, which it does only if autograd has saved it.
"""

from dataclasses import replace

from astjit.ir.graph import Node, Value, map_values, values_in
from astjit.ir.rewrite import requires_grad
from astjit.ops import OPS, effects
from astjit.ops.registry import argument


def with_own_history(call: Node, earlier: list[Node], leaving: set[Value]) -> list[Node]:
    """The copies and the call that reads them, or nothing if there is no need or they would not be exact."""
    shared = set(values_in(argument(call.args, call.kwargs, 1, "inputs")))
    needed = set(filter(requires_grad, call.operands)) - shared
    history = []
    for node in reversed(earlier):
        if not needed.isdisjoint(node.results):
            history.append(node)
            needed.update(value for value in node.operands if requires_grad(value) and value not in shared)
    leaving = leaving.intersection(value for node in history for value in node.results) - shared
    if not leaving or any(not leaving.isdisjoint(_saved_by(node)) for node in (call, *history)):
        return []
    if any(node.writes for node in earlier) or any(map(effects.is_random, history)):
        return []

    copies: dict[Value, Value] = {}
    nodes = []
    for node in (*reversed(history), call):
        args, kwargs = map_values(lambda value: copies.get(value, value), (node.args, node.kwargs))
        result = node.result if node is call else map_values(replace, node.result)
        copies.update(pair for pair in zip(node.results, values_in(result)) if pair[0] not in shared)
        nodes.append(replace(node, args=args, kwargs=kwargs, result=result))
    return nodes


def _saved_by(node: Node) -> list[Value]:
    if node.op == effects.GRAD:
        return list(values_in(argument(node.args, node.kwargs, 2, "grad_outputs")))
    if OPS[node.op].saves == "nothing" or effects.is_view(node):
        return []
    return [*node.operands, *node.results] if OPS[node.op].saves_result else node.operands
