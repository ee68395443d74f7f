"""Finding the statements of a recording that threads must not run as part of one region.

A region reads outside state at its start and stores at its end, so whatever happens in between is missed. That is as
if the region had run at one instant, except in three cases. Each makes a statement Python control:

- an *update*, such as `self.served += 1`, would lose other threads' updates, so it is compiled only while no other
  thread exists;
- a write in place that an exit undoes would undo other threads' writes too, so one thread alone may run it;
- a loop that tests a flag would never see it set.
"""

from __future__ import annotations

import enum
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from astjit.runtime import kinds
from astjit.runtime.kinds import MISSING
from astjit.runtime.recording.context import GiveUp, Stack

THREADS = "the threads"  # the label of the guards that `conflicts` stands behind


def is_setting(thing: Any) -> bool:
    return thing is None or kinds.has_value_semantics(thing) or kinds.is_a(thing, enum.Enum)


def is_alone() -> bool:
    return threading.active_count() == 1 and threading.get_ident() == threading.main_thread().ident


@dataclass
class Hazards:
    """What a variant keeps of this: where its statements of each kind stand."""

    updates: set[Stack] = field(default_factory=set)
    undone: set[Stack] = field(default_factory=set)
    loops: set[Stack] = field(default_factory=set)  # those that became cycles of the graph
    thread: int = field(default_factory=threading.get_ident)
    was_outrun: bool = False  # what the graph had read changed while one of its loops ran

    def conflicts(self) -> set[Stack]:
        """The statements that other threads keep out of the region, now and on this thread."""
        updates = set() if not self.updates or is_alone() else self.updates
        return updates if threading.get_ident() == self.thread else updates | self.undone

    def include(self, other: Hazards) -> None:
        self.updates |= other.updates
        self.undone |= other.undone
        self.loops |= other.loops


class Sharing:
    """Follows the reads and writes of one recording. The key of a whole container is MISSING."""

    def __init__(self, stack: Callable[[], Stack]) -> None:
        self.hazards = Hazards()
        self.stack = stack
        self.is_watchful = True
        self.is_updating = False  # an augmented assignment is about to read its place
        self._reads: dict[int, dict[Any, Stack | None]] = {}  # since the last operation, by the object's id
        self._writes_in_place: set[Stack] = set()
        self._settings = self._others = 0  # counts of reads that could be of a flag, and of whatever rules that out
        self._polls: set[Stack] = set()

    def read(self, owner: Any, key: Any, found: Any, is_written: bool) -> None:
        """A number may be stored again by a later statement, so the one that read it is remembered."""
        self._reads.setdefault(id(owner), {})[key] = self.stack() if kinds.is_number(found) else None
        if self.is_updating and kinds.is_number(found):  # known now, before there is a stale number to store
            self.update()
        self._others += is_written
        self.read_setting(0 if key is MISSING else found)

    def read_setting(self, found: Any) -> None:
        self._settings += is_setting(found)

    def forget(self, owner: Any) -> None:
        """What was just read of it does not decide what will be stored."""
        self._reads.pop(id(owner), None)

    def write(self, owner: Any, key: Any) -> None:
        """With an operation between the read and the write, eager would let other threads in as well."""
        reads = self._reads.get(id(owner), {})
        if stacks := [stack for read, stack in reads.items() if read is MISSING or key is MISSING or read == key]:
            if any(stacks) or key is MISSING:
                self.update(*filter(None, stacks))
            elif self.is_watchful:  # likely a setting that is made once, by a variant that will never fit again
                self.hazards.updates.add(self.stack())

    def update(self, *reading: Stack) -> None:
        if self.is_watchful:
            statements = {self.stack(), *reading}
            if not is_alone():
                raise GiveUp(statements)
            self.hazards.updates |= statements

    def operation(self, writes_outside: bool) -> None:
        self._reads.clear()
        self._others += 1
        if writes_outside and self.is_watchful:
            self._writes_in_place.add(self.stack())

    def branch(self) -> None:
        self.hazards.undone |= self._writes_in_place

    def mark(self) -> tuple[int, int]:
        return self._settings, self._others

    def poll(self, mark: tuple[int, int] | None) -> None:
        """A test that can end a loop was made, from `mark` on; None stands for a global or a closure variable."""
        if mark is None or (self._settings > mark[0] and self._others == mark[1]):
            if (stack := self.stack()) in self._polls:
                raise GiveUp({stack})
            self._polls.add(stack)
