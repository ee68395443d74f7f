"""Doing each `update` in the memory of its operand, and keeping what is needed to undo those that write inputs.

These passes add three kinds of node that only this target knows: "copy", "overwritten" and "backup".
"""

from collections import defaultdict
from dataclasses import replace
from itertools import chain

from astjit.ir.graph import Block, Graph, Join, Loop, Node, ScalarType, Value, map_values
from astjit.ir.primitives import ELEMENTWISE, SOURCES, VIEWS
from astjit.ir.rewrite import copy_graph, map_end_operands
from astjit.ir.verify import verified
from astjit.ops.effects import MEMBER

IN_PLACE = ("update", "scatter_add")  # the updates: each gives its first operand with some elements changed


@verified
def with_log(graph: Graph) -> Graph:
    """The graph with a list as one more input, in which it notes each write into an input before making it.

    It appends three `bytes`: the old elements; the `distances`, if any; and the offset, then each size and its stride.
    Last comes the tensor. The numbers are int64.
    """
    graph, log = copy_graph(graph), Value(ScalarType(list), name="log")
    graph.inputs.append(log)
    for block in graph.blocks():
        block.nodes = [new for node in block.nodes for new in (_logged(node, log) if node.writes else [node])]
    return graph


def _logged(update: Node, log: Value) -> list[Node]:
    x, value, *distances = update.args
    read = replace(update, op="overwritten", args=(x, *distances), result=Value(value.type), writes=())
    place = update.kwargs["offset"], *chain.from_iterable(zip(value.tensor.shape, update.kwargs["strides"]))
    attributes = {"log": log, "place": place}
    return [read, replace(update, op="backup", args=(read.result, *distances), kwargs=attributes, result=None), update]


@verified
def make_room(graph: Graph) -> None:
    """Add the copies after which each update may overwrite its operand, as nothing reads that any more.

    Views and elementwise values are computed where they are read. So one that comes from the operand and outlives the
    update is copied before it, which takes time for that value alone. An operand with no memory of its own is copied
    whole.
    """
    if any(node.op in IN_PLACE for node in graph.nodes()):
        copier = _Copier(graph)
        pending: list[tuple[Block, set[Value], dict[Value, Node]]] = [(graph.body, set(), {})]
        while pending:
            block, copier.owners, copier.overwritten = pending.pop()
            for node in block.nodes:
                copier.visit(node)
            map_end_operands(copier.intact, block.end)
            if isinstance(block.target, Join):
                copier.share(block.bindings)
            for child in reversed(block.children):
                # Each round of a loop reads the older values, and so does what follows a join.
                is_body = isinstance(block.end, Loop | Join) and child is block.end.body
                pending.append((child, set(() if is_body else copier.owners), dict(copier.overwritten)))
        for block in graph.blocks():
            block.nodes = [new for node in block.nodes for new in (*copier.copies[node].values(), node)]


class _Copier:
    def __init__(self, graph: Graph) -> None:
        self.copies: dict[Node, dict[Value, Node]] = defaultdict(dict)  # to put before each update
        self._times = {node: time for time, node in enumerate(graph.nodes()) if node.op in IN_PLACE}
        # For each value, the operands of updates that computing it would read.
        self._sources = defaultdict(set, {update.args[0]: {update.args[0]} for update in self._times})
        # On the path so far:
        self.owners: set[Value] = set()  # those that have memory of their own
        self.overwritten: dict[Value, Node] = {}

    def visit(self, node: Node) -> None:
        if node.op in IN_PLACE:
            x = node.args[0]
            if node.writes or (x in self.owners and x not in self.overwritten):
                self.overwritten[x] = node
            else:
                x = self._copy(self.intact(x), node)
            node.args = (x, *map(self.intact, node.args[1:]))
        elif node.op != "size":
            node.args = map_values(self.intact, node.args)
        if node.op in VIEWS or node.op in ELEMENTWISE:
            self._sources[node.result].update(*map(self._sources.__getitem__, node.args))
        elif node.op not in SOURCES and node.op != MEMBER and not node.writes:
            self.owners.update(node.results)

    def share(self, bindings: list[tuple[Value, Value]]) -> None:
        """Note what a join is given, as its parameters read that where it lies."""
        for param, value in bindings:
            self._sources[param] |= self._sources[value]

    def intact(self, value: Value) -> Value:
        """The value, or a copy from before the first update that would have changed it."""
        updates = [self.overwritten[x] for x in self._sources[value] if x in self.overwritten]
        return self._copy(value, min(updates, key=self._times.__getitem__)) if updates else value

    def _copy(self, value: Value, update: Node) -> Value:
        copy = Node("copy", (value,), result=Value(value.type), location=update.location)
        return self.copies[update].setdefault(value, copy).result
