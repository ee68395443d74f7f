"""Take the effects out of calls, so that their arithmetic can run natively."""

from collections import defaultdict
from collections.abc import Callable, Container, Hashable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from astjit.ir.graph import Block, Graph, Node, ScalarType, TensorType, Value, map_values, subscript_items, values_in
from astjit.ir.rewrite import copy_graph, end_operands, is_tensor, map_end_operands, requires_grad
from astjit.ir.verify import verified
from astjit.ops import OPS, effects
from astjit.ops.registry import argument
from astjit.passes.aliases import Aliases

Foreseen = dict[tuple[Value, int], int | tuple[Value, int]]  # by tensor and axis: a size, or an input and its axis


@verified
def purify(graph: Graph, unchanged: Container[Hashable], foreseen: Foreseen) -> tuple[Graph, dict[Node, Node]]:
    """A copy with pure forms in place of calls that write or draw, except the `unchanged`; and each node's original."""
    same = _first_names(graph)
    private = _private_writes(graph, same, unchanged)
    leaving = {value for block in graph.blocks() for value in end_operands(block.end)}
    copy = copy_graph(graph)
    originals: dict[Node, Node] = {}
    versions: dict[Value, Value] = {}  # by a tensor's first name

    def latest(value: Value) -> Value:
        return versions.get(same.get(value, value), value)

    for old_block, block in zip(graph.blocks(), copy.blocks()):
        nodes, block.nodes = block.nodes, []
        for original, node in zip(old_block.nodes, nodes):
            if _changes_nothing(node) or (node.op == effects.ITSELF and same[node.result] in versions):
                continue
            if versions:
                node.args, node.kwargs, node.writes = map_values(latest, (node.args, node.kwargs, node.writes))
            if original in private:
                forms = [_as_value(node)]
                versions[same.get(original.writes[0], original.writes[0])] = forms[0].results[0]
            elif original in unchanged:
                forms = []
            elif node.op == effects.GRAD:
                forms = _with_own_history(node, block.nodes, leaving)
            else:
                forms = _without_draw(node, foreseen) if draws_a_mask(node) else _without_statistics(node)
            block.nodes += forms or [node]
            originals.update(dict.fromkeys(forms or [node], original))
        map_end_operands(latest, block.end)
    return copy, originals


def in_pure_form(node: Node) -> Node:
    """A node that gives the results of an in-place call and then the new values of what it writes."""
    pure = OPS[node.op].pure
    assert pure
    # What a call with results of its own writes is only a by-product, such as running statistics.
    flows = node.grad_enabled and not node.results and any(map(requires_grad, node.operands))
    written = [Value(replace(x.tensor, requires_grad=flows and x.tensor.dtype.is_float)) for x in node.writes]
    return replace(node, op=pure.name, result=(*node.results, *written), writes=())


def _first_names(graph: Graph) -> dict[Value, Value]:
    """For each Value that stands for a tensor after its type changed, the one that stood for it first."""
    same: dict[Value, Value] = {}
    for node in graph.nodes():
        if node.op == effects.ITSELF:
            same[node.result] = same.get(node.args[0], node.args[0])
    return same


def _changes_nothing(node: Node) -> bool:
    return node.op == effects.SET_STOP_GRADIENT and node.args[1] is (not requires_grad(node.args[0]))


def _private_writes(graph: Graph, same: dict[Value, Value], unchanged: Container[Hashable]) -> set[Node]:
    """The writes to tensors that are made in the same block, and of which no view is read afterwards."""
    if not any(node.writes for node in graph.nodes()):
        return set()
    aliases = Aliases(graph)
    birthplaces: dict[Value, Block] = {}
    writes: dict[Value, list[Node]] = defaultdict(list)
    views: set[Value] = set()
    generation: dict[Value, int] = {}  # how many writes its memory had seen when a view was made
    spoilt = {aliases.class_of(node.result) for node in graph.nodes() if node.op in (effects.LIST, effects.MEMBER)}

    def read(values: list[Value]) -> None:
        for view in views.intersection(values):
            if generation[view] != len(writes[aliases.class_of(view)]):
                spoilt.add(aliases.class_of(view))

    for block in graph.blocks():
        for node in block.nodes:
            read(node.operands)
            for target in () if _changes_nothing(node) else node.writes:
                writes[aliases.class_of(target)].append(node)
                is_local = birthplaces.get(same.get(target, target)) is block
                is_racy = reads_while_writing(node, aliases.class_of)
                is_silent = OPS[node.op].untracked and node.op != effects.SET_STOP_GRADIENT  # a backward would see it
                if node in unchanged or not is_local or is_racy or is_silent or not has_pure_form(node):
                    spoilt.add(aliases.class_of(target))
            for value in filter(is_tensor, node.results):
                if effects.is_view(node) and value not in same:
                    views.add(value)
                    generation[value] = len(writes[aliases.class_of(value)])
                else:
                    birthplaces[value] = block
        read(end_operands(block.end))
    return {node for memory, nodes in writes.items() if memory not in spoilt for node in nodes}


