"""Decide which nodes run natively: assume that all do, and give back to Python what turns out not to fit."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable
from dataclasses import dataclass

from astjit.compiler.costs import unprofitable
from astjit.compiler.coverage import has_native_type, lower_segment, may_be_native
from astjit.ir.graph import Graph, Jump, Loop, Node, Return
from astjit.ir.rewrite import end_operands, is_tensor
from astjit.ops.definitions.mutation import PURE
from astjit.passes.numpy_calls import stand_in_tensors
from astjit.passes.outline import Segment, outline
from astjit.passes.outputs import keep_carried_inputs, sharing_culprits
from astjit.passes.purify import purify
from astjit.passes.strides import exposed_views

_MOST_ROUNDS = 24  # each gives back all that it finds, so real graphs take three or four
_FEW_VALUES = 3  # for each channel of a BatchNorm


@dataclass
class Placement:
    graph: Graph  # what runs in Python, and calls the segments
    segments: dict[Segment, list[Graph]]  # each with its pieces, in primitives
    is_one_call: bool = False  # whether the only segment takes the graph's inputs and gives its results


def place(graph: Graph, however_small: bool, lower_arrays: bool = True) -> Placement:
    refused: set[Hashable] = {*_bit_exact_nodes(graph), *exposed_views(graph)}  # nodes, and the parameters of loops
    for _ in range(_MOST_ROUNDS):
        outcome = _try_placing(graph, refused, however_small, lower_arrays)
        if isinstance(outcome, Placement):
            return outcome
        refused |= outcome
    return Placement(graph, {})


def _bit_exact_nodes(graph: Graph) -> set[Node]:
    """The calls that magnify rounding errors and all that leads to them, for which only eager's own bits will do."""
    nodes = set(filter(_magnifies_noise, graph.nodes()))
    if not nodes:
        return nodes
    # Whatever a loop carries may come round to one of them.
    ends = (block.end for block in graph.blocks() if isinstance(block.end, Loop | Jump))
    needed = {value for end in ends for value in end_operands(end)}
    for node in reversed(list(graph.nodes())):
        if node in nodes or not needed.isdisjoint((*node.results, *node.writes)):
            nodes.add(node)
            needed.update(filter(is_tensor, node.operands))
    return nodes


def _magnifies_noise(node: Node) -> bool:
    """Normalising a few close values divides their rounding errors by their spread."""
    if node.op != "F.batch_norm" or not node.writes:
        return False
    values, channels = (math.prod(value.tensor.example_shape) for value in (node.operands[0], node.writes[0]))
    return values <= _FEW_VALUES * channels


def _try_placing(
    graph: Graph, refused: set[Hashable], however_small: bool, lower_arrays: bool
) -> Placement | set[Hashable]:
    """A placement, or else more to refuse. Lowering takes the most time, so it waits until nothing else objects."""
    pure, originals = purify(graph, refused)
    stand_ins = stand_in_tensors(pure, lambda node: lower_arrays and originals[node] not in refused)
    originals.update({node: originals[call] for node, call in stand_ins.items()})

    def named(culprits: Iterable[Node | Loop]) -> set[Hashable]:
        return {loops[culprit] if isinstance(culprit, Loop) else originals[culprit] for culprit in culprits}

    natives = {node for node in pure.nodes() if originals[node] not in refused and may_be_native(node)}
    outer, segments = outline(pure, natives.__contains__, lambda loop: loop.params not in refused)
    loops = {loop: loop.params for segment in segments for loop in segment.loops}
    culprits: set[Node | Loop] = {node for node in outer.nodes() if node.op.startswith(PURE)}
    culprits.update(*map(sharing_culprits, segments))
    if not culprits and not however_small:
        culprits.update(unprofitable(outer, segments))
    if culprits:
        return named(culprits)

    for segment in segments:
        keep_carried_inputs(segment)
    is_one_call = len(segments) == 1 and _take_over(outer, segments[0])
    lowered = {segment: lower_segment(segment) for segment in segments}
    if culprits := set().union(*(found for _, found in lowered.values())):
        return named(culprits)
    return Placement(outer, {segment: primitives for segment, (primitives, _) in lowered.items()}, is_one_call)


def _take_over(outer: Graph, segment: Segment) -> bool:
    """If the outer graph only passes the segment's results on, let the segment stand for it."""
    ends = [block.end for block in segment.onward or [outer.body]]
    returns = [end for end in ends if isinstance(end, Return)]
    if list(outer.nodes()) != [segment.call] or segment.caller is not outer.body or len(returns) != len(ends):
        return False
    made = set(segment.call.results)
    for end in returns:
        values = [value for value in end.values if value is not None]
        if segment.differentiable_outputs or not made.issuperset(values) or len(set(values)) != len(values):
            return False
    if not all(map(has_native_type, outer.inputs)):
        return False
    for inner in segment.returns:
        inner.values = returns[inner.index].values
        inner.index = returns[inner.index].index
    segment.graph.inputs = outer.inputs
    return True
