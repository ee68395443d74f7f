"""Telling from a graph's inputs alone that it would exit, so that a variant is not compiled only to find that out."""

import operator
from collections.abc import Sequence
from typing import Any

from astjit.bridge.callees import function_of
from astjit.ir.graph import Graph, Node, Value, map_values
from astjit.ir.primitives import ARITHMETIC
from astjit.ir.rewrite import is_tensor

_ARITHMETIC = frozenset(f"scalar.{name}" for name in ARITHMETIC)


class Preview:
    """The checks that every run of a graph makes of the numbers among its inputs, and of the inputs' sizes."""

    def __init__(self, graph: Graph) -> None:
        self._inputs = graph.inputs
        self._nodes: list[Node] = []
        known = set(graph.inputs)
        for node in graph.body.nodes:
            is_of_numbers = (node.op == "expect" or node.op in _ARITHMETIC) and not any(map(is_tensor, node.operands))
            if (is_of_numbers or node.op == "size") and known.issuperset(node.operands):
                self._nodes.append(node)
                known.update(node.results)

    def would_exit(self, inputs: Sequence[Any]) -> bool:
        values: dict[Value, Any] = dict(zip(self._inputs, inputs))
        try:
            for node in self._nodes:
                args = map_values(values.__getitem__, node.args)
                if node.op != "expect":
                    values[node.result] = args[0].shape[args[1]] if node.op == "size" else function_of(node)(*args)
                elif operator.ne(*args):
                    return True
        except ArithmeticError:
            return True
        return False
