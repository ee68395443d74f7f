"""What of a segment native code covers, which only lowering it can tell for sure."""

from __future__ import annotations

import importlib
from types import ModuleType

from astjit.autograd import differentiate
from astjit.ir.graph import Graph, Jump, Loop, Node, ScalarType, Value
from astjit.ir.primitives import CONTRACTIONS, DTYPES
from astjit.ir.rewrite import copy_graph, end_operands, is_scalar_node, is_tensor, requires_grad
from astjit.ops import effects
from astjit.ops.builder import DECOMPOSITIONS
from astjit.passes.lower import lower
from astjit.passes.outline import Segment
from astjit.targets import cpu


def has_native_type(value: Value) -> bool:
    if isinstance(value.type, ScalarType):
        return value.type.kind in (bool, int, float)
    return value.type.dtype in DTYPES and value.type.device == "cpu"


def may_be_native(node: Node) -> bool:
    """A first guess. Only lowering can tell whether a call's arguments are covered."""
    if node.writes or not all(map(has_native_type, (*node.operands, *node.results))):
        return False
    return cpu.supports(node) if is_scalar_node(node) else node.op in DECOMPOSITIONS


def lower_segment(segment: Segment) -> tuple[list[Graph], set[Node | Loop]]:
    """Each piece in primitives, with its backward if it has one; and what has to stay in Python, if anything."""
    outputs = set(segment.differentiable_outputs)
    if len(outputs) > 1 and not segment.is_taped:
        return [], {node for node in segment.graph.nodes() if not outputs.isdisjoint(node.results)}
    pieces = []
    culprits: set[Node | Loop] = set()
    for graph in segment.pieces.values():
        is_joint = outputs and has_backward(graph)
        pieces.append(lowered := lower_natively(differentiate.with_backward(graph) if is_joint else graph))
        if left := {node.target for node in lowered.nodes() if isinstance(node.target, Node)}:
            in_backward = (node for node in graph.nodes() if any(map(requires_grad, node.results)))
            culprits.update(left.intersection(graph.nodes()) or in_backward)
        elif any(_changes_shape(block.end) for block in lowered.blocks() if isinstance(block.end, Jump)):
            culprits.update(segment.loops)
    return pieces, culprits


def has_backward(graph: Graph) -> bool:
    return any(map(requires_grad, end_operands(graph.body.end)))


def lower_natively(graph: Graph) -> Graph:
    """The target of a call that is left is the node that it was."""
    marked = copy_graph(graph)
    for original, node in zip(graph.nodes(), marked.nodes()):
        node.target = original if effects.is_call(node) else node.target
    return lower(marked, lambda node: True, supported=_is_supported)


def _is_supported(node: Node) -> bool:
    if node.op in differentiate.PLACEHOLDERS:
        return True
    return library().supports(node) if node.op in CONTRACTIONS else cpu.supports(node)


def library() -> ModuleType:
    """Loaded on demand, as it would add a tenth to the warm-up of a function with no contraction."""
    return importlib.import_module("astjit.targets.cpu.routines")


def _changes_shape(jump: Jump) -> bool:
    pairs = zip(jump.loop.params, jump.values)
    return any(is_tensor(param) and param.tensor.example_shape != new.tensor.example_shape for param, new in pairs)
