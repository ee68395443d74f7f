"""Passes that make a graph smaller and leave every result as it was, to the last bit. They work in place."""

from collections.abc import Hashable, Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from astjit.ir.graph import Block, Graph, Node, Target, TensorType, Value, map_values
from astjit.ir.rewrite import end_operands, is_scalar_node, map_end_operands, size_values
from astjit.ir.verify import verified
from astjit.ops import effects
from astjit.passes.identities import Facts, rewrite

_OWN_KEYS = frozenset({Value, Graph, int, str})


@verified
def simplify(graph: Graph) -> None:
    """Fold constants, apply identities and merge equal nodes among primitives, whose tensors are mere values."""
    simplifier = _Simplifier()
    pending: list[Block | list[Hashable]] = [graph.body]
    while pending:
        step = pending.pop()
        if isinstance(step, Block):
            pending += [simplifier.visit(step), *step.children]
        else:
            for key in step:
                del simplifier.computed[key]
    remove_dead_code(graph)
    hoist_expectations(graph)


@verified
def remove_dead_code(graph: Graph) -> None:
    """Drop the nodes whose results are unused, unless they write, draw or may fail."""
    used = {size for value in graph.inputs for size in size_values(value)}
    for block in reversed(list(graph.blocks())):
        used.update(end_operands(block.end))
        if isinstance(block.end, Target):
            used.update(size for param in block.end.params for size in size_values(param))
        kept = []
        for node in reversed(block.nodes):
            results = node.results
            if not used.isdisjoint(results) or node.writes or effects.is_random(node) or effects.may_fail(node):
                kept.append(node)
                used.update(node.operands, *map(size_values, results))
        block.nodes = kept[::-1]


@verified
def hoist_expectations(graph: Graph) -> None:
    """Move the scalar work that needs only inputs to the start, so that a run that will exit does so at once."""
    early, late = [], []
    available = set(graph.inputs)
    for node in graph.body.nodes:
        if is_scalar_node(node) and node.op != "item" and available.issuperset(node.operands):
            available.update(node.results)
            early.append(node)
        else:
            late.append(node)
    graph.body.nodes = early + late


class _Simplifier:
    def __init__(self) -> None:
        self.replacements: dict[Value, Value] = {}
        self.facts = Facts()
        self.computed: dict[Hashable, Any] = {}  # what this block and those above it have computed

    def visit(self, block: Block) -> list[Hashable]:
        """Simplify the block's nodes. The keys that are returned hold only in the blocks below it."""
        keys, kept = [], []
        for node in block.nodes:
            self.substitute(node)
            outcome = rewrite(node, self.facts)
            if isinstance(outcome, Node):
                key = _key_of(outcome)
                if key not in self.computed:
                    self.computed[key] = outcome.result
                    self.facts.learn(outcome)
                    keys.append(key)
                    kept.append(outcome)
                    continue
                outcome = self.computed[key]
            if outcome is not None:
                self.replacements[node.result] = outcome
        block.nodes = kept
        map_end_operands(self.current, block.end)
        for param in block.end.params if isinstance(block.end, Target) else ():
            self.resize(param)
        return keys

    def current(self, value: Value) -> Value:
        return self.replacements.get(value, value)

    def current_or_number(self, value: Value) -> Any:
        value = self.current(value)
        return self.facts.numbers.get(value, value)

    def substitute(self, node: Node) -> None:
        node.args = map_values(self.current_or_number, node.args)
        node.kwargs = node.kwargs and map_values(self.current_or_number, node.kwargs)
        for result in node.results:
            self.resize(result)

    def resize(self, value: Value) -> None:
        if any(self.current_or_number(size) is not size for size in size_values(value)):
            value.type = replace(value.tensor, shape=map_values(self.current_or_number, value.tensor.shape))


def _key_of(node: Node) -> Hashable:
    kind = node.result and node.result.type
    result = (kind.dtype, kind.shape) if isinstance(kind, TensorType) else kind  # whether it needs a gradient is past
    return node.op, node.callee, node.writes, _hashable(node.args), _hashable(node.kwargs.items()), result


def _hashable(items: Iterable[Any]) -> Hashable:
    return tuple([item if type(item) in _OWN_KEYS else _key_of_constant(item) for item in items])


def _key_of_constant(constant: Any) -> Hashable:
    """A key that tells numbers apart by type and sign too, which `==` ignores."""
    if isinstance(constant, (tuple, list)):
        return _hashable(constant)
    return constant.tobytes() if isinstance(constant, np.ndarray) else (type(constant).__name__, repr(constant))
