"""From a lowered segment to machine code, and to Paddle's calls for the runs that this cannot serve."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection
from functools import cache, partial
from typing import Any

import paddle

from astjit import worker
from astjit.autograd import differentiate
from astjit.autograd.bundles import bundle_results, bundle_saved
from astjit.autograd.eager_autograd import free_to_change
from astjit.autograd.join import Differentiated
from astjit.autograd.tape import Piece, Taped
from astjit.bridge.paddle_internals import IS_OLD
from astjit.compiler.coverage import has_backward, library, lower_natively
from astjit.compiler.frozen import Frozen, FrozenFunction
from astjit.compiler.plan import Counts
from astjit.diagnostics.errors import FallbackWarning
from astjit.ir.graph import Graph, Value
from astjit.ir.primitives import CONTRACTIONS
from astjit.ir.rewrite import copy_graph, end_operands, requires_grad
from astjit.passes.outline import Segment
from astjit.passes.outputs import separate_outputs
from astjit.passes.simplify import simplify
from astjit.targets import cpu
from astjit.targets.cpu.scans import expand_scans
from astjit.targets.replay.evaluation import compile_for_paddle
from astjit.targets.replay.writer import Checked, compile_python

Function = Callable[..., Any]


def compile_segment(
    segment: Segment, pieces: list[Graph], frozen: Collection[Value], checked: Checked | None, counts: Counts
) -> Function:
    for lowered in pieces:
        simplify(lowered)
    counts.native_calls += 1
    counts.differentiated_calls += bool(segment.differentiable_outputs)
    in_paddle = cache(partial(_forward_in_paddle, segment.graph, checked))
    if IS_OLD and _mixes_dtypes(segment):  # Paddle 3.2 refuses a hook that changes a gradient's dtype
        return lambda *inputs: in_paddle()(*inputs)
    if segment.is_taped:
        return _compile_taped(segment, pieces, in_paddle, counts)
    (lowered,) = pieces
    if segment.differentiable_outputs:
        function: Function = _compile_differentiated(segment, lowered, in_paddle, counts)
    else:
        separate_outputs(lowered)
        weights = {new for old, new in zip(segment.graph.inputs, lowered.inputs) if old in frozen}
        function = _compile_frozen(lowered, weights, counts) if weights else _compile_primitives(lowered, counts)
    opaque = differentiate.opaque_inputs(segment.graph)
    return partial(_run_on_leaves, function, in_paddle, opaque) if opaque else function


def _mixes_dtypes(segment: Segment) -> bool:
    tracked = [*segment.differentiable_outputs, *filter(requires_grad, segment.graph.inputs)]
    return bool(segment.differentiable_outputs) and len({value.tensor.dtype for value in tracked}) > 1


def _run_on_leaves(function: Function, in_paddle: Callable[[], Function], positions: list[int], *inputs: Any) -> Any:
    return (function if all(inputs[at].is_leaf for at in positions) else in_paddle())(*inputs)


def _compile_differentiated(
    segment: Segment, lowered: Graph, in_paddle: Callable[[], Function], counts: Counts
) -> Differentiated:
    (output,) = segment.differentiable_outputs
    outputs = segment.call.results
    halves = differentiate.split(lowered, outputs.index(output))
    bundle_saved(halves.forward, halves.backward, end_operands(halves.forward.body.end)[len(outputs) :])
    separate_outputs(halves.forward)

    def native_backward() -> Function:
        backward = copy_graph(halves.backward)
        bundle_results(backward, [list(map(halves.reached_inputs.index, bundle)) for bundle in joined.bundles])
        separate_outputs(backward)
        return _compile_backward(backward, counts)

    joined = Differentiated(
        _compile_primitives(halves.forward, counts),
        segment.graph,
        outputs,
        outputs.index(output),
        halves.output_is_read,
        halves.read_inputs,
        halves.reached_inputs,
        free_to_change(segment.graph, halves.read_inputs),
        replay=lambda saved, *inputs: in_paddle()(*inputs),
        native_backward=worker.once(native_backward),
        paddle_backward=worker.once(lambda: compile_for_paddle(_halves_for_paddle(segment.graph).backward)),
        paddle_forward=in_paddle,
    )
    return joined


def _compile_taped(segment: Segment, pieces: list[Graph], in_paddle: Callable[[], Function], counts: Counts) -> Taped:
    def compile_backward(graph: Graph) -> Function:
        simplify(graph)
        separate_outputs(graph)
        return _compile_backward(graph, counts)

    def native_piece(graph: Graph, lowered: Graph) -> Piece:
        halves = differentiate.split(lowered) if has_backward(graph) else None
        forward = _compile_primitives(halves.forward if halves else lowered, counts)
        return Piece(graph, forward, halves, compile_backward)

    def paddle_piece(graph: Graph) -> Piece:
        halves = _halves_for_paddle(graph) if has_backward(graph) else None
        return Piece(graph, compile_python(graph, True, None)[0], halves, compile_for_paddle)

    blocks, graphs = segment.pieces.keys(), segment.pieces.values()
    paddle_pieces = worker.once(lambda: dict(zip(blocks, map(paddle_piece, graphs))))
    return Taped(segment.graph, dict(zip(blocks, map(native_piece, graphs, pieces))), paddle_pieces, in_paddle)


def _compile_primitives(graph: Graph, counts: Counts, frozen: Frozen | None = None) -> Function:
    graph = expand_scans(graph)
    if any(node.op in CONTRACTIONS for node in graph.nodes()):
        graph = library().select_routines(graph, frozen or Frozen())
    function = cpu.compile_native(graph)
    counts.kernels += len(function.__self__.kernels) + sum(node.op == "library" for node in graph.nodes())  # type: ignore[attr-defined]
    return function


def _compile_frozen(graph: Graph, weights: set[Value], counts: Counts) -> Function:
    def compile_with(frozen: Frozen) -> Function:
        is_first = frozen.weights == weights
        return _compile_primitives(graph, counts if is_first else Counts(), frozen)

    return FrozenFunction(graph.inputs, weights, compile_with).run


def _compile_backward(graph: Graph, counts: Counts) -> Function:
    """This happens inside the user's `backward`, long after a region could have fallen back."""
    try:
        return _compile_primitives(graph, counts)
    except Exception as error:
        warnings.warn(f"internal fault while compiling {graph.name}: {error!r}", FallbackWarning, stacklevel=1)
        return lambda *operands: None


def _halves_for_paddle(graph: Graph) -> differentiate.Split:
    """Not simplified, since that takes no notice of where gradients stop."""
    return differentiate.without_saving(lower_natively(differentiate.with_backward(graph)))


def _forward_in_paddle(graph: Graph, checked: Checked | None) -> Function:
    return compile_python(graph, paddle.is_grad_enabled(), checked)[0]
