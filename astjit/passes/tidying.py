"""From the graph that recordings go on extending to the one that is compiled."""

from collections import Counter, defaultdict

from astjit.ir.graph import Block, Graph, Join, Jump, Loop, Node, Return, Switch, Target, Value, map_values
from astjit.ir.rewrite import copy_end, end_operands, map_end_operands, reachable
from astjit.ir.verify import verified
from astjit.ops import effects


def complete_blocks(graph: Graph) -> set[Block]:
    """The blocks from which a run may come to a `Return`. The others lead to where a recording broke off."""
    earlier: dict[Block, list[Block]] = defaultdict(list)
    for block in graph.blocks():
        for onward in [block.target.entry] if block.target else block.successors:
            earlier[onward].append(block)
    return reachable((block for block in graph.blocks() if isinstance(block.end, Return)), earlier.__getitem__)


@verified
def tidy(recorded: Graph) -> Graph:
    """A copy without the paths that broke off, the joins of a single path, and the parameters that nothing reads."""
    complete = complete_blocks(recorded)
    arrivals = Counter(block.target for block in complete)
    graph = Graph(list(recorded.inputs), Block(), recorded.name)
    targets: dict[Target, Target] = {}
    same: dict[Value, Value] = {}
    pending = [(recorded.body, graph.body)]

    def current(value: Value) -> Value:
        return same.get(value, value)

    def later(old: Block) -> Block:
        pending.append((old, new := Block()))
        return new

    while pending:
        old, new = pending.pop()
        for node in map(Node.copy, old.nodes):
            if same:
                node.args, node.kwargs, node.writes = map_values(current, (node.args, node.kwargs, node.writes))
            new.nodes.append(node)
        end = old.end
        if isinstance(end, Switch):
            end = Switch(current(end.subject), {k: arm for k, arm in end.arms.items() if arm in complete}, end.location)
        if isinstance(end, Switch) and len(end.arms) == 1:
            ((outcome, arm),) = end.arms.items()
            new.nodes.append(Node("expect", (end.subject, outcome), location=end.location))
            pending.append((arm, new))
        elif isinstance(end, Join) and arrivals[end] < 2:
            pending.append((end.body, new))
        elif isinstance(old.target, Join) and arrivals[old.target] < 2:
            same.update({param: current(value) for param, value in old.bindings})
            pending.append((old.target.after, new))
        else:
            new.end = copy_end(end, later, targets)
            map_end_operands(current, new.end)
            if isinstance(new.end, Join):
                new.end.label = None
    if targets:
        _remove_unread_parameters(graph)
    return graph


def _remove_unread_parameters(graph: Graph) -> None:
    """Drop the parameters that only feed each other, with the counting that does: a list's length, if none asks it."""
    sources: dict[Value, list[Value]] = defaultdict(list)
    read: list[Value] = []
    for block in graph.blocks():
        for node in block.nodes:
            (sources[node.result] if _only_counts(node) else read).extend(node.operands)
        for param, value in block.bindings:
            sources[param].append(value)
        read += () if block.target else end_operands(block.end)
    needed = reachable(read, sources.__getitem__)
    for block in graph.blocks():
        block.nodes = [node for node in block.nodes if not _only_counts(node) or node.result in needed]
        values = tuple(value for param, value in block.bindings if param in needed)
        if isinstance(block.end, Jump):
            block.end.values = values
        elif isinstance(block.end, Loop):
            block.end.initial = values
    for target in graph.targets():
        target.params = tuple(filter(needed.__contains__, target.params))


def _only_counts(node: Node) -> bool:
    return node.op == effects.LENGTH or (node.op == "scalar.add" and node.result.type.kind is int)
