"""Finding the statements of a recording that threads must not run as part of one region.

A region reads outside state at its start and stores at its end, so whatever happens in between is missed. That is as
if the region had run at one instant, which is wrong for some statements. They become Python control:

- while another thread exists, an *update* such as `self.served += 1`, which would lose the others' updates, and the
  setting of a flag before some work;
- once a second thread runs the region, a sum kept in a tensor, and a write in place that an exit would undo;
- in a loop, the test of a flag, which would never be seen to change.
"""

import enum
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from astjit.ir.graph import Node
from astjit.runtime import kinds
from astjit.runtime.kinds import MISSING
from astjit.runtime.recording.context import GiveUp, Stack

SHARED_STATE = "it uses state that another thread may change meanwhile"
THREADS = "the threads"  # the label of the guards that `conflicts` stands behind

_MODE = "training"  # `eval()` before a loop is no message to another thread
_SUMS = frozenset({"operator.add", "operator.iadd", "operator.sub", "operator.isub", "paddle.add"})


def is_setting(thing: Any) -> bool:
    return thing is None or kinds.has_value_semantics(thing) or kinds.is_a(thing, enum.Enum)


def is_accumulated(thing: Any) -> bool:
    """Whether a new value in its place is likely to be made from it."""
    return kinds.is_number(thing) or type(thing) is tuple


def is_alone() -> bool:
    return threading.active_count() == 1 and threading.get_ident() == threading.main_thread().ident


@dataclass
class Hazards:
    """Where a variant's statements of each kind stand."""

    updates: set[Stack] = field(default_factory=set)
    exclusive: set[Stack] = field(default_factory=set)  # those that only one thread may run
    loops: set[Stack] = field(default_factory=set)  # those that became cycles of the graph
    thread: int = field(default_factory=threading.get_ident)
    was_outrun: bool = False  # what the graph had read changed while one of its loops ran

    def conflicts(self) -> set[Stack]:
        """The statements that other threads keep out of the region, now and on this thread."""
        updates = set() if not self.updates or is_alone() else self.updates
        return updates if threading.get_ident() == self.thread else updates | self.exclusive


class Mark(NamedTuple):
    """Counts of what a recording has done so far."""

    settings: int  # reads of outside settings
    rereads: int  # reads of what it had itself written outside
    operations: int


class Sharing:
    """Is told of one recording's reads, writes and operations. The key of a whole container is MISSING."""

    def __init__(self, stack: Callable[[], Stack], may_divide: bool) -> None:
        self.hazards = Hazards()
        self._stack = stack
        self._may_divide = may_divide
        self._is_updating = False
        self._reads: dict[int, dict[Any, Stack | None]] = {}  # since the last operation, by the object's id
        self._tensors_read: set[tuple[int, Any]] = set()
        self._has_just_summed = False
        self._flags: set[tuple[int, Any]] = set()  # stored by the recording, if only over the same value
        self._raised_flags: set[Stack] = set()  # since the last operation
        self._writes_in_place: set[Stack] = set()
        self._settings = self._rereads = self._operations = self._writes = 0
        self._polls: dict[Stack, int] = {}  # how many changes the recording had made at each

    def inherit(self, earlier: Hazards) -> None:
        self.hazards = Hazards(set(earlier.updates), set(earlier.exclusive), set(earlier.loops))

    def set_updating(self, is_updating: bool) -> None:
        """Tell whether an augmented assignment is about to read its place."""
        self._is_updating = is_updating

    def read(self, owner: Any, key: Any, found: Any, is_written: bool) -> None:
        """Note a read. A count may be stored again by a later statement, so this one is remembered."""
        is_counted = key is not MISSING and is_accumulated(found)
        self._reads.setdefault(id(owner), {})[key] = self._stack() if is_counted else None
        if self._is_updating and (is_counted or type(found) is str):  # known before there is a stale value to store
            self.update()
        if kinds.is_tensor(found):
            self._tensors_read.add((id(owner), key))
        if key is MISSING or is_setting(found):
            self._settings += 1
            self._rereads += (is_written or (id(owner), key) in self._flags) and key != _MODE

    def read_setting(self) -> None:
        self._settings += 1

    def forget(self, owner: Any) -> None:
        """Drop the last reads of an object, which do not decide what will be stored."""
        self._reads.pop(id(owner), None)

    def write(self, owner: Any, key: Any) -> None:
        """Note a write. It is an update unless an operation followed the read, where eager lets threads in too."""
        reads = self._reads.get(id(owner), {})
        stacks = [stack for read, stack in reads.items() if read is MISSING or key is MISSING or read == key]
        if any(stacks) or (stacks and key is MISSING):
            self.update(*filter(None, stacks))
        elif stacks:
            self.may_update()
        elif self._has_just_summed and (id(owner), key) in self._tensors_read and self._may_divide:
            self.hazards.exclusive.add(self._stack())

    def update(self, *reading: Stack) -> None:
        if self._may_divide:
            statements = {self._stack(), *reading}
            if not is_alone():
                raise GiveUp(statements, SHARED_STATE)
            self.hazards.updates |= statements

    def may_update(self) -> None:
        """Note a possible update, and divide nothing yet: it is likely a setting that is made only once."""
        if self._may_divide:
            self.hazards.updates.add(self._stack())

    def store_flag(self, owner: Any, key: Any, is_new: bool) -> None:
        self._flags.add((id(owner), key))
        if is_new and key != _MODE and self._may_divide:
            self._raised_flags.add(self._stack())

    def operation(self, node: Node, writes_outside: bool) -> None:
        self._reads.clear()
        self._operations += 1
        self._writes += bool(node.writes)
        self._has_just_summed = node.op in _SUMS
        self.hazards.updates |= self._raised_flags
        self._raised_flags.clear()
        if writes_outside and node.op != "operator.setitem" and self._may_divide:
            self._writes_in_place.add(self._stack())

    def branch(self) -> None:
        self.hazards.exclusive |= self._writes_in_place

    def loop(self) -> None:
        self.hazards.loops.add(self._stack())

    def mark(self) -> Mark:
        return Mark(self._settings, self._rereads, self._operations)

    def poll(self, mark: Mark | None, flag: Any, is_shared: bool, is_decisive: bool, mutations: int) -> None:
        """Note that a loop has evaluated `flag` since `mark`. One that cannot end it alone is more likely an option."""
        stack, changes = self._stack(), mutations + self._writes
        before, self._polls[stack] = self._polls.get(stack), changes
        if before is None:
            return
        if kinds.is_tensor(flag) or (mark and self._operations > mark.operations):
            is_shared = changes == before  # or else the loop itself may be changing it
        elif mark and self._settings > mark.settings:
            is_shared = changes == before or self._rereads == mark.rereads
        if is_shared and is_decisive:
            raise GiveUp({stack}, "it tests a flag that can end a loop, and that may be set from elsewhere")
        if is_shared:
            self.update()
