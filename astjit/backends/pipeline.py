"""From a recorded graph to something that runs."""

from collections.abc import Mapping
from typing import Any

from astjit.backends.executable import Counts, Executable
from astjit.backends.python import Checked, compile_python
from astjit.graph.effects import is_call
from astjit.graph.ir import Graph, Value
from astjit.graph.rewrite import copy_graph


def compile_graph(
    graph: Graph,
    *,
    native: bool = True,
    frozen: Mapping[Value, Any] | None = None,
    grad_enabled: bool = False,
    checked: Checked | None = None,
) -> Executable:
    """Compile a graph that will be entered in the grad mode `grad_enabled`. The graph is left as it is.

    `frozen` gives the inputs that may be taken for constants, and `checked` what to call in place of a node's target.
    """
    graph = copy_graph(graph)
    run, source = compile_python(graph, grad_enabled, checked)
    return Executable(run, source, graph, Counts(sum(map(is_call, graph.nodes()))))
