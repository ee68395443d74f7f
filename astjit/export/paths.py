"""Completes the graph with the paths that no example took.

The graph is a tree, so one `if` of the source may stand in it many times: after each arm of an earlier `if`, and in a
loop's first round as well as in the loop. Where the examples reached an arm in one place and not in another, an
example is run again and steered into it.
"""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass

from astjit.diagnostics.diagnostic import Location
from astjit.diagnostics.errors import ExportError
from astjit.export.errors import refusal
from astjit.export.recording import Capture, StartOver
from astjit.graph import effects
from astjit.graph.ir import Block, Graph, Loop, Node, Switch, Value, map_values
from astjit.graph.rewrite import is_scalar_node

MAX_PATHS = 512
MAX_DEPTH = 100  # of branches inside one another


@dataclass(frozen=True)
class _Gap:
    """A condition of which only one outcome is known."""

    subject: Value
    outcome: bool
    location: Location | None
    reads_tensor: bool  # if not, it reads a loop's counter


def complete(capture: Capture) -> None:
    """What is left as an `expect` afterwards is a condition on sizes, or one whose other arm raises or cannot be."""
    reached = set(_outcomes(capture.graph))
    asserted: set[Value] = set()
    for _ in range(MAX_PATHS):
        gap = next((gap for gap in _gaps(capture.graph) if gap.subject not in asserted), None)
        if gap is None:
            return
        is_new = gap.reads_tensor and (gap.location, not gap.outcome) not in reached
        try:
            capture.record(capture.reversals[gap.subject])
        except StartOver:
            raise
        except ExportError:
            if not is_new:
                raise
        except Exception:
            asserted.add(gap.subject)
            _drop_arm(capture.graph, gap)
            continue
        if is_new:
            problem = f"this condition on a tensor was {gap.outcome} in every example"
            raise refusal(gap.location, problem, f"add an example for which it is {not gap.outcome}")
    problem = f"the branches on tensors make over {MAX_PATHS} paths"
    raise refusal(gap.location if gap else None, problem, "choose between values with `paddle.where`")


def _outcomes(graph: Graph) -> Iterator[tuple[Location | None, bool]]:
    for block in graph.blocks():
        yield from ((node.location, node.args[1]) for node in block.nodes if node.op == "expect")
        if isinstance(block.end, Switch):
            yield from ((block.end.location, outcome) for outcome in block.end.arms)


def _gaps(graph: Graph) -> Iterator[_Gap]:
    """Deepest first, so that a loop which unrolls without end is found out soon."""
    sources, meanings = sources_of(graph), _meanings(graph)
    gaps = []
    pending: list[tuple[Block, frozenset[Hashable]]] = [(graph.body, frozenset())]
    while pending:
        block, decided = pending.pop()
        for node in block.nodes:
            subject = node.args[0] if node.op == "expect" else None
            if subject and type(node.args[1]) is bool and sources[subject] and meanings[subject] not in decided:
                decided |= {meanings[subject]}
                gaps.append((len(decided), _Gap(subject, node.args[1], node.location, "tensor" in sources[subject])))
        if isinstance(block.end, Switch):
            decided |= {meanings[block.end.subject]}
            if len(decided) > MAX_DEPTH:
                problem = f"over {MAX_DEPTH} branches follow one another here, as when a loop cannot be a `while`"
                raise refusal(block.end.location, problem, "let the loop carry tensors instead of a growing list")
        pending += [(child, decided) for child in block.children]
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
    return sources


def _meanings(graph: Graph) -> dict[Value, Hashable]:
    """A number for each value, the same for those that are sure to be equal."""
    written = {value for node in graph.nodes() for value in node.writes}
    numbers: dict[Hashable, int] = {}
    meanings: dict[Value, Hashable] = {}
    for node in graph.nodes():
        operands = map_values(lambda value: f"value {meanings.get(value, id(value))}", (node.args, node.kwargs))
        is_repeatable = not effects.is_random(node) and (not written or (is_scalar_node(node) and node.op != "item"))
        for index, value in enumerate(node.results):
            key = (node.op, id(node.target), repr(operands), index) if is_repeatable else value
            meanings[value] = numbers.setdefault(key, len(numbers))
    return meanings


def _drop_arm(graph: Graph, gap: _Gap) -> None:
    for block in graph.blocks():
        if isinstance(block.end, Switch) and block.end.subject is gap.subject:
            kept = block.end.arms[gap.outcome]
            block.nodes += [Node("expect", (gap.subject, gap.outcome), location=gap.location), *kept.nodes]
            block.end = kept.end
            return
