"""Write each `scan` primitive out as a loop, just before a graph becomes machine code."""

from dataclasses import replace
from typing import Any

from astjit.ir.graph import Block, Graph, Jump, Loop, Node, ScalarType, Switch, Value, map_values, values_in
from astjit.ir.rewrite import copy_graph, end_operands, is_tensor, map_end_operands
from astjit.ir.sizes import Extents, add_scalar, dense_strides
from astjit.ir.verify import verified
from astjit.passes.simplify import simplify


@verified
def expand_scans(graph: Graph) -> Graph:
    """A graph with a loop for each scan. It fills the result in place, so the graph must not be simplified again."""
    if not any(node.op == "scan" for node in graph.nodes()):
        return graph
    graph, extents = copy_graph(graph), Extents(graph)
    for block in list(graph.blocks()):
        for at in reversed([at for at, node in enumerate(block.nodes) if node.op == "scan"]):
            rest = Block(block.nodes[at + 1 :], block.end)
            scan = block.nodes[at]
            del block.nodes[at:]
            _end_with_loop(block, scan, rest, extents)
    return graph


def _end_with_loop(block: Block, scan: Node, rest: Block, extents: Extents) -> None:
    initial, count, *captured = scan.args
    step = _instantiated(scan.kwargs["step"], captured)
    index, state = step.inputs[:2]
    (new_state,) = end_operands(step.body.end)

    row, *strides = (extents.as_size(stride, block.nodes) for stride in dense_strides(extents.shape(scan.result)))
    empty, begun = Value(scan.result.type), Value(scan.result.type)
    place = {"offset": 0, "strides": strides}
    first = Node("update", (empty, initial), place, begun, location=scan.location, writes=(empty,))
    block.nodes += [Node("empty", result=empty), first]
    zero = Value(ScalarType(int), 0)
    block.nodes.append(Node("scalar.constant", (0,), result=zero))
    block.end = loop = Loop((index, state), (zero, initial), step.body, scan.location)

    done = add_scalar(loop.body.nodes, "add", index, 1)
    place = {"offset": add_scalar(loop.body.nodes, "mul", done, row), "strides": strides}
    loop.body.nodes.append(replace(first, args=(begun, new_state), kwargs=place, result=scan.result))
    goes_on = add_scalar(loop.body.nodes, "lt", done, count)
    loop.body.end = Switch(goes_on, {True: Block([], Jump(loop, (done, new_state))), False: rest})


def _instantiated(step: Graph, captured: list[Any]) -> Graph:
    """A simplified copy that reads these in place of what the step captured when it was lowered."""
    copies: dict[Value, Any] = dict(zip(step.inputs[2:], captured))

    def copy_of(value: Value) -> Any:
        if value not in copies:
            copies[value] = copy = replace(value)
            if is_tensor(value):
                copy.type = replace(value.tensor, shape=map_values(copy_of, value.tensor.shape))
        return copies[value]

    copy = copy_graph(step)
    copy.inputs = list(dict.fromkeys(values_in(list(map(copy_of, step.inputs)))))
    for node in copy.nodes():
        node.args, node.kwargs, node.result = map_values(copy_of, (node.args, node.kwargs, node.result))
    map_end_operands(copy_of, copy.body.end)
    simplify(copy)
    return copy
