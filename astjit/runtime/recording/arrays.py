"""Writes into the arrays that a recording made, as new values of the graph.

An array is followed by its identity, so binding it to another Value is a write that all its names see. Its views would
miss that, and are forgotten: a later use of one is host work.
"""

import weakref
from dataclasses import dataclass, field
from types import EllipsisType, NoneType
from typing import Any

from astjit.ir.graph import Node, TensorType, Value, subscript_items, values_in
from astjit.ops import effects
from astjit.runtime.kinds import MISSING
from astjit.runtime.recording.context import HostWork
from astjit.runtime.recording.values import Values

MAX_WRITES = 16  # into one array, as each may cost a copy


@dataclass(eq=False)
class Memory:
    owner: weakref.ref[Any]
    views: list[weakref.ref[Any]] = field(default_factory=list)
    writes: int = 0


class OwnArrays:
    """Which arrays own their memory on every run of this path, and which may be views of those."""

    def __init__(self, values: Values) -> None:
        self._values = values
        self._memories: dict[Value, set[Memory]] = {}  # all that each Value may share
        self.subscripts: dict[Value, tuple[Memory, Any]] = {}  # views that are a plain subscript of their owner

    def note(self, node: Node, array: Any, value: Value) -> None:
        """Note the array that a node gave."""
        if not effects.is_view(node):
            self._memories[value] = {Memory(weakref.ref(array))}
            return
        shared = set[Memory]().union(*(self._memories.get(base, ()) for base in node.operands))
        is_subscript = node.op == "operator.getitem" and _is_plain(node.args[1])
        is_subscript = is_subscript and all(self._values.get(memory.owner()) is node.args[0] for memory in shared)
        self.note_view(array, value, shared, node.args[1] if is_subscript else MISSING)

    def note_view(self, array: Any, value: Value, shared: set[Memory], index: Any) -> None:
        self._memories[value] = shared
        for memory in shared:
            memory.views.append(weakref.ref(array))
            if index is not MISSING:
                self.subscripts[value] = memory, index

    def forget(self) -> None:
        """Forget all at the head of a loop, since what that carries may be a view of anything."""
        self._memories.clear()
        self.subscripts.clear()

    def memory_to_write(self, array: Any) -> Memory:
        value = self._values.get(array)
        for memory in self._memories.get(value, ()) if value else ():
            is_known = memory.owner() is array or (value in self.subscripts and memory.owner() is not None)
            if is_known and memory.writes < MAX_WRITES:
                return memory
        raise HostWork("AJ208", "this writes into a NumPy array, so the graph is split here")

    def rebind(self, memory: Memory, value: Value) -> None:
        """Make the memory's owner stand for `value`, after a write into it."""
        memory.writes += 1
        while memory.views:
            self._values.forget(memory.views.pop()())
        self._values.bind(memory.owner(), value)
        self._memories[value] = {memory}


def _is_plain(index: Any) -> bool:
    """Whether a subscript gives a view."""
    parts = subscript_items(index)
    has_array = any(isinstance(value.type, TensorType) or value.type.kind is not int for value in values_in(index))
    return not has_array and all(type(part) in (slice, Value, int, NoneType, EllipsisType) for part in parts)
