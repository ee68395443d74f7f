"""The pass that replaces blends, sorting and suppression by calls of their routines."""

import math
from itertools import chain

import numpy as np

from astjit.ir.graph import Graph, Node, Value
from astjit.ir.primitives import LOOKUPS
from astjit.ir.rewrite import copy_graph, count_elements
from astjit.ir.sizes import Extent, product
from astjit.ir.verify import verified
from astjit.targets.cpu.abi import Routine, Symbol
from astjit.targets.cpu.routines.editor import Editor
from astjit.targets.cpu.routines.lookups import blending, sorting, suppression


@verified
def select_lookups(graph: Graph) -> Graph:
    """A copy of the graph with a "routine" node for each of its `LOOKUPS`."""
    graph = copy_graph(graph)
    editor = Editor(graph)
    for block in graph.blocks():
        block.nodes = list(chain.from_iterable(_replaced(editor, node) for node in block.nodes))
    return graph


def _replaced(editor: Editor, node: Node) -> list[Node]:
    if node.op not in LOOKUPS:
        return [node]
    {"order": _order, "suppress": _suppress}.get(node.op, _blend)(editor, node)
    return editor.take(node)


def _call(editor: Editor, node: Node, routine: Routine, buffers: list[Value], sizes: list[Extent]) -> None:
    numbers = tuple(map(editor.size, sizes))
    editor.append(Node("routine", tuple(buffers), {"routine": routine, "sizes": numbers}, node.result))


def _order(editor: Editor, node: Node) -> None:
    (x,), (*rows, count), method = node.args, editor.shape(node.result), node.kwargs["method"]
    sizes = sorting.Rows(product(rows), editor.shape(x)[-1], count, int(node.kwargs["descending"]))
    _call(editor, node, Routine(method, Symbol("lookups.sorting", (x.tensor.dtype, method))), [x], list(sizes))


def _suppress(editor: Editor, node: Node) -> None:
    settings, (images, classes, boxes) = node.kwargs, editor.shape(node.args[1])
    candidates = boxes if settings["candidates"] < 0 else settings["candidates"]
    sizes = suppression.Sizes(images, classes, boxes, candidates, editor.shape(node.result)[1], settings["background"])
    limits = suppression.Limits(settings["least_score"], settings["most_overlap"], not settings["normalized"])
    routine = Routine(node.op, Symbol("lookups.suppression", ("float32",)), (np.array(limits, "float32"),))
    _call(editor, node, routine, list(node.args), list(sizes))


def _blend(editor: Editor, node: Node) -> None:
    first, *others = node.args
    kind = {"blend_table_grad": "spread", "outer_blend_grad": "spread", "blend_weight_grad": "dots"}.get(node.op, "sum")
    if node.op.startswith("outer"):
        down, across = others[1::2]
        layers, counts = None, [*editor.shape(down), *editor.shape(across)[1:]]
        taps = count_elements([down]) * math.prod(across.tensor.example_shape[1:])
    else:
        (layers, *counts), taps = editor.shape(others[0]), count_elements(others[:1])
    tables = node.result if kind == "spread" else first
    # A dense copy is quicker to read from, unless most of it would not be read.
    is_sparse = kind != "spread" and taps < math.prod(tables.tensor.example_shape[:2])
    view = editor.view(tables) if is_sparse else editor.dense(tables)
    strip = blending.Strip.covering(view.shape[2], tables.tensor.dtype, is_strided=not view.is_contiguous_along(2))
    code = Symbol("lookups.blending", (tables.tensor.dtype, kind, strip, layers))
    buffers = [view.base if is_sparse else first, *others]
    _call(editor, node, Routine(node.op, code), buffers, [*view.shape, view.offset, *view.strides, *counts])
