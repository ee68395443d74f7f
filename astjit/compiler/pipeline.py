"""From a recorded graph to something that runs."""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

from astjit import worker
from astjit.bridge import paddle_watch
from astjit.bridge.paddle_internals import SavedTensorsHooks
from astjit.compiler import statistics
from astjit.compiler.placement import Placement, place
from astjit.compiler.plan import Counts, Executable
from astjit.compiler.segments import compile_segment
from astjit.ir.graph import Graph, Value
from astjit.ir.rewrite import copy_graph, requires_grad
from astjit.ops.definitions.numpy_math import ARRAY
from astjit.ops.effects import STORE, is_random, is_recorded
from astjit.passes.simplify import hoist_expectations, remove_dead_code
from astjit.passes.spelling import respell, write_in_place
from astjit.passes.strides import retake_returned_views
from astjit.targets.replay.writer import Checked, compile_python


def compile_graph(
    graph: Graph,
    *,
    native: bool = True,
    frozen: Collection[Value] = (),
    grad_enabled: bool = False,
    checked: Checked | None = None,
    however_small: bool = False,
) -> Executable:
    """Compile a graph that will be entered in the grad mode `grad_enabled`. The graph is left as it is.

    `frozen` gives the inputs that are worth packing ahead, and `checked` what to call in place of a node's target.
    With `however_small`, native calls are made even where they cost more than they save.
    """
    graph = copy_graph(graph)
    if any(map(is_random, graph.nodes())):
        paddle_watch.watch_draws()
    verbatim = worker.once(partial(compile_python, graph, grad_enabled, checked))
    compile_anew = partial(_compile, graph, native, frozen, grad_enabled, checked, however_small)
    executable = compile_anew(lower_arrays=True)
    if executable.lowers_arrays:
        executable.run = _or_else(executable.run, worker.once(partial(compile_anew, lower_arrays=False)))
    if any(requires_grad(value) for node in graph.nodes() for value in node.results):
        executable.run = _unless_hooked(executable.run, lambda: verbatim()[0])
    return executable


def _compile(
    graph: Graph,
    native: bool,
    frozen: Collection[Value],
    grad_enabled: bool,
    checked: Checked | None,
    however_small: bool,
    lower_arrays: bool,
) -> Executable:
    counts = Counts(operations=sum(map(is_recorded, graph.nodes())))
    graph = copy_graph(graph)
    respell(graph)
    retake_returned_views(graph)
    remove_dead_code(graph)
    hoist_expectations(graph)
    placement = place(graph, however_small, lower_arrays) if native else Placement(graph, {})

    for segment, lowered in placement.segments.items():
        segment.call.target = compile_segment(segment, lowered, frozen, checked, counts)
    if placement.segments:
        counts.native_operations = counts.operations - sum(map(is_recorded, placement.graph.nodes()))

    lowers_arrays = any(node.op.startswith(ARRAY) for segment in placement.segments for node in segment.graph.nodes())
    if placement.is_one_call:
        ((segment, (primitives,)),) = placement.segments.items()
        source = f"# {graph.name} is one native call\n"
        return Executable(segment.call.target, source, primitives, counts, lowers_arrays)
    for node in placement.graph.nodes():
        if node.op == STORE:
            node.target = statistics.compile_store(node)
    write_in_place(placement.graph)
    return Executable(*compile_python(placement.graph, grad_enabled, checked), placement.graph, counts, lowers_arrays)


def _unless_hooked(compiled: Callable[..., Any], verbatim: Callable[[], Callable[..., Any]]) -> Callable[..., Any]:
    """`saved_tensors_hooks` must see what eager saves, in its order: recomputation pairs two runs by position."""

    def run(*inputs: Any) -> Any:
        return (verbatim() if SavedTensorsHooks.are_active else compiled)(*inputs)

    return run


def _or_else(lowered: Callable[..., Any], through_numpy: Callable[[], Executable]) -> Callable[..., Any]:
    """Lowered NumPy arithmetic exits at any infinity or NaN, also at one that NumPy passes on without a word."""

    def run(*inputs: Any) -> Any:
        return lowered(*inputs) or through_numpy().run(*inputs)

    return run
