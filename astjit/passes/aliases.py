"""Which tensors may share memory."""

from itertools import pairwise

from astjit.ir.graph import Graph, Jump, Loop, Value
from astjit.ir.rewrite import is_tensor
from astjit.ops.effects import CHOOSE, STORE, base_of


class Aliases:
    """Classes of tensors that may share memory. Inputs are in one class, since the caller may pass views."""

    def __init__(self, graph: Graph) -> None:
        self._parent: dict[Value, Value] = {}
        # Running statistics are taken to overlap no other input, or each update would hold up every later layer.
        statistics = {node.args[0] for node in graph.nodes() if node.op == STORE and node.args[0].is_weight}
        inputs = list(filter(is_tensor, graph.inputs))
        for first, second in pairwise(value for value in inputs if value not in statistics):
            self._unite(first, second)
        for block in graph.blocks():
            for node in block.nodes:
                if base := base_of(node):
                    for result in filter(is_tensor, node.results):
                        self._unite(result, base)
                for candidate in node.args[2].values() if node.op == CHOOSE else ():
                    self._unite(node.result, candidate)
            if isinstance(block.end, Loop):
                self._bind(block.end, block.end.initial)
            elif isinstance(block.end, Jump):
                self._bind(block.end.loop, block.end.values)
        self._outside = set(map(self.class_of, inputs))

    def class_of(self, value: Value) -> Value:
        root = value
        while root in self._parent:
            root = self._parent[root]
        while value is not root:
            self._parent[value], value = root, self._parent[value]
        return root

    def is_outside(self, value: Value) -> bool:
        return self.class_of(value) in self._outside

    def _bind(self, loop: Loop, values: tuple[Value, ...]) -> None:
        for param, value in zip(loop.params, values):
            if is_tensor(param):
                self._unite(param, value)

    def _unite(self, first: Value, second: Value) -> None:
        first, second = self.class_of(first), self.class_of(second)
        if first is not second:
            self._parent[first] = second
