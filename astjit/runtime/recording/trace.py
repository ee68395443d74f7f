"""Building a graph along the path that one recording takes.

A variant's graph is a tree of the paths recorded so far. A recording follows it for as long as it does the same
things, and grows a new arm where a condition first comes out differently.
"""

from dataclasses import replace
from typing import Any

from astjit.diagnostics.diagnostic import Location
from astjit.ir.graph import Block, Graph, Jump, Loop, Node, Return, Switch, TensorType, Value, Varying, map_values
from astjit.runtime.kinds import same


class Trace:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._block = graph.body
        self._position = 0
        self.known: set[Value] = set()  # the scalars that this path has pinned
        self._known_at: dict[Loop, frozenset[Value]] = {}  # ... and those at the head of each loop
        self.decisions = 0  # on scalars that were not yet known
        self.branches = 0  # on the contents of tensors
        self.added = 0  # nodes, arms and ends that the graph lacked
        self.jumps = 0
        self.diverged = False  # it contradicted the graph, and cut off what was there

    def add(self, node: Node) -> Node:
        """Give the graph's node for this call: an equal one that is already there, or else this one."""
        existing = self._next_node()
        if existing is None or not _same_call(existing, node):
            self._clear_ahead()
            self._block.nodes.append(existing := node)
            self.added += 1
        self._position += 1
        return existing

    def expect(self, subject: Value, outcome: Any, location: Location, is_from_data: bool) -> bool:
        """Go on only where `subject` is `outcome`. Tell whether that opened an arm beside another."""
        self.branches += is_from_data
        if subject in self.known:
            return False
        self.known.add(subject)
        self.decisions += 1
        existing = self._next_node()
        if existing and existing.op == "expect" and existing.args[0] is subject and existing.args[1] != outcome:
            arm = Block(self._block.nodes[self._position + 1 :], self._block.end)
            del self._block.nodes[self._position :]
            self._block.end = Switch(subject, {existing.args[1]: arm}, location)
        end = self._next_end()
        if not (isinstance(end, Switch) and end.subject is subject):
            self.add(Node("expect", (subject, outcome), location=location))
            return False
        is_new = outcome not in end.arms
        self.added += is_new
        self._enter(end.arms.setdefault(outcome, Block()))
        return is_new

    def open_loop(self, params: tuple[Value, ...], initial: tuple[Value, ...], location: Location) -> Loop:
        end = self._next_end()
        if not (isinstance(end, Loop) and end.initial == initial and _types(end.params) == _types(params)):
            self._clear_ahead()
            end = self._block.end = Loop(params, initial, Block(), location)
        self._known_at[end] = frozenset(self.known)
        self._enter(end.body)
        return end

    def jump(self, loop: Loop, values: tuple[Value, ...]) -> None:
        end = self._next_end()
        if not (isinstance(end, Jump) and end.loop is loop and end.values == values):
            self._clear_ahead()
            self._block.end = Jump(loop, values)
            self.added += 1
        self.jumps += 1
        self.known = set(self._known_at[loop])
        self._enter(loop.body)

    def finish(self, index: int, values: tuple[Value, ...]) -> Return:
        """Give the end of this path, which has the given index if it is new."""
        end = self._next_end()
        if not (isinstance(end, Return) and end.values == values):
            self._clear_ahead()
            end = self._block.end = Return(index, values)
            self.added += 1
        return end

    @property
    def is_on_known_path(self) -> bool:
        return bool(self._next_node() or self._block.end)

    def _next_node(self) -> Node | None:
        return self._block.nodes[self._position] if self._position < len(self._block.nodes) else None

    def _next_end(self) -> Any:
        return None if self._next_node() else self._block.end

    def _enter(self, block: Block) -> None:
        self._block, self._position = block, 0

    def _clear_ahead(self) -> None:
        if self.is_on_known_path:
            self.diverged = True
            del self._block.nodes[self._position :]
            self._block.end = None


def without_examples(kind: Any) -> Any:
    """A type that equals another whatever their varying sizes were when recorded."""
    if not isinstance(kind, TensorType) or kind.is_static:
        return kind
    return replace(kind, shape=tuple(Varying(0) if isinstance(size, Varying) else size for size in kind.shape))


def _types(tree: Any) -> Any:
    return map_values(lambda value: without_examples(value.type), tree)


def _same_call(old: Node, new: Node) -> bool:
    return (
        (old.op, old.callee, old.grad_enabled) == (new.op, new.callee, new.grad_enabled)
        and same((old.args, old.kwargs), (new.args, new.kwargs))
        and _types(old.result) == _types(new.result)
    )