def reads_while_writing(node: Node, memory_of: Callable[[Value], Value]) -> bool:
    """Whether a call may read elements that it has written, as `x.add_(x[0])` and `x[indices] = x[:2]` do."""
    target, others = node.writes[0], list(filter(is_tensor, node.operands))
    if not OPS[node.op].assignment:
        others = [value for value in others if value is not target]
    elif node.op != "operator.setitem" or any(map(effects.picks_elements, subscript_items(node.args[1]))):
        others.remove(target)
    else:  # Paddle copies the value first
        others = []
    return memory_of(target) in map(memory_of, others)


def has_pure_form(node: Node) -> bool:
    """Whether the new value of what a call writes can be computed as a result."""
    if node.op == effects.SET_STOP_GRADIENT:
        return node.args[1] is True
    if not OPS[node.op].pure or len(node.writes) != 1 or node.results or effects.is_random(node):
        return False
    is_tracked = node.grad_enabled and not OPS[node.op].untracked
    return is_tracked or not requires_grad(node.writes[0])  # an unrecorded write keeps the tensor's history


def _as_value(node: Node) -> Node:
    if node.op == effects.SET_STOP_GRADIENT:
        result = Value(replace(node.writes[0].tensor, requires_grad=False))
        return replace(node, op="Tensor.detach", args=node.writes, result=result, callee="", writes=())
    return in_pure_form(node)


def _without_statistics(node: Node) -> list[Node]:
    """A BatchNorm as a pure call on statistics of zero, which gives this batch's share, and a `STORE` to add each."""
    op = OPS[node.op]
    if not (op.keeps_statistics and op.pure) or len(set(node.writes)) != 2 or any(map(requires_grad, node.writes)):
        return []
    made = partial(replace, node, kwargs={}, callee="", result=None, writes=())
    zeros = [made(op="paddle.full_like", args=(x, 0), result=Value(x.type)) for x in node.writes]
    blank = {old: new.result for old, new in zip(node.writes, zeros)}
    args, kwargs, writes = map_values(lambda x: blank.get(x, x), (node.args, node.kwargs, node.writes))
    pure = in_pure_form(replace(node, args=args, kwargs=kwargs, writes=writes))
    momentum = argument(node.args, node.kwargs, 6, "momentum", 0.9)
    pairs = zip(node.writes, pure.results[1:])
    stores = [made(op=effects.STORE, args=(x, share, momentum), writes=(x,)) for x, share in pairs]
    return [*zeros, pure, *stores]


def draws_a_mask(node: Node) -> bool:
    """Whether it is a dropout whose draw needs no more than a shape."""
    if node.op not in ("F.dropout", "F.dropout2d", "F.dropout3d") or node.writes or not 0 < len(node.args) <= 4:
        return False
    x, (p, axes, training) = node.args[0], _dropout_options(node)
    if training is not True or node.kwargs.get("mode", "upscale_in_train") != "upscale_in_train":
        return False
    if type(p) is not float or not 0 < p < 1 or np.float32(p) == 1:  # at 1 Paddle draws nothing
        return False
    return x.tensor.device == "cpu" and all(type(n) is int for n in axes or ())


def _without_draw(node: Node, foreseen: Foreseen) -> list[Node]:
    """A dropout as the draw of its mask, and a product, which checks the mask's sizes."""
    x, (p, axes, _) = node.args[0], _dropout_options(node)
    nodes, drawn, shape = [], list(x.tensor.shape), list(x.tensor.shape)
    for axis, size in enumerate(x.tensor.shape):
        source = foreseen.get((x, axis), (x, axis)) if axes is None or axis in axes else 1
        if isinstance(source, int):
            drawn[axis] = shape[axis] = source
        elif not isinstance(size, int):
            nodes.append(Node("size", source, result=Value(ScalarType(int), size.example)))
            shape[axis] = nodes[-1].result
    mask = Value(TensorType("bool", tuple(drawn)))
    made = partial(replace, node, kwargs={}, callee="")
    draw = made(op=effects.DROPOUT_MASK, args=(shape, p, axes), result=mask)
    return [*nodes, draw, made(op="pure.F.dropout", args=(x, mask, p, axes))]


def _dropout_options(node: Node) -> tuple[Any, list[Any] | None, Any]:
    """The rate; the axes along which the mask varies, if not all; and whether the call is in training mode."""
    given = partial(argument, node.args, node.kwargs)
    if node.op == "F.dropout":
        axis = given(2, "axis")
        axes = None if axis is None else list(axis) if isinstance(axis, tuple | list) else [axis]
        return given(1, "p", 0.5), axes, given(3, "training", True)
    is_channel_last = given(3, "data_format", "").endswith("C")
    channel = len(node.result.tensor.shape) - 1 if is_channel_last else 1
    return given(1, "p", 0.5), [0, channel], given(2, "training", True)


def _with_own_history(call: Node, earlier: list[Node], leaving: set[Value]) -> list[Node]:
    """A `paddle.grad` after its own copy of the calls that it differentiates. Empty if needless, or not exact.

    A tensor that leaves the graph ends a segment, and a native gradient cannot see past the start of its own. The copy
    changes no gradient as long as eager's would not flow through that tensor, which it does only if autograd saved it.
    """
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
        return values_in(argument(node.args, node.kwargs, 2, "grad_outputs"))
    if OPS[node.op].saves == "nothing" or effects.is_view(node):
        return []
    return [*node.operands, *node.results] if OPS[node.op].saves_result else node.operands
