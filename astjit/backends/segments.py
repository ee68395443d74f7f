"""One segment's way to machine code."""

from __future__ import annotations

import importlib
import warnings
from collections.abc import Callable, Mapping
from functools import cache, partial
from types import ModuleType
from typing import Any

import paddle

from astjit.backends import native
from astjit.backends.autograd import Differentiated
from astjit.backends.executable import Counts
from astjit.backends.primitives import give_targets
from astjit.backends.python import Checked, compile_python
from astjit.backends.scans import expand_scans
from astjit.diagnostics.errors import FallbackWarning
from astjit.graph import differentiate, effects
from astjit.graph.identity import separate_outputs
from astjit.graph.ir import Graph, Jump, Loop, Node, ScalarType, Value
from astjit.graph.lower import lower
from astjit.graph.outline import Segment
from astjit.graph.paddle_internals import IS_OLD
from astjit.graph.rewrite import copy_graph, is_scalar_node, is_tensor, requires_grad
from astjit.graph.simplify import simplify
from astjit.ops.builder import DECOMPOSITIONS
from astjit.ops.primitives import CONTRACTIONS, DTYPES

Function = Callable[..., Any]


def has_native_type(value: Value) -> bool:
    if isinstance(value.type, ScalarType):
        return value.type.kind in (bool, int, float)
    return value.type.dtype in DTYPES and value.type.device == "cpu"


def may_be_native(node: Node) -> bool:
    """A first guess. Only lowering can tell whether a call's arguments are covered."""
    if node.writes or not all(map(has_native_type, (*node.operands, *node.results))):
        return False
    return native.supports(node) if is_scalar_node(node) else node.op in DECOMPOSITIONS


def lower_segment(segment: Segment) -> tuple[Graph, set[Node | Loop]]:
    """The segment in primitives, with its backward if it has one, or else what has to stay in Python."""
    graph = segment.graph
    outputs = segment.differentiable_outputs
    if len(outputs) > 1:
        return graph, {node for node in graph.nodes() if not set(outputs).isdisjoint(node.results)}
    lowered = _lower(differentiate.with_backward(graph, outputs[0]) if outputs else graph)
    left = {node.target for node in lowered.nodes() if isinstance(node.target, Node)}
    culprits: set[Node | Loop] = set(left.intersection(graph.nodes()))
    if left and not culprits:  # only the backward is left
        culprits = {node for node in graph.nodes() if any(map(requires_grad, node.results))}
    if not culprits and any(_changes_shape(block.end) for block in lowered.blocks() if isinstance(block.end, Jump)):
        culprits = set(segment.loops)
    return lowered, culprits


def _lower(graph: Graph) -> Graph:
    """The target of a call that is left is the node that it was."""
    marked = copy_graph(graph)
    for original, node in zip(graph.nodes(), marked.nodes()):
        node.target = original if effects.is_call(node) else node.target
    return lower(marked, lambda node: True, supported=_is_supported)


def _is_supported(node: Node) -> bool:
    if node.op in differentiate.PLACEHOLDERS:
        return True
    return _library().supports(node) if node.op in CONTRACTIONS else native.supports(node)


def _library() -> ModuleType:
    """Loaded on demand, as it would add a tenth to the warm-up of a function with no contraction."""
    return importlib.import_module("astjit.backends.native.library")


def _changes_shape(jump: Jump) -> bool:
    pairs = zip(jump.loop.params, jump.values)
    return any(is_tensor(param) and param.tensor.example_shape != new.tensor.example_shape for param, new in pairs)


def compile_segment(
    segment: Segment, lowered: Graph, frozen: Mapping[Value, Any], checked: Checked | None, counts: Counts
) -> Function:
    simplify(lowered)
    counts.native_calls += 1
    in_paddle = cache(partial(_forward_in_paddle, segment.graph, checked))
    if segment.differentiable_outputs:
        function: Function = _compile_differentiated(segment, lowered, in_paddle, counts)
    else:
        separate_outputs(lowered)
        known = {new: frozen[old] for old, new in zip(segment.graph.inputs, lowered.inputs) if old in frozen}
        function = _compile_primitives(lowered, known, counts)
    opaque = differentiate.opaque_inputs(segment.graph)
    return partial(_run_on_leaves, function, in_paddle, opaque) if opaque else function


def _run_on_leaves(function: Function, in_paddle: Callable[[], Function], positions: list[int], *inputs: Any) -> Any:
    return (function if all(inputs[at].is_leaf for at in positions) else in_paddle())(*inputs)


def _compile_differentiated(
    segment: Segment, lowered: Graph, in_paddle: Callable[[], Function], counts: Counts
) -> Differentiated:
    counts.differentiated_calls += 1
    (output,) = segment.differentiable_outputs
    outputs = segment.call.results
    halves = differentiate.split(lowered, outputs.index(output))
    separate_outputs(halves.forward)
    separate_outputs(halves.backward)
    return Differentiated(
        _compile_primitives(halves.forward, {}, counts),
        output.tensor.dtype,
        len(outputs),
        outputs.index(output),
        halves.output_is_read,
        halves.read_inputs,
        halves.reached_inputs,
        native_backward=cache(partial(_compile_backward, halves.backward, counts)),
        paddle_backward=cache(partial(_backward_in_paddle, segment.graph, output)),
        paddle_forward=in_paddle,
        # Paddle 3.2 refuses a hook that changes a gradient's dtype.
        stays_in_paddle=IS_OLD
        and any(requires_grad(x) and x.tensor.dtype != output.tensor.dtype for x in segment.graph.inputs),
    )


def _compile_primitives(graph: Graph, frozen: Mapping[Value, Any], counts: Counts) -> Function:
    graph = expand_scans(graph)
    if any(node.op in CONTRACTIONS for node in graph.nodes()):
        graph = _library().select_routines(graph, frozen)
    function = native.compile_native(graph)
    counts.kernels += len(function.__self__.kernels) + sum(node.op == "library" for node in graph.nodes())  # type: ignore[attr-defined]
    return function


def _compile_backward(graph: Graph, counts: Counts) -> Function:
    """This happens inside the user's `backward`, long after a region could have fallen back."""
    try:
        return _compile_primitives(graph, {}, counts)
    except Exception as error:
        warnings.warn(f"internal fault while compiling {graph.name}: {error!r}", FallbackWarning, stacklevel=1)
        return lambda *operands: None


def _backward_in_paddle(graph: Graph, output: Value) -> Function:
    backward = differentiate.whole_backward(_lower(differentiate.with_backward(graph, output)))
    give_targets(backward)
    return compile_python(backward, True, None)[0]


def _forward_in_paddle(graph: Graph, checked: Checked | None) -> Function:
    return compile_python(graph, paddle.is_grad_enabled(), checked)[0]
