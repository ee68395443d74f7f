"""The rows that a loop in Python reads, one in each round, of a tensor that requires a gradient."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from astjit.ir.graph import Block, Graph, Loop, Node, Return, ScalarType, Value, subscript_items
from astjit.ir.rewrite import blocks_leading_to, end_operands, is_list, reachable, requires_grad, touches_list
from astjit.ir.verify import verified
from astjit.ops import effects
from astjit.passes.aliases import Aliases
from astjit.passes.lists import families, takes_whole_list

_WHOLE = slice(None)


def row_reads(nodes: Iterable[Node], made: set[Value]) -> dict[Node, int]:
    """The nodes such as `x[t]` and `x[:, t]`, with their axis, where `t` is `made` by a loop and `x` is not."""
    found = {}
    for node in nodes:
        if node.op == "operator.getitem" and requires_grad(node.result) and node.args[0] not in made:
            items = enumerate(subscript_items(node.args[1]))
            match [(axis, item) for axis, item in items if type(item) is not slice or item != _WHOLE]:
                case [(axis, Value() as index)] if index in made and index.type == ScalarType(int):
                    found[node] = axis
    return found


def made_by(loop: Loop) -> set[Value]:
    """The values that a loop defines anew in each round."""
    blocks = blocks_leading_to(loop)
    params = (param for block in blocks for param, _ in block.bindings)
    return {*params, *(value for block in blocks for node in block.nodes for value in node.results)}


@verified
def read_rows_together(graph: Graph) -> None:
    """Take such rows from a `ROWS`. The backward of each subscript would pass over the whole tensor."""
    heads = [block for block in graph.blocks() if isinstance(block.end, Loop)]
    for block in heads if heads and has_one_backward(graph) else ():
        _read_together(graph, block)


def has_one_backward(graph: Graph) -> bool:
    """Whether eager too would refuse a second backward pass through rows, as it does through what a `ROWS` shares.

    So it is if a run gives one tensor with a history, or also a second that is an item of a list in that history.
    """
    makers = {value: node for node in graph.nodes() for value in node.results}
    given: dict[Value, list[Value]] = defaultdict(list)
    appended: dict[Value, Value] = {}  # to which list, on every path that makes it
    for block in graph.blocks():
        for param, value in block.bindings:
            given[param].append(value)
        for node in filter(touches_list, block.nodes):
            appended.update({item: node.result for item in node.operands if makers.get(item) in block.nodes})
    lists = families(graph)

    def is_item_behind(item: Value, whole: Value) -> bool:
        history = reachable(
            [whole], lambda value: filter(requires_grad, makers[value].operands if value in makers else ())
        )
        stacked = {
            lists[makers[value].args[0]] for value in history if value in makers and takes_whole_list(makers[value])
        }
        sources = (value for value in reachable([item], given.__getitem__) if not given[value])
        return all(lists.get(appended.get(value, value)) in stacked for value in sources)

    for end in (block.end for block in graph.blocks() if isinstance(block.end, Return)):
        match list(filter(requires_grad, end_operands(end))):
            case tracked if any(map(is_list, tracked)) or len(tracked) > 2:
                return False
            case [first, second] if not (is_item_behind(first, second) or is_item_behind(second, first)):
                return False
    return True


def _read_together(graph: Graph, block: Block) -> None:
    assert isinstance(block.end, Loop)
    repeated = blocks_leading_to(block.end)
    nodes = (node for inner in graph.blocks() if inner in repeated for node in inner.nodes)
    if not (reads := row_reads(nodes, made_by(block.end))):
        return
    memory = Aliases(graph).class_of
    written = {memory(value) for node in graph.nodes() for value in node.writes}
    for node, axis in reads.items():
        if memory(node.args[0]) not in written:
            rows = Value(ScalarType(object))
            block.nodes.append(replace(node, op=effects.ROWS, args=(node.args[0], axis), result=rows, callee=""))
            node.op, node.args, node.callee = effects.MEMBER, (rows, subscript_items(node.args[1])[axis]), ""
