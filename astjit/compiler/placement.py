"""Decide which nodes run natively: assume that all do, and give back to Python what turns out not to fit."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, field

from astjit.compiler.costs import unprofitable
from astjit.compiler.coverage import Refusals, escaping_lists, has_native_type, list_obstacles, obstacle, unfit_writes
from astjit.compiler.foresight import foreseen_sizes
from astjit.compiler.plan import Settings
from astjit.compiler.twins import Lowering, Lowerings
from astjit.ir.graph import Graph, Jump, Loop, Node, Return, ScalarType, Target
from astjit.ir.rewrite import blocks_leading_to, end_operands, is_list, is_tensor, requires_grad
from astjit.ops import OPS
from astjit.ops.builder import Refusal
from astjit.ops.effects import is_call
from astjit.ops.registry import Kind
from astjit.passes.aliases import Aliases
from astjit.passes.lists import families
from astjit.passes.numpy_calls import stand_in_tensors
from astjit.passes.outline import Segment, outline
from astjit.passes.outputs import keep_carried_inputs, sharing_culprits
from astjit.passes.purify import Foreseen, purify
from astjit.passes.rows import has_one_backward, made_by, row_reads
from astjit.passes.strides import exposed_views

_MOST_ROUNDS = 24  # each gives back all that it finds, so real graphs take three or four
_FEW_VALUES = 3  # for each channel of a BatchNorm


@dataclass
class Placement:
    """Where each node of a graph runs."""

    graph: Graph  # what runs in Python, and calls the segments
    segments: dict[Segment, Lowering] = field(default_factory=dict)
    is_one_call: bool = False  # whether the only segment takes the graph's inputs and gives its results
    reasons: dict[Node, str] = field(default_factory=dict)  # why the calls in `graph` are not native
    faults: list[str] = field(default_factory=list)


Refused = dict[Hashable, Refusal]  # by nodes of the recorded graph, and by the parameters of its loops and joins


def place(graph: Graph, settings: Settings) -> Placement:
    """Cut a graph into native segments, in primitives, and the Python graph that calls them."""
    reason = "it leads to statistics of so few values that rounding shows"
    refused: Refused = dict.fromkeys(_bit_exact_nodes(graph), Refusal(reason))
    if not settings.lowers_floats:
        reason = "a number that it takes keeps changing"
        refused |= {node: Refusal(reason) for node in graph.nodes() if _takes_a_float(node)}
    placement = Placement(graph, reasons=dict.fromkeys(graph.nodes(), "no way to cut the graph was found"))
    lowerings = Lowerings({graph.inputs[at] for at in settings.frozen})
    foreseen = foreseen_sizes(graph)
    for _ in range(_MOST_ROUNDS):
        if isinstance(outcome := _try_placing(graph, refused, settings, lowerings, foreseen), Placement):
            placement = outcome
            break
        refused = outcome | refused
    placement.faults = list(dict.fromkeys(refusal.reason for refusal in refused.values() if refusal.fault))
    return placement


def _takes_a_float(node: Node) -> bool:
    is_function = is_call(node) and OPS[node.op].kind is not Kind.OPERATOR
    return is_function and any(value.type == ScalarType(float) for value in node.operands)


def _bit_exact_nodes(graph: Graph) -> set[Node]:
    """The calls that must give eager's very bits: those that magnify rounding errors, and all that leads to them."""
    nodes = set(filter(_magnifies_noise, graph.nodes()))
    if not nodes:
        return nodes
    # Whatever a loop or a join carries may come to one of them.
    ends = (block.end for block in graph.blocks() if isinstance(block.end, Loop | Jump))
    needed = {value for end in ends for value in end_operands(end)}
    for node in reversed(list(graph.nodes())):
        if node in nodes or not needed.isdisjoint((*node.results, *node.writes)):
            nodes.add(node)
            needed.update(filter(is_tensor, node.operands))
    return nodes


def _magnifies_noise(node: Node) -> bool:
    """Whether it normalises so few values that it may divide their rounding errors by a tiny spread."""
    if not (OPS[node.op].keeps_statistics and OPS[node.op].pure and node.writes):
        return False
    values, channels = (math.prod(value.tensor.example_shape) for value in (node.operands[0], node.writes[0]))
    return values <= _FEW_VALUES * channels


