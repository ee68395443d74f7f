"""Which tensors may share memory."""

from itertools import pairwise

from astjit.ir.graph import Graph, Value
from astjit.ir.rewrite import holds_memory, is_tensor
from astjit.ops.effects import APPEND, CHOOSE, LIST, MEMBER, STORE, base_of


def written_owners(graph: Graph) -> dict[Value, Value]:
    """For each tensor that a call writes, the one that owns its memory: itself, or what it may be a view of."""
    owners: dict[Value, Value] = {}
    for node in graph.nodes():
        if base := base_of(node):
            owners.update(dict.fromkeys(node.results, owners.get(base, base)))
    return {value: owners.get(value, value) for node in graph.nodes() for value in node.writes}


class Aliases:
    """Classes of tensors that may share memory. A list is in the class of its items.

    Inputs are in one class, since the caller may pass views. With `inputs_apart` they are not, and whoever relies on
    that must check it at run time.
    """

    def __init__(self, graph: Graph, inputs_apart: bool = False) -> None:
        self._parent: dict[Value, Value] = {}
        # Running statistics are taken to overlap no other input, or each update would hold up every later layer.
        statistics = {node.args[0] for node in graph.nodes() if node.op == STORE and node.args[0].is_weight}
        inputs = list(filter(holds_memory, graph.inputs))
        for first, second in pairwise(value for value in inputs if value not in statistics and not inputs_apart):
            self._unite(first, second)
        for block in graph.blocks():
            for node in block.nodes:
                if base := base_of(node):
                    for result in filter(is_tensor, node.results):
                        self._unite(result, base)
                if node.op in (LIST, APPEND, MEMBER):
                    for operand in filter(holds_memory, node.operands):
                        self._unite(node.result, operand)
                for candidate in node.args[2].values() if node.op == CHOOSE else ():
                    self._unite(node.result, candidate)
            for param, value in block.bindings:
                if holds_memory(param):
                    self._unite(param, value)
        self._outside = set(map(self.class_of, inputs))

    def class_of(self, value: Value) -> Value:
        root = value
        while root in self._parent:
            root = self._parent[root]
        while value is not root:
            self._parent[value], value = root, self._parent[value]
        return root

    def is_outside(self, value: Value) -> bool:
        """Whether the tensor may share memory with an input."""
        return self.class_of(value) in self._outside

    def _unite(self, first: Value, second: Value) -> None:
        first, second = self.class_of(first), self.class_of(second)
        if first is not second:
            self._parent[first] = second
