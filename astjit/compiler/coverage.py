"""What of a segment native code covers, which only lowering it can tell for sure."""

from __future__ import annotations

from astjit.autograd import differentiate
from astjit.bridge.paddle_internals import IS_OLD
from astjit.ir.graph import Graph, Jump, Loop, Node, ScalarType, Value
from astjit.ir.primitives import DTYPES
from astjit.ir.rewrite import end_operands, is_scalar_node, is_tensor, requires_grad
from astjit.ops import OPS
from astjit.ops.builder import Refusal
from astjit.ops.definitions.differentiation import PLACEHOLDERS
from astjit.passes.lower import Lowered, lower
from astjit.passes.outline import Segment
from astjit.targets import cpu

Refusals = dict[Node | Loop, Refusal]


def has_native_type(value: Value) -> bool:
    if isinstance(value.type, ScalarType):
        return value.type.kind in (bool, int, float)
    return value.type.dtype in DTYPES and value.type.device == "cpu"


def obstacle(node: Node) -> str:
    """Why a node cannot be native, or "" if it may be. Only lowering can tell whether its arguments are covered."""
    if node.writes:
        return "it writes into a tensor that must stay where it is"
    if not (cpu.supports(node) if is_scalar_node(node) else OPS[node.op].decomposition):
        return "it has no native form"
    is_covered = all(map(has_native_type, (*node.operands, *node.results)))
    return "" if is_covered else "native code lacks its dtype or device"


def lower_segment(segment: Segment) -> tuple[list[Graph], Refusals]:
    """Each piece in primitives, with its backward if it has one; and what has to stay in Python, if anything."""
    outputs = set(segment.differentiable_outputs)
    makers = [node for node in segment.graph.nodes() if not outputs.isdisjoint(node.results)]
    if len(outputs) > 1 and not segment.is_taped:
        return [], dict.fromkeys(makers, Refusal("several of its results need gradients"))
    tracked = (*outputs, *filter(requires_grad, segment.graph.inputs))
    if IS_OLD and outputs and len({value.tensor.dtype for value in tracked}) > 1:
        refusal = Refusal("Paddle 3.2 refuses a hook that changes a gradient's dtype")
        return [], dict.fromkeys([*_differentiated(segment.graph), *segment.loops], refusal)
    pieces: list[Graph] = []
    refusals: Refusals = {}
    for graph in segment.pieces.values():
        lowered, left = lower_natively(differentiate.with_backward(graph) if outputs and has_backward(graph) else graph)
        pieces.append(lowered)
        if own := {node: left[node] for node in graph.nodes() if node in left}:
            refusals.update(own.items())
        elif left:
            refusals.update(dict.fromkeys(_differentiated(graph), left.popitem()[1]))
        elif any(_changes_shape(block.end) for block in lowered.blocks() if isinstance(block.end, Jump)):
            refusals.update(dict.fromkeys(segment.loops, Refusal("a tensor changes its shape from round to round")))
    return pieces, refusals


def has_backward(graph: Graph) -> bool:
    return any(map(requires_grad, end_operands(graph.body.end)))


def lower_natively(graph: Graph) -> Lowered:
    """Lower to the primitives that the CPU's target supports."""
    return lower(graph, supported=lambda node: node.op in PLACEHOLDERS or cpu.supports(node))


def _differentiated(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes() if any(map(requires_grad, node.results))]


def _changes_shape(jump: Jump) -> bool:
    pairs = zip(jump.loop.params, jump.values)
    return any(is_tensor(param) and param.tensor.example_shape != new.tensor.example_shape for param, new in pairs)
