"""The pass that chooses which convolutions have their channels last, and the method of each."""

import copy
import math

from astjit.ir.graph import Graph, Node, Value
from astjit.ir.rewrite import copy_graph, count_elements
from astjit.ir.verify import verified
from astjit.targets.cpu.routines.canonical import require_finite
from astjit.targets.cpu.routines.channels_first import unfolding
from astjit.targets.cpu.routines.channels_last.budget import afforded
from astjit.targets.cpu.routines.channels_last.methods import Channelwise, has_short_window, methods_for
from astjit.targets.cpu.routines.channels_last.orders import MOVABLE, Mover
from astjit.targets.cpu.routines.channels_last.problems import SLIDE, Method, Problem
from astjit.targets.cpu.routines.channels_last.sparse import shares_of_zeros
from astjit.targets.cpu.routines.editor import Editor
from astjit.targets.cpu.routines.packing import Frozen

_ORDER = 0, 2, 3, 1
_PASSING = MOVABLE | {"pool"}  # what passes the layout on
_LEAST_PIXELS = 16  # in a plane; a smaller one leaves tiles so flat that the whole batch is better one product
_TRANSPOSING = 0.6  # cycles for an element
_PLANAR_OVERHEAD = 1.08  # of the routines for NCHW, which do not find their weights packed


@verified
def with_channels_last(graph: Graph, frozen: Frozen) -> Graph:
    """The graph with `SLIDE` nodes for its frozen convolutions, unless transposing would cost more than they gain.

    It is the first pass to ask `frozen` for packed forms.
    """
    chosen = _choose(graph, frozen) if any(_may_move(node, frozen) for node in graph.nodes()) else {}
    if not chosen:
        return graph
    graph, originals, trial = copy_graph(graph), graph, copy.copy(frozen)
    trial.forms = {}
    methods = {node: chosen[old] for old, node in zip(originals.nodes(), graph.nodes()) if old in chosen}
    mover = Mover(Editor(graph), _leading_to(graph, methods))
    for block in graph.blocks():
        block.nodes = [new for node in block.nodes for new in _replaced(mover, node, methods.get(node), trial)]
    gain = sum(_planar_cycles(node, method.problem) - method.cycles for node, method in methods.items())
    if mover.finish(graph) * _TRANSPOSING >= gain:
        return originals
    frozen.forms = trial.forms
    graph.inputs += frozen.forms.values()
    return graph


def _choose(graph: Graph, frozen: Frozen) -> dict[Node, Method]:
    options: dict[Node, list[Method]] = {}
    reached: set[Value] = set()  # what comes from such convolutions
    zeros = shares_of_zeros(list(graph.nodes()))
    for node in graph.nodes():
        if _may_move(node, frozen) and min((problem := Problem.of(node)).padding) >= 0:
            x = node.args[0]
            options[node] = list(methods_for(problem, x not in reached, zeros.get(x, 0), frozen.format))
        if node in options or (node.op in _PASSING and not reached.isdisjoint(node.args)):
            reached.add(node.result)
    options = {node: methods for node, methods in options.items() if methods}
    if not options:
        return {}
    # One that stays as it is has to have its source and its result transposed.
    staying = {
        node: _planar_cycles(node, methods[0].problem) + _TRANSPOSING * count_elements([node.args[0], node.result])
        for node, methods in options.items()
    }
    return afforded(options, staying, frozen)


def _may_move(node: Node, frozen: Frozen) -> bool:
    if node.op != "conv" and (node.op != "conv_input_grad" or node.kwargs["strides"] != (1, 1)):
        return False
    (x, weight), shape = node.args, node.result.tensor.example_shape
    has_pixels = math.prod(shape[2:]) >= _LEAST_PIXELS and not unfolding.has_few_positions(node)
    has_channels = all(isinstance(value.tensor.shape[1], int) for value in (x, node.result))
    return weight in frozen and has_pixels and has_channels and 0 not in (*shape, *x.tensor.example_shape)


def _planar_cycles(node: Node, problem: Problem) -> float:
    """What the routines for NCHW take, whose vectors run along the lines."""
    if problem.channels == problem.filters == 1:
        lines, width = problem.result_plane
        steps = problem.taps * 0.8 + 3 * math.prod(problem.strides)
        return problem.images * problem.groups * lines * problem.vectors(width) * steps
    weights = count_elements(node.args[1:]) * problem.code.itemsize / 4  # which are not fetched ahead as well
    if problem.taps == 1 and problem.strides == (1, 1):
        cycles = count_elements(node.args[1:]) * problem.vectors(math.prod(problem.result_plane)) / 2
    else:
        cycles = unfolding.sliding_cycles(node)
    return problem.images * max(_PLANAR_OVERHEAD * cycles, weights)


def _leading_to(graph: Graph, methods: dict[Node, Method]) -> set[Value]:
    """The values from which nodes that can be moved lead to a source that has its channels last."""
    wanted: set[Value] = set()
    for node in reversed(list(graph.nodes())):
        if node in methods:
            wanted.update(() if methods[node].is_planar else node.args[:1])
        elif node.op in _PASSING and node.result in wanted:
            wanted.update(node.args)
    return wanted


def _replaced(mover: Mover, node: Node, method: Method | None, frozen: Frozen) -> list[Node]:
    editor = mover.editor
    if method:
        x, weight = node.args
        if method.needs_finite_weight:
            require_finite(editor, weight, frozen)
        source = mover.in_order(x, (0, 1, 2, 3) if method.is_planar else _ORDER)
        mover.adopt(node.result, _slide(editor, node.result, method, source, *method.operands(weight, frozen)), _ORDER)
    elif node.op == "pool" and _suits_pooling(mover, node):
        mover.adopt(node.result, _pooled(editor, node, mover.in_order(node.args[0], _ORDER)), _ORDER)
    else:
        mover.visit(node)
    added = editor.added()
    for new in added:
        new.location = node.location
    return added


def _slide(editor: Editor, result: Value, method: Method, source: Value, *weights: Value) -> Value:
    images, channels, *plane = result.tensor.shape
    return editor.add(SLIDE, source, (images, *plane, channels), source, *weights, method=method)


def _suits_pooling(mover: Mover, node: Node) -> bool:
    if node.args[0] not in mover.moved or 0 in node.result.tensor.example_shape:
        return False
    return has_short_window(Problem.of(node))


def _pooled(editor: Editor, node: Node, source: Value) -> Value:
    kind, problem = node.kwargs["kind"], Problem.of(node)
    method = Channelwise(problem, kind="max" if kind == "max" else "sum")
    pooled = _slide(editor, node.result, method, source)
    shape = pooled.tensor.shape
    if kind == "max":
        return pooled
    if kind == "avg" and any(problem.padding):
        ones = editor.add("full", source, (1, *source.tensor.shape[1:3], 1), 1.0)
        counted = editor.add(SLIDE, source, (1, *shape[1:3], 1), ones, method=method)
        counts = editor.add("broadcast", source, shape, counted)
    else:
        counts = editor.add("full", source, shape, float(problem.taps))
    return editor.add("div", source, shape, pooled, counts)
