"""Find the strided views that Paddle must take, because a later call could tell a kernel's contiguous result."""

from dataclasses import replace

from astjit.bridge.paddle_internals import IS_OLD
from astjit.ir.graph import Graph, Node, Return, Value, map_values, subscript_items
from astjit.ir.rewrite import end_operands, is_tensor, reachable, requires_grad
from astjit.ir.verify import verified
from astjit.ops import OPS, effects
from astjit.passes.aliases import Aliases


@verified
def retake_returned_views(graph: Graph) -> None:
    """Take each strided view that is returned once more, at the end, so that Paddle's call splits no segment."""
    makers = {
        node.result: node
        for node in graph.nodes()
        if isinstance(node.result, Value) and _is_strided_view(node) and not requires_grad(node.result)
    }
    if not makers:
        return
    aliases = Aliases(graph)
    written = {aliases.class_of(value) for node in graph.nodes() for value in node.writes}
    makers = {view: node for view, node in makers.items() if aliases.class_of(view) not in written}

    def retaken(value: Value, nodes: list[Node], done: dict[Value, Value]) -> Value:
        if value in makers and value not in done:
            node = makers[value]
            args, kwargs = map_values(lambda operand: retaken(operand, nodes, done), (node.args, node.kwargs))
            done[value] = replace(value)
            nodes.append(replace(node, args=args, kwargs=kwargs, result=done[value]))
        return done.get(value, value)

    for block in graph.blocks():
        if isinstance(block.end, Return):
            done: dict[Value, Value] = {}
            block.end.values = tuple(value and retaken(value, block.nodes, done) for value in block.end.values)


def exposed_views(graph: Graph, written: list[Value]) -> set[Node]:
    """The calls that give a strided tensor which is returned or `written` by Paddle, or of which that may be a view.

    With them come the subscripts that Paddle gets wrong on such a tensor, so that every call gives the same elements.
    """
    misread = {node for node in graph.nodes() if _misreads_strides(node) and node.args[0].is_strided}
    views = {value: node for node in graph.nodes() if effects.is_view(node) for value in node.results}
    if not any(map(_is_strided_view, views.values())):
        return misread
    sources: dict[Value, list[Value]] = {}  # the tensors whose layout shows in each
    for value, node in views.items():
        if (value.is_strided or OPS[node.op].reads_strides) and (base := effects.base_of(node)):
            sources[value] = [base]
    sources |= {node.result: node.operands for node in graph.nodes() if node.op in (effects.LIST, effects.APPEND)}
    seen = written + [node.operands[0] for node in (*views.values(), *misread) if reads_strides(node)]
    for block in graph.blocks():
        if isinstance(block.end, Return):
            seen += end_operands(block.end)
        for param, value in block.bindings:
            sources.setdefault(param, []).append(value)
    exposed = reachable(seen, lambda value: sources.get(value, ()))
    return misread | {views[value] for value in exposed if value in views and _is_strided_view(views[value])}


def _is_strided_view(node: Node) -> bool:
    strided = (value for value in node.results if value.is_strided and is_tensor(value))
    return any(not effects.is_numpy(value) for value in strided) and effects.is_view(node)


def reads_strides(node: Node) -> bool:
    """Whether a call's result depends on how its first operand lies in memory."""
    return OPS[node.op].reads_strides or _misreads_strides(node)


def _misreads_strides(node: Node) -> bool:
    """Whether it is a subscript with an index array, for which Paddle picks other elements of a strided tensor.

    Paddle 3.3 gets an array on the first axis right.
    """
    if node.op != "operator.getitem" or effects.is_numpy(node.args[0]):
        return False
    items = subscript_items(node.args[1])
    return any(map(effects.picks_elements, items)) and (IS_OLD or not effects.picks_elements(items[0]))
