"""Finding a graph's plan in the disk cache, or else making it and keeping it there.

Lowering and costs read the examples of varying sizes. With equal examples, the plan that is found is the very one that
would be made. A plan for other examples may be *borrowed*: it checks in every run what it assumed of them, and exits
where that fails, so it is right, and can only be slower.
"""

from astjit.compiler import notes
from astjit.compiler.pipeline import plan_graph
from astjit.compiler.plan import Plan, Settings
from astjit.ir.graph import Graph
from astjit.ir.rewrite import copy_graph, count_elements
from astjit.targets import cpu

_MOST_GROWTH = 4  # of the work, either way, for which the same routines are taken to suit


def find_plan(graph: Graph, settings: Settings, may_borrow: bool) -> Plan:
    """A plan of the graph, which keeps none of its blocks or nodes."""
    request = cpu.request(graph, settings)
    form = request.form if may_borrow else None
    work = count_elements(value for node in graph.nodes() for value in node.results) if form else 0
    plan = request.load()
    if plan is None and form:
        key, their_work = notes.of_script().recall(form) or (None, 0)
        is_alike = max(work, their_work) <= _MOST_GROWTH * min(work, their_work)
        if key and is_alike and (plan := request.load(key)):
            plan.is_borrowed = True
            return plan
    if plan is None:
        plan = plan_graph(copy_graph(graph), settings)
        if not plan.faults:
            request.save(plan)
    if form:
        notes.of_script().add(form, (request.key, work))
    return plan
