"""Find what native code cannot do: first from each node alone, and then by lowering whole segments."""

from collections import Counter

from astjit.autograd import differentiate
from astjit.bridge.paddle_internals import IS_OLD
from astjit.ir.graph import Block, Graph, Join, Jump, Loop, Node, ScalarType, Target, Value
from astjit.ir.primitives import DTYPES
from astjit.ir.rewrite import (
    blocks_leading_to,
    end_operands,
    is_list,
    is_scalar_node,
    is_tensor,
    requires_grad,
    touches_list,
)
from astjit.ops import OPS
from astjit.ops.builder import Refusal
from astjit.ops.definitions.differentiation import PLACEHOLDERS
from astjit.ops.effects import LENGTH, MEMBER
from astjit.passes.aliases import Aliases, written_owners
from astjit.passes.lists import Family, item_of
from astjit.passes.lower import Lowered, lower
from astjit.passes.outline import Segment
from astjit.targets import cpu

Refusals = dict[Node | Target, Refusal]


def has_native_type(value: Value) -> bool:
    if is_list(value):
        return has_native_type(item_of(value))
    if isinstance(value.type, ScalarType):
        return value.type.kind in (bool, int, float)
    return value.type.dtype in DTYPES and value.type.device == "cpu"


def obstacle(node: Node) -> str:
    """Why a node cannot be native, or "" if it may be. Lowering may still refuse its arguments."""
    op = OPS[node.op]
    if node.writes and op.written_part and not op.assignment:
        return "native code would pass over all of a tensor to write a part"
    has_form = cpu.supports(node) if is_scalar_node(node) else op.pure if node.writes else op.decomposition
    if not has_form and not touches_list(node):
        return "it has no native form"
    is_covered = all(map(has_native_type, (*node.operands, *node.results)))
    return "" if is_covered else "native code lacks its dtype or device"


def list_obstacles(graph: Graph, lists: dict[Value, Family], reasons: dict[Node, str]) -> dict[Node, str]:
    """Why nodes on lists are not native, given the reasons so far. A list is a pile for all its nodes, or for none."""
    memory = Aliases(graph).class_of
    written = {memory(value) for node in graph.nodes() for value in node.writes}
    found: dict[Node, str] = {}
    for value, family in lists.items():
        if family.is_given:
            unfit = (node for node in family.nodes if node.op not in (MEMBER, LENGTH) or requires_grad(node.result))
            found |= dict.fromkeys(unfit, "its list comes from outside")
        elif memory(value) in written or any(node.op == MEMBER for node in family.nodes):
            found |= dict.fromkeys(family.nodes, "an item of its list is written, or picked by a number")
        elif why := family.obstacle or next(filter(None, map(reasons.__getitem__, family.nodes)), ""):
            found |= dict.fromkeys(family.nodes, why)
    return found


def escaping_lists(segment: Segment, lists: dict[Value, Family]) -> Refusals:
    """The nodes of each list that a segment would have to take or give, or to differentiate without a tape."""
    values = [*segment.graph.inputs, *segment.call.results]
    if not segment.differentiable_outputs:
        values = [value for value in values if value in lists and not lists[value].is_given]
    if segment.differentiable_outputs and not segment.is_taped:
        values += [value for node in segment.graph.nodes() for value in node.results]
    nodes = (node for value in filter(is_list, values) for node in lists[value].nodes)
    return dict.fromkeys(nodes, Refusal("its list is also used outside the native call"))


def unfit_writes(segment: Segment, aliases: Aliases) -> Refusals:
    """The writes that a segment cannot make, or the loops and joins that keep it from making them."""
    graph, owners = segment.graph, written_owners(segment.graph)
    sharers = Counter(map(aliases.class_of, graph.inputs))
    unfit = {value for value in segment.call.writes if value.is_strided or sharers[aliases.class_of(value)] > 1}
    writes = (node for node in graph.nodes() if node.writes and owners[node.writes[0]] in unfit)
    reason = "it writes into a strided tensor, or one that Paddle has viewed"
    refusals: Refusals = dict.fromkeys(writes, Refusal(reason))
    if not writes_silently(graph):
        silent = (node for node in graph.nodes() if node.writes and OPS[node.op].untracked)
        refusals.update(dict.fromkeys(silent, Refusal("it leaves a version alone, unlike the writes beside it")))
    joined = {aliases.class_of(param) for each in graph.targets() if isinstance(each, Join) for param in each.params}
    for node in graph.nodes():
        if node.writes and aliases.class_of(node.writes[0]) in joined:
            refusals[node] = Refusal("it writes into what a branch may give")
    for target in graph.targets() if owners else ():
        body, leading = Graph(body=target.body), blocks_leading_to(target)
        refusal = Refusal(f"it writes into what is older than a {'loop' if isinstance(target, Loop) else 'branch'}")
        made = {value for node in body.nodes() for value in node.results}
        for block in body.blocks():
            for node in block.nodes:
                if node.writes and owners[node.writes[0]] not in made:
                    refusals[target if block in leading else node] = refusal
    return refusals


def writes_silently(graph: Graph) -> bool:
    """Whether all its writes are like `set_value`, which leaves a tensor's version alone."""
    return all(OPS[node.op].untracked for node in graph.nodes() if node.writes)


def lower_segment(segment: Segment) -> tuple[list[Graph], Refusals]:
    """Lower each piece of a segment, with its backward if it has one. Also gives what has to stay in Python."""
    outputs = set(segment.differentiable_outputs)
    makers = [node for node in segment.graph.nodes() if not outputs.isdisjoint(node.results)]
    if len(outputs) > 1 and not segment.is_taped:
        return [], dict.fromkeys(makers, Refusal("several of its results need gradients"))
    tracked = (*outputs, *filter(requires_grad, segment.graph.inputs))
    if IS_OLD and outputs and len({value.tensor.dtype for value in tracked}) > 1:
        refusal = Refusal("Paddle 3.2 refuses a hook that changes a gradient's dtype")
        return [], dict.fromkeys([*_differentiated(segment.graph), *segment.graph.targets()], refusal)
    pieces: list[Graph] = []
    refusals: Refusals = {}
    for graph in segment.pieces.values():
        lowered, left = lower_natively(differentiate.with_backward(graph) if outputs and has_backward(graph) else graph)
        pieces.append(lowered)
        if own := {node: left[node] for node in graph.nodes() if node in left}:
            refusals.update(own.items())
        elif left:
            refusals.update(dict.fromkeys(_differentiated(graph), left.popitem()[1]))
        elif any(map(_changes_shape, lowered.blocks())):
            refusals.update(dict.fromkeys(graph.loops(), Refusal("a tensor changes its shape from round to round")))
    return pieces, refusals


def has_backward(graph: Graph) -> bool:
    return any(map(requires_grad, end_operands(graph.body.end)))


def lower_natively(graph: Graph) -> Lowered:
    """Lower to the primitives that the CPU's target supports."""
    return lower(graph, supported=lambda node: node.op in PLACEHOLDERS or cpu.supports(node))


def _differentiated(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes() if any(map(requires_grad, node.results))]


def _changes_shape(block: Block) -> bool:
    carried = block.bindings if isinstance(block.end, Jump) and isinstance(block.target, Loop) else ()
    return any(is_tensor(old) and old.tensor.example_shape != new.tensor.example_shape for old, new in carried)
