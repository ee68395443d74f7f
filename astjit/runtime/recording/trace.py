"""Building a graph along the path that one recording takes.

A variant's graph holds the paths recorded so far. A recording follows it for as long as it does the same things, and
grows a new arm where a condition first comes out differently.
"""

import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from astjit.diagnostics.diagnostic import Location
from astjit.ir.graph import Block, Graph, Join, Jump, Loop, Node, Return, Switch, Value, map_values
from astjit.runtime.kinds import same
from astjit.runtime.recording.context import BreakOff, Site
from astjit.runtime.recording.values import without_examples


class Parting(NamedTuple):
    """The place before a decision, where paths may part, and how things stood there."""

    block: Block
    position: int
    known: frozenset[Value]
    nodes: int  # how many the recording had passed
    joins: int  # likewise
    decisions: int
    unjoined: int


class Trace:
    def __init__(self, graph: Graph, value_of: Callable[[Any], Value | None]) -> None:
        self.graph = graph
        self._value_of = value_of
        self._block = graph.body
        self._position = 0
        self.known: set[Value] = set()  # the scalars that this path has pinned
        self._known_at: dict[Loop, frozenset[Value]] = {}  # ... and those at the head of each loop
        self.nodes: list[Node] = []  # all that it has passed
        self.joins: list[Join] = []  # at which it has met other paths
        self._last_jump = 0  # how many nodes it had passed by then
        self._ambiguous: list[weakref.ref[Any]] = []
        self.blinded_at: set[Site] = set()
        self.decisions = 0  # on scalars that were not yet known
        self.branches = 0  # on the contents of tensors
        self.unjoined = 0  # decisions that joins could make up for, and have not yet
        self.added = 0  # nodes, arms and ends that the graph lacked
        self.jumps = 0  # back to the head of a loop
        self.diverged = 0  # how often it contradicted the graph, and cut off what was there

    def add(self, node: Node) -> Node:
        """Give the graph's node for this call: an equal one that is already there, or else this one."""
        existing = self._next_node()
        if existing is None or not _same_call(existing, node, self.is_blind):
            self._clear_ahead(node.operands)
            self._block.nodes.append(existing := node)
        self._position += 1
        self.nodes.append(existing)
        return existing

    def expect(self, subject: Value, outcome: Any, location: Location, is_from_data: bool) -> bool:
        """Go on only where `subject` is `outcome`. Tell whether that opened an arm beside another."""
        self.branches += is_from_data
        if subject in self.known:
            return False
        self.known.add(subject)
        self.decisions += 1
        while isinstance(join := self._next_end(), Join):
            self._enter(join.body)
        existing = self._next_node()
        if existing and existing.op == "expect" and existing.args[0] is subject and existing.args[1] != outcome:
            arm = Block(self._block.nodes[self._position + 1 :], self._block.end)
            del self._block.nodes[self._position :]
            self._block.end = Switch(subject, {existing.args[1]: arm}, location)
        end = self._next_end()
        if not (isinstance(end, Switch) and end.subject is subject):
            self.add(Node("expect", (subject, outcome), location=location))
            return False
        if is_new := outcome not in end.arms:
            self.added += 1
        self._enter(end.arms.setdefault(outcome, Block()))
        return is_new

    def finish(self, index: int, values: tuple[Value, ...]) -> Return:
        """Give the end of this path, which has the given index if it is new."""
        self.require_sight()
        end = self._next_end()
        if not (isinstance(end, Return) and end.values == values):
            self._clear_ahead()
            end = self._block.end = Return(index, values)
        return end

    # Loops

    def open_loop(self, params: tuple[Value, ...], initial: tuple[Value, ...], location: Location) -> Loop:
        end = self._next_end()
        if not (
            isinstance(end, Loop) and self._are_same(end.initial, initial) and _types(end.params) == _types(params)
        ):
            self._clear_ahead()
            end = self._block.end = Loop(params, initial, Block(), location)
        self._known_at[end] = frozenset(self.known)
        self._last_jump = len(self.nodes)
        self._enter(end.body)
        return end

    def repeat(self, loop: Loop, values: tuple[Value, ...]) -> None:
        self._jump(loop, values)
        self.jumps += 1
        self.known = set(self._known_at[loop])

    # Joins

    def parting(self) -> Parting:
        known = frozenset(self.known)
        return Parting(
            self._block, self._position, known, len(self.nodes), len(self.joins), self.decisions, self.unjoined
        )

    def joins_around(self, parting: Parting) -> Iterator[Join]:
        """The joins that begin at a parting and that this path has not yet come to, from the outermost inwards."""
        block, position, passed = parting.block, parting.position, self.joins[parting.joins :]
        while position == len(block.nodes) and isinstance(block.end, Join) and block.end not in passed:
            yield block.end
            block, position = block.end.body, 0

    def open_join(self, parting: Parting, params: tuple[Value, ...], location: Location, label: Any) -> Join:
        """Put all that follows a parting into the body of a new join."""
        around = list(self.joins_around(parting))
        block, position = (around[-1].body, 0) if around else (parting.block, parting.position)
        join = Join(params, Block(block.nodes[position:], block.end), Block(), location, label)
        del block.nodes[position:]
        block.end = join
        if self._block is block:
            self._block, self._position = join.body, self._position - position
        return join

    def forget_after(self, join: Join) -> None:
        join.after = Block()

    def meet(self, parting: Parting, join: Join, values: tuple[Value, ...], is_open: bool) -> None:
        self._jump(join, values)
        self.joins.append(join)
        self.known = set(parting.known)
        self.unjoined = self.unjoined if is_open else parting.unjoined

    @property
    def next_join(self) -> Join | None:
        """The join that the known path jumps to from here, if any."""
        end = self._next_end()
        return end.target if isinstance(end, Jump) and isinstance(end.target, Join) else None

    def go_blind(self, tensor: Any, site: Site) -> None:
        """Note a tensor that stands for two Values. While it lives, paths can grow only by what does not read it."""
        if all(other() is not tensor for other in self._ambiguous):
            self._ambiguous.append(weakref.ref(tensor))
        self.blinded_at.add(site)

    @property
    def is_blind(self) -> bool:
        if self._ambiguous:
            self._ambiguous = [tensor for tensor in self._ambiguous if tensor() is not None]
        return bool(self._ambiguous)

    def require_sight(self) -> None:
        if self.is_blind:
            raise BreakOff

    def require_sight_of(self, values: Iterable[Value]) -> None:
        if self.is_blind and not {self._value_of(tensor()) for tensor in self._ambiguous}.isdisjoint(values):
            raise BreakOff

    # Where it stands

    @property
    def is_on_known_path(self) -> bool:
        return bool(self._next_node() or self._block.end)

    def since_last_jump(self) -> list[Node]:
        """The nodes that every run has just passed if it comes here."""
        return self.nodes[self._last_jump :]

    def _next_node(self) -> Node | None:
        return self._block.nodes[self._position] if self._position < len(self._block.nodes) else None

    def _next_end(self) -> Any:
        return None if self._next_node() else self._block.end

    def _enter(self, block: Block) -> None:
        self._block, self._position = block, 0

    def _jump(self, target: Loop | Join, values: tuple[Value, ...]) -> None:
        end = self._next_end()
        if not (isinstance(end, Jump) and end.target is target and self._are_same(end.values, values)):
            self._clear_ahead(values if isinstance(target, Join) else None)
            self._block.end = Jump(target, values)
        self._last_jump = len(self.nodes)
        self._enter(target.entry)

    def _are_same(self, old: tuple[Value, ...], new: tuple[Value, ...]) -> bool:
        return old == new or (self.is_blind and len(old) == len(new))

    def _clear_ahead(self, operands: Iterable[Value] | None = None) -> None:
        """Make room for something new. Without `operands`, it may depend on any tensor."""
        if operands is None or self.is_on_known_path:
            self.require_sight()
        else:
            self.require_sight_of(operands)
        self.added += 1
        if self.is_on_known_path:
            self.diverged += 1
            del self._block.nodes[self._position :]
            self._block.end = None


def _types(tree: Any) -> Any:
    return map_values(lambda value: without_examples(value.type), tree)


def _same_call(old: Node, new: Node, is_blind: bool) -> bool:
    if (old.op, old.callee, old.grad_enabled) != (new.op, new.callee, new.grad_enabled):
        return False
    if is_blind:
        return len(old.results) == len(new.results) and (old.op != "expect" or old.args[1] == new.args[1])
    return same((old.args, old.kwargs), (new.args, new.kwargs)) and _types(old.result) == _types(new.result)
