"""Completes the graph with the paths that no example took.

One `if` of the source may stand in the graph several times: in a loop's first round as well as in the loop, and after
each arm of an earlier `if` whose arms cannot join. Where the examples reached an arm in one place and not in another,
an example is run again and steered into it.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from astjit.diagnostics.diagnostic import Location
from astjit.diagnostics.errors import ExportError
from astjit.export.recording import Capture, StartOver
from astjit.export.refusals import refusal
from astjit.export.settled import counted_values, settled_values
from astjit.ir.graph import Graph, Join, Loop, Switch, Value
from astjit.ir.rewrite import is_scalar_node
from astjit.passes.tidying import complete_blocks
from astjit.signals import raise_if_interruption

MAX_PATHS = 512
MAX_DEPTH = 130  # of branches inside one another

Arm = tuple[Location | None, str | None, bool]  # of the source: its line, the operation that decides, and the outcome


@dataclass(frozen=True)
class _Gap:
    """A condition of which only one outcome is known."""

    subject: Value
    outcome: bool
    location: Location | None
    sources: frozenset[str]
    other_arm: Arm


def complete(capture: Capture) -> None:
    """Record the missing arms of branches on tensors.

    An `expect` that remains is a condition on sizes, or one whose other arm raises or cannot be reached.
    """
    reached = set(_arms(capture.graph))
    asserted: set[Value] = set()
    for _ in range(MAX_PATHS):
        asserted |= settled_values(capture)
        gaps = (gap for gap in _gaps(capture.graph) if gap.sources or gap.other_arm in reached)
        gap = next((gap for gap in gaps if gap.subject in capture.reversals and gap.subject not in asserted), None)
        if gap is None:
            return
        is_new = "tensor" in gap.sources and gap.other_arm not in reached
        is_count = is_new and gap.subject in counted_values(capture)  # which needs no example, as a size needs none
        try:
            capture.record(capture.reversals[gap.subject])
        except StartOver:
            raise
        except ExportError:
            if is_count or not gap.sources:  # a size at which the model makes no sense, such as a loop over no rows
                asserted.add(gap.subject)
                continue
            if not is_new:
                raise
        except Exception as error:
            raise_if_interruption(error)
            asserted.add(gap.subject)
            continue
        if is_new and not is_count:
            problem = f"this condition on a tensor was {gap.outcome} in every example"
            raise refusal(gap.location, problem, f"add an example for which it is {not gap.outcome}")
    problem = f"the branches on tensors make over {MAX_PATHS} paths"
    raise refusal(gap.location if gap else None, problem, "choose between values with `paddle.where`")


def _tests(graph: Graph) -> dict[Value, str]:
    """The operation that computes each value."""
    return {value: node.op for node in graph.nodes() for value in node.results}


def _arms(graph: Graph) -> Iterator[Arm]:
    tests = _tests(graph)
    for block in graph.blocks():
        for node in block.nodes:
            if node.op == "expect":
                yield node.location, tests.get(node.args[0]), node.args[1]
        if isinstance(block.end, Switch):
            yield from ((block.end.location, tests.get(block.end.subject), outcome) for outcome in block.end.arms)


def _gaps(graph: Graph) -> Iterator[_Gap]:
    """The conditions that lack an arm: deepest first, so that a loop which unrolls without end is found out soon."""
    sources, tests = sources_of(graph), _tests(graph)
    gaps, complete = [], complete_blocks(graph)
    pending = [(graph.body, 0)]
    while pending:
        block, depth = pending.pop()
        for node in block.nodes:
            if node.op == "expect" and type(node.args[1]) is bool:
                subject, outcome = node.args
                other_arm = node.location, tests.get(subject), not outcome
                gaps.append((depth, _Gap(subject, outcome, node.location, sources[subject], other_arm)))
        if isinstance(block.end, Switch) and (depth := depth + 1) > MAX_DEPTH:
            problem = f"over {MAX_DEPTH} branches follow one another here, as when a loop cannot be a `while`"
            raise refusal(
                block.end.location, problem, "stack or concatenate the list that it fills, and use nothing else of it"
            )
        pending += [(child, depth) for child in block.children if child in complete]
    return (gap for _, gap in sorted(gaps, key=lambda pair: -pair[0]))


def sources_of(graph: Graph) -> dict[Value, frozenset[str]]:
    """Whether each scalar comes from what a "tensor" holds or from a loop's "counter"; with neither, from sizes."""
    sources: dict[Value, frozenset[str]] = {}
    for block in graph.blocks():
        for node in block.nodes:
            if is_scalar_node(node) and node.op != "item":
                found = frozenset().union(*(sources.get(value, ()) for value in node.operands if node.op != "size"))
            else:
                found = frozenset({"tensor"})
            sources.update(dict.fromkeys(node.results, found))
        if isinstance(block.end, Loop):
            sources.update(dict.fromkeys(block.end.params, frozenset({"counter"})))
        elif isinstance(block.end, Join):
            sources.update(dict.fromkeys(block.end.params, frozenset({"tensor"})))
    return sources