def _try_placing(
    graph: Graph, refused: Refused, settings: Settings, lowerings: Lowerings, foreseen: Foreseen
) -> Placement | Refused:
    """Place all but the refused, or find more to refuse. Lowering is slow, so it waits until nothing else objects."""
    no_writes = _obstacle_to_writes(graph, settings)
    in_paddle = (node for node in graph.nodes() if node.writes and (no_writes or node in refused or obstacle(node)))
    exposed = exposed_views(graph, [value for node in in_paddle for value in node.writes])
    refused = {**dict.fromkeys(exposed, Refusal("the program can tell how this view lies in memory")), **refused}
    pure, originals = purify(graph, refused, foreseen)
    stand_ins = stand_in_tensors(pure, lambda node: settings.lowers_arrays and originals[node] not in refused)
    originals.update({node: originals[call] for node, call in stand_ins.items()})

    def reason(node: Node) -> str:
        if originals[node] in refused:
            return refused[originals[node]].reason
        return no_writes if node.writes and no_writes else obstacle(node)

    reasons = {node: reason(node) for node in pure.nodes()}
    lists = families(pure)
    in_python = list_obstacles(pure, lists, reasons) if lists else {}
    reasons.update({node: reasons[node] or why for node, why in in_python.items()})

    def may_jump(target: Target) -> bool:
        has_real_list = any(lists[param].nodes[0] in in_python for param in target.params if param in lists)
        return not has_real_list and target.params not in refused

    outer, segments = outline(pure, lambda node: not reasons[node], may_jump)
    params = {each: each.params for segment in segments for each in segment.graph.targets()}
    stranded = (node for node in outer.nodes() if OPS[node.op].kind in (Kind.PURE, Kind.ARRAY))
    found: Refusals = {node: Refusal(reasons[node] or "its neighbours are not native") for node in stranded}
    aliases = Aliases(pure, inputs_apart=True)
    for segment in segments:
        found.update(unfit_writes(segment, aliases))
        found.update(escaping_lists(segment, lists))
        found.update(dict.fromkeys(sharing_culprits(segment), Refusal("its result shares memory with another tensor")))
    if not found:
        found.update(_lone_row_reads(outer, segments))
    if not found and not settings.however_small:
        found.update((node, Refusal(why)) for node, why in unprofitable(outer, segments))
    if not found:
        for segment in segments:
            keep_carried_inputs(segment)
        is_one_call = len(segments) == 1 and _take_over(outer, segments[0])
        lowered = {segment: lowerings.of(segment, is_alone=len(segments) == 1) for segment in segments}
        for segment, lowering in lowered.items():
            found.update(lowering.refusals_of(segment))
    if found:
        return {params[each] if isinstance(each, Target) else originals[each]: why for each, why in found.items()}
    return Placement(outer, lowered, is_one_call, {node: reasons[node] for node in outer.nodes() if node in reasons})


def _lone_row_reads(outer: Graph, segments: list[Segment]) -> Refusals:
    """The rows that native calls in a loop of Python's would read: each call would give a gradient for all rows."""
    found: Refusals = {}
    for loop in outer.loops() if outer.loops() and has_one_backward(outer) else ():
        repeated = blocks_leading_to(loop)
        for segment in (each for each in segments if each.caller in repeated):
            made = made_by(loop).union(*(node.results for node in segment.graph.nodes()))
            reads = (node for node in row_reads(segment.graph.nodes(), made) if made_by(loop) >= set(node.operands[1:]))
            found.update(dict.fromkeys(reads, Refusal("its gradient is gathered with those of the other rows")))
    return found


def _obstacle_to_writes(graph: Graph, settings: Settings) -> str:
    """Why no segment of the graph may write in place, or "" if one may."""
    if any(requires_grad(value) for node in graph.nodes() for value in node.results):
        return "it writes in place where gradients are recorded"
    if any(map(is_list, graph.inputs)):
        return "what it writes may be an item of a list"
    return "" if settings.lowers_writes else "an input that is written is strided, or overlaps another"


def _take_over(outer: Graph, segment: Segment) -> bool:
    """Let the segment stand for the outer graph if that only passes its results on, and tell whether it does."""
    ends = [block.end for block in segment.onward or [outer.body]]
    returns = [end for end in ends if isinstance(end, Return)]
    if list(outer.nodes()) != [segment.call] or segment.caller is not outer.body or len(returns) != len(ends):
        return False
    made = set(segment.call.results)
    for end in returns:
        values = [value for value in end.values if value is not None]
        if segment.differentiable_outputs or not made.issuperset(values) or len(set(values)) != len(values):
            return False
    if segment.call.writes or not all(map(has_native_type, outer.inputs)):  # writes need a journal around the call
        return False
    for inner in segment.returns:
        inner.values = returns[inner.index].values
        inner.index = returns[inner.index].index
    segment.graph.inputs = outer.inputs
    return True
