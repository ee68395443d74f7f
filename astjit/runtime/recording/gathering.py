"""What a recording knows of the things in which loops gather their results: lists, and the state of builtins."""

import contextlib
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from astjit.ir.graph import Value
from astjit.runtime.recording.context import Site


class Read(NamedTuple):
    """A subscript of a followed list."""

    version: Value  # of the list
    at: Value | int
    example: int  # what `at` was


@dataclass(eq=False)
class FollowedList:
    """A list of tensors that is one Value, so that the graph serves any length."""

    items: list[Any]
    value: Value
    length: Value
    sites: set[Site]  # because of which it is followed
    first: tuple[Value, ...] = ()  # the items that it began with
    last: Value | None = None
    is_uniform: bool = True  # all its items require a gradient, or none does
    reads: dict[Value, Read] = field(default_factory=dict)  # what gave each item


class Gathering:
    def __init__(self) -> None:
        self.lists: dict[int, FollowedList] = {}  # by the id of the real list
        self.iterated: dict[int, list[Any]] = {}  # the region's own lists that Python may be iterating unseen
        self.twins: list[tuple[int, list[Any]]] = []  # the line and the items of each comprehension under way
        self.consumers: dict[int, list[Any]] = {}  # by a generator's frame, the state of the builtin that it feeds

    def follow(self, known: FollowedList) -> None:
        self.lists[id(known.items)] = known

    def note_iteration(self, items: list[Any]) -> None:
        held = self.iterated
        for key in [key for key in held if sys.getrefcount(held[key]) == 2]:  # this table's, and the argument
            del held[key]
        held[id(items)] = items

    def begin_twin(self, line: int) -> list[Any]:
        self.twins.append((line, []))
        return self.twins[-1][1]

    def twin_at(self, line: int) -> list[Any] | None:
        return next((twin for its_line, twin in reversed(self.twins) if its_line == line), None)

    def end_twin(self, twin: list[Any]) -> None:
        while self.twins and self.twins.pop()[1] is not twin:
            pass  # an inner one was left by an exception

    @contextlib.contextmanager
    def feeding(self, frame: int, state: list[Any]) -> Iterator[None]:
        self.consumers[frame] = state
        try:
            yield
        finally:
            self.consumers.pop(frame, None)

    def clear(self) -> None:
        for table in (self.lists, self.iterated, self.twins, self.consumers):
            table.clear()
