"""The `try` and `with` statements that would react to an interruption, and so must have no operation inside.

An interrupted graph leaves its region at once, past the handlers that stand in it.
"""

from collections.abc import Callable, Iterable

from astjit.runtime.recording.context import FunctionKey, GiveUp, Stack


class Handlers:
    def __init__(self) -> None:
        self.excepts = 0  # how many `try` statements with an `except` were entered
        self._tries: set[tuple[FunctionKey, int, int]] = set()  # with their first and last lines
        self._withs: dict[int, tuple[Stack, Callable[[], bool]]] = {}  # with whether each would react at present
        self._watchful: dict[int, object] = {}  # the entries of `ExitStack`s that would

    def enter_try(self, function: FunctionKey, first_line: int, last_line: int, has_except: bool) -> None:
        self._tries.add((function, first_line, last_line))
        self.excepts += has_except

    def enter_with(self, manager: object, stack: Stack, reacts: Callable[[], bool]) -> None:
        self._withs[id(manager)] = stack, reacts

    def leave_with(self, manager: object) -> None:
        self._withs.pop(id(manager), None)

    def note_watchful(self, entry: object) -> None:
        self._watchful[id(entry)] = entry

    def has_watchful(self, entries: Iterable[object]) -> bool:
        return any(id(entry) in self._watchful for entry in entries)

    def clear(self) -> None:
        self._withs.clear()
        self._watchful.clear()

    def require_none(self, stack: Stack) -> None:
        """Give up if any of them stands around this statement, so that it becomes Python control."""
        if withs := [place for place, reacts in self._withs.values() if reacts()]:
            raise GiveUp(withs, "its manager must see any exception from the tensor work inside")
        for function, first, last in self._tries:
            for depth, (key, line) in enumerate(stack):
                if key == function and first <= line <= last:
                    raise GiveUp(
                        [(*stack[:depth], (key, first))], "it must see any exception from the tensor work inside"
                    )
