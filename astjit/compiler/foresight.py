"""Finding the sizes of dropout's masks before a graph has run, so that all can be drawn at its start.

A draw that waits to measure its operand cuts a segment in two, and a residual stream beside it makes that three. A
recorded graph knows only that a size may vary. Lowering knows which of the inputs' sizes it is.
"""

from dataclasses import replace

from astjit.compiler.coverage import has_native_type, lower_natively, obstacle
from astjit.ir.graph import Block, Graph, Node, Return, ScalarType, Value
from astjit.ir.rewrite import end_operands, is_list, is_tensor, touches_list
from astjit.ops import OPS
from astjit.ops.registry import Kind
from astjit.passes.purify import Foreseen, draws_a_mask


def foreseen_sizes(graph: Graph) -> Foreseen:
    """For the axes of what dropout is given: a constant, or the axis of an input, where the size is one of those."""
    inputs = [value for value in graph.inputs if not is_list(value) and has_native_type(value)]
    if all(value.tensor.is_static for value in filter(is_tensor, inputs)):
        return {}
    nodes, dropped = _up_to_the_draws(graph.body.nodes, inputs)
    axes = [(x, axis) for x in dropped if not x.tensor.is_static for axis in range(len(x.tensor.shape))]
    if not axes:
        return {}
    sizes = [Node("size", (x, axis), result=Value(ScalarType(int), x.tensor.example_shape[axis])) for x, axis in axes]
    body = Block(nodes + sizes, Return(0, tuple(size.result for size in sizes)))
    lowered = lower_natively(replace(graph, inputs=inputs, body=body, is_mixed=bool(graph.body.children))).graph

    originals = dict(zip(lowered.inputs, inputs))
    makers = {node.result: node for node in lowered.body.nodes if node.op in ("size", "scalar.constant")}
    found: Foreseen = {}
    for place, maker in zip(axes, map(makers.get, end_operands(lowered.body.end))):
        if maker and maker.op == "scalar.constant":
            found[place] = maker.args[0]
        elif maker and maker.args[0] in originals:
            found[place] = originals[maker.args[0]], maker.args[1]
    return found


def _up_to_the_draws(nodes: list[Node], inputs: list[Value]) -> tuple[list[Node], list[Value]]:
    """What can be lowered straight from the inputs, with each dropout idle; and the operands of those."""
    known, kept, dropped, length = set(inputs), [], [], 0
    for node in nodes:
        is_plain = not (node.writes or touches_list(node) or obstacle(node) or OPS[node.op].kind is Kind.AUTOGRAD)
        if is_plain and known.issuperset(node.operands):
            known.update(node.results)
            kept.append(node)
            if draws_a_mask(node):
                dropped.append(node.args[0])
                kept[-1], length = replace(node, op="Tensor.clone", args=node.args[:1], kwargs={}), len(kept)
    return kept[:length], dropped
