"""From a recorded graph to something that runs."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any

from astjit.backends.executable import Counts, Executable
from astjit.backends.placement import Placement, place
from astjit.backends.python import Checked, compile_python
from astjit.backends.segments import compile_segment
from astjit.graph.effects import is_recorded
from astjit.graph.ir import Graph, Value
from astjit.graph.rewrite import copy_graph
from astjit.graph.simplify import hoist_expectations, remove_dead_code
from astjit.graph.spelling import respell_kernel_calls
from astjit.ops.decompositions.numpy_math import ARRAY


def compile_graph(
    graph: Graph,
    *,
    native: bool = True,
    frozen: Mapping[Value, Any] | None = None,
    grad_enabled: bool = False,
    checked: Checked | None = None,
    however_small: bool = False,
    lower_arrays: bool = True,
) -> Executable:
    """Compile a graph that will be entered in the grad mode `grad_enabled`. The graph is left as it is.

    `frozen` gives the inputs that may be taken for constants, and `checked` what to call in place of a node's target.
    With `however_small`, native calls are made even where they cost more than they save. Without `lower_arrays`,
    NumPy's calls are left to NumPy.
    """
    counts = Counts(operations=sum(map(is_recorded, graph.nodes())))
    graph = copy_graph(graph)
    respell_kernel_calls(graph)
    remove_dead_code(graph)
    hoist_expectations(graph)
    placement = place(graph, however_small, lower_arrays) if native else Placement(graph, {})

    for segment, lowered in placement.segments.items():
        segment.call.target = compile_segment(segment, lowered, frozen or {}, checked, counts)
    if placement.segments:
        counts.native_operations = counts.operations - sum(map(is_recorded, placement.graph.nodes()))

    if placement.is_one_call:
        ((segment, lowered),) = placement.segments.items()
        executable = Executable(segment.call.target, f"# {graph.name} is one native call\n", lowered, counts)
    else:
        executable = Executable(*compile_python(placement.graph, grad_enabled, checked), placement.graph, counts)

    if any(node.op.startswith(ARRAY) for segment in placement.segments for node in segment.graph.nodes()):
        options = {"frozen": frozen, "grad_enabled": grad_enabled, "checked": checked, "however_small": however_small}
        executable.run = _or_else(executable.run, cache(partial(compile_graph, graph, lower_arrays=False, **options)))
    return executable


def _or_else(lowered: Callable[..., Any], through_numpy: Callable[[], Executable]) -> Callable[..., Any]:
    """Lowered NumPy arithmetic exits at any infinity or NaN, also at one that NumPy passes on without a word."""

    def run(*inputs: Any) -> Any:
        return lowered(*inputs) or through_numpy().run(*inputs)

    return run
