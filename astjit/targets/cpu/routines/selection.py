"""The pass that replaces contractions by calls of routines."""

from collections.abc import Collection
from itertools import chain, takewhile

from astjit.ir.dtypes import Layout
from astjit.ir.graph import Graph, Node, values_in
from astjit.ir.primitives import CONTRACTIONS, POOLINGS, VIEWS
from astjit.ir.rewrite import copy_graph, count_uses
from astjit.ir.verify import verified
from astjit.targets.cpu.abi import Routine, Symbol
from astjit.targets.cpu.routines import canonical, epilogue
from astjit.targets.cpu.routines.absorption import Fusion, fuse
from astjit.targets.cpu.routines.attention.finding import fuse_attention
from astjit.targets.cpu.routines.channels_first.windows import operands
from astjit.targets.cpu.routines.channels_last.layout import with_channels_last
from astjit.targets.cpu.routines.channels_last.placing import Placer
from astjit.targets.cpu.routines.channels_last.problems import SLIDE
from astjit.targets.cpu.routines.choices import Call, plan
from astjit.targets.cpu.routines.editor import Editor, View
from astjit.targets.cpu.routines.packing import Frozen, pack_weights
from astjit.targets.cpu.routines.products.picking import pick_rows
from astjit.targets.cpu.updates import IN_PLACE, make_room

_ABSORBED = VIEWS | epilogue.OPERATIONS | {"full"}
_FUSION_REACH = 256  # nodes, which keeps the pass linear


def supports(node: Node) -> bool:
    """Whether a routine computes a node: a float32 or float64 contraction of static window, padding and weight."""
    if node.op not in CONTRACTIONS or any(values_in(node.kwargs)):
        return False
    is_known = node.op in ("matmul", *POOLINGS) or operands(node)[1].tensor.is_static
    return is_known and node.result.tensor.dtype in ("float32", "float64")


@verified
def select_routines(
    graph: Graph, weights: Collection[int] = (), precision: str = "float32", halves: bool = False
) -> tuple[Graph, list[tuple[int, Layout]]]:
    """A copy of the graph with "routine" nodes for its contractions, and the `Program.packed` that it takes as well.

    `weights` are the positions of the frozen inputs, and `precision` is that of the products with them.
    """
    graph, frozen = copy_graph(graph), Frozen({graph.inputs[at] for at in weights}, precision, halves)
    pick_rows(graph)
    graph = with_channels_last(graph, frozen)
    make_room(graph)  # or a routine would read a view of an old version, and all of that would have to be kept
    fuse_attention(graph, frozen)
    _restate(graph, frozen)
    pack_weights(graph, frozen)
    _replace_by_calls(graph)
    _remove_absorbed(graph)
    return graph, [(graph.inputs.index(weight), layout) for weight, layout in frozen.forms]


def _restate(graph: Graph, frozen: Frozen) -> None:
    editor = Editor(graph)
    for block in graph.blocks():
        restated = [canonical.rewrite(editor, node, frozen) if supports(node) else [node] for node in block.nodes]
        block.nodes = list(chain.from_iterable(restated))


def _replace_by_calls(graph: Graph) -> None:
    """Put each call in the place of the last node that it fuses, where all its operands exist, but past no update."""
    editor = Editor(graph)
    uses, has_updates = count_uses(graph), any(node.op in IN_PLACE for node in graph.nodes())
    for nodes in (block.nodes for block in graph.blocks()):
        placer = Placer(editor, () if has_updates else nodes)  # an update of the whole would overwrite the parts
        replacements: dict[Node, list[Node]] = {}
        for position, node in enumerate(nodes):
            if node.op != SLIDE and not supports(node):
                continue
            call = node.kwargs["method"].call(editor, node) if node.op == SLIDE else plan(editor, node)
            later = (other for other in nodes[position + 1 : position + _FUSION_REACH] if other not in replacements)
            fusion = fuse(editor, node, call.axes, takewhile(lambda other: other.op not in IN_PLACE, later), uses)
            routine = _add_call(editor, call, fusion, placer if node.op == SLIDE else None)
            # An operand may be a view of a later contraction's result, which then has to stay in memory.
            uses.update(view.base for view in fusion.operands)
            replacements |= {fused: [] for fused in fusion.nodes}
            replacements[fusion.nodes[-1]] = editor.take(fusion.nodes[-1])
            routine.location = node.location  # the contraction is most of the work
        nodes[:] = [new for node in nodes for new in replacements.get(node, [node])]


def _add_call(editor: Editor, call: Call, fusion: Fusion, placer: Placer | None) -> Node:
    """Add a call with its epilogue, and give its node. One whose result has its channels last comes with a placer."""
    result, dtype = fusion.nodes[-1].result, fusion.nodes[-1].result.tensor.dtype
    finish, written = Symbol("epilogue", (dtype, fusion.epilogue), "finish"), result
    sizes = list(call.sizes)
    if call.axes:
        views = [*fusion.operands, View.dense(result, call.axes)]
        twin = next(index for index, view in enumerate(views) if view.strides == views[-1].strides and not view.offset)
        if placer:
            steady = tuple(view.strides[2] == 0 for view in fusion.operands)
            finish = Symbol("channels_last.finishing", (dtype, fusion.epilogue, steady), "finish")
            views[-1] = placer.view_of(result, call.axes)
            written = views[-1].base
        sizes += epilogue.Header(len(views) - 1, twin, int(fusion.epilogue.is_copy))
        sizes += [size for view in views for size in (view.offset, *view.strides[:-1])]
    routine = Routine(fusion.name(call.name), call.code, (finish, *call.context))
    settings = {"routine": routine, "sizes": tuple(map(editor.size, sizes))}
    editor.append(node := Node("routine", (*call.buffers, *(view.base for view in fusion.operands)), settings, written))
    if placer and written is not result:
        placer.add_part(written, result)
    return node


def _remove_absorbed(graph: Graph) -> None:
    uses = count_uses(graph)
    for block in reversed(list(graph.blocks())):
        kept = []
        for node in reversed(block.nodes):
            if node.op in _ABSORBED and not uses[node.result]:
                uses.subtract(node.operands)
            else:
                kept.append(node)
        block.nodes = kept[::-1]
