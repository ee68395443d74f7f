"""From a recorded graph to something that runs."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from astjit.backends.executable import Counts, Executable
from astjit.backends.placement import Placement, place
from astjit.backends.python import Checked, compile_python
from astjit.backends.segments import compile_segment
from astjit.graph.effects import is_recorded
from astjit.graph.ir import Graph, Value
from astjit.graph.rewrite import copy_graph
from astjit.graph.simplify import hoist_expectations, remove_dead_code


def compile_graph(
    graph: Graph,
    *,
    native: bool = True,
    frozen: Mapping[Value, Any] | None = None,
    grad_enabled: bool = False,
    checked: Checked | None = None,
    however_small: bool = False,
) -> Executable:
    """Compile a graph that will be entered in the grad mode `grad_enabled`. The graph is left as it is.

    `frozen` gives the inputs that may be taken for constants, and `checked` what to call in place of a node's target.
    With `however_small`, native calls are made even where they cost more than they save.
    """
    counts = Counts(operations=sum(map(is_recorded, graph.nodes())))
    graph = copy_graph(graph)
    remove_dead_code(graph)
    hoist_expectations(graph)
    placement = place(graph, however_small) if native else Placement(graph, {})

    for segment, lowered in placement.segments.items():
        segment.call.target = compile_segment(segment, lowered, frozen or {}, checked, counts)
    if placement.segments:
        counts.native_operations = counts.operations - sum(map(is_recorded, placement.graph.nodes()))

    if placement.is_one_call:
        ((segment, lowered),) = placement.segments.items()
        return Executable(segment.call.target, f"# {graph.name} is one native call\n", lowered, counts)
    run, source = compile_python(placement.graph, grad_enabled, checked)
    return Executable(run, source, placement.graph, counts)
